"""What the registry sees."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from infermux.plugin import (
    ALL_OPERATIONS,
    Backend,
    Device,
    Encoder,
    Engine,
    Graph,
    LoadRequest,
    require_convertible,
)


class ReferenceBackend(Backend):
    name = "reference"
    api_version = (1, 1)
    operations = ALL_OPERATIONS
    formats = ("safetensors", "gguf")
    priority = None

    def devices(self) -> list[Device]:
        return [Device(name="cpu", kind="cpu", description="NumPy")]

    def check_checkpoint(self, name: str, config: Mapping[str, Any]) -> None:
        require_convertible(name, config, "Export it for another backend.")

    def eager_operations(self, tokens: Sequence[int]) -> Any:
        from infermux_reference.eager import EagerOperations

        return EagerOperations(tokens)

    def create_engine(self, request: LoadRequest) -> Engine:
        from infermux_reference.engine import ReferenceEngine

        return ReferenceEngine(request)

    def load_graph(self, request: LoadRequest, path: Path) -> Graph:
        from infermux_reference.graph import ReferenceGraph

        return ReferenceGraph(path, request.threads)

    def load_encoder(self, request: LoadRequest) -> Encoder:
        from infermux_reference.encoder import ReferenceEncoder

        return ReferenceEncoder(request)
