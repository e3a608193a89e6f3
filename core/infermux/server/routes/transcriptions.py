"""`/v1/audio/transcriptions`"""

from collections.abc import Callable
from typing import Any, Literal

import attrs
from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile

from infermux.contract.protocols import Streamer
from infermux.pipelines.whisper import Transcriber, Transcript, WhisperTextStreamer
from infermux.server.bodies import Body, validate
from infermux.server.errors import ApiError, unsupported
from infermux.server.events import Json, event, event_stream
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
    temperature: float = Field(0, ge=0, le=1)
    prompt: str = ""
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"

    async def answer(self, transcriber: InTurns) -> Response:
        if self.stream:
            return event_stream(await transcriber.stream(self._tell))
        return await transcriber.run(self._respond)

    def _transcribe(self, transcriber: Transcriber, streamer: Streamer) -> Transcript:
        return transcriber.transcribe(
            self.file,
            language=self.language or None,
            word_timestamps="word" in self.timestamp_granularities,
            streamer=streamer,
            prompt=self.prompt,
            temperature=self.temperature,
        )

    def _tell(self, transcriber: Transcriber, emit: Callable[[str | None], None]) -> None:
        def on_text(text: str) -> None:
            emit(event({"type": "transcript.text.delta", "delta": text}) if text else None)

        streamer = WhisperTextStreamer(transcriber.tokenizer, skip_prompt=True, callback_function=on_text)
        emit(event({"type": "transcript.text.done", "text": self._transcribe(transcriber, streamer).text}))

    def _respond(self, transcriber: Transcriber, checkpoint: Checkpoint) -> Response:
        result = self._transcribe(transcriber, _Watcher(put=checkpoint, end=checkpoint))
        match self.response_format:
            case "text":
                return PlainTextResponse(f"{result.text}\n")
            case "srt":
                return PlainTextResponse(result.to_srt())
            case "vtt":
                return PlainTextResponse(result.to_vtt())
        reply = {"text": result.text, "usage": {"type": "duration", "seconds": result.duration}}
        details = self._details(result) if self.response_format == "verbose_json" else {}
        return JSONResponse(reply | details)

    def _details(self, result: Transcript) -> Json:
        names = ("seek", "start", "end", "text", "avg_logprob", "compression_ratio", "no_speech_prob")
        segments = [
            {"id": id, "tokens": segment.token_ids, "temperature": self.temperature}
            | {name: getattr(segment, name) for name in names}
            for id, segment in enumerate(result.segments)
        ]
        details: Json = {"task": "transcribe", "language": result.language or "", "duration": result.duration}
        if "word" in self.timestamp_granularities:
            details["words"] = [
                {"word": w.text.strip(), "start": w.start, "end": w.end} for w in result.words
            ]
        return details | {"segments": segments}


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
    if body.stream and body.response_format not in ("json", "text"):
        raise unsupported("stream", "It needs the 'response_format' json or text.")
    return body
