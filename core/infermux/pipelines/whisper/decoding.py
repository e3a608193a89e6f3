"""Greedy decoding of one window, under Whisper's rules for timestamps."""

from collections.abc import Sequence

import attrs
import numpy as np

from infermux.contract.protocols import Floats
from infermux.pipelines.whisper.config import WhisperConfig


def restrict(logits: Floats, tokens: Sequence[int], config: WhisperConfig) -> Floats:
    """Rule out, in place, what cannot follow `tokens`: segments are `<start> text <end>`, in order."""
    begin = config.timestamp_begin
    logits[list(config.suppress_tokens)] = logits[config.eos_token_id + 1 : begin] = -np.inf
    text, times = logits[:begin], logits[begin:]
    if not tokens:
        text[:] = -np.inf
        if config.max_initial_timestamp_index is not None:
            times[config.max_initial_timestamp_index + 1 :] = -np.inf
    elif tokens[-1] < begin:
        times[: max(tokens) - begin + 1] = -np.inf
    elif len(tokens) == 1 or tokens[-2] >= begin:  # A segment has just begun.
        times[:] = -np.inf
    else:  # One has just ended.
        text[: config.eos_token_id] = times[: tokens[-1] - begin] = -np.inf
    if log_sum_exp(times) > text.max():
        text[:] = -np.inf
    return logits


def log_sum_exp(logits: Floats) -> float:
    top = float(logits.max())
    return top if top == -np.inf else top + float(np.log(np.exp(logits - top).sum()))


@attrs.frozen
class Span:
    """A segment of a window: its tokens' positions, timestamps included, and its ticks."""

    first: int
    stop: int
    start: int
    end: int


def split(tokens: Sequence[int], begin: int, ticks: int) -> tuple[list[Span], int]:
    """The segments of a window of `ticks`, and the tick at which the next window begins.

    A last segment that the window's edge cut off is left to the next window, unless it is the only one.
    """
    spans, first = [], 0
    for index in range(1, len(tokens)):
        if tokens[index] >= begin > tokens[index - 1]:
            spans.append(Span(first, index + 1, tokens[first] - begin, tokens[index] - begin))
            first = index + 1
    if first == len(tokens):
        return spans, ticks
    if not spans:
        return [Span(0, len(tokens), tokens[0] - begin, ticks)], ticks
    # The timestamp that began the cut segment counts with the one before, as it does in transformers.
    spans[-1] = attrs.evolve(spans[-1], stop=first + 1)
    return spans, spans[-1].end
