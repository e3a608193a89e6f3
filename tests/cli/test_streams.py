"""What comes in on standard input, and where the output may go."""

import json
import os
import subprocess
import sys

import pytest

import infermux
from infermux.cli.terminal import ProgressLog

ESCAPES = ["--regex", r"\x1b\]0;a\x07\r\x9b"]


@pytest.fixture
def run(checkpoint):
    return [sys.executable, "-m", "infermux", "run", "-m", checkpoint, "-b", "reference"]


def test_piped_text_comes_before_the_prompt(run, checkpoint, tmp_path):
    with infermux.load(checkpoint, backend="reference") as engine:
        session = engine.create_session()
        session.add_message("user", "Some notes\n\nSum up")
        expected = session.predict(max_new_tokens=8)
    (tmp_path / "notes").write_bytes(b"Some notes\r\n")
    with (tmp_path / "notes").open() as file:
        for arguments, given in (
            (["Sum up"], {"input": b"Some notes\n"}),
            (["Sum up"], {"stdin": file}),
            ([], {"input": b"Some notes\n\nSum up"}),
        ):
            result = json.loads(
                subprocess.check_output([*run, *arguments, "--json", "--max-new-tokens", "8"], **given)
            )
            assert result["metrics"]["num_input_tokens"] == expected.metrics.num_input_tokens
            assert result["token_ids"] == list(expected.token_ids)


@pytest.mark.skipif(sys.platform == "win32", reason="It has no pseudo-terminals.")
def test_a_terminal_gets_control_characters_as_text_and_a_pipe_gets_them_unchanged(run):
    ours, theirs = os.openpty()
    subprocess.run([*run, "Hi", *ESCAPES], input=b"", stdout=theirs, check=True)
    assert os.read(ours, 4096) == rb"\u001b]0;a\u0007\u000d\u009b" + b"\r\n"
    assert subprocess.check_output([*run, "Hi", *ESCAPES], input=b"").decode() == "\x1b]0;a\x07\r\x9b\n"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /dev/full.")
def test_a_full_disk_gets_one_message(run):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = subprocess.run(
            [*run, "Hi", *ESCAPES], input=b"", stdout=full, stderr=subprocess.PIPE, check=False
        )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (
        1,
        b"error: [Errno 28] No space left on device",
    )
    assert b"Traceback" not in done.stderr


def test_a_log_follows_a_slow_stage_and_only_names_a_quick_one(capsys):
    now = 0
    log = ProgressLog(lambda: now)
    for stage, step in (("download", 0.001), ("convert", 0.5)):
        for done in range(41):
            log(stage, done, 40)
            now += step
    percents = [f"convert {percent}%" for percent in range(10, 101, 10)]
    assert capsys.readouterr().err.splitlines() == ["download ...", "convert ...", *percents]
