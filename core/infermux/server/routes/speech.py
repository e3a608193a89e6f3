"""`/v1/audio/speech`"""

import base64
import io
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Literal

import attrs
import numpy as np
from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from infermux.contract.fields import suggest
from infermux.media import require_library
from infermux.pipelines.speech import Speaker, Speech
from infermux.server.bodies import Body
from infermux.server.errors import unsupported
from infermux.server.events import UNBUFFERED, event, event_stream
from infermux.server.pipelines import InTurns

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}
# Raw samples have no header, so clients assume OpenAI's rate. MP3 and Opus have it too.
_RATE = 24_000
#: libsndfile's arguments. Without a header that gives its length, an MP3 needs a constant bit rate.
_CODECS: dict[str, dict[str, object]] = {
    "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.6},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "pcm": {"format": "RAW", "subtype": "PCM_16", "endian": "LITTLE"},
}
# Clients must name a voice, and many know only these. A model with one voice has nothing to choose from.
_OPENAI_VOICES = ("alloy", "ash", "ballad", "coral", "echo", "fable", "nova", "onyx", "sage", "shimmer")


class SpeechBody(Body):
    input: str = Field(min_length=1, max_length=4096)
    model: str | None = None
    voice: str = "default"
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    instructions: Literal[""] = ""
    stream_format: Literal["audio", "sse"] = "audio"

    async def answer(self, speaker: InTurns) -> Response:
        pieces, kind = await speaker.stream(self._speak), self.response_format
        if self.stream_format == "sse":
            return event_stream(_events(pieces))
        return StreamingResponse(
            pieces, headers=UNBUFFERED, media_type=_MEDIA_TYPES.get(kind, f"audio/{kind}")
        )

    def _speak(self, speaker: Speaker, emit: Callable[[bytes | None], None]) -> None:
        voices = ("default", *speaker.speakers)
        if self.voice not in voices and (speaker.speakers or self.voice not in _OPENAI_VOICES):
            raise unsupported("voice", suggest(self.voice[:80], voices))
        name = self.voice if self.voice in speaker.speakers else None
        encode = _by_sentence if self.response_format in _CODECS else _whole
        for piece in encode(speaker.stream(self.input, self.speed, speaker=name), self.response_format):
            emit(piece or None)


def _by_sentence(sentences: Iterator[Speech], kind: str) -> Iterator[bytes]:
    """One encoder takes them all, so that they make one file."""
    file, sent = io.BytesIO(), 0
    with require_library("soundfile").SoundFile(file, "w", _RATE, 1, **_CODECS[kind]) as sound:
        for sentence in sentences:
            sound.write(np.frombuffer(sentence.encode("pcm", sample_rate=_RATE), "<i2"))
            yield (piece := file.getvalue()[sent:])
            sent += len(piece)
    yield file.getvalue()[sent:]


def _whole(sentences: Iterator[Speech], kind: str) -> Iterator[bytes]:
    """For a file that begins with its length."""
    parts = []
    for sentence in sentences:
        parts.append(sentence.samples)
        yield b""
    yield attrs.evolve(sentence, samples=np.concatenate(parts)).encode(kind)


async def _events(pieces: AsyncIterator[bytes]) -> AsyncIterator[str]:
    async for piece in pieces:
        yield event({"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode()})
    yield event({"type": "speech.audio.done"})
