"""A tiny seeded SmolVLM: the suite's Llama, and a random encoder whose rows steer its replies."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer

from infermux_conformance.checkpoint import write_checkpoint

IMAGE = "<image>"
ROWS_PER_TILE = 4
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TILE, _PATCH, _SCALE, _WIDTH, _INNER, _LAYERS, _GRID = 16, 4, 2, 32, 48, 2, 2


def write_vision_checkpoint(folder: Path, *, seed: int = 0) -> Path:
    """A picture becomes a grid of up to four tiles, and an overview."""
    write_checkpoint(folder, seed=seed)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    places = [f"<row_{row + 1}_col_{column + 1}>" for row, column in np.ndindex(_GRID, _GRID)]
    tokenizer.add_special_tokens([IMAGE, "<fake_token_around_image>", "<global-img>", *places])
    write_checkpoint(folder, seed=seed, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))

    text = json.loads((folder / "config.json").read_bytes())
    files = {
        "config": {
            "architectures": ["Idefics3ForConditionalGeneration"],
            "model_type": "idefics3",
            "image_token_id": tokenizer.token_to_id(IMAGE),
            "scale_factor": _SCALE,
            "tie_word_embeddings": False,
            "pad_token_id": None,
            "text_config": text,
            "vision_config": {
                "hidden_size": _WIDTH,
                "intermediate_size": _INNER,
                "num_hidden_layers": _LAYERS,
                "num_attention_heads": 2,
                "image_size": _TILE,
                "patch_size": _PATCH,
            },
        },
        "preprocessor_config": {
            "image_processor_type": "Idefics3ImageProcessor",
            "max_image_size": {"longest_edge": _TILE},
            "size": {"longest_edge": _GRID * _TILE},
            "image_mean": [0.4, 0.5, 0.6],
            "image_std": [0.3, 0.25, 0.2],
        },
        "processor_config": {"processor_class": "Idefics3Processor", "image_seq_len": ROWS_PER_TILE},
        "tokenizer_config": json.loads((folder / "tokenizer_config.json").read_bytes())
        | {"chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2), encoding="utf-8")
    llama = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    tensors = {name.replace("model.", "model.text_model.", 1): tensor for name, tensor in llama.items()}
    # The rest of the width belongs to the scripts.
    used = llama["model.layers.0.mlp.down_proj.weight"].any(axis=1)
    tensors |= _encoder_weights(used, np.random.default_rng(seed))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def noise_picture(seed: int, height: int = 24, width: int = 40):
    """An array of coloured squares, which are large enough to outlast scaling and JPEG."""
    squares = np.random.default_rng(seed).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
    return squares.repeat(8, axis=0).repeat(8, axis=1)[:height, :width]


def _encoder_weights(used, rng):
    def random(outputs, *inputs):
        return rng.normal(0, 1 / np.sqrt(np.prod(inputs)), (outputs, *inputs))

    weights = {
        "embeddings.patch_embedding": random(_WIDTH, 3, _PATCH, _PATCH),
        "post_layernorm": rng.uniform(0.8, 1.2, _WIDTH),
    }
    for index in range(_LAYERS):
        layer = {f"self_attn.{name}_proj": random(_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")}
        layer |= {"mlp.fc1": random(_INNER, _WIDTH), "mlp.fc2": random(_WIDTH, _INNER)}
        layer |= {f"layer_norm{number}": rng.uniform(0.8, 1.2, _WIDTH) for number in (1, 2)}
        weights |= {f"encoder.layers.{index}.{name}": weight for name, weight in layer.items()}
    encoder = {f"{name}.weight": weight for name, weight in weights.items()}
    encoder |= {f"{name}.bias": rng.normal(0, 0.1, len(weight)) for name, weight in weights.items()}
    encoder["embeddings.position_embedding.weight"] = rng.normal(0, 0.5, ((_TILE // _PATCH) ** 2, _WIDTH))
    tensors = {f"model.vision_model.{name}": tensor for name, tensor in encoder.items()}
    projection = random(len(used), _SCALE**2 * _WIDTH) * used[:, np.newaxis]
    tensors["model.connector.modality_projection.proj.weight"] = projection
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
