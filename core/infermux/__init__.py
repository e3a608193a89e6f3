"""Run generative models locally through one API on any inference runtime.

This module and `infermux.plugin` are the public ones; the rest may change in any release.
"""

from typing import TYPE_CHECKING

from infermux.contract.errors import (
    BackendUnavailableError,
    CacheFullError,
    CancelledError,
    ClosedError,
    ConfigError,
    ContextOverflowError,
    DeviceUnavailableError,
    InferenceError,
    InfermuxError,
    InputError,
    ModelAccessError,
    ModelError,
    SessionBusyError,
    SessionFileError,
    UnsupportedFeatureError,
)
from infermux.contract.metrics import (
    GenerationMetrics,
    MeanStd,
    PerfMetrics,
    RawMetrics,
    SummaryStats,
    VLMPerfMetrics,
)
from infermux.contract.protocols import Engine, Session, Streamer, Tokenizer
from infermux.contract.results import (
    Candidate,
    Chunk,
    EngineInfo,
    Feature,
    Message,
    Response,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
)
from infermux.contract.vision import Picture
from infermux.loading.load import load
from infermux.loading.pipelines import (
    load_embedder,
    load_painter,
    load_reranker,
    load_speaker,
    load_transcriber,
)
from infermux.text.streamer import TextStreamer

if TYPE_CHECKING:
    from infermux.pipelines.diffusion import ImageGenerationPerfMetrics, Painter, Painting
    from infermux.pipelines.embedding import Embedder, EmbeddingPerfMetrics, Embeddings, Ranking, Reranker
    from infermux.pipelines.speech import Speaker, Speech, Text2SpeechPerfMetrics
    from infermux.pipelines.whisper import (
        Segment,
        Transcriber,
        Transcript,
        WhisperPerfMetrics,
        WhisperTextStreamer,
        Word,
    )
else:

    def __getattr__(name: str) -> object:
        """A program that only chats need not wait for the other pipelines' imports."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from infermux.pipelines import diffusion, embedding, speech, whisper

        return next(
            getattr(part, name) for part in (diffusion, embedding, speech, whisper) if name in part.__all__
        )

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BackendUnavailableError",
    "CacheFullError",
    "CancelledError",
    "Candidate",
    "Chunk",
    "ClosedError",
    "ConfigError",
    "ContextOverflowError",
    "DeviceUnavailableError",
    "Embedder",
    "EmbeddingPerfMetrics",
    "Embeddings",
    "Engine",
    "EngineInfo",
    "Feature",
    "GenerationMetrics",
    "ImageGenerationPerfMetrics",
    "InferenceError",
    "InfermuxError",
    "InputError",
    "MeanStd",
    "Message",
    "ModelAccessError",
    "ModelError",
    "Painter",
    "Painting",
    "PerfMetrics",
    "Picture",
    "Ranking",
    "RawMetrics",
    "Reranker",
    "Response",
    "Segment",
    "Session",
    "SessionBusyError",
    "SessionFileError",
    "Speaker",
    "Speech",
    "Streamer",
    "SummaryStats",
    "Text2SpeechPerfMetrics",
    "TextStreamer",
    "TokenLogprob",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "Transcriber",
    "Transcript",
    "UnsupportedFeatureError",
    "VLMPerfMetrics",
    "WhisperPerfMetrics",
    "WhisperTextStreamer",
    "Word",
    "load",
    "load_embedder",
    "load_painter",
    "load_reranker",
    "load_speaker",
    "load_transcriber",
]
