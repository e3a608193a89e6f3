"""The streamer that turns tokens into words."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from infermux.contract.errors import InputError
from infermux.text.detokenizer import Detokenizer

_UNSPACED_SCRIPTS = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Myanmar, Khmer
    "\u2e80-\ua4cf\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"  # Han, kana, Yi, full-width forms
)
# Up to the last character that ends a word. Punctuation does, so that compact JSON and code flow too.
_WHOLE_WORDS = re.compile(rf"(?s).*[\s{_UNSPACED_SCRIPTS}\U0001f300-\U0001faff,;:(){{}}\[\]<>]")
_LONGEST_WORD = 48


class TextStreamer:
    """Hands out the prompt at once, then text as soon as whole words have formed.

    Text goes to `callback_function`, or else to standard output; override `on_finalized_text` for more.
    `token_callback_function` gets every list of ids that is not skipped. It also works as the `streamer=`
    of transformers' `generate`, with that library's tokenizer.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        skip_prompt: bool = False,
        skip_special_tokens: bool = True,
        callback_function: Callable[[str], object] | None = None,
        token_callback_function: Callable[[list[int]], object] | None = None,
        decode_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.skip_prompt = skip_prompt
        self.callback_function = callback_function
        self.token_callback_function = token_callback_function
        self.decode_kwargs = {"skip_special_tokens": skip_special_tokens, **(decode_kwargs or {})}
        self._detokenizer: Detokenizer | None = None  # None until the prompt has come.
        self._context: list[int] = []
        self._word = ""

    def put_context(self, token_ids: list[int]) -> None:
        """Take the last tokens of the text that the reply continues, for its first space or character."""
        self._context = token_ids

    def put(self, token_ids: Any) -> None:
        """Take a flat list of ids, or a batch of one. A generation's first call carries its prompt."""
        ids = flat_ids(token_ids)
        is_prompt = self._detokenizer is None
        if self._detokenizer is None:
            self._detokenizer = Detokenizer(
                self._decode, self._context if self.skip_prompt or not ids else ()
            )
        if is_prompt and self.skip_prompt:
            return
        if self.token_callback_function and ids:
            self.token_callback_function(ids)
        text = "".join(map(self._detokenizer.push, ids))
        if not is_prompt:
            self.put_text(text)
        elif text:
            self.on_finalized_text(text, stream_end=False)

    def put_text(self, text: str) -> None:
        """Take text that has no token of its own: what a stop string left of one."""
        self._word += text
        words = _WHOLE_WORDS.match(self._word)
        length = words.end() if words else 0
        if len(self._word) - length > _LONGEST_WORD:
            length = len(self._word)
        if length:
            ready, self._word = self._word[:length], self._word[length:]
            self.on_finalized_text(ready, stream_end=False)

    def end(self) -> None:
        """Hand out the last word, and get ready for another generation."""
        text = self._word + (self._detokenizer.flush(cut_short=True) if self._detokenizer else "")
        self._word, self._context, self._detokenizer = "", [], None
        self.on_finalized_text(text, stream_end=True)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        """Called with each piece of text, and once at the end, when `text` may be empty."""
        if self.callback_function is None:
            print(text, end="\n" if stream_end else "", flush=True)
        elif text:
            self.callback_function(text)

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, **self.decode_kwargs))


def flat_ids(token_ids: Any) -> list[int]:
    ids = np.asarray(token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids, dtype=object)
    if (len(ids.shape) > 1 and len(ids) > 1) or any(isinstance(item, list) for item in ids.flat):
        raise InputError(f"A TextStreamer follows one sequence, not a batch of {len(ids)}.")
    return [int(item) for item in ids.flat]
