import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from infermux.cli import app, run
from infermux.cli.terminal import open_engine


@pytest.fixture
def tiny(checkpoint):
    return ["-m", checkpoint, "-b", "reference"]


def test_importing_and_help_load_no_runtime():
    for arguments in (["-c", "import infermux, infermux.plugin"], ["-m", "infermux", "--help"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True, check=True
        )
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
        assert "infermux" in imported
        assert not imported & {"onnx", "onnxruntime", "openvino", "tvm", "torch"}


def test_run_streams_the_reply_alone_to_standard_output(cli, tiny):
    done = cli("run", "--raw", "[stop inside]", "--stop", "x", "--stop", "END!", "--stats", *tiny)
    assert done.stdout == "a \n"
    assert "reference on cpu" in done.stderr


def test_run_as_json(cli, tiny):
    flags = [
        "--json",
        "--seed",
        "3",
        "--temperature",
        "1",
        "--max-new-tokens",
        "4",
        "--logit-bias",
        '{"7": 99}',
    ]
    result = json.loads(cli("run", "Hello", "--system", "b", *flags, *tiny).stdout)
    assert result["token_ids"] == [7] * 4
    assert [result[key] for key in ("finish_reason", "backend", "device", "seed")] == [
        "length",
        "reference",
        "cpu",
        3,
    ]
    assert result["metrics"]["num_generated_tokens"] == len(result["text"]) == 4


@pytest.mark.parametrize(
    "env", [{"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}, {"PYTHONIOENCODING": "cp1252"}]
)
def test_text_is_utf8_whatever_the_locale(cli, tiny, env):
    def result(*arguments, **options):
        printed = json.loads(
            cli("run", *arguments, "--json", "--max-new-tokens", "8", *tiny, **options).stdout
        )
        return printed["metrics"]["num_input_tokens"], printed["token_ids"]

    text = "“hi” 🙂"
    expected = result(text)
    assert result("-", stdin=text.encode(), env=env) == result(text, env=env) == expected
    assert result("-", stdin=f"\ufeff{text}\r\n".encode(), env=env) == expected
    assert cli("run", "--raw", "[unicode]", *tiny, env=env).stdout == "很🙂\n"


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["b", "--top-p", "7"], b"", "top_p"),
        (["b", "--device", "cuda"], b"", "no device 'cuda'"),
        (["b", "--weights", "int4"], b"", "only float32"),
        (["b", "--num-responses", "2"], b"", "--json"),
        (["b", "--config", "absent.toml"], b"", "absent.toml"),
        (["b", "-m", "./absent"], b"", "neither a file"),
        (["b" * 600], b"", "limit is 512"),
        (["-"], b"", "empty"),
        (["-"], "café".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_mistake_gets_one_message(cli, tiny, arguments, stdin, words):
    done = cli("run", *tiny, *arguments, stdin=stdin, fails=True)
    assert done.stdout == ""
    assert words in done.stderr.splitlines()[-1]


def test_chat_outlasts_its_window_and_an_oversized_message(cli, tiny):
    lines = ["Hello world"] * 8 + ["b" * 99, "/reset", "Hello world", "/exit", "unread"]
    done = cli(
        "chat", *tiny, "--max-num-tokens", "80", "--max-new-tokens", "6", stdin="\n".join(lines).encode()
    )
    replies = done.stdout.splitlines()
    assert len(replies) == 9
    assert replies[0] == replies[-1] != replies[1]
    assert "limit is 80" in done.stderr


def test_ctrl_c_in_a_chat_cancels_only_the_reply(tmp_path):
    from infermux_conformance.checkpoint import write_checkpoint

    endless = write_checkpoint(tmp_path, max_position_embeddings=100_000)
    command = [sys.executable, "-m", "infermux", "chat", "-m", endless, "-b", "reference"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, **pipes) as chat:
        signal.signal(signal.SIGINT, previous)
        for _ in range(2):
            chat.stdin.write(b"Hello world\n")
            chat.stdin.flush()
            assert chat.stdout.read(20)
            os.kill(chat.pid, signal.SIGINT)
            chat.stdout.readline()
        _, errors = chat.communicate(timeout=60)
    assert (chat.returncode, errors.count(b"(cancelled)")) == (0, 2)


@pytest.mark.parametrize("source", ["raise RuntimeError('no driver')", "import sys; sys.exit('no driver')"])
def test_backends_shows_a_broken_plugin_and_the_choice(cli, checkpoint, tmp_path, source):
    (tmp_path / "faulty.py").write_text(source)
    (tmp_path / "faulty-1.dist-info").mkdir()
    (tmp_path / "faulty-1.dist-info/METADATA").write_text("Name: faulty\nVersion: 1\n")
    (tmp_path / "faulty-1.dist-info/entry_points.txt").write_text("[infermux]\nfaulty = faulty\n")
    (tmp_path / "infermux.toml").write_text("[[targets]]\nbackend = 'faulty'\n[[targets]]\ndevice = 'cpu'\n")
    env = {"PYTHONPATH": tmp_path, "INFERMUX_MODEL": checkpoint}
    result = json.loads(cli("backends", "--json", env=env).stdout)
    states = {backend["name"]: backend["state"] for backend in result["backends"]}
    assert states.items() >= {"faulty": "broken", "onnxruntime": "ready", "reference": "ready"}.items()
    assert result["selected"]["backend"] in ("mlc", "onnxruntime")  # Whichever is faster on this CPU.
    assert "no driver" in result["selected"]["skipped"][0]
    assert "faulty: broken" in cli("backends", env=env).stdout
    assert cli("run", "--raw", "[other end]", env=env).stdout == "bye\n"


def test_backends_shows_added_families_and_unknown_hooks(cli, checkpoint, tmp_path):
    (tmp_path / "more.py").write_text(
        "from infermux.plugin import Family, hookimpl\n"
        "@hookimpl\ndef infermux_families(): return [Family(model_types=('novel',), build=print)]\n"
        "@hookimpl\ndef infermux_famlies(): pass\n"
    )
    (tmp_path / "more-1.dist-info").mkdir()
    (tmp_path / "more-1.dist-info/METADATA").write_text("Name: more\nVersion: 1\n")
    (tmp_path / "more-1.dist-info/entry_points.txt").write_text("[infermux]\nmore = more\n")
    env = {"INFERMUX_MODEL": checkpoint}  # The working folder is on the path.
    result, text = json.loads(cli("backends", "--json", env=env).stdout), cli("backends", env=env).stdout
    (notice,) = result["notices"]
    assert result["added_families"]["novel"] == "more" and "infermux_famlies" in notice
    assert notice in text and "'more' adds the model type novel" in text


def test_the_load_time_counts_the_whole_wait(tiny, monkeypatch):
    now = 0

    def slowly(config):
        nonlocal now
        now += 60
        return open_engine(config)

    monkeypatch.setattr(run, "open_engine", slowly)
    monkeypatch.setattr(run, "time", SimpleNamespace(perf_counter=lambda: now))
    done = CliRunner().invoke(app, ["run", *map(str, tiny), "--stats", "--max-new-tokens", "1"], input="b")
    assert "loaded in 60000 ms" in done.stderr


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_convert_ship_and_clear(cli, checkpoint, tmp_path, backend):
    env = {"INFERMUX_CACHE_DIR": tmp_path / "cache"}
    convert = ["convert", "-m", checkpoint, "-b", backend, "--weights", "int4", "--output", "shipped"]
    assert "convert" in cli(*convert, env=env).stderr
    assert "already holds" in cli(*convert, env=env, fails=True).stderr
    (entry,) = json.loads(cli("cache", "list", "--json", env=env).stdout)["entries"]
    assert (entry["backend"], entry["weights"]) == (backend, "int4")
    cli("cache", "clear", env=env)
    result = json.loads(cli("run", "--raw", "[thai]", "-m", "shipped", "--json", env=env).stdout)
    assert (result["backend"], result["text"]) == (backend, "สวัสดี")
    assert "holds int4" in cli("run", "b", "-m", "shipped", "--weights", "int8", fails=True).stderr
    assert cli("cache", env=env).stdout == ""
    stamp = tmp_path / "shipped/infermux.json"
    assert json.loads(stamp.read_text()) == {"version": 1}
    stamp.write_text('{"version": 2}')
    assert "Upgrade infermux" in cli("run", "b", "-m", "shipped", fails=True).stderr
