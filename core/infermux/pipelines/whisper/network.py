"""Converts a checkpoint once, and runs its graphs."""

from pathlib import Path

import numpy as np

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import InferenceError
from infermux.contract.graph import Graph
from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint
from infermux.models.store import key_of
from infermux.pipelines.whisper.config import WhisperConfig
from infermux.pipelines.whisper.metrics import Stopwatch

ENCODER_FILE, DECODER_FILE = "encoder.onnx", "decoder.onnx"
# Raise this whenever `graphs` would build others.
_GRAPH_VERSION = "3"
# Finite, because some kernels turn the exponential of minus infinity into NaN.
_MASKED = -1e9


def convert(request: LoadRequest, config: WhisperConfig) -> Path:
    """The store's folder with both graphs, which serves every backend."""
    model = request.model

    def build(folder: Path) -> None:
        from infermux.pipelines.whisper.graphs import write_decoder, write_encoder  # Slow to import.

        checkpoint = Checkpoint(model.path, lambda done, total: request.progress("convert", done, total))
        write_encoder(folder / ENCODER_FILE, config, checkpoint)
        write_decoder(folder / DECODER_FILE, config, checkpoint)

    key = {
        **key_of(model),
        "weights": "float32",
        "whisper": _GRAPH_VERSION,
    }
    return request.store.get_or_build(key, build)


class Listener:
    """One call's view of the graphs: it hears a window, then takes that window's tokens one by one."""

    def __init__(self, encoder: Graph, decoder: Graph, config: WhisperConfig, watch: Stopwatch) -> None:
        self._encoder, self._decoder, self._config, self._watch = encoder, decoder, config, watch
        layers, heads, capacity = (
            config.decoder_layers,
            config.decoder_attention_heads,
            config.max_target_positions,
        )
        self._keys = np.zeros((layers, heads, capacity, config.head_size), np.float32)
        self._values = np.zeros_like(self._keys)
        self._mask = np.zeros(capacity, np.float32)
        self._caches = {"mask": self._mask}
        for layer in range(layers):
            self._caches |= {
                f"text_keys_{layer}": self._keys[layer],
                f"text_values_{layer}": self._values[layer],
            }
        self._audio: dict[str, Floats] = {}
        self._queries: list[Floats] = []

    def hear(self, features: Floats) -> None:
        self._audio = {}  # First, so that two windows are never held at once.
        self.forget_tokens()
        with self._watch.timing("runtime"):
            self._audio = self._encoder.run({"features": features[None]})

    def forget_tokens(self) -> None:
        self._queries = []
        self._mask.fill(_MASKED)

    def feed(self, token: int) -> Floats:
        """The logits of the token after this one."""
        position = len(self._queries)
        step = {"token": np.array([[token]], np.int32), "position": np.array([[position]], np.int32)}
        with self._watch.timing("runtime"):
            outputs = self._decoder.run(step | self._caches | self._audio)
        self._keys[:, :, position], self._values[:, :, position] = outputs["keys"], outputs["values"]
        self._mask[position] = 0
        self._queries.append(outputs["queries"])
        logits: Floats = outputs["logits"][0]
        if not np.isfinite(logits.max()):
            raise InferenceError("Whisper gave logits that are not numbers. Try another backend or device.")
        return logits

    def attention(self, layer: int, head: int, first: int) -> Floats:
        """How each token from position `first` on attended to the audio: `[tokens, audio positions]`."""
        queries = np.array([step[layer, head] for step in self._queries[first:]])
        # Not `@`: the BLAS library's threads would spin against the runtime's.
        scores = np.einsum("nd,td->nt", queries, self._audio[f"audio_keys_{layer}"][head])
        weights: Floats = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        return weights
