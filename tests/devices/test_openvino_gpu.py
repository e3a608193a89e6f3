"""The GPU's pool of blocks, over the CPU's paged attention. Host tensors take regions as remote ones do."""

from types import SimpleNamespace

from infermux_openvino import engine as engine_module
from infermux_openvino.decode.blocks import RemoteMemory
from infermux_openvino.runtime import ov


def test_blocks_are_copied_by_region_as_the_pool_grows_and_forks(load, divergence, ids, monkeypatch):
    sizes = []

    def create_tensor(element_type, shape, properties):
        sizes.append(shape[0])
        tensor = ov.Tensor(element_type, shape)
        tensor.data[:] = 0
        return tensor

    memory = RemoteMemory(SimpleNamespace(create_tensor=create_tensor))
    monkeypatch.setattr(engine_module, "block_memory", lambda device: memory)
    monkeypatch.setattr(ov, "RemoteTensor", ov.Tensor)
    with load(backend="openvino", weights="float32", backends={"openvino": {"attention": "paged"}}) as engine:
        session = engine.create_session()
        session.add_tokens(ids[:70])
        branch = session.clone()
        branch.add_tokens(ids[500:900])
        session.add_tokens(ids[70:450])
        assert divergence(branch, ids[:5]) < 1e-6
        assert divergence(session, ids[:5]) < 1e-6
    assert len(set(sizes)) > 1
