"""Settles options and checks input, before anything reaches the worker."""

import operator
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, ContextOverflowError, InputError, UnsupportedFeatureError
from infermux.contract.fields import parse_fields, suggest
from infermux.contract.settings import Request, SamplingOptions, SessionOptions
from infermux.engine.generation.loop import Plan
from infermux.engine.history.raw import History
from infermux.text.calls import name_of, parse_tools
from infermux.text.grammar import answer_grammar, reply_grammar
from infermux.text.replies import ReplyFormat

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
        if len(text) > max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * self.max_num_tokens):
            raise ContextOverflowError(len(text) // _MOST_CHARACTERS_A_TOKEN + 1, self.max_num_tokens)
        return text

    def require_room(self, needed: int) -> None:
        if needed > self.max_num_tokens:
            raise ContextOverflowError(needed, self.max_num_tokens)


@attrs.frozen(kw_only=True)
class RandomState:
    seed: int = attrs.Factory(lambda: secrets.randbits(32))
    draws: int = 0


def plan_generation(
    history: History, options: SessionOptions, random: RandomState, asked: Mapping[str, Any], limits: Limits
) -> Plan:
    """`asked` holds the request's own parsed values."""
    inherited = {name: getattr(options, name) for name in (*attrs.fields_dict(SamplingOptions), "tools")}
    request = Request(**inherited | dict(asked))
    if "" in request.stop:
        raise ConfigError("A stop string cannot be empty.")
    if history.is_empty:
        raise InputError("The prompt is empty. Add text, tokens or a message first.")
    limit = limits.max_num_tokens
    history = history.with_tools(request.tools or ()).awaiting_reply()
    if options.on_overflow == "drop_oldest":
        reserved = max(1, min(request.max_new_tokens or limit // 4, limit // 2))
        history = history.shortened_to(limit - reserved).awaiting_reply()
    if not history.length:
        raise InputError("The chat template rendered these messages as an empty prompt.")
    limits.require_ids(history.ids)
    limits.require_room(history.length + 1)
    if "seed" in asked:  # Its draws count from the start of the reply, whatever came before.
        random = RandomState(seed=asked["seed"], draws=len(history.open_reply))
    format = history.reply_format
    if request.tool_choice == "none":
        format = attrs.evolve(format, calls=None)
    return Plan(
        format=format,
        grammar=_grammar(request, format, history) if history.ids else None,
        history=history,
        request=request,
        max_new_tokens=min(request.max_new_tokens or limit, limit - history.length),
        seed=random.seed,
        draws=random.draws,
    )


def _grammar(request: Request, format: ReplyFormat, history: History) -> str | None:
    answer, tools, choice = answer_grammar(request), request.tools or (), request.tool_choice or "auto"
    if choice == "none":
        tools = ()
    elif choice != "auto":
        if not tools:
            raise ConfigError(f"tool_choice = '{choice}' needs tools, and there are none.")
        answer, tools = None, tuple(tool for tool in tools if choice in ("required", name_of(tool)))
        if not tools:
            choices = ["auto", "none", "required", *format.tool_names]
            raise ConfigError(f"tool_choice = '{choice}' names no tool. {suggest(choice, choices)}")
    is_free = answer is None and choice in ("auto", "none")
    if is_free and not any(tool["function"].get("strict") for tool in tools):
        return None
    if request.ignore_eos:
        raise ConfigError("A constrained reply ends where its grammar does, so it cannot take ignore_eos.")
    return reply_grammar(answer, tools, format, history.tokenizer, is_free=is_free)
