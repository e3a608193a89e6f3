import numpy as np

from infermux.contract.protocols import Floats


def mean_divergence(exact: Floats, actual: Floats) -> float:
    """The mean KL divergence over rows of log-probabilities, in nats."""
    width = min(exact.shape[-1], actual.shape[-1])  # An exporter may pad the vocabulary.
    rows = zip(exact[:, :width], actual[:, :width], strict=True)
    return max(float(np.mean([np.exp(p) @ np.where(p > -np.inf, p - q, 0) for p, q in rows])), 0.0)
