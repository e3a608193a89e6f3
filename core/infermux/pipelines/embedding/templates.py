"""The input of a language model that embeds or reranks: its texts inside a chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from infermux.contract.errors import ModelError, reraised_as
from infermux.pipelines.embedding.tokens import Tokens, ids_of
from infermux.text.templates.jinja import render

# Characters for private use, which stand for the texts while the template is rendered.
_QUERY, _TEXT = "\U0010fffc", "\U0010fffd"
_SLOTS = re.compile(f"[{_QUERY}{_TEXT}]")
#: The form that Qwen3-Reranker was trained on. Its first revisions ship only the template for chat.
QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class TemplateFormat:
    """Only the template makes special tokens. A text that spells one cannot close its turn with it."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, source: str, variables: Mapping[str, Any]) -> None:
        self._tokenizer, self._source, self._variables = tokenizer, source, variables
        added = tokenizer.get_added_tokens_decoder()
        self._special = {token.content: number for number, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(self._special, key=len, reverse=True)))
        self._splitter = re.compile(f"({spellings or '(?!)'})")
        tokenizer.encode_special_tokens = True

    def encode(self, texts: Sequence[str], *, prompt: str, query: str | None, limit: int) -> list[Tokens]:
        rendered = self._render(prompt, is_pair=query is not None)
        suffix = self._ids(_SLOTS.split(rendered)[-1], [""], "")[0]
        # The model answers at the template's end, so that stays when the text is cut.
        return [
            Tokens(
                ids=np.array(
                    ids if len(ids) <= limit else (ids[: max(0, limit - len(suffix))] + suffix)[-limit:],
                    np.int32,
                ),
                needed=len(ids),
            )
            for ids in self._ids(rendered, texts, query or "")
        ]

    def prompt_length(self, prompt: str) -> int:
        return 0

    def takes_pairs(self) -> bool:
        try:
            rendered = self._render("", is_pair=True)
        except ModelError:
            return False
        return _QUERY in rendered and _TEXT in rendered

    def _render(self, prompt: str, *, is_pair: bool) -> str:
        roles = {"query": _QUERY, "document": _TEXT} if is_pair else {"user": _TEXT}
        messages = [
            {"role": role, "content": text} for role, text in ({"system": prompt} | roles).items() if text
        ]
        with reraised_as(ModelError, "The model's chat template failed"):
            return render(self._source, {**self._variables, "messages": messages})

    def _ids(self, rendered: str, texts: Sequence[str], query: str) -> list[list[int]]:
        results: list[list[int]] = [[] for _ in texts]
        for piece in self._splitter.split(rendered):
            if piece in self._special:
                parts = [[self._special[piece]]] * len(texts)
            else:
                around = [part.replace(_QUERY, query) for part in piece.split(_TEXT)]
                filled = [text.join(around) for text in texts] if len(around) > 1 else around
                parts = ids_of(self._tokenizer, filled) * (len(texts) // len(filled))
            for result, part in zip(results, parts, strict=True):
                result.extend(part)
        return results
