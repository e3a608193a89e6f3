"""Writes a Llama checkpoint as a GGUF file, for tests and benchmarks, without PyTorch."""

import json
import os
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - Lets NumPy read bfloat16.
import numpy as np
from safetensors import safe_open

from infermux.plugin import ModelError


def write_gguf(
    checkpoint: Path, path: Path, kind: str = "F32", pre_tokenizer: str = "gpt-2", tensors_a_part: int = 0
) -> Path:
    """`kind` is a type that the `gguf` package writes, such as `Q8_0`."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        raise ModelError("Only a Llama with a plain rope_theta is written as GGUF.")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama", split_max_tensors=tensors_a_part)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_vocabulary(writer, checkpoint, config, pre_tokenizer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors: Any = safe_open(checkpoint / "model.safetensors", "numpy")
    for name in tensors.keys():  # noqa: SIM118 - It is no mapping.
        values = tensors.get_tensor(name).astype(np.float32)
        if name.split(".")[-2] in ("q_proj", "k_proj"):  # llama.cpp rotates neighbours, not halves.
            halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        own_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        writer.add_tensor(own_name, np.ascontiguousarray(gguf.quantize(values, stored)), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(source: Path, path: Path, kind: str) -> Path:
    """As `llama-quantize` does. `kind` may be one of its mixtures, such as `Q4_K_M`."""
    from infermux_llamacpp.runtime import lib, logged_errors  # `write_gguf` works without llama.cpp.

    parameters = lib.llama_model_quantize_default_params()
    parameters.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
    with logged_errors() as errors:
        if lib.llama_model_quantize(os.fsencode(source), os.fsencode(path), parameters):
            raise ModelError(f"llama.cpp cannot quantise {source}: {' '.join(errors)}")
    return path


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any], pre: str) -> None:
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    tokens = [(f"[PAD{id}]", gguf.TokenType.UNUSED) for id in range(config["vocab_size"])]
    for token, id in tokenizer["model"]["vocab"].items():
        tokens[id] = token, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([token for token, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)
