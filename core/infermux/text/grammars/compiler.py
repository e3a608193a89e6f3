"""Compiles what a request demands of a reply. It runs on the caller's thread, so the worker never waits."""

from __future__ import annotations

import functools
import json
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from infermux.contract.errors import ConfigError, InferenceError, reraised_as
from infermux.contract.fields import suggest
from infermux.contract.protocols import Tokenizer
from infermux.contract.settings import Request
from infermux.text.encoding import encode_after
from infermux.text.grammars.constraint import Constraint
from infermux.text.grammars.reply import Demands, answer_grammar, reply_grammar
from infermux.text.grammars.trial import GrammarFault, Trials, in_plain_words, require_size
from infermux.text.reading.markup import Markup
from infermux.text.schemas import Schema, fitted
from infermux.text.tools import name_of

if TYPE_CHECKING:
    import llguidance

ENGINE = "llguidance"
_GRAMMARS_KEPT = 32
_ANY_ARGUMENTS: Schema = {"type": "object"}
_NO_ARGUMENTS: Schema = {"properties": {}, "additionalProperties": False}


@attrs.frozen(kw_only=True)
class Compiled:
    constraint: Constraint
    #: Milliseconds for this grammar, and for reading the vocabulary once.
    time: float
    init_time: float


class GrammarCompiler:
    """An engine's grammars. It is thread-safe, and is set up on first use."""

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer = tokenizer
        self._width = width
        self._trials = Trials()
        self._setting_up = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._init_time = 0.0
        self._as_lark = functools.lru_cache(_GRAMMARS_KEPT)(self._trials.as_lark)
        self._check = functools.lru_cache(_GRAMMARS_KEPT * 8)(self._trials.check)
        self._matcher = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)

    def close(self) -> None:
        self._trials.close()
        self._matcher.cache_clear()

    def compile(self, request: Request, markup: Markup, reply: Sequence[int]) -> Compiled | None:
        """The constraint, if the request needs one. It starts inside the unfinished `reply` if that fits."""
        option, demands = _demands(request, markup)
        if demands is None:
            return None
        if request.ignore_eos:
            raise ConfigError(
                "A constrained reply ends where its grammar does, so it cannot take ignore_eos."
            )
        self._set_up()
        started = time.perf_counter()
        try:
            if demands.answer and option != "json_schema":
                lark = self._as_lark(option, demands.answer[option])
                demands = attrs.evolve(demands, answer={"lark_grammar": lark})
            matchers = self._matchers(markup, demands)
        except ConfigError as fault:
            matchers = self._matchers(markup, self._loosened(request, markup, demands, option, fault))
        end_ids = [token for token in self._tokenizer.eos_ids if token < self._width]
        constraint = Constraint(matchers, self._width, end_ids).after(reply)
        duration = (time.perf_counter() - started) * 1000
        return Compiled(constraint=constraint, time=duration, init_time=self._init_time)

    def _matchers(self, markup: Markup, demands: Demands) -> list[llguidance.LLMatcher]:
        kinds = [demands]
        if demands.tools and not (demands.is_free or demands.is_one_call):
            kinds.insert(0, attrs.evolve(demands, is_one_call=True))
        return [self._matcher(reply_grammar(markup, kind)) for kind in kinds]

    def _loosened(
        self, request: Request, markup: Markup, demands: Demands, option: str, fault: ConfigError
    ) -> Demands:
        """Name what is at fault, or if that is only tools that need not be held, let those go."""
        if not demands.tools:
            raise ConfigError(f"The {option} cannot be enforced: {fault}.") from None
        tools, strict = dict(demands.tools), _strict_names(request)
        is_costly = isinstance(fault, GrammarFault) and fault.is_too_costly
        for name, schema in () if is_costly else demands.tools.items():
            try:
                self._check(reply_grammar(markup, Demands(tools={name: schema}, is_one_call=True)))
            except ConfigError as own:
                is_costly = isinstance(own, GrammarFault) and own.is_too_costly
                if name in strict or is_costly or request.tool_choice not in (None, "auto"):
                    raise ConfigError(f"The schema of the tool '{name}' cannot be enforced: {own}.") from None
                tools[name] = _ANY_ARGUMENTS
        if tools == demands.tools:
            what = f"The {option} with these tools" if option else "The tools' schemas"
            raise ConfigError(f"{what} cannot be enforced: {fault}.") from None
        return attrs.evolve(demands, tools=tools)

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        import llguidance

        self._trials.check(grammar)
        assert self._vocabulary is not None
        with reraised_as(ConfigError, ENGINE):
            matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0)
            matcher.compute_bitmask()  # The first is the slowest, and the worker's copy inherits its work.
        if matcher.is_error():
            raise GrammarFault(in_plain_words(matcher.get_error()))
        return matcher

    def _set_up(self) -> None:
        with self._setting_up, reraised_as(InferenceError, f"{ENGINE} cannot read this model's tokenizer"):
            if self._vocabulary is None:
                started = time.perf_counter()
                import llguidance  # It is slow to import, and most replies have no grammar.

                wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer, self._width))
                self._vocabulary = llguidance.LLTokenizer(wrapper)
                self._init_time = (time.perf_counter() - started) * 1000


def _demands(request: Request, markup: Markup) -> tuple[str, Demands | None]:
    (option, answer), choice = answer_grammar(request), request.tool_choice or "auto"
    names = [name_of(tool) for tool in request.tools or ()]
    if choice not in ("auto", "none"):
        if not names:
            raise ConfigError(f"tool_choice = '{choice}' needs tools, and there are none.")
        if choice not in ("required", *names):
            hint = suggest(choice, ["auto", "none", "required", *names])
            raise ConfigError(f"tool_choice = '{choice}' names no tool. {hint}")
        tools = _schemas(markup.tools, names if choice == "required" else [choice])
        # A model that was never trained for calls repeats one for ever.
        return "", Demands(tools=tools, is_one_call=choice != "required" or markup.is_prompted)
    held = list(markup.tools) if markup.is_prompted or answer else _strict_names(request)
    if answer is None and not (held and markup.tools):
        return "", None
    tools = dict.fromkeys(markup.tools, _ANY_ARGUMENTS) | _schemas(markup.tools, held)
    return option, Demands(answer=answer, tools=tools, is_free=answer is None)


def _strict_names(request: Request) -> list[str]:
    return [name_of(tool) for tool in request.tools or () if tool["function"].get("strict")]


def _schemas(tools: Mapping[str, Schema], names: Sequence[str]) -> dict[str, Schema]:
    schemas: dict[str, Schema] = {}
    for name in names:
        with reraised_as(ConfigError, f"The schema of the tool '{name}' is not valid"):
            schemas[name] = {"type": "object"} | fitted(tools[name] or _NO_ARGUMENTS)
    with reraised_as(ConfigError, "The tools' schemas are not valid"):
        require_size(json.dumps(schemas, allow_nan=False), "The schema of all tools together")
    return schemas


class _Vocabulary:
    """A tokenizer as llguidance reads one. One more id stands for all the model's end tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = width
        self.tokens = [b"<none>"] * (width + 1)
        self.special_token_ids = [*range(min(tokenizer.vocab_size, width), width + 1)]
        for token in range(min(tokenizer.vocab_size, width)):
            self.tokens[token] = tokenizer.token_bytes(token) or b"<none>"
            if token in tokenizer.eos_ids or not tokenizer.decode([token, token]):
                self.special_token_ids.append(token)

    def __call__(self, text: bytes | str) -> list[int]:
        """How the model would spell what a grammar forces."""
        text = text if isinstance(text, str) else text.decode()
        ids = encode_after(self._tokenizer, 0, text, special=False)
        if b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return [self._single_bytes[bytes([byte])] for byte in text.encode()]  # The tokenizer normalised it.

    @functools.cached_property
    def _single_bytes(self) -> dict[bytes, int]:
        return {spelling: token for token, spelling in enumerate(self.tokens) if len(spelling) == 1}
