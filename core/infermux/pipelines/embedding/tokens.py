"""Texts and pairs of texts as tokens, with the special tokens around them, within the model's window."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np
import tokenizers
from tokenizers import normalizers

from infermux.contract.encoder import Integers
from infermux.contract.errors import ModelError, reraised_as

# The id of no token.
_PLACEHOLDER = 2**31


@attrs.frozen(kw_only=True, eq=False)
class Tokens:
    ids: Integers
    #: Where the second part of a pair starts, in a model that gives it a type of its own.
    second_part: int | None = None
    #: How many it had before it was cut to the window.
    needed: int

    @property
    def types(self) -> Integers:
        types = np.zeros_like(self.ids)
        if self.second_part is not None:
            types[self.second_part :] = 1
        return types


class Format(Protocol):
    """How a model wants its input."""

    def encode(self, texts: Sequence[str], *, prompt: str, query: str | None, limit: int) -> list[Tokens]:
        """Each text, paired with any `query` and cut to `limit` tokens."""

    def prompt_length(self, prompt: str) -> int:
        """The leading tokens that a model leaves out if it does not pool its prompt."""


def read_tokenizer(path: Path, config: Mapping[str, Any], *, lower_case: bool) -> tokenizers.Tokenizer:
    """`config` is `tokenizer_config.json`, which transformers follows where the two files differ."""
    with reraised_as(ModelError, f"Cannot read {path}"):
        tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        own = tokenizer.normalizer
        if isinstance(own, normalizers.BertNormalizer):
            own.lowercase = config.get("do_lower_case", own.lowercase)
        if lower_case:
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [own])])
    return tokenizer


def ids_of(tokenizer: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


class PlainFormat:
    """The tokenizer's own: `[CLS] text [SEP]`, or `[CLS] query [SEP] text [SEP]`, or the like."""

    def __init__(self, tokenizer: tokenizers.Tokenizer, *, has_types: bool) -> None:
        self._tokenizer = tokenizer
        self._single, self._pair = (
            _special_runs(_probe(tokenizer, 1)),
            _special_runs(pair := _probe(tokenizer, 2)),
        )
        #: The special tokens that come before the second type starts.
        self._first_type = None
        if has_types and 1 in pair.type_ids:
            self._first_type = pair.type_ids.index(1) - 1

    def encode(self, texts: Sequence[str], *, prompt: str, query: str | None, limit: int) -> list[Tokens]:
        if query is None:
            return [self._alone(ids, limit) for ids in ids_of(self._tokenizer, [prompt + x for x in texts])]
        first, *seconds = ids_of(self._tokenizer, [prompt + query, *texts])
        return [self._paired(first, second, limit) for second in seconds]

    def prompt_length(self, prompt: str) -> int:
        return len(self._single[0]) + len(ids_of(self._tokenizer, [prompt])[0]) if prompt else 0

    def _alone(self, ids: list[int], limit: int) -> Tokens:
        before, after = self._single
        added = len(before) + len(after)
        return Tokens(ids=np.array(before + ids[: limit - added] + after, np.int32), needed=added + len(ids))

    def _paired(self, first: list[int], second: list[int], limit: int) -> Tokens:
        before, between, after = self._pair
        added = len(before) + len(between) + len(after)
        kept, kept_second = _share(len(first), len(second), limit - added)
        return Tokens(
            ids=np.array(before + first[:kept] + between + second[:kept_second] + after, np.int32),
            second_part=None if self._first_type is None else self._first_type + kept,
            needed=added + len(first) + len(second),
        )


def _probe(tokenizer: tokenizers.Tokenizer, parts: int) -> tokenizers.Encoding:
    """What the tokenizer makes of so many parts of one token each."""
    encodings = [tokenizer.encode("", add_special_tokens=False) for _ in range(parts)]
    for encoding in encodings:
        encoding.pad(1, pad_id=_PLACEHOLDER)
    return tokenizer.post_process(encodings[0], encodings[1] if parts > 1 else None)


def _special_runs(probe: tokenizers.Encoding) -> list[list[int]]:
    """The tokens before, between and after the parts."""
    edges = [-1, *(place for place, token in enumerate(probe.ids) if token == _PLACEHOLDER), len(probe.ids)]
    return [probe.ids[start + 1 : stop] for start, stop in itertools.pairwise(edges)]


def _share(first: int, second: int, room: int) -> tuple[int, int]:
    """How much of each part to keep. The longer is cut first, as in transformers."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
