"""What an engine takes: checks options and input, before anything reaches the worker."""

import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, ContextOverflowError, InputError, UnsupportedFeatureError
from infermux.contract.fields import parse_fields
from infermux.contract.settings import SamplingOptions, SessionOptions
from infermux.text.tools import parse_tools

# Longer text is refused without tokenizing it, unless the window is large enough to hold it.
_MOST_CHARACTERS = 1 << 20
_MOST_CHARACTERS_A_TOKEN = 32


@attrs.frozen(kw_only=True)
class Limits:
    max_num_tokens: int
    vocab_size: int
    max_top_k: int | None
    #: The options that the backend cannot honour.
    refused: Collection[str] = ()
    backend: str = ""

    @property
    def max_characters(self) -> int:
        """In one call."""
        return max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * self.max_num_tokens)

    def parse_options(
        self, cls: type[SamplingOptions], given: Mapping[str, Any], source: str
    ) -> dict[str, Any]:
        options = parse_fields(cls, given, source)
        for name in options.keys() & self.refused:
            raise UnsupportedFeatureError(
                f"The {self.backend} backend has no '{name}'. Choose another backend."
            )
        if self.max_top_k and not 0 < options.get("top_k", 1) <= self.max_top_k:
            raise ConfigError(
                f"{source}: top_k = {options['top_k']} asks for more than max_top_k = {self.max_top_k}."
            )
        for token, bias in options.get("logit_bias", {}).items():
            if not (0 <= token < self.vocab_size and bias < float("inf")):
                raise ConfigError(
                    f"{source}: logit_bias has {token}: {bias}, but takes ids below {self.vocab_size} "
                    "with a finite bias or -inf."
                )
        if "tools" in options:
            options["tools"] = parse_tools(options["tools"])
        if "lora_path" in options:  # A saved session may be restored from another folder.
            options["lora_path"] = options["lora_path"].absolute()
        elif cls is SessionOptions and "lora_path" in given:  # `None` drops an inherited adapter.
            options["lora_path"] = None
        return options

    def parse_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            if isinstance(ids, str | bytes):
                raise TypeError
            parsed = [operator.index(token) for token in ids]
        except TypeError:
            raise InputError(f"Token ids must be a flat list of whole numbers, not {ids!r:.80}.") from None
        self.require_ids(parsed)
        return parsed

    def require_ids(self, ids: list[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise InputError(f"Token id {token} is outside the model's vocabulary of {self.vocab_size}.")

    def require_text(self, text: object) -> str:
        if not isinstance(text, str):
            raise InputError(f"Expected text, not {type(text).__name__}: {text!r:.80}.")
        self.require_characters(len(text))
        return text

    def require_characters(self, count: int) -> None:
        if count > self.max_characters:
            raise ContextOverflowError(count // _MOST_CHARACTERS_A_TOKEN + 1, self.max_num_tokens)

    def require_room(self, needed: int) -> None:
        if needed > self.max_num_tokens:
            raise ContextOverflowError(needed, self.max_num_tokens)
