import sys
import types

import pytest

import infermux
from infermux.loading.config import read_config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry, State
from infermux.plugin import Device, hookimpl
from infermux_reference.backend import ReferenceBackend


def module(hook):
    made = types.ModuleType("made")
    made.infermux_backends = hook
    return made


def provides(name, **members):
    backend = type("Fake", (ReferenceBackend,), {"name": name, "priority": 0, **members})()
    return lambda: module(hookimpl(lambda: [backend]))


def load(registry, model, **settings):
    return load_engine(read_config(None, {"model": model, **settings}), registry)


def offering(*devices):
    return lambda self: [Device(name=name, kind=kind, emulated=bool(rest)) for name, kind, *rest in devices]


@pytest.mark.parametrize(
    ("bad", "state", "words"),
    [
        (lambda: 1 / 0, State.BROKEN, "ZeroDivisionError"),
        (lambda: sys.exit(3), State.BROKEN, "SystemExit"),
        (lambda: module(hookimpl(lambda: 1 / 0)), State.BROKEN, "ZeroDivisionError"),
        (lambda: module(hookimpl(lambda unknown: [])), State.BROKEN, "unknown"),
        (lambda: module(list), State.BROKEN, "@hookimpl"),
        (lambda: module(hookimpl(lambda: [7])), State.BROKEN, "name"),
        (provides("bad", devices=lambda self: 1 / 0), State.BROKEN, "ZeroDivisionError"),
        (provides("bad", devices=lambda self: []), State.NO_DEVICE, "none"),
        (
            provides("bad", devices=lambda self: __import__("absent"), install_hint="get it"),
            State.RUNTIME_MISSING,
            "get it",
        ),
        (provides("bad", api_version=(2, 0)), State.INCOMPATIBLE, "API 2.0, and this is 1.1"),
        (provides("bad", api_version=(0, 9)), State.INCOMPATIBLE, "API 0.9, and this is 1.1"),
        (provides("bad", api_version=(1, 99)), State.INCOMPATIBLE, "Upgrade infermux"),
    ],
)
def test_a_bad_plugin_has_a_state_and_harms_no_other(checkpoint, bad, state, words):
    registry = Registry({"bad": bad, "good": provides("good")})
    assert registry.status("bad").state is state
    assert words in str(registry.status("bad"))
    with pytest.raises((infermux.BackendUnavailableError, infermux.DeviceUnavailableError), match=words):
        load(registry, checkpoint, backend="bad")
    with load(registry, checkpoint) as engine:
        assert engine.info.backend == "good"


def test_a_second_backend_of_one_name_is_reported():
    registry = Registry({"first": provides("same"), "second": provides("same")})
    assert registry.status("same").state is State.READY
    assert "already provides" in registry.status("second").reason


def test_auto_goes_by_priority_format_and_device_and_says_why(checkpoint):
    registry = Registry(
        {
            "never": provides("never", priority=None, devices=offering(("npu", "npu"))),
            "onnx": provides("onnx", priority=3, formats=["onnx"]),
            "plain": provides("plain", priority=2),
            "gpus": provides(
                "gpus", devices=offering(("cuda", "gpu"), ("cuda:1", "gpu"), ("vulkan", "gpu", True))
            ),
        }
    )
    info = load(registry, checkpoint).info
    assert info.backend == "plain"
    assert "onnx loads onnx models" in info.reason
    for wanted, actual in {"gpu": "cuda", "cuda:0": "cuda", "CUDA:1": "cuda:1", "gpu:1": "cuda:1"}.items():
        info = load(registry, checkpoint, device=wanted).info
        assert (info.backend, info.device) == ("gpus", actual)
    for wanted, cause in {"npu": "no device 'npu'", "cuda:2": "cuda:1", "vulkan": "allow_emulation"}.items():
        with pytest.raises(infermux.DeviceUnavailableError, match=cause):
            load(registry, checkpoint, device=wanted)
    assert load(registry, checkpoint, device="vulkan", allow_emulation=True).info.emulated
    with pytest.raises(infermux.ModelError, match="safetensors format"):
        load(registry, checkpoint, backend="onnx")
    with pytest.raises(infermux.BackendUnavailableError, match="Did you mean 'plain'"):
        load(registry, checkpoint, backend="plane")
    with pytest.raises(infermux.ConfigError, match=r"target 2.*Did you mean 'plain'"):
        load(registry, checkpoint, targets=[{"device": "cpu"}, {"backend": "plane"}])
    with pytest.raises(infermux.DeviceUnavailableError, match=r"(?s)target 1.*npu.*target 2.*metal"):
        load(registry, checkpoint, targets=[{"device": "npu"}, {"device": "metal"}])
