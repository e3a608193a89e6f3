"""The suite's model with recurrent state and experts."""

from pathlib import Path

from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.newer_families import NEWER_FAMILIES, with_every_expert


def write_hybrid(folder: Path, *, exact: bool, seed: int = 0) -> Path:
    return write_checkpoint(
        folder, seed=seed, max_position_embeddings=2560, **newer_family("qwen3.5-moe", exact)
    )


def newer_family(name, exact):
    """`exact` says that the backend computes in float32."""
    return NEWER_FAMILIES[name] if exact else with_every_expert(NEWER_FAMILIES[name])
