"""Log-probabilities under the model itself."""

import math

import numpy as np

from infermux.contract.errors import InferenceError
from infermux.contract.protocols import Floats
from infermux.contract.results import TokenLogprob


def require_number(best: float) -> None:
    """`best` is the largest logit, which is enough to check: NaN wins every maximum."""
    if not math.isfinite(best):
        raise InferenceError(
            "The model gave logits that are NaN or infinite. Its weights may be damaged, or overflow at "
            "this precision: try weights='float32'."
        )


def log_softmax(logits: Floats) -> Floats:
    best = logits.max(axis=-1, keepdims=True)
    require_number(float(best.sum()))
    shifted: Floats = logits - best
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def token_logprob(logits: Floats, token_id: int, alternatives: int) -> TokenLogprob:
    logprobs = log_softmax(logits)
    count = min(alternatives, len(logprobs))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((i, float(logprobs[i])) for i in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprob(token_id=token_id, logprob=float(logprobs[token_id]), top=top)
