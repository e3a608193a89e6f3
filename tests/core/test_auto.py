"""`auto` goes by speed, and loads whatever it would load by priority alone."""

import types

import pytest

import infermux
from infermux.loading.config import read_config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry
from infermux.loading.speeds import Measurement, save_measurements
from infermux.plugin import Device, hookimpl
from infermux_reference.backend import ReferenceBackend


def backend(name, priority, speed=None, **members):
    members |= {"name": name, "priority": priority, "measured_speed": lambda self, device: speed}
    module = types.ModuleType("made")
    module.infermux_backends = hookimpl(lambda: [type("Made", (ReferenceBackend,), members)()])
    return {name: lambda: module}


def raising(error):
    def create_engine(self, request):
        raise error

    return create_engine


@pytest.fixture
def config(checkpoint, tmp_path):
    return read_config(None, {"model": checkpoint, "cache_dir": tmp_path})


@pytest.fixture
def choose(config):
    def choose(plugins):
        with load_engine(config, Registry(plugins)) as engine:
            return engine.info

    return choose


USUAL = backend("usual", 20, 1.0)


def test_the_faster_backend_wins_on_the_device_that_was_measured(choose):
    devices = [Device(name="vulkan", kind="gpu"), Device(name="cpu", kind="cpu")]
    info = choose(USUAL | backend("fast", 5, 1.5, devices=lambda self: devices) | backend("slow", 10, 0.9))
    assert (info.backend, info.device) == ("fast", "cpu")
    assert "the fastest that was measured on this kind of CPU" in info.reason


def test_priority_keeps_its_meaning_for_a_plugin_that_states_no_speed(choose):
    fast = backend("fast", 5, 1.5)
    assert choose(USUAL | fast | backend("other", 30)).backend == "other"
    assert choose(fast | backend("other", 15)).backend == "other"
    assert choose(USUAL | backend("never", None, 9.0)).backend == "usual"
    assert choose(USUAL | backend("old", 5, 9.0, api_version=(1, 0))).backend == "usual"


@pytest.mark.parametrize(
    "error",
    [infermux.BackendUnavailableError, infermux.UnsupportedFeatureError, infermux.ModelError, OSError],
)
def test_a_faster_backend_that_cannot_load_is_passed_over(choose, error):
    info = choose(USUAL | backend("fast", 5, 1.5, create_engine=raising(error("Not today."))))
    assert info.backend == "usual"
    assert "fast was passed over" in info.reason
    assert "Not today." in info.reason


def test_if_all_refuse_the_usual_backend_says_why(choose):
    refusing = {name: raising(infermux.UnsupportedFeatureError(f"No, says {name}.")) for name in "ab"}
    with pytest.raises(infermux.UnsupportedFeatureError, match="No, says a"):
        choose(
            backend("a", 20, 1.0, create_engine=refusing["a"])
            | backend("b", 5, 2.0, create_engine=refusing["b"])
        )


def test_what_bench_saved_comes_first(choose, config, tmp_path):
    def save(settings, **times):
        rows = (
            Measurement(backend=x, device="cpu", weights="int8", request_ms=ms) for x, ms in times.items()
        )
        return save_measurements(settings, rows)

    plugins = USUAL | backend("fast", 5, 1.5) | backend("other", 1)
    elsewhere = read_config(None, {"model": "another/model", "cache_dir": tmp_path}).settings
    save(elsewhere, usual=2, fast=3, other=1, uninstalled=0.5)
    info = choose(plugins)
    assert info.backend == "other"
    assert "`infermux bench` measured on this machine, with another/model" in info.reason
    save(config.settings, usual=1, fast=2)
    path = save(elsewhere, usual=2, fast=1)
    assert choose(plugins).backend == "usual"
    path.write_bytes(path.read_bytes()[:40])
    assert choose(plugins).backend == "fast"
