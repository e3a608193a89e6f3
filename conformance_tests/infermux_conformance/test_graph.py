"""Graph"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infermux
from infermux import Feature
from infermux.loading.config import read_config
from infermux.loading.load import with_request
from infermux.loading.registry import Registry
from infermux.plugin import Port
from infermux_conformance.clauses import clause
from infermux_conformance.diffusion import write_diffusion

_RANDOM = np.random.default_rng(0)
_MATRIX = _RANDOM.normal(0, 0.2, (64, 32)).astype(np.float32)
_X = _RANDOM.normal(0, 1, (1, 6, 64)).astype(np.float32)
_FEED = {"x": _X, "count": np.array(3, np.int64)}


def _write(path, positions):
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


def _expected(x, count):
    product = x[0].astype(np.float64) @ _MATRIX
    exact = product / 2 * (1 + np.vectorize(math.erf)(product / math.sqrt(2)))
    near = product / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (product + 0.044715 * product**3)))
    heads = []
    for queries, keys, values in zip(*(np.hsplit(part, 2) for part in (product, exact, near)), strict=True):
        weights = np.exp(queries @ keys.T / 4)
        heads.append(weights / weights.sum(axis=1, keepdims=True) @ values)
    return {"scaled": product[None] * count, "attended": np.hstack(heads)[None], "same": x}


def _assert_right(outputs, x, count):
    expected = _expected(x, count)
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (np.float32, values.shape), name
        np.testing.assert_allclose(outputs[name], values, rtol=0, atol=3e-5, err_msg=name)


@pytest.fixture(scope="module")
def load_graph(subject):
    settings = dict(subject.settings)
    config = read_config(settings.pop("config"), settings)
    return with_request(config, Registry.installed(), None, lambda _, request: request.load_graph)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return _write(tmp_path_factory.mktemp("graph") / "fixed.onnx", 6)


@clause("N1", Feature.GRAPH)
def test_describes_its_ports(load_graph, fixed):
    """`inputs` and `outputs` have the file's names, order, types and shapes, and no weights."""
    with load_graph(fixed) as graph:
        assert list(graph.inputs.items()) == [
            ("x", Port(dtype=np.dtype("float32"), shape=(1, 6, 64))),
            ("count", Port(dtype=np.dtype("int64"), shape=())),
        ]
        assert list(graph.outputs) == ["scaled", "attended", "same"]
        assert graph.outputs["scaled"] == Port(dtype=np.dtype("float32"), shape=(1, 6, 32))


@clause("N2", Feature.GRAPH)
def test_float32_is_float32(load_graph, fixed):
    """A float32 file is computed in float32. Besides the standard it may use a plain `MultiHeadAttention`."""
    with load_graph(fixed) as graph:
        _assert_right(graph.run(_FEED), **_FEED)


@clause("N3", Feature.GRAPH)
def test_arrays_stay_the_callers(load_graph, fixed):
    """Inputs, read-only ones too, stay unchanged. Outputs outlive later calls, the inputs and the graph."""
    x, frozen = _X.copy(), _X * 2
    frozen.flags.writeable = False
    with load_graph(fixed) as graph:
        first = graph.run(_FEED | {"x": x})
        np.testing.assert_array_equal(x, _X)
        x[...] = 0
        second = graph.run({"x": frozen, "count": 5})
    _assert_right(first, **_FEED)
    _assert_right(second, _X * 2, 5)


@clause("N4", Feature.GRAPH)
def test_any_thread_may_call(load_graph, fixed):
    """It keeps nothing between calls, which may come from any thread."""
    with load_graph(fixed) as graph, ThreadPoolExecutor(3) as pool:
        for count, outputs in enumerate(pool.map(lambda n: graph.run({"x": _X, "count": n}), range(6))):
            _assert_right(outputs, _X, count)


@clause("N5", Feature.GRAPH)
def test_open_sizes_run_or_are_refused(load_graph, tmp_path):
    """A size that the file leaves open may change with each call, or is refused at load with a remedy."""
    try:
        graph = load_graph(_write(tmp_path / "open.onnx", "positions"))
    except infermux.UnsupportedFeatureError as error:
        assert "onnxruntime" in str(error)
        return
    with graph:
        assert graph.inputs["x"].shape == (1, None, 64)
        for positions in (2, 6, 1):
            _assert_right(graph.run({"x": _X[:, :positions], "count": 1}), _X[:, :positions], 1)


@clause("N6", Feature.GRAPH)
def test_errors_are_typed(load_graph, fixed, tmp_path):
    """A missing or damaged file, a wrong input and a closed graph get typed errors. It closes twice."""
    (tmp_path / "cut.onnx").write_bytes(fixed.read_bytes()[:200])
    for name in ("cut.onnx", "absent.onnx"):
        with pytest.raises(infermux.ModelError, match=name):
            load_graph(tmp_path / name)
    with load_graph(fixed) as graph:
        for wrong in ({"x": _X}, _FEED | {"y": _X}, _FEED | {"x": _X[0]}, _FEED | {"x": "text"}):
            with pytest.raises(infermux.InputError):
                graph.run(wrong)
        _assert_right(graph.run(_FEED), **_FEED)
    graph.close()
    with pytest.raises(infermux.ClosedError):
        graph.run(_FEED)


@clause("N7")
@pytest.mark.parametrize("kind", ["unet", "transformer"])
def test_paints_or_refuses(subject, kind, tmp_path):
    """It paints what `reference` paints, within 0.001, or refuses with the name of a backend that can."""
    folder = write_diffusion(tmp_path, kind)
    settings = {key: value for key, value in subject.settings.items() if key not in ("model", "weights")}
    try:
        painter = infermux.load_painter(folder, **settings)
    except infermux.UnsupportedFeatureError as error:
        assert "onnxruntime" in str(error)
        return
    call = {"steps": 3, "seed": 1, "guidance": 2, "image": np.eye(8), "strength": 0.7}
    with painter, infermux.load_painter(folder, backend="reference", device="cpu") as oracle:
        assert np.abs(painter.paint("a", **call).pixels - oracle.paint("a", **call).pixels).max() < 0.001
