"""The chat's commands, and its keyboard on a pseudo-terminal."""

import os
import select
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

import infermux
from infermux.cli.chat.conversation import Conversation
from infermux.loading.config import read_config
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint


@pytest.fixture
def saved(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved(name, model=checkpoint):
        with infermux.load(model, backend="reference") as engine:
            return engine.restore_session(name).messages

    return saved


@pytest.fixture
def chat(checkpoint, saved):
    config = read_config(None, {"model": checkpoint, "backend": "reference"})
    with closing(Conversation(config, {"max_new_tokens": 3}, stats=False)) as conversation:
        yield lambda *lines: [conversation.take(line) for line in lines]


def asked(messages):
    return [message.text for message in messages if message.role != "assistant"]


def test_commands_never_reach_the_model(chat, saved, capsys):
    chat("/help", "//help", "/etc/hosts?")
    assert "/save FILE" in capsys.readouterr().err
    for line, message in [
        ("/sytem b", "Did you mean '/system'"),
        ("/save", "/save FILE"),
        ("/exit b", "/exit"),
    ]:
        with pytest.raises(infermux.InputError, match=message):
            chat(line)
    chat("/save a")
    assert asked(saved("a")) == ["/help", "/etc/hosts?"]


def test_system_save_and_load(chat, saved):
    chat("one", "/system Be brief", "/save 'my chat'", "/reset", "two", "/save b")
    chat(r"/load my\ chat", "/system -", "three", "/save c")
    assert [asked(saved(name)) for name in ("my chat", "b", "c")] == [
        ["Be brief", "one"],
        ["Be brief", "two"],
        ["one", "three"],
    ]


def test_another_model_takes_the_chat_over_and_sees_a_picture(chat, saved, tmp_path):
    Image.fromarray(noise_picture(0)).save("a.png")
    model = write_vision_checkpoint(tmp_path / "vision")
    chat("one")
    for line in ("/image a.png", "/model ./nowhere", "/load nowhere"):
        with pytest.raises(infermux.InfermuxError):
            chat(line)
    chat(f"/model {model}", "/image a.png", "two", "three", "/save a")
    messages = saved("a", model)
    assert asked(messages) == ["one", "two", "three"]
    assert [len(message.pictures) for message in messages[::2]] == [0, 1, 0]


@pytest.mark.skipif(sys.platform == "win32", reason="It has no pseudo-terminals.")
def test_pasting_editing_and_history(checkpoint, saved, tmp_path):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "infermux", "chat", "-m", checkpoint, "-b", "reference"]
    env = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    paste = b"a:\r  b\r/help"
    typed = [
        b"\x1b[200~%s\x1b[201~" % paste,
        paste,
        b"ello\x01H",
        b"c\x1b\rd",
        b"\x1b[A!",
        b"/save a",
        b"/exit",
    ]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen([*command, "--max-new-tokens", "2"], env=env, **streams) as process:
        try:
            for keys in typed:
                shown = b""
                while b"> " not in shown.partition(b"\x1b[?2004h")[2]:  # It asks for marked pastes.
                    assert select.select([ours], [], [], 120)[0], shown
                    shown += os.read(ours, 4096)
                os.write(ours, keys + b"\r")
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert asked(saved("a")) == ["a:\n  b\n/help"] * 2 + ["Hello", "c\nd", "c\nd!"]
    if sys.platform == "linux":
        assert "Hello" in Path("infermux/chat-history").read_text()
