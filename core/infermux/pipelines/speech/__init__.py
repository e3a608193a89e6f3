"""Speech from Piper voices."""

from infermux.pipelines.speech.metrics import Text2SpeechPerfMetrics
from infermux.pipelines.speech.speaker import Speaker
from infermux.pipelines.speech.speech import Speech

__all__ = ["Speaker", "Speech", "Text2SpeechPerfMetrics"]
