"""The records that applications get back."""

import enum
from typing import Literal

import attrs

from infermux.contract.metrics import PerfMetrics

FinishReason = Literal["stop", "length", "cancelled"]


class Feature(enum.StrEnum):
    """What a loaded model can do natively on its device."""

    FORK = "fork"
    REWIND = "rewind"
    MULTI_ROW_LOGITS = "multi_row_logits"
    BATCH = "batch"
    INPUT_EMBEDDINGS = "input_embeddings"
    LORA = "lora"
    GRAPH = "graph"
    TOKEN_IDS = "token_ids"
    LOGITS = "logits"


@attrs.frozen(kw_only=True)
class EngineInfo:
    """An engine as it really is, spelt as the settings are."""

    backend: str
    device: str
    model: str
    weights: str
    max_num_tokens: int
    threads: int
    emulated: bool = False
    revision: str | None = None
    features: frozenset[Feature] = frozenset()
    #: Why this backend and device were chosen.
    reason: str = ""
    #: Why each earlier entry of `targets` was passed over.
    skipped: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Message:
    """One turn of a chat."""

    role: str
    content: str


@attrs.frozen(kw_only=True)
class TokenLogprob:
    """A sampled token's log-probability under the model, before any bias, penalty or filter."""

    token_id: int
    logprob: float
    #: The likeliest `(token_id, logprob)` pairs, best first.
    top: list[tuple[int, float]]


@attrs.frozen(kw_only=True)
class Candidate:
    """One of a request's `num_responses` replies."""

    text: str
    #: All that was sampled: the end token, or the tokens of a stop string, too.
    token_ids: list[int] | None
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None


@attrs.frozen(kw_only=True)
class Response(Candidate):
    """The first candidate, which joins the history, with what the whole call gave."""

    seed: int
    metrics: PerfMetrics
    candidates: list[Candidate] = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Chunk:
    """A piece of a streamed reply."""

    text: str
    #: The tokens of `text`, as the history holds them.
    token_ids: list[int] | None
    #: Which candidate this belongs to.
    index: int = 0
    #: Set on each candidate's last chunk.
    finish_reason: FinishReason | None = None
    #: True once, on the last chunk of all, which has `response`.
    done: bool = False
    response: Response | None = None
