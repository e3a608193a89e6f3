"""A folder that carries its library runs on a machine that cannot compile."""

import platform

import pytest

import infermux

KIND = "arm64" if platform.machine() in ("aarch64", "arm64") else "x86-64-v2"


def test_a_shipped_library_is_used_only_when_it_is_named(cli, checkpoint, load, reply, tmp_path, monkeypatch):
    convert = ["convert", checkpoint, "-b", "mlc", "--device", "cpu", "-o", "out", "--library-for"]
    assert f"{KIND}, " in cli(*convert, "toaster", fails=True).stderr
    cli(*convert, KIND)
    (library,) = (tmp_path / "out/lib").glob(f"{KIND}.*")
    expected = reply(load(checkpoint, activation_data_type="float32"))
    monkeypatch.setenv("CXX", "false")  # It is found, and always fails.
    with pytest.raises(infermux.ModelError, match="could not compile"):
        load(tmp_path / "out", cache_dir=tmp_path / "empty")
    assert reply(load(tmp_path / "out", model_lib=library, cache_dir=tmp_path / "empty")) == expected


def test_other_backends_have_no_library(cli, checkpoint):
    flags = ["-b", "onnxruntime", "-o", "out", "--library-for", "native"]
    assert "Only mlc" in cli("convert", checkpoint, *flags, fails=True).stderr
