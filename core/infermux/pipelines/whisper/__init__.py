"""Speech to text with Whisper, from its safetensors checkpoint."""

from infermux.pipelines.whisper.metrics import WhisperPerfMetrics
from infermux.pipelines.whisper.streamer import WhisperTextStreamer
from infermux.pipelines.whisper.transcriber import Transcriber
from infermux.pipelines.whisper.transcript import Segment, Transcript, Word

__all__ = [
    "Segment",
    "Transcriber",
    "Transcript",
    "WhisperPerfMetrics",
    "WhisperTextStreamer",
    "Word",
]
