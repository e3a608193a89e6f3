"""Exports tiny seeded hybrids with optimum-intel, and records transformers' log-probabilities for each."""

import os
import shutil
import sys
from pathlib import Path

IDS = list(range(1000, 1700, 17))
RECORD = "transformers.npy"
_COMMON = {"vocab_size": 49152, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_COMMON |= {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
    },
}


def export(model_type, folder):
    import numpy as np
    import torch
    import transformers
    from export import SMOL, download
    from optimum.exporters.openvino import main_export

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_COMMON, **HYBRIDS[model_type])
    model, checkpoint = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        Path(f"{folder}-checkpoint"),
    )
    model.save_pretrained(checkpoint)
    main_export(str(checkpoint), folder, task="text-generation-with-past")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(download(SMOL), name), folder / name)
    with torch.no_grad():
        np.save(folder / RECORD, model(torch.tensor([IDS]), use_cache=False).logits[0].log_softmax(-1))


if __name__ == "__main__":
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", CI="true")
    for model_type in sys.argv[1:]:
        folder = Path(os.environ["VENDOR_EXPORTS"], f"intel-{model_type}")
        if not (folder / RECORD).exists():
            export(model_type, folder)
