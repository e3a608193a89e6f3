"""Graph"""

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
from infermux_conformance.graphs import FEED, X, expected_outputs, write_graph


def _assert_right(outputs, x, count):
    expected = expected_outputs(x, count)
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
    return write_graph(tmp_path_factory.mktemp("graph") / "fixed.onnx", 6)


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
        _assert_right(graph.run(FEED), **FEED)


@clause("N3", Feature.GRAPH)
def test_arrays_stay_the_callers(load_graph, fixed):
    """Inputs, read-only ones too, stay unchanged. Outputs outlive later calls, the inputs and the graph."""
    x, frozen = X.copy(), X * 2
    frozen.flags.writeable = False
    with load_graph(fixed) as graph:
        first = graph.run(FEED | {"x": x})
        np.testing.assert_array_equal(x, X)
        x[...] = 0
        second = graph.run({"x": frozen, "count": 5})
    _assert_right(first, **FEED)
    _assert_right(second, X * 2, 5)


@clause("N4", Feature.GRAPH)
def test_any_thread_may_call(load_graph, fixed):
    """It keeps nothing between calls, which may come from any thread."""
    with load_graph(fixed) as graph, ThreadPoolExecutor(3) as pool:
        for count, outputs in enumerate(pool.map(lambda n: graph.run({"x": X, "count": n}), range(6))):
            _assert_right(outputs, X, count)


@clause("N5", Feature.GRAPH)
def test_open_sizes_run_or_are_refused(load_graph, tmp_path):
    """A size that the file leaves open may change with each call, or is refused at load with a remedy."""
    try:
        graph = load_graph(write_graph(tmp_path / "open.onnx", "positions"))
    except infermux.UnsupportedFeatureError as error:
        assert "onnxruntime" in str(error)
        return
    with graph:
        assert graph.inputs["x"].shape == (1, None, 64)
        for positions in (2, 6, 1):
            _assert_right(graph.run({"x": X[:, :positions], "count": 1}), X[:, :positions], 1)


@clause("N6", Feature.GRAPH)
def test_errors_are_typed(load_graph, fixed, tmp_path):
    """A missing or damaged file, a wrong input and a closed graph get typed errors. It closes twice."""
    (tmp_path / "cut.onnx").write_bytes(fixed.read_bytes()[:200])
    for name in ("cut.onnx", "absent.onnx"):
        with pytest.raises(infermux.ModelError, match=name):
            load_graph(tmp_path / name)
    with load_graph(fixed) as graph:
        for wrong in ({"x": X}, FEED | {"y": X}, FEED | {"x": X[0]}, FEED | {"x": "text"}):
            with pytest.raises(infermux.InputError):
                graph.run(wrong)
        _assert_right(graph.run(FEED), **FEED)
    graph.close()
    with pytest.raises(infermux.ClosedError):
        graph.run(FEED)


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
