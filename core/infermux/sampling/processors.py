"""Runs the functions with which a caller changes the logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infermux.contract.errors import ConfigError, reraised_as
from infermux.contract.protocols import Floats, LogitsProcessor


def parse_processors(given: Any) -> tuple[LogitsProcessor, ...]:
    processors = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(map(callable, processors)):
        raise ConfigError(f"logits_processors takes functions of (token_ids, logits), not {given!r:.80}.")
    return tuple(processors)


def processed(processors: Sequence[LogitsProcessor], ids: Sequence[int], logits: Floats) -> Floats:
    """Each gets copies, which it may change."""
    for processor in processors:
        result = processor(list(ids), logits.copy())
        fault = f"The logits processor {processor!r:.80} must return {len(logits)} numbers"
        with reraised_as(ConfigError, fault):
            logits = np.asarray(result, np.float32).reshape(logits.shape)
        if not np.isfinite(logits.max()):
            raise ConfigError(f"{fault} with no NaN or +inf among them, and not all -inf.")
    return logits
