"""Writes a Llama checkpoint in llama.cpp's Q8_0, without PyTorch."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  Lets NumPy read bfloat16.
import numpy as np
from safetensors import safe_open

_Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_q8_0(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_bytes())
    if config["model_type"] != "llama" or config.get("rope_scaling") or "rope_theta" not in config:
        sys.exit(f"Only a Llama with a plain rope_theta is written as GGUF, and {checkpoint} is not one.")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("no_vocab")  # The benchmarks pass token ids.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for file in sorted(checkpoint.glob("*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118  It is no mapping.
                values = tensors.get_tensor(name).astype(np.float32)
                if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, not halves.
                    values = (
                        values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
                    )
                own_name = names.get_name(name, try_suffixes=[".weight"])
                if values.ndim == 1:
                    writer.add_tensor(own_name, values)
                else:
                    writer.add_tensor(own_name, gguf.quantize(values, _Q8_0), raw_dtype=_Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
