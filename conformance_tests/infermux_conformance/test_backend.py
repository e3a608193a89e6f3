"""Backend"""

import shutil
import subprocess
import sys
from pathlib import Path

import attrs
import numpy as np
import pytest

import infermux
from infermux import Feature
from infermux_conformance.clauses import clause

_LARGEST_SIDE_FILE = 2**22
_RUNTIMES = {
    "onnxruntime",
    "openvino",
    "tvm",
    "torch",
    "transformers",
    "llama_cpp",
    "mlx",
    "jax",
    "tensorflow",
}


@clause("B1")
def test_describes_itself(subject):
    """It has a name, an API version, formats and an attrs class of options, and names each device once."""
    backend = subject.backend
    assert backend.name == backend.name.strip().lower()
    assert [type(part) for part in backend.api_version] == [int, int]
    assert backend.formats
    assert attrs.has(backend.options)
    names = [device.name for device in backend.devices()]
    assert len(set(names)) == len(names) > 0


@clause("B2")
def test_imports_without_its_runtime(subject):
    """Its module imports no runtime. That waits for `devices` or `create_engine`."""
    code = f"import sys, {type(subject.backend).__module__}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not _RUNTIMES.intersection(done.stdout.split())


@clause("B3")
def test_runs_on_the_named_device_or_refuses(subject):
    """A named device never falls back, and `engine.info` names the device that really runs."""
    devices = {device.name: device for device in subject.backend.devices()}
    info = subject.engine.info
    assert info.device in devices, f"it reports '{info.device}', which devices() does not list"
    device = devices[info.device]
    assert subject.settings["device"] in ("auto", device.kind, device.name, device.name.partition(":")[0])
    assert info.emulated == device.emulated
    for missing in {"cuda", "npu", "cpu:99"} - {name.partition(":")[0] for name in devices}:
        with pytest.raises(infermux.DeviceUnavailableError, match=missing):
            subject.load(device=missing)
    if device.emulated:
        with pytest.raises(infermux.DeviceUnavailableError, match="emulated"):
            subject.load(allow_emulation=False)


@clause("B4")
def test_targets_move_on(subject):
    """`targets` pass over devices that it lacks, with a reason for each."""
    wanted = {"backend": subject.settings["backend"], "device": subject.engine.info.device}
    targets = [wanted | {"device": "npu:98"}, wanted | {"device": "cuda:99"}, wanted]
    with subject.load(backend=None, device=None, targets=targets) as engine:
        assert engine.info.device == wanted["device"]
        assert ["npu:98" in engine.info.skipped[0], "cuda:99" in engine.info.skipped[1]] == [True, True]


@clause("B5")
def test_refuses_an_unknown_option(subject):
    """An option that it does not have is refused by name."""
    with pytest.raises(infermux.ConfigError, match="no_such_option"):
        subject.load(backends={subject.backend.name: {"no_such_option": 1}})


@clause("B6")
@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
def test_honours_or_refuses_weights(subject, weights):
    """Each type of `weights` is refused, or is really used: reported, rounded, and close to float32 by KL."""
    try:
        engine = subject.load(weights=weights)
    except infermux.UnsupportedFeatureError as error:
        assert weights in str(error)
        return
    with engine:
        assert engine.info.weights == weights
        assert subject.session("[thai]", engine=engine).predict().text == "สวัสดี"
        if Feature.LOGITS in subject.declared:
            ids = subject.tokens(48)
            logprobs = engine.create_session().next_logprobs(ids)
            subject.assert_reference(ids, logprobs, weights, weights=weights)
            rounding = np.abs(logprobs - subject.oracle.create_session().next_logprobs(ids)).max()
            assert rounding > 2e-4, f"with weights='{weights}' the logits are still those of float32"


@clause("B7")
@pytest.mark.parametrize("activations", ["float32", "float16", "int16", "int8"])
def test_honours_or_refuses_activations(subject, activations):
    """Each `activation_data_type` runs or is refused by name. With float32 weights only float32 runs."""
    try:
        engine = subject.load(activation_data_type=activations)
    except infermux.UnsupportedFeatureError as error:
        assert activations in str(error)
        assert not (subject.exact and activations == "float32")
        return
    with engine:
        assert activations == "float32" or not subject.exact, f"'{activations}' was accepted and ignored"
        assert subject.session("[thai]", engine=engine).predict().text == "สวัสดี"


@clause("B8")
def test_refuses_a_damaged_model(subject, tmp_path):
    """A truncated model gets a `ModelError`, and never the runtime's own exception."""
    model = Path(subject.settings["model"])
    if model.is_dir():
        copy = Path(shutil.copytree(model, tmp_path / "model"))
        damaged = max(
            (path for path in copy.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
        )
    else:
        for path in model.parent.iterdir():  # Its tokenizer may lie beside it, and so may anything else.
            if path == model or (path.is_file() and path.stat().st_size < _LARGEST_SIDE_FILE):
                shutil.copyfile(path, tmp_path / path.name)
        copy = damaged = tmp_path / model.name
    damaged.write_bytes(damaged.read_bytes()[: damaged.stat().st_size // 2])
    with pytest.raises(infermux.ModelError):
        subject.load(model=copy)
