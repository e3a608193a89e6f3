"""A tiny seeded Whisper checkpoint. It babbles lower-case words, with timestamps, at any sound."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, MELS, LAYERS, HEADS, TICKS, CAPACITY = 32, 80, 2, 2, 1500, 32
_CONTROLS = "endoftext startoftranscript en de zh translate transcribe startofprev nospeech notimestamps"


def write_whisper_checkpoint(folder, **generation):
    """`generation` changes `generation_config.json`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    alphabet = {piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in _CONTROLS.split()])
    tokenizer.add_tokens([f"<|{tick / 50:.2f}|>" for tick in range(TICKS + 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {name: tokenizer.token_to_id(f"<|{name}|>") for name in _CONTROLS.split()}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    config = ends | {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "vocab_size": tokenizer.get_vocab_size(),
        "num_mel_bins": MELS,
        "d_model": WIDTH,
        "max_source_positions": TICKS,
        "max_target_positions": CAPACITY,
    }
    for side in ("encoder", "decoder"):
        config |= {f"{side}_layers": LAYERS, f"{side}_attention_heads": HEADS, f"{side}_ffn_dim": 2 * WIDTH}
    spoken = tokenizer.encode("abcdefghijklmnopqrstuvwxyz ").ids
    defaults = ends | {
        "is_multilingual": True,
        "max_length": CAPACITY,
        "no_timestamps_token_id": ids["notimestamps"],
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [i for i in range(ids["notimestamps"]) if i not in (*spoken, ids["endoftext"])],
        "lang_to_id": {f"<|{code}|>": ids[code] for code in ("en", "de", "zh")},
        "task_to_id": {task: ids[task] for task in ("transcribe", "translate")},
        "alignment_heads": [[0, 1], [1, 0]],
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps(defaults | generation))
    weights = _weights(config["vocab_size"])
    weights["model.decoder.embed_tokens.weight"][spoken] *= 2.5  # Or the many timestamps would always win.
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _weights(vocabulary):
    random, weights = np.random.default_rng(0), {}

    def add(name, *shape, bias=True, scale=None):
        scale = scale or np.prod(shape[1:]) ** -0.5
        weights[f"model.{name}.weight"] = random.normal(len(shape) == 1, scale, shape).astype(np.float32)
        if bias:
            weights[f"model.{name}.bias"] = random.normal(0, 0.1, shape[0]).astype(np.float32)

    add("encoder.conv1", WIDTH, MELS, 3)
    add("encoder.conv2", WIDTH, WIDTH, 3)
    add("encoder.embed_positions", TICKS, WIDTH, bias=False, scale=0.3)
    add("decoder.embed_positions", CAPACITY, WIDTH, bias=False, scale=3)
    add("decoder.embed_tokens", vocabulary, WIDTH, bias=False, scale=0.3)
    for side, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        add(f"{side}.layer_norm", WIDTH, scale=0.1)
        for name in (f"{side}.layers.{layer}" for layer in range(LAYERS)):
            for attention in attentions:
                add(f"{name}.{attention}_layer_norm", WIDTH, scale=0.1)
                for part in ("q", "k", "v", "out"):
                    add(f"{name}.{attention}.{part}_proj", WIDTH, WIDTH, bias=part != "k", scale=0.3)
            add(f"{name}.final_layer_norm", WIDTH, scale=0.1)
            add(f"{name}.fc1", 2 * WIDTH, WIDTH)
            add(f"{name}.fc2", WIDTH, 2 * WIDTH)
    return weights
