"""Fixtures for all of the repository's own tests."""

import json
import os
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from infermux_conformance.checkpoint import write_checkpoint


def pytest_addoption(parser):
    parser.addoption("--operations", type=int, default=480, help="random operations in test_contention.py")
    parser.addoption("--every-family", action="store_true", help="on the released mlc, in tests/released")
    parser.addoption("--all-embedders", action="store_true", help="more models in test_trained_embedders.py")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def sentencepiece_checkpoint(tmp_path_factory):
    """With a tokenizer in Llama 2's style, which adds a begin token, and a template that writes one too."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁Helowrdb"]
    merges = [
        (word[:length], word[length]) for word in ("▁Hello", "▁world") for length in range(1, len(word))
    ]
    vocabulary = {name: index for index, name in enumerate(names + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    folder = write_checkpoint(tmp_path_factory.mktemp("sentencepiece"))
    tokenizer.save(str(folder / "tokenizer.json"))
    turn = "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}"
    template = "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}"
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("INFERMUX_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("INFERMUX_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cli(tmp_path):
    """Runs the command in a process of its own. Unless it is meant to fail, it must succeed."""

    def run(*arguments, stdin=b"", env=None, fails=False):
        done = subprocess.run(
            [sys.executable, "-m", "infermux", *map(os.fspath, arguments)],
            input=stdin,
            capture_output=True,
            cwd=tmp_path,
            env=os.environ | {name: str(value) for name, value in (env or {}).items()},
            timeout=600,
            check=False,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
