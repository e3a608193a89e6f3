"""Settles a request against its session, before anything reaches the worker."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, InputError
from infermux.contract.generation import GenerationRules
from infermux.contract.protocols import LogitsProcessor
from infermux.contract.settings import Request, SamplingOptions, SessionOptions
from infermux.engine.generation.loop import Plan
from infermux.engine.history.raw import History
from infermux.engine.services import Services
from infermux.text.tools import CallIds

_INHERITED = (*attrs.fields_dict(SamplingOptions), "tools", "thinking")


@attrs.frozen(kw_only=True)
class RandomState:
    seed: int = attrs.Factory(lambda: secrets.randbits(32))
    draws: int = 0


def plan_generation(
    history: History,
    options: SessionOptions,
    random: RandomState,
    asked: Mapping[str, Any],
    processors: Sequence[LogitsProcessor],
    services: Services,
) -> Plan:
    """`asked` holds the request's own parsed values."""
    limits, rules, grammars = services.limits, services.rules, services.grammars
    request = Request(**{name: getattr(options, name) for name in _INHERITED} | dict(asked))
    request = attrs.evolve(request, stop=(*request.stop, *rules.stop_strings))
    if "" in request.stop:
        raise ConfigError("A stop string cannot be empty.")
    if history.is_empty:
        raise InputError("The prompt is empty. Add text, tokens or a message first.")
    if request.max_thinking_tokens is not None and not history.messages:
        raise InputError("max_thinking_tokens needs a chat, and this session is raw. Use add_message.")
    limit = limits.max_num_tokens
    history = _prompt(history, request, drops_oldest=options.on_overflow == "drop_oldest", limit=limit)
    if not history.length:
        raise InputError("The chat template rendered these messages as an empty prompt.")
    limits.require_ids(history.ids)
    limits.require_room(history.length + 1)
    if "seed" in asked:  # Its draws count from the start of the reply, whatever came before.
        random = RandomState(seed=asked["seed"], draws=len(history.open_reply))
    markup = history.markup(with_calls=request.tool_choice != "none")
    if markup.tools:
        call_ids = CallIds(prompt_hash=hash(tuple(history.ids)), nonce=secrets.randbits(64))
        markup = attrs.evolve(markup, call_ids=call_ids)
    return Plan(
        markup=markup,
        grammar=grammars.compile(request, markup, history.open_reply) if grammars else None,
        rules=rules,
        processors=processors,
        history=history,
        request=request,
        max_new_tokens=_most_tokens(request, rules, history.length, limit),
        seed=random.seed,
        draws=random.draws,
    )


def _prompt(history: History, request: Request, *, drops_oldest: bool, limit: int) -> History:
    history = history.with_tools(request.tools or ()).with_thinking(request.thinking)
    if not request.continue_final_message:
        history = history.awaiting_reply()
    if drops_oldest:
        history = history.shortened_to(limit - max(1, min(request.max_new_tokens or limit // 4, limit // 2)))
    return (history.continued() if request.continue_final_message else history).awaiting_reply()


def _most_tokens(request: Request, rules: GenerationRules, length: int, limit: int) -> int:
    stated = rules.max_new_tokens or max(0, (rules.max_length or 0) - length)
    return min(request.max_new_tokens or stated or limit, limit - length)
