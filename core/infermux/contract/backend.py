"""What a plugin registers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import attrs

from infermux.contract.encoder import Encoder
from infermux.contract.errors import ModelError, UnsupportedFeatureError, reraised_as
from infermux.contract.files import ModelFiles, Store
from infermux.contract.graph import CheckedGraph, Graph
from infermux.contract.model.encoders import EncoderFamily
from infermux.contract.model.family import Family
from infermux.contract.operations import BASIC_OPERATIONS, Operations
from infermux.contract.protocols import Engine, Floats, Progress
from infermux.contract.replies import ReplyFormat
from infermux.contract.results import Message
from infermux.contract.settings import EngineSettings, Request

#: A plugin works if it states this major version, and this minor one or an earlier one.
API_VERSION = (1, 1)
GRAPH_REMEDY = "Use the backend onnxruntime or openvino, on the device cpu."
WeightType = Literal["float32", "float16", "int8", "int4"]


@attrs.frozen(kw_only=True)
class Device:
    """Something that a backend can run on here."""

    #: As the `device` setting spells it: `cpu`, `cuda:1`.
    name: str
    kind: Literal["cpu", "gpu", "npu"]
    description: str = ""
    #: A GPU or NPU whose work the CPU does. It is refused unless `allow_emulation` is set.
    emulated: bool = False
    #: The backend has passed the conformance suite on such a GPU or NPU. If not, its first load checks it.
    proven: bool = False


@attrs.frozen(kw_only=True)
class Catalog:
    """What the installed plugins can do with models."""

    #: By model type. `None` stands for the built-in ones.
    families: Mapping[str, Family] | None = None
    #: Each backend's `operations`, by its name.
    operations: Mapping[str, Collection[str]] = attrs.Factory(dict)
    #: The plugins' and then the built-in ones.
    reply_formats: tuple[ReplyFormat, ...] = ()
    #: The encoders that plugins bring, by model type.
    encoders: Mapping[str, EncoderFamily] = attrs.Factory(dict)
    #: The `reference` backend's `eager_operations`.
    eager_operations: Callable[[Sequence[int]], Operations[Floats]] | None = None


@attrs.frozen(kw_only=True)
class LoadRequest:
    """All that a backend needs to create an engine, and that a pipeline is made from."""

    settings: EngineSettings
    model: ModelFiles
    #: What `auto` and the defaults came to.
    backend: str
    device: Device
    threads: int
    kv_cache_bytes: int
    #: An instance of the backend's `options` class.
    options: Any
    store: Store
    progress: Progress
    #: For the base engine: the config's `[session]` table, and the explanations of `EngineInfo`.
    session_defaults: Mapping[str, Any] = attrs.Factory(dict)
    reason: str = ""
    skipped: tuple[str, ...] = ()
    #: The engine of `draft_model`, already loaded. The engine that is made from this request closes it.
    draft: Engine | None = None
    #: The backend's `load_graph`; `None` if it runs no graphs on this device.
    graph_loader: Callable[["LoadRequest", Path], Graph] | None = None
    catalog: Catalog = attrs.Factory(Catalog)
    #: The backend's `default_weights` on this device.
    default_weights: WeightType = "int8"
    #: The backend's `load_encoder`.
    encoder_loader: Callable[["LoadRequest"], Encoder] | None = None

    @property
    def weights(self) -> WeightType:
        """The type to convert a checkpoint to: the `weights` setting, with `auto` settled."""
        return self.default_weights if self.settings.weights == "auto" else self.settings.weights

    def load_graph(self, path: Path) -> Graph:
        """An ONNX file on this backend and device. Inputs are checked and cast, and errors are typed."""
        where = f"{self.backend} ({self.device.name})"
        if self.graph_loader is None:
            raise UnsupportedFeatureError(f"{where} runs no ONNX graphs. {GRAPH_REMEDY}")
        with reraised_as(ModelError, f"{where} cannot load {path}"):
            return CheckedGraph(self.graph_loader(self, path), f"The graph {path} on {where}")


@attrs.frozen(kw_only=True)
class Prompt:
    """What a runtime that hides its tokens is asked to continue: raw `text`, or `messages`."""

    text: str = ""
    messages: tuple[Message, ...] = ()
    #: In a chat, the start of a reply that was cut short and should go on.
    reply: str = ""
    #: With every default settled: `seed` and `max_new_tokens` are always set when generating.
    request: Request = attrs.Factory(Request)


@attrs.frozen
class NoOptions:
    """The options of a backend that has none."""


class Backend(ABC):
    """A runtime. Its module must import without that runtime."""

    #: The same as the plugin's entry point, where the plugin has one backend.
    name: str
    #: The `(major, minor)` that the plugin was written for, as a literal.
    api_version: tuple[int, int]
    #: What it loads, best first: `safetensors`, `onnx`, `openvino`, `mlc`, or an extension such as `gguf`.
    formats: Sequence[str]
    #: An attrs class that validates the config's `[backends.NAME]` table.
    options: type = NoOptions
    #: The command that installs the runtime.
    install_hint: str = ""
    #: `auto` tries higher priorities first, and never picks `None`.
    priority: int | None = 0
    #: The methods of its `Operations`. A model that needs another is refused before it is downloaded.
    operations: Collection[str] = BASIC_OPERATIONS

    @abstractmethod
    def devices(self) -> Sequence[Device]:
        """What it can run on here, best first. An `ImportError` means that the runtime is missing."""

    @abstractmethod
    def create_engine(self, request: LoadRequest) -> Engine:
        """Load the model. Refuse any setting that cannot be honoured."""

    def load_graph(self, request: LoadRequest, path: Path) -> Graph:
        """A stateless ONNX file on the request's device. With it, the backend runs every other pipeline."""
        raise UnsupportedFeatureError(f"The {self.name} backend runs no ONNX graphs. {GRAPH_REMEDY}")

    def runs_graphs(self, device: Device) -> bool:
        """Whether `load_graph` works on that device."""
        return type(self).load_graph is not Backend.load_graph

    def load_encoder(self, request: LoadRequest) -> Encoder:
        """The request's checkpoint, to embed or rerank with. `read_encoder` describes it."""
        raise UnsupportedFeatureError(f"The {self.name} backend runs no encoders. {GRAPH_REMEDY}")

    def encoder_formats(self, device: Device) -> Sequence[str]:
        """The embedders and rerankers that run on that device, best first.

        `safetensors` go to `load_encoder`, and exports (`onnx`, `openvino`) to `load_graph`.
        """
        has_own = type(self).load_encoder is not Backend.load_encoder
        return ["safetensors"] * has_own + ["onnx"] * self.runs_graphs(device)

    def eager_operations(self, tokens: Sequence[int]) -> Operations[Floats]:
        """Operations on these tokens whose values are arrays. Calibration runs on those of `reference`."""
        raise UnsupportedFeatureError(f"The {self.name} backend computes nothing while a model is built.")

    def measured_speed(self, device: Device) -> float | None:
        """How fast it finished a request on real hardware of that kind, where `onnxruntime` is 1.

        If `priority` leads `auto` to a backend that states one, faster backends are tried first.
        """
        return None

    def default_weights(self, device: Device) -> WeightType:
        """What `weights = "auto"` converts a checkpoint to."""
        return "int8"

    def why_missing(self, device: str) -> str:
        """The cause and the remedy where `devices()` lacks the one of that name."""
        return ""

    def notes(self) -> Sequence[str]:
        """What else `infermux backends` should say, such as whether an optional tool was found."""
        return ()

    def prepare_test_model(self, checkpoint: Path, folder: Path) -> Path:
        """The conformance suite's safetensors `checkpoint` in a format that this loads, made in `folder`."""
        return checkpoint

    def select_files(self, main: str, available: Sequence[str]) -> Sequence[str]:
        """More files of a repository to download with `main`, besides its weights and tokenizer."""
        return ()

    def check_checkpoint(self, name: str, config: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse a safetensors checkpoint by its `config.json`, before its weights are downloaded."""

    def convert(self, request: LoadRequest) -> Path:
        """The store's folder with a checkpoint in the backend's own format."""
        raise UnsupportedFeatureError(f"The {self.name} backend has no format of its own to convert to.")

    def compile_library(self, request: LoadRequest, machine: str) -> Path:
        """The store's file with the native code that runs `convert`'s folder on machines of that kind."""
        raise UnsupportedFeatureError(f"The {self.name} backend needs no compiled library. Only mlc does.")
