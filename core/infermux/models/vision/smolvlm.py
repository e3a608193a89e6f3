"""SmolVLM's vision: a picture becomes a grid of tiles and an overview, and each of those a run of tokens."""

from collections.abc import Iterator
from pathlib import Path

import attrs

from infermux.contract.backend import GRAPH_REMEDY, LoadRequest
from infermux.contract.errors import ModelError, UnsupportedFeatureError, reraised_as
from infermux.contract.files import ModelFiles
from infermux.contract.graph import Graph
from infermux.contract.protocols import Floats
from infermux.contract.vision import Picture, Vision
from infermux.models.checkpoint import Checkpoint
from infermux.models.describing import families_of
from infermux.models.layout import CHECKPOINT
from infermux.models.source_digest import source_digest
from infermux.models.store import key_of
from infermux.models.vision.config import EncoderConfig
from infermux.models.vision.tiling import Tiling

#: Where `infermux convert --output` puts the encoder, beside the text model.
SHIPPED_FOLDER = "vision"
_FILE = "encoder.onnx"
_FENCE = "<fake_token_around_image>"


def open_vision(request: LoadRequest) -> Vision | None:
    """The model's vision on the request's backend and device, or `None` if it does not see."""
    if _is_smolvlm_checkpoint(request) or (_shipped(request.model) / _FILE).is_file():
        return _SmolVLMVision(request)
    return None


def convert_vision(request: LoadRequest) -> Path | None:
    """The store's folder with a checkpoint's vision encoder, if it has one. Every backend shares it."""
    model = request.model
    if not _is_smolvlm_checkpoint(request):
        return None

    def build(folder: Path) -> None:
        from infermux.models.vision.encoder import write_encoder  # onnx-ir is slow to import.

        checkpoint = Checkpoint(model.path, lambda done, total: request.progress("convert", done, total))
        write_encoder(folder / _FILE, checkpoint, EncoderConfig.of(model))

    key = {
        **key_of(model),
        "part": "vision",
        "converter": source_digest("infermux.models"),
    }
    return request.store.get_or_build(key, build)


class _SmolVLMVision:
    marker = "<image>"

    def __init__(self, request: LoadRequest) -> None:
        model = request.model
        self._config = EncoderConfig.of(model)
        self.token_id = self._config.image_token_id
        self._tiling = _read_tiling(model, self._config.image_size)
        if edge := request.settings.image_longest_edge:
            self._tiling = attrs.evolve(self._tiling, longest_edge=edge)
        # Text works without the encoder, so a refusal waits for a picture.
        self._graph: Graph | None = None
        self._refusal = (
            f"{request.backend} ({request.device.name}) cannot run a vision encoder. {GRAPH_REMEDY}"
        )
        if request.graph_loader is not None:
            folder = convert_vision(request) or _shipped(model)
            try:
                self._graph = request.load_graph(folder / _FILE)
            except UnsupportedFeatureError as error:
                self._refusal = f"{model.name} cannot see here. {error}"

    def text_for(self, picture: Picture) -> str:
        self._encoder()
        columns, rows = self._tiling.grid(picture)
        run = self.marker * self._config.rows_per_tile
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return f"{grid}{_FENCE}<global-img>{run}{_FENCE}"

    def embed(self, picture: Picture) -> Iterator[Floats]:
        for tile in self._tiling.tiles(picture):
            yield self._encoder().run({"tile": tile})["rows"]

    def close(self) -> None:
        if self._graph is not None:
            self._graph.close()

    def _encoder(self) -> Graph:
        if self._graph is None:
            raise UnsupportedFeatureError(self._refusal)
        return self._graph


def _is_smolvlm_checkpoint(request: LoadRequest) -> bool:
    config = request.model.read_json("config.json") if request.model.format == CHECKPOINT else {}
    family = families_of(request.catalog).get(config.get("model_type", ""))
    return family is not None and family.vision == "smolvlm" and "vision_config" in config


def _shipped(model: ModelFiles) -> Path:
    return model.path.with_name(SHIPPED_FOLDER)


def _read_tiling(model: ModelFiles, tile: int) -> Tiling:
    with reraised_as(ModelError, f"{model.name} lacks a usable preprocessor_config.json"):
        nested = model.read_json("processor_config.json").get("image_processor")  # Since transformers 5.
        tiling = Tiling.parse(nested or model.read_json("preprocessor_config.json"))
        if tiling.tile != tile:
            raise ValueError(f"max_image_size must be the encoder's own, {tile}")
    return tiling
