"""Checkpoints of random weights in published shapes. Speed does not depend on what the weights mean."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from exports import cached, checkpoint
from harness import MODEL

from infermux.contract.backend import Catalog
from infermux.contract.model.expert_layers import MixExperts
from infermux.contract.model.graph import Embed, Operation, Tensor
from infermux.models.describing import describe_model
from infermux.models.graph.weights import stored_names

_QWEN3_5 = {
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
}
#: With fewer layers where the vendors' exporters, which hold every weight as a float, would need over 16 GB.
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-35B-A3B": _QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_hidden_layers": 2,  # Of 40.
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "tie_word_embeddings": False,
    },
}
_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
_POOL = 16_777_259  # A prime, so that rows which are cut from the pool in turn do not repeat.


def with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Every fourth has full attention, and so has the last."""
    kinds = ["linear_attention" if (index + 1) % 4 else "full_attention" for index in range(layers - 1)]
    return config | {"num_hidden_layers": layers, "layer_types": [*kinds, "full_attention"]}


def random_checkpoint(name: str, config: dict[str, Any]) -> Path:
    """A text model, with another model's tokenizer."""

    def write(folder: Path) -> None:
        model, rng = describe_model(name, config, Catalog()), np.random.default_rng(0)
        pool, shards = rng.normal(0, 0.02, _POOL).astype(np.float16), {}
        for number, tensor in enumerate(_stored_tensors(config)):
            stored = stored_names(tensor.name, model.stored_as)[0]
            shards[stored] = f"model-{number:05}.safetensors"
            values = np.resize(np.roll(pool, rng.integers(_POOL))[: math.prod(tensor.shape)], tensor.shape)
            safetensors.numpy.save_file({stored: values}, folder / shards[stored], {"format": "pt"})
        index = {"metadata": {}, "weight_map": shards}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 2, "dtype": "float16"}))
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(checkpoint(MODEL) / file, folder / file)

    return cached("random", f"{name}-{config['num_hidden_layers']}-layers", write)


def as_multimodal(text_model: Path) -> Path:
    """The same files in the published form, which is the only one that onnxruntime-genai exports."""

    def write(folder: Path) -> None:
        text = json.loads((text_model / "config.json").read_text())
        config = {
            "model_type": text["model_type"].removesuffix("_text"),
            "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
            "vision_config": _TOWER | {"out_hidden_size": text["hidden_size"]},
        }
        (folder / "config.json").write_text(json.dumps(config))
        for path in text_model.iterdir():
            if path.name != "config.json":
                (folder / path.name).hardlink_to(path)

    return cached("random", f"{text_model.name}-multimodal", write)


def weights_a_token(config: dict[str, Any]) -> int:
    """All but the embeddings and the experts that it did not choose."""
    total = 0
    for operation in _operations(config):
        tied = getattr(operation, "tied_to", None)  # The head names it beside its own matrix.
        count = sum(math.prod(tensor.shape) for tensor in operation.tensors() if tensor != tied)
        if isinstance(operation, MixExperts):
            total += count * operation.chosen // operation.down.shape[0]
        elif not isinstance(operation, Embed):
            total += count
    return total


def _stored_tensors(config: dict[str, Any]) -> list[Tensor]:
    untied = (operation for operation in _operations(config) if not getattr(operation, "tied_to", None))
    return [tensor for operation in untied for tensor in operation.tensors()]


def _operations(config: dict[str, Any]) -> list[Operation]:
    return [value.operation for value in describe_model("", config, Catalog()).logits.history()]
