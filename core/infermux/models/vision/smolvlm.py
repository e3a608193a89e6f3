"""SmolVLM's vision: a picture becomes a grid of tiles and an overview, and each of those a run of tokens."""

from collections.abc import Iterator
from pathlib import Path

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import ModelError, UnsupportedFeatureError, reraised_as
from infermux.contract.graph import Graph
from infermux.contract.protocols import Floats
from infermux.contract.vision import Picture
from infermux.models.checkpoint import Checkpoint
from infermux.models.vision.config import EncoderConfig
from infermux.models.vision.tiling import Tiling

MODEL_TYPES = ("idefics3", "smolvlm")
_FENCE = "<fake_token_around_image>"
_FILE = "encoder.onnx"
# Raise this whenever the same checkpoint would give another graph.
_CONVERTER_VERSION = "1"


class SmolVLMVision:
    marker = "<image>"

    def __init__(self, request: LoadRequest) -> None:
        model = request.model
        config = model.read_json("config.json")
        with reraised_as(ModelError, f"The config.json of {model.name} describes no usable vision encoder"):
            self._config = EncoderConfig.parse(config)
            self.token_id = int(config["image_token_id"])
        with reraised_as(ModelError, f"{model.name} lacks a usable preprocessor_config.json"):
            nested = model.read_json("processor_config.json").get("image_processor")  # Since transformers 5.
            self._tiling = Tiling.parse(nested or model.read_json("preprocessor_config.json"))
            if self._tiling.tile != self._config.image_size:
                raise ValueError(f"max_image_size must be the encoder's, {self._config.image_size}")
        self._graph: Graph | None = None
        try:
            self._graph = request.load_graph(self._convert(request))
        except UnsupportedFeatureError as error:  # Text still works, so the refusal waits for a picture.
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
        if self._graph:
            self._graph.close()

    def _encoder(self) -> Graph:
        if self._graph is None:
            raise UnsupportedFeatureError(self._refusal)
        return self._graph

    def _convert(self, request: LoadRequest) -> Path:
        model = request.model

        def build(folder: Path) -> None:
            from infermux.models.vision.encoder import write_encoder  # onnx-ir is slow to import.

            checkpoint = Checkpoint(model.path, lambda done, total: request.progress("convert", done, total))
            write_encoder(folder / _FILE, checkpoint, self._config)

        key = {
            "model": model.name if model.revision else str(model.path.parent),
            "fingerprint": model.fingerprint,
            "part": "vision",
            "converter": _CONVERTER_VERSION,
        }
        return request.store.get_or_build(key, build) / _FILE
