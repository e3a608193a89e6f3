"""`/v1/audio/transcriptions`"""

from typing import Any, Literal

import attrs
from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile

from infermux.pipelines.whisper import Transcriber
from infermux.server.bodies import Body, validate
from infermux.server.errors import ApiError
from infermux.server.pipelines import Checkpoint, InTurns


@attrs.frozen
class _Watcher:
    """A streamer through which a transcription learns that it is no longer wanted."""

    put: Checkpoint
    end: Checkpoint


class TranscriptionBody(Body):
    model_config = ConfigDict(strict=False)  # A form has only text.

    file: bytes = Field(strict=True)
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field([])
    temperature: float = Field(0, ge=0, le=0)
    prompt: Literal[""] = ""
    stream: Literal["false", "False"] = "false"
    chunking_strategy: Literal["auto"] = "auto"

    async def answer(self, transcriber: InTurns) -> Response:
        return await transcriber.run(self._transcribe)

    def _transcribe(self, transcriber: Transcriber, checkpoint: Checkpoint) -> Response:
        wants_words = "word" in self.timestamp_granularities
        result = transcriber.transcribe(
            self.file,
            language=self.language or None,
            word_timestamps=wants_words,
            streamer=_Watcher(put=checkpoint, end=checkpoint),
        )
        match self.response_format:
            case "text":
                return PlainTextResponse(f"{result.text}\n")
            case "srt":
                return PlainTextResponse(result.to_srt())
            case "vtt":
                return PlainTextResponse(result.to_vtt())
        reply: dict[str, Any] = {
            "text": result.text,
            "usage": {"type": "duration", "seconds": result.duration},
        }
        if self.response_format == "verbose_json":
            reply |= {"task": "transcribe", "language": result.language, "duration": result.duration}
            reply["segments"] = [
                {"id": id, "start": part.start, "end": part.end, "text": part.text, "tokens": part.token_ids}
                for id, part in enumerate(result.segments)
            ]
            if wants_words:
                reply["words"] = [
                    {"word": w.text.strip(), "start": w.start, "end": w.end} for w in result.words
                ]
        return JSONResponse(reply)


async def read_form(request: Request) -> TranscriptionBody:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "Send the recording as the 'file' of a multipart/form-data body.", param="file")
    given: dict[str, Any] = {}
    async with request.form(max_files=1, max_fields=64) as form:
        for name, value in form.multi_items():
            if name.endswith("[]") or name == "timestamp_granularities":
                given[name.removesuffix("[]")] = form.getlist(name)
            else:
                given[name] = await value.read() if isinstance(value, UploadFile) else value
    body = validate(TranscriptionBody, given)
    if "word" in body.timestamp_granularities and body.response_format != "verbose_json":
        message = "'timestamp_granularities' needs the 'response_format' verbose_json."
        raise ApiError(400, message, param="timestamp_granularities")
    return body
