"""All that the author of a backend needs. The built-in plugins import nothing else."""

from typing import TYPE_CHECKING

from infermux.contract.backend import Backend, Device, LoadRequest, Prompt
from infermux.contract.decoder import Adapter, Cache, CacheSpec, Decoder, DecoderInfo, Embeddings, Step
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
from infermux.contract.fields import setting
from infermux.contract.files import ModelFiles, Store
from infermux.contract.graph import Graph, Port
from infermux.contract.hooks import hookimpl
from infermux.contract.operations import (
    Activation,
    Architecture,
    Attention,
    Linear,
    Matrix,
    Norm,
    Operations,
    require_handled,
)
from infermux.contract.protocols import Engine, Floats, Session, Tokenizer
from infermux.contract.results import (
    Candidate,
    Chunk,
    EngineInfo,
    Feature,
    Message,
    Response,
    TokenLogprob,
    ToolCall,
)
from infermux.contract.settings import EngineSettings
from infermux.engine.decoder_engine import DecoderEngine
from infermux.engine.engine import BaseEngine, Runtime
from infermux.engine.session import BaseSession
from infermux.models.conversion import (
    convert_checkpoint,
    read_architecture,
    require_activations,
    require_convertible,
    require_weights,
)
from infermux.models.quantize import Quantized, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux.models.spreading import hadamard, spread_weights
from infermux.text.assets import TextAssets, read_text_assets

if TYPE_CHECKING:
    from infermux.models.onnx_builder import GraphWriter
else:

    def __getattr__(name: str) -> object:
        if name != "GraphWriter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from infermux.models.onnx_builder import GraphWriter  # onnx-ir is slow to import.

        return GraphWriter


__all__ = [
    "Activation",
    "Adapter",
    "Architecture",
    "Attention",
    "Backend",
    "BackendUnavailableError",
    "BaseEngine",
    "BaseSession",
    "Cache",
    "CacheFullError",
    "CacheSpec",
    "CancelledError",
    "Candidate",
    "Chunk",
    "ClosedError",
    "ConfigError",
    "ContextOverflowError",
    "Decoder",
    "DecoderEngine",
    "DecoderInfo",
    "Device",
    "DeviceUnavailableError",
    "Embeddings",
    "Engine",
    "EngineInfo",
    "EngineSettings",
    "Feature",
    "Floats",
    "Graph",
    "GraphWriter",
    "InferenceError",
    "InfermuxError",
    "InputError",
    "Linear",
    "LoadRequest",
    "Matrix",
    "Message",
    "ModelAccessError",
    "ModelError",
    "ModelFiles",
    "Norm",
    "Operations",
    "Port",
    "Prompt",
    "Quantized",
    "Response",
    "Runtime",
    "Session",
    "SessionBusyError",
    "SessionFileError",
    "Step",
    "Store",
    "TextAssets",
    "TokenLogprob",
    "Tokenizer",
    "ToolCall",
    "UnsupportedFeatureError",
    "convert_checkpoint",
    "hadamard",
    "hookimpl",
    "pack_nibbles",
    "quantize_int4",
    "quantize_int8",
    "read_architecture",
    "read_text_assets",
    "require_activations",
    "require_convertible",
    "require_handled",
    "require_weights",
    "setting",
    "spread_weights",
    "to_float16",
]
