import numpy as np
import pytest

import infermux
from infermux_conformance.whisper_checkpoint import write_whisper_checkpoint


@pytest.fixture(scope="session")
def whisper(tmp_path_factory):
    return write_whisper_checkpoint(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="session")
def transcriber(whisper):
    with infermux.load_transcriber(whisper, backend="onnxruntime", threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def sound():
    """Makes that many seconds of a warbling tone."""

    def make(seconds, rate=16_000):
        time = np.arange(round(seconds * rate)) / rate
        return (0.3 * np.sin(2 * np.pi * 440 * time + 30 * np.sin(5 * time))).astype(np.float32)

    return make
