"""Settles a request against its session, before anything reaches the worker."""

import secrets
from collections.abc import Mapping
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, InputError
from infermux.contract.fields import suggest
from infermux.contract.settings import Request, SamplingOptions, SessionOptions
from infermux.engine.generation.loop import Plan
from infermux.engine.history.raw import History
from infermux.engine.limits import Limits
from infermux.text.calls import name_of
from infermux.text.grammar import answer_grammar, reply_grammar
from infermux.text.replies import ReplyFormat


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
