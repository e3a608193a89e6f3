"""A small ONNX graph, an input for it, and what it should give."""

import math

import numpy as np

_RANDOM = np.random.default_rng(0)
_MATRIX = _RANDOM.normal(0, 0.2, (64, 32)).astype(np.float32)
X = _RANDOM.normal(0, 1, (1, 6, 64)).astype(np.float32)
FEED = {"x": X, "count": np.array(3, np.int64)}


def write_graph(path, positions):
    """What the built-in encoders are made of, with weights in a file of their own."""
    from infermux.models.onnx_builder import building

    with building(path, None) as b:
        x, count = b.input("x", [1, positions, 64]), b.input("count", [], np.int64)
        product = b.op("MatMul", x, b.constant(_MATRIX))
        shape = [1, positions, 32]
        b.output(b.op("Mul", product, b.op("Cast", count, to=1)), "scaled", shape)
        b.output(b.attention(product, b.gelu(product), b.gelu(product, tanh=True), 2), "attended", shape)
        b.output(b.op("Identity", x), "same", [1, positions, 64])
    return path


def expected_outputs(x, count):
    product = x[0].astype(np.float64) @ _MATRIX
    exact = product / 2 * (1 + np.vectorize(math.erf)(product / math.sqrt(2)))
    near = product / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (product + 0.044715 * product**3)))
    heads = []
    for queries, keys, values in zip(*(np.hsplit(part, 2) for part in (product, exact, near)), strict=True):
        weights = np.exp(queries @ keys.T / 4)
        heads.append(weights / weights.sum(axis=1, keepdims=True) @ values)
    return {"scaled": product[None] * count, "attended": np.hstack(heads)[None], "same": x}
