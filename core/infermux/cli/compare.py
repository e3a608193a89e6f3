import json
import secrets
from itertools import takewhile
from typing import Annotated, Any

import typer

from infermux.cli.flags import JsonFlag, RawFlag, SystemFlag, with_settings
from infermux.cli.measuring.contenders import BackendsFlag, name_contenders
from infermux.cli.prompts import read_prompt
from infermux.cli.run import add_prompt
from infermux.cli.terminal import open_engine
from infermux.contract.errors import ConfigError
from infermux.contract.fields import parse
from infermux.contract.protocols import Engine
from infermux.contract.results import Response
from infermux.contract.settings import Request
from infermux.loading.config import Config
from infermux.loading.registry import Registry

_DEFAULTS = {"max_new_tokens": 128, "logprobs": 3}


@with_settings
def compare(
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads standard input.")],
    *,
    config: Config,
    request: dict[str, Any],
    backends: BackendsFlag = None,
    system: SystemFlag = None,
    raw: RawFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the first token at which two backends' replies differ."""
    if parse(Request, request, "flags").num_responses > 1:
        raise ConfigError("compare takes one reply from each backend. Leave out --num-responses.")
    if raw and system is not None:
        raise ConfigError("--system needs the chat template, which --raw skips.")
    contenders = name_contenders(backends, config, Registry.installed())[: 2 if backends is None else None]
    if len(contenders) != 2:
        raise ConfigError(
            f"compare needs two backends, and has {len(contenders)}. Name them, as in "
            "--backends reference,onnxruntime or --backends onnxruntime/float32,onnxruntime/int4."
        )
    text, seed = read_prompt(prompt, with_pipe=True), config.session.get("seed", secrets.randbits(32))
    replies = []
    for contender in contenders:  # One at a time, so that a model need fit in memory only once.
        with open_engine(contender.configured(config)) as engine:
            session = engine.create_session(seed=seed)
            add_prompt(session, text, system, raw=raw)
            replies.append(_described(engine, session.predict(**_DEFAULTS | request)))
    outcome = _outcome(*replies) | {"seed": seed}
    print(json.dumps(outcome, ensure_ascii=False) if as_json else _as_text(outcome))


def _described(engine: Engine, response: Response) -> dict[str, Any]:
    def token(token_id: int, logprob: float) -> dict[str, Any]:
        text = engine.tokenizer.token_bytes(token_id).decode(errors="backslashreplace")
        return {"token_id": token_id, "text": text, "logprob": logprob}

    return {
        **{name: getattr(engine.info, name) for name in ("backend", "device", "weights")},
        "text": response.text,
        "tokens": [
            token(step.token_id, step.logprob) | {"top": [token(*pair) for pair in step.top]}
            for step in response.logprobs or ()
        ],
    }


def _outcome(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    pairs = list(zip(first["tokens"], second["tokens"], strict=False))
    same = list(takewhile(lambda pair: pair[0]["token_id"] == pair[1]["token_id"], pairs))
    differ = len(same) < max(len(first["tokens"]), len(second["tokens"]))
    return {
        "first_difference": len(same) if differ else None,
        "common_tokens": len(same),
        "largest_logprob_gap": max((abs(a["logprob"] - b["logprob"]) for a, b in same), default=0.0),
        "replies": [first, second],
    }


def _as_text(outcome: dict[str, Any]) -> str:
    index, count = outcome["first_difference"], outcome["common_tokens"]
    verdict = (
        f"All {count} tokens are the same." if index is None else f"The replies differ at token {index + 1}."
    )
    lines = [f"{verdict} Seed: {outcome['seed']}."]
    if count:
        gap = outcome["largest_logprob_gap"]
        lines.append(f"The common tokens' log-probabilities differ by at most {gap:.2g}.")
    for reply in outcome["replies"]:
        lines += ["", "{backend}/{weights} on {device}: {text!r}".format(**reply)]
        for token in () if index is None else reply["tokens"][index : index + 1]:
            likeliest = ", ".join("{text!r} {logprob:.3f}".format(**other) for other in token["top"])
            lines.append("  chose {text!r} (id {token_id}) {logprob:.3f}".format(**token))
            lines += [f"  likeliest: {likeliest}"] if likeliest else []
    return "\n".join(lines)
