"""SmolVLM's SigLIP encoder and its connector as ONNX: one tile in, its rows of embeddings out."""

from pathlib import Path

from infermux.models.checkpoint import Checkpoint
from infermux.models.onnx_builder import OnnxBuilder, Value, building
from infermux.models.vision.config import EncoderConfig

_ENCODER = "model.vision_model"


def write_encoder(path: Path, checkpoint: Checkpoint, config: EncoderConfig) -> None:
    """Every shape is fixed, which NPUs and TVM need."""
    with building(path, checkpoint) as graph:
        x = _patches(graph, graph.input("tile", (1, 3, config.image_size, config.image_size)), config)
        for index in range(config.num_hidden_layers):
            x = _layer(graph, x, f"{_ENCODER}.encoder.layers.{index}", config)
        x = graph.layer_norm(x, f"{_ENCODER}.post_layernorm", config.hidden_size, config.layer_norm_eps)
        graph.output(_connector(graph, x, config), "rows", (config.rows_per_tile, config.text_hidden_size))


def _patches(graph: OnnxBuilder, tile: Value, config: EncoderConfig) -> Value:
    size, patch, count = config.hidden_size, config.patch_size, config.patches_per_side**2
    x = graph.conv(tile, f"{_ENCODER}.embeddings.patch_embedding", (size, 3, patch, patch), stride=patch)
    x = graph.transpose(graph.reshape(x, 1, size, count), 0, 2, 1)
    # A tile is never padded, so each patch has the position of its own index.
    return graph.add(x, graph.weight(f"{_ENCODER}.embeddings.position_embedding.weight", count, size))


def _layer(graph: OnnxBuilder, x: Value, name: str, config: EncoderConfig) -> Value:
    size, inner = config.hidden_size, config.intermediate_size
    y = graph.layer_norm(x, f"{name}.layer_norm1", size, config.layer_norm_eps)
    x = graph.add(x, graph.self_attention(y, f"{name}.self_attn", size, config.num_attention_heads))
    y = graph.layer_norm(x, f"{name}.layer_norm2", size, config.layer_norm_eps)
    y = graph.gelu(graph.linear(y, f"{name}.mlp.fc1", size, inner), tanh=config.hidden_act != "gelu")
    return graph.add(x, graph.linear(y, f"{name}.mlp.fc2", inner, size))


def _connector(graph: OnnxBuilder, x: Value, config: EncoderConfig) -> Value:
    scale, size = config.scale_factor, config.hidden_size
    squares, merged = config.patches_per_side // scale, scale * scale * size
    x = graph.transpose(graph.reshape(x, squares, scale, squares, scale * size), 0, 2, 1, 3)
    x = graph.reshape(x, config.rows_per_tile, merged)
    return graph.linear(x, "model.connector.modality_projection.proj", merged, config.text_hidden_size)
