"""The records that applications get back."""

import enum
from typing import Any, Literal

import attrs

from infermux.contract.metrics import PerfMetrics
from infermux.contract.vision import Picture

FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]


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
class ToolCall:
    """The model's request to run a function. Answer it with a `tool` message that has this `id`."""

    id: str
    name: str
    arguments: dict[str, Any]


@attrs.frozen(kw_only=True)
class ToolCallDelta:
    """A piece of a call that the model is still writing."""

    #: The call's place among those that its reply began.
    index: int
    #: As in the finished `ToolCall`.
    id: str
    name: str
    #: More of the arguments, as JSON text.
    arguments: str = ""


@attrs.frozen(kw_only=True)
class Message:
    """One turn of a chat."""

    role: str
    #: Text, or its parts where the message has images.
    content: str | tuple[str | Picture, ...]
    reasoning: str = ""
    tool_calls: list[ToolCall] = attrs.Factory(list)
    #: In a tool's result, the call that it answers.
    tool_call_id: str | None = None
    #: Who speaks, for templates that tell participants apart.
    name: str | None = None

    @property
    def parts(self) -> tuple[str | Picture, ...]:
        """`content`, always as parts."""
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def pictures(self) -> list[Picture]:
        """The images of `content`."""
        return [part for part in self.parts if isinstance(part, Picture)]

    @property
    def text(self) -> str:
        """`content` without its images."""
        return "".join(part for part in self.parts if isinstance(part, str))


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

    #: The answer alone, without reasoning or tool calls.
    text: str
    #: All that was sampled: the end token, or the tokens of a stop string, too.
    token_ids: list[int] | None
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = attrs.Factory(list)
    #: How many of the sampled tokens spell `reasoning`.
    num_reasoning_tokens: int = 0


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
    #: The tokens of `reasoning`, `text` and any markup, as the history holds them.
    token_ids: list[int] | None
    reasoning: str = ""
    #: Of what was sampled for this chunk, if the request asked for them.
    logprobs: list[TokenLogprob] | None = None
    #: Whole calls, on a candidate's last chunk.
    tool_calls: list[ToolCall] = attrs.Factory(list)
    #: The calls as they are written. One that is cut short or malformed never reaches `tool_calls`.
    call_deltas: list[ToolCallDelta] = attrs.Factory(list)
    #: Which candidate this belongs to.
    index: int = 0
    #: Set on each candidate's last chunk.
    finish_reason: FinishReason | None = None
    #: True once, on the last chunk of all, which has `response`.
    done: bool = False
    response: Response | None = None
