"""All that the author of a plugin needs. The built-in backends import nothing else."""

from typing import TYPE_CHECKING

from infermux.contract.all_operations import ALL_OPERATIONS, AllOperations
from infermux.contract.backend import Backend, Device, LoadRequest, Prompt
from infermux.contract.decoder import Adapter, Cache, CacheSpec, Decoder, DecoderInfo, Embeddings, Step
from infermux.contract.encoder import (
    ENCODER_OPERATIONS,
    SELF_ATTENTION_FIELDS,
    Encoder,
    EncoderArchitecture,
    EncoderOperations,
    SelfAttention,
    TextBatch,
)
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
from infermux.contract.experts import ClampedGate, Experts
from infermux.contract.fields import setting
from infermux.contract.files import ModelFiles, Store
from infermux.contract.generation import GenerationRules
from infermux.contract.graph import Graph, Port
from infermux.contract.hooks import hookimpl
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.encoders import EncoderFamily, EncoderModel, EncoderNetwork
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Rope, Value
from infermux.contract.model.network import Network
from infermux.contract.operations import (
    BASIC_OPERATIONS,
    DENSE_OPERATIONS,
    Activation,
    Architecture,
    Attention,
    BlockFormat,
    Blocks,
    Function,
    LayerNorm,
    Linear,
    Matrix,
    MoreOperations,
    Norm,
    Operations,
    StoredBlocks,
    require_handled,
)
from infermux.contract.protocols import Engine, Floats, Progress, Session, Tokenizer
from infermux.contract.recurrence import Convolution, Decay, DeltaRule, SelectiveScan
from infermux.contract.replies import (
    CallFormat,
    CustomArguments,
    JsonArguments,
    LiteralArguments,
    ReplyFormat,
    TaggedArguments,
)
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
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.engine.decoder_engine import DecoderEngine
from infermux.engine.engine import BaseEngine, Runtime
from infermux.engine.session import BaseSession
from infermux.models.conversion import (
    choose_kv_cache_type,
    convert_checkpoint,
    read_architecture,
    require_activations,
    require_convertible,
    require_weights,
)
from infermux.models.encoders.conversion import convert_encoder, read_encoder
from infermux.models.error_feedback import ErrorFeedback
from infermux.models.export_advice import export_advice
from infermux.models.families.blocks import AttentionWidths, read_widths, read_windows
from infermux.models.gguf.summary import gguf_weights
from infermux.models.quantize import Quantized, pack_nibbles, quantize_int4, quantize_int8, to_float16
from infermux.models.rope import read_layer_rope, read_rope
from infermux.models.source_digest import source_digest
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
    "ALL_OPERATIONS",
    "BASIC_OPERATIONS",
    "DENSE_OPERATIONS",
    "ENCODER_OPERATIONS",
    "SELF_ATTENTION_FIELDS",
    "Activation",
    "Adapter",
    "AllOperations",
    "Architecture",
    "Attention",
    "AttentionWidths",
    "Backend",
    "BackendUnavailableError",
    "BaseEngine",
    "BaseSession",
    "BlockFormat",
    "Blocks",
    "Cache",
    "CacheFullError",
    "CacheSpec",
    "CallFormat",
    "CancelledError",
    "Candidate",
    "Chunk",
    "ClampedGate",
    "ClosedError",
    "ConfigError",
    "ContextOverflowError",
    "Convolution",
    "CustomArguments",
    "Decay",
    "Decoder",
    "DecoderEngine",
    "DecoderInfo",
    "DeltaRule",
    "Device",
    "DeviceUnavailableError",
    "Embeddings",
    "Encoder",
    "EncoderArchitecture",
    "EncoderFamily",
    "EncoderModel",
    "EncoderNetwork",
    "EncoderOperations",
    "Engine",
    "EngineInfo",
    "EngineSettings",
    "ErrorFeedback",
    "Experts",
    "Family",
    "Feature",
    "Floats",
    "Function",
    "GenerationRules",
    "Graph",
    "GraphWriter",
    "InferenceError",
    "InfermuxError",
    "InputError",
    "JsonArguments",
    "LanguageModel",
    "LayerNorm",
    "Linear",
    "LiteralArguments",
    "LoadRequest",
    "Matrix",
    "Message",
    "ModelAccessError",
    "ModelConfig",
    "ModelError",
    "ModelFiles",
    "MoreOperations",
    "Network",
    "Norm",
    "Operations",
    "Port",
    "Progress",
    "Prompt",
    "Quantized",
    "ReplyFormat",
    "Request",
    "Response",
    "Rope",
    "Runtime",
    "SelectiveScan",
    "SelfAttention",
    "Session",
    "SessionBusyError",
    "SessionFileError",
    "SessionOptions",
    "Step",
    "Store",
    "StoredBlocks",
    "TaggedArguments",
    "TextAssets",
    "TextBatch",
    "TokenLogprob",
    "Tokenizer",
    "ToolCall",
    "UnsupportedFeatureError",
    "Value",
    "choose_kv_cache_type",
    "convert_checkpoint",
    "convert_encoder",
    "export_advice",
    "gguf_weights",
    "hadamard",
    "hookimpl",
    "pack_nibbles",
    "quantize_int4",
    "quantize_int8",
    "read_architecture",
    "read_encoder",
    "read_layer_rope",
    "read_rope",
    "read_text_assets",
    "read_widths",
    "read_windows",
    "require_activations",
    "require_convertible",
    "require_handled",
    "require_weights",
    "setting",
    "source_digest",
    "spread_weights",
    "to_float16",
]
