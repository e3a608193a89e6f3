"""Whisper as two ONNX graphs with static shapes: the encoder, and one step of the decoder.

The caches are the caller's arrays of `[heads, positions, size]`, which a step reads in place. Its attention
is plain products, because for one query both runtimes' fused kernels copy the keys and are slower.
"""

import itertools
from pathlib import Path

import numpy as np

from infermux.models.checkpoint import Checkpoint
from infermux.models.onnx_builder import OnnxBuilder, Value, building
from infermux.pipelines.whisper.config import WhisperConfig


def write_encoder(path: Path, config: WhisperConfig, checkpoint: Checkpoint) -> None:
    """From a window's features to the keys and values that each decoder layer attends to."""
    width, positions, mels = config.d_model, config.max_source_positions, config.num_mel_bins
    with building(path, checkpoint) as b:
        x = b.input("features", [1, mels, 2 * positions])
        x = b.gelu(b.conv(x, "model.encoder.conv1", (width, mels, 3), padding=1))
        x = b.gelu(b.conv(x, "model.encoder.conv2", (width, width, 3), stride=2, padding=1))
        x = b.add(b.transpose(x, 0, 2, 1), b.weight("model.encoder.embed_positions.weight", positions, width))
        for layer in range(config.encoder_layers):
            name = f"model.encoder.layers.{layer}"
            normed = b.layer_norm(x, f"{name}.self_attn_layer_norm", width)
            x = b.add(x, b.self_attention(normed, f"{name}.self_attn", width, config.encoder_attention_heads))
            x = _feed_forward(b, x, name, width, config.encoder_ffn_dim)
        x = b.layer_norm(x, "model.encoder.layer_norm", width)
        heads, size = config.decoder_attention_heads, config.head_size
        for layer, part in itertools.product(range(config.decoder_layers), ("keys", "values")):
            rows = b.linear(x, f"model.decoder.layers.{layer}.encoder_attn.{part[0]}_proj", width, width)
            by_head = b.transpose(b.reshape(rows, positions, heads, size), 1, 0, 2)
            b.output(by_head, f"audio_{part}_{layer}", [heads, positions, size])


def write_decoder(path: Path, config: WhisperConfig, checkpoint: Checkpoint) -> None:
    with building(path, checkpoint) as builder:
        _DecoderStep(builder, config).build()


class _DecoderStep:
    """From one token to the next one's logits, its own keys and values, and its queries to the audio."""

    def __init__(self, builder: OnnxBuilder, config: WhisperConfig) -> None:
        self._builder, self._config = builder, config
        self._heads, self._size = config.decoder_attention_heads, config.head_size
        self._mask = builder.input("mask", [config.max_target_positions])
        self._kept: dict[str, list[Value]] = {"keys": [], "values": [], "queries": []}

    def build(self) -> None:
        b, config, width = self._builder, self._config, self._config.d_model
        # Rows have three axes: with two, OpenVINO 2026.4 fuses narrow layers into something that crashes it.
        token, position = b.input("token", [1, 1], np.int32), b.input("position", [1, 1], np.int32)
        table = b.weight("model.decoder.embed_tokens.weight", config.vocab_size, width)
        positions = b.weight("model.decoder.embed_positions.weight", config.max_target_positions, width)
        x = b.add(b.op("Gather", table, token), b.op("Gather", positions, position))
        for layer in range(config.decoder_layers):
            name = f"model.decoder.layers.{layer}"
            for part, attend in (("self_attn", self._to_text), ("encoder_attn", self._to_audio)):
                normed = b.layer_norm(x, f"{name}.{part}_layer_norm", width)
                mixed = b.reshape(attend(normed, f"{name}.{part}", layer), 1, 1, width)
                x = b.add(x, b.linear(mixed, f"{name}.{part}.out_proj", width, width))
            x = _feed_forward(b, x, name, width, config.decoder_ffn_dim)
        x = b.reshape(b.layer_norm(x, "model.decoder.layer_norm", width), 1, width)
        if "proj_out.weight" in b.checkpoint:
            table = b.weight("proj_out.weight", config.vocab_size, width)
        b.output(b.op("Gemm", x, table, transB=1), "logits", [1, config.vocab_size])
        shape = (config.decoder_layers, self._heads, self._size)
        for name, layers in self._kept.items():
            b.output(b.reshape(b.op("Concat", *layers, axis=0), *shape), name, shape)

    def _to_text(self, x: Value, name: str, layer: int) -> Value:
        """The token's own key and value stay apart, because joining them to the cache would copy it."""
        b, capacity = self._builder, self._config.max_target_positions
        query, key, value = (self._project(x, f"{name}.{part}_proj") for part in "qkv")
        self._kept["keys"].append(key)
        self._kept["values"].append(value)
        keys, values = self._cache("text", layer, capacity)
        scores = b.add(self._scores(query, keys), self._mask), self._scores(query, key)
        weights = b.op("Softmax", b.op("Concat", *scores, axis=2))
        earlier, own = b.ops("Split", weights, b.integers([capacity, 1]), outputs=2, axis=2)
        return b.add(b.op("MatMul", earlier, values), b.op("Mul", own, value))

    def _to_audio(self, x: Value, name: str, layer: int) -> Value:
        b, query = self._builder, self._project(x, f"{name}.q_proj")
        self._kept["queries"].append(query)
        keys, values = self._cache("audio", layer, self._config.max_source_positions)
        return b.op("MatMul", b.op("Softmax", self._scores(query, keys)), values)

    def _project(self, x: Value, name: str) -> Value:
        """`[heads, 1, size]`. A query includes the attention's scale."""
        b, width = self._builder, self._config.d_model
        scale = self._size**-0.5 if name.endswith("q_proj") else 1.0
        return b.reshape(b.linear(x, name, width, width, scale=scale), self._heads, 1, self._size)

    def _cache(self, source: str, layer: int, positions: int) -> list[Value]:
        shape = [self._heads, positions, self._size]
        return [self._builder.input(f"{source}_{part}_{layer}", shape) for part in ("keys", "values")]

    def _scores(self, query: Value, keys: Value) -> Value:
        b = self._builder  # With the keys on the left, they need no transposing.
        return b.reshape(b.op("MatMul", keys, b.reshape(query, self._heads, -1, 1)), self._heads, 1, -1)


def _feed_forward(b: OnnxBuilder, x: Value, name: str, width: int, inner: int) -> Value:
    hidden = b.linear(b.layer_norm(x, f"{name}.final_layer_norm", width), f"{name}.fc1", width, inner)
    return b.add(x, b.linear(b.gelu(hidden), f"{name}.fc2", inner, width))
