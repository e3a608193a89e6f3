"""Whisper as two ONNX graphs with static shapes: the encoder, and one step of the decoder.

The caches are the caller's arrays, which a step reads in place. Keys are `[heads, positions, size]` and
values `[heads, size, positions]`, so that both are the left side of a product, which no runtime repacks.
"""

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
        shape = (positions, config.decoder_attention_heads, config.head_size)
        for layer in range(config.decoder_layers):
            for part, axes in (("keys", (1, 0, 2)), ("values", (1, 2, 0))):
                rows = b.linear(x, f"model.decoder.layers.{layer}.encoder_attn.{part[0]}_proj", width, width)
                by_head = b.transpose(b.reshape(rows, *shape), *axes)
                b.output(by_head, f"audio_{part}_{layer}", [shape[axis] for axis in axes])


def write_decoder(path: Path, config: WhisperConfig, checkpoint: Checkpoint) -> None:
    with building(path, checkpoint) as builder:
        _DecoderStep(builder, config).build()


class _DecoderStep:
    """From one token to the next one's logits, its own keys and values, and its queries to the audio."""

    def __init__(self, builder: OnnxBuilder, config: WhisperConfig) -> None:
        self._builder, self._config = builder, config
        self._heads, self._size = config.decoder_attention_heads, config.head_size
        self._kept: dict[str, list[Value]] = {"keys": [], "values": [], "queries": []}

    def build(self) -> None:
        b, config = self._builder, self._config
        width, capacity = config.d_model, config.max_target_positions
        # Rows have three axes: with two, OpenVINO 2026.4 fuses narrow layers into something that crashes it.
        token, position = b.input("token", [1, 1], np.int32), b.input("position", [1, 1], np.int32)
        mask = b.input("mask", [capacity, 1])
        table = b.weight("model.decoder.embed_tokens.weight", config.vocab_size, width)
        positions = b.weight("model.decoder.embed_positions.weight", capacity, width)
        x = b.add(b.op("Gather", table, token), b.op("Gather", positions, position))
        for layer in range(config.decoder_layers):
            name = f"model.decoder.layers.{layer}"
            for part, attend in (
                ("self_attn", self._attend_to_text),
                ("encoder_attn", self._attend_to_audio),
            ):
                normed = b.layer_norm(x, f"{name}.{part}_layer_norm", width)
                mixed = b.reshape(attend(normed, f"{name}.{part}", layer, mask), 1, 1, width)
                x = b.add(x, b.linear(mixed, f"{name}.{part}.out_proj", width, width))
            x = _feed_forward(b, x, name, width, config.decoder_ffn_dim)
        x = b.reshape(b.layer_norm(x, "model.decoder.layer_norm", width), 1, width)
        if "proj_out.weight" in b.checkpoint:
            table = b.weight("proj_out.weight", config.vocab_size, width)
        b.output(b.op("Gemm", x, table, transB=1), "logits", [1, config.vocab_size])
        shape = (config.decoder_layers, self._heads, self._size)
        for name, layers in self._kept.items():
            b.output(b.reshape(b.op("Concat", *layers, axis=0), *shape), name, shape)

    def _attend_to_text(self, x: Value, name: str, layer: int, mask: Value) -> Value:
        """The token's own key and value stay apart, because joining them to the cache would copy it."""
        b, capacity = self._builder, self._config.max_target_positions
        query, key, value = (self._columns(x, f"{name}.{part}_proj") for part in "qkv")
        self._kept["keys"].append(key)
        self._kept["values"].append(value)
        keys, values = self._cache("text", layer, capacity)
        own_score = b.op("MatMul", b.reshape(key, self._heads, 1, -1), query)
        weights = self._softmax(b.op("Concat", b.add(b.op("MatMul", keys, query), mask), own_score, axis=1))
        earlier, own = b.ops("Split", weights, b.integers([capacity, 1]), outputs=2, axis=1)
        return b.add(b.op("MatMul", values, earlier), b.op("Mul", value, own))

    def _attend_to_audio(self, x: Value, name: str, layer: int, mask: Value) -> Value:
        b, query = self._builder, self._columns(x, f"{name}.q_proj")
        self._kept["queries"].append(query)
        keys, values = self._cache("audio", layer, self._config.max_source_positions)
        return b.op("MatMul", values, self._softmax(b.op("MatMul", keys, query)))

    def _columns(self, x: Value, name: str) -> Value:
        """A projection as `[heads, size, 1]`. A query's includes the attention's scale."""
        b, width = self._builder, self._config.d_model
        scale = self._size**-0.5 if name.endswith("q_proj") else 1.0
        return b.reshape(b.linear(x, name, width, width, scale=scale), self._heads, self._size, 1)

    def _cache(self, source: str, layer: int, positions: int) -> tuple[Value, Value]:
        return (
            self._builder.input(f"{source}_keys_{layer}", [self._heads, positions, self._size]),
            self._builder.input(f"{source}_values_{layer}", [self._heads, self._size, positions]),
        )

    def _softmax(self, columns: Value) -> Value:
        b = self._builder  # Along the last axis, where it is vectorised.
        return b.reshape(b.op("Softmax", b.reshape(columns, self._heads, -1)), self._heads, -1, 1)


def _feed_forward(b: OnnxBuilder, x: Value, name: str, width: int, inner: int) -> Value:
    hidden = b.linear(b.layer_norm(x, f"{name}.final_layer_norm", width), f"{name}.fc1", width, inner)
    return b.add(x, b.linear(b.gelu(hidden), f"{name}.fc2", inner, width))
