"""Llamas with what real models have and the suite's own lacks: biases, outliers, width and a long window."""

from pathlib import Path

import numpy as np
import safetensors.numpy

from infermux_conformance.checkpoint import write_checkpoint

LONG_WINDOW = 8448
#: Odd, and more than 16 bits can count.
WIDE_VOCABULARY = 70_003
_BIASES = {"attention_bias": True, "mlp_bias": True}
# The residual stream reaches some thousands, as in trained models. float16 holds that, but not its square.
_STREAM_GAIN = 600
# Gates, and the scores of attention, pass 89, where exp overflows float32.
_GATE_GAIN, _SCORE_GAIN = 60, 16


def write_long(folder: Path) -> Path:
    return write_checkpoint(folder, max_position_embeddings=LONG_WINDOW)


def write_biased(folder: Path, **changes) -> Path:
    """Its norms' epsilon is large enough to matter, too."""
    return _scaled(write_checkpoint(folder, rms_norm_eps=0.1, **_BIASES | changes), {"proj.bias": 4})


def write_with_outliers(folder: Path, *, sharp_attention: bool = False, **changes) -> Path:
    """Only float32 can follow `sharp_attention`."""
    gains = {
        "embed_tokens.weight": _STREAM_GAIN,
        "o_proj.weight": _STREAM_GAIN,
        "gate_proj.weight": _GATE_GAIN,
        "down_proj.weight": _STREAM_GAIN / _GATE_GAIN,
        "layers.1.self_attn.q_proj.weight": _SCORE_GAIN if sharp_attention else 1,
    }
    return _scaled(write_checkpoint(folder, **changes), gains)


def write_demanding(folder: Path) -> Path:
    """Biases, outliers, heads of a real size and positions past 2,048, where one model must do for all."""
    write_with_outliers(folder, max_position_embeddings=2560, head_dim=64, **_BIASES)
    return _scaled(folder, {"proj.bias": 3, "o_proj.bias": _STREAM_GAIN, "down_proj.bias": _STREAM_GAIN})


def write_wide(folder: Path) -> Path:
    """Heads of a real size, in groups of three, and widths that only small tiles divide."""
    shape = {"hidden_size": 192, "intermediate_size": 2112, "head_dim": 128, "num_attention_heads": 6}
    write_checkpoint(folder, vocab_size=WIDE_VOCABULARY, tie_word_embeddings=True, **shape)
    return _scaled(folder, {"embed_tokens.weight": 0.15})


def _scaled(folder, gains):
    """`gains` are by the end of a tensor's name."""
    tensors = safetensors.numpy.load(folder.joinpath("model.safetensors").read_bytes())
    for name in tensors:
        tensors[name] = tensors[name] * np.float32(
            np.prod([gain for end, gain in gains.items() if name.endswith(end)])
        )
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
