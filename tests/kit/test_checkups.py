"""`infermux doctor`, and the self-check of a GPU that has not been proven."""

import json

import pytest

LOST = "positions past 2,048 are lost"


@pytest.fixture
def run(cli, with_plugins, checkpoint):
    def run(*flags, fault="", fails=False):
        arguments = [
            "run",
            "-m",
            checkpoint,
            "--raw",
            "[other end]",
            "--cache-dir",
            "cache",
            "--threads",
            "1",
        ]
        return cli(*arguments, *flags, env=with_plugins(fault), fails=fails)

    return run


def test_a_gpu_is_checked_once(run):
    gpu = ["-b", "paged", "--device", "gpu"]
    assert "check the device" in run(*gpu).stderr
    again = run(*gpu, fault=LOST)
    assert again.stdout.strip() == "bye"
    assert "check the device" not in again.stderr


@pytest.mark.parametrize("fault", [LOST, "biases are dropped", "a norm overflows float16"])
def test_a_gpu_that_is_wrong_is_refused(run, tmp_path, fault):
    error = run("-b", "paged", "--device", "gpu", fault=fault, fails=True).stderr
    assert "paged on gpu gives wrong results" in error
    assert "infermux doctor" in error
    assert not (tmp_path / "cache" / "checked").exists()


def test_the_next_target_is_taken_and_the_user_may_overrule(run, tmp_path):
    (tmp_path / "two.toml").write_text(
        'targets = [{backend = "paged", device = "gpu"}, {backend = "reference"}]'
    )
    for flags in (["--config", "two.toml"], ["-b", "paged", "--device", "gpu", "--no-self-check"]):
        assert run(*flags, fault="biases are dropped").stdout.strip() == "bye"


def test_a_check_that_cannot_run_is_told(run):
    done = run("-b", "paged", "--device", "gpu", fault="the driver crashes")
    assert "so it is unchecked. The process ended with status 139" in done.stderr


def test_doctor_finds_a_sound_backend_sound(cli):
    report = json.loads(cli("doctor", "-b", "onnxruntime", "--device", "cpu", "--json").stdout)
    ((device,),) = [report["devices"]]
    assert {finding["outcome"] for finding in device["findings"]} == {"passed"}
    assert "onnxruntime" in report["packages"]


@pytest.mark.parametrize(
    ("fault", "row"),
    [("biases are dropped", "| wrong | a new cache"), ("the driver crashes", "| error | The process ended")],
)
def test_doctor_reports_what_is_wrong(cli, with_plugins, fault, row):
    printed = cli("doctor", "-b", "paged", "--device", "gpu", env=with_plugins(fault), fails=True).stdout
    assert "### paged on gpu" in printed
    assert row in printed


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["-b", "onnxruntme"], "onnxruntime"), (["-b", "reference", "--device", "npu"], "Devices: cpu")],
)
def test_doctor_refuses_what_is_not_there(cli, flags, words):
    assert words in cli("doctor", *flags, fails=True).stderr
