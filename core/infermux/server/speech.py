"""`/v1/audio/speech`"""

from typing import Literal

import attrs
import numpy as np
from fastapi import Response
from pydantic import Field

from infermux.contract.fields import suggest
from infermux.pipelines.speech import Speaker
from infermux.server.bodies import Body
from infermux.server.errors import unsupported
from infermux.server.served import Checkpoint

_MEDIA_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg"}
# Raw samples have no header, so clients assume OpenAI's rate.
_PCM_RATE = 24_000
# Clients must name a voice, and many know only these. A model with one voice has nothing to choose from.
_OPENAI_VOICES = ("alloy", "ash", "ballad", "coral", "echo", "fable", "nova", "onyx", "sage", "shimmer")


class SpeechBody(Body):
    input: str = Field(min_length=1, max_length=4096)
    model: str | None = None
    voice: str = "default"
    response_format: Literal["mp3", "opus", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1, ge=0.25, le=4)
    instructions: Literal[""] = ""
    stream_format: Literal["audio"] = "audio"

    def answer(self, speaker: Speaker, checkpoint: Checkpoint) -> Response:
        voices = ("default", *speaker.speakers)
        if self.voice not in voices and (speaker.speakers or self.voice not in _OPENAI_VOICES):
            raise unsupported("voice", suggest(self.voice[:80], voices))
        name, kind, parts = self.voice if self.voice in speaker.speakers else None, self.response_format, []
        for sentence in speaker.stream(self.input, self.speed, speaker=name):
            checkpoint()
            parts.append(sentence.samples)
        whole = attrs.evolve(sentence, samples=np.concatenate(parts))
        audio = whole.encode(kind, sample_rate=_PCM_RATE if kind == "pcm" else None)
        return Response(audio, media_type=_MEDIA_TYPES.get(kind, f"audio/{kind}"))
