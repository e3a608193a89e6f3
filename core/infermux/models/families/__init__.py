"""The built-in model families, one to a file. This package is a plugin like any other."""

from infermux.contract.hooks import hookimpl
from infermux.contract.model.family import Family
from infermux.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
    smolvlm,
)


@hookimpl
def infermux_families() -> list[Family]:
    files = (gemma3, gemma4, gpt_oss, granite, lfm, llama, mistral, phi3, qwen, qwen3_5, smollm3, smolvlm)
    return [family for file in files for family in file.FAMILIES]
