"""The suite's model with recurrent state and experts."""

from pathlib import Path

from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.newer_families import NEWER_FAMILIES


def write_hybrid(folder: Path, seed: int = 0) -> Path:
    return write_checkpoint(folder, seed=seed, max_position_embeddings=2560, **NEWER_FAMILIES["qwen3.5-moe"])
