"""Writes what a GGUF header holds as the small files that go with a checkpoint."""

import json
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import gguf

from infermux.contract.errors import ModelError, describe
from infermux.models.gguf.architectures import translate
from infermux.models.gguf.header import Header, read_header
from infermux.models.gguf.summary import Summary
from infermux.models.gguf.vocabulary import Vocabulary

T = TypeVar("T")

_FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def write_side_files(path: Path, folder: Path) -> None:
    """What cannot be translated is left out, and the summary says why."""
    header, refusals = read_header(path), []
    if (kind := header.get("general.type", str) or "model") != "model" or header.architecture == "clip":
        raise ModelError(
            f"{path} is no language model: it holds a {kind!r:.20} for {header.architecture!r:.40}."
        )
    vocabulary = Vocabulary(header)
    if vocabulary.is_unnamed:
        raise ModelError(
            f"{path} does not name its pre-tokenizer, so its tokens could only be guessed. It is from "
            "before May 2024: fetch a newer file, or convert the model again."
        )

    def attempt(translated: Callable[[], T]) -> T | None:
        try:
            return translated()
        except Exception as error:  # The header's values may be of any type.
            refusals.append(
                str(error) if isinstance(error, ModelError) else f"it is malformed ({describe(error)})"
            )
            return None

    window = {"context_length": header.get(f"{header.architecture}.context_length", int)}
    files = {
        "config.json": attempt(lambda: translate(header).config()) or window,
        "generation_config.json": _generation_config(header, vocabulary),
        "tokenizer_config.json": _tokenizer_config(header, vocabulary),
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")
    if tokenizer := attempt(vocabulary.tokenizer):
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    Summary(weights=_weights(header), refusal=next(iter(refusals), "")).write(folder)


def _generation_config(header: Header, vocabulary: Vocabulary) -> dict[str, Any]:
    stated = {name: header.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    sampling = {name: value for name, value in stated.items() if value is not None}
    samples = bool(sampling.keys() - {"repetition_penalty"})
    return sampling | {"do_sample": samples, "eos_token_id": vocabulary.end_ids()}


def _tokenizer_config(header: Header, vocabulary: Vocabulary) -> dict[str, Any]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    templates = [
        {"name": name, "template": text} for name, key in keys.items() if (text := header.get(key, str))
    ]
    tokens = {name: text for name, role in _ROLES.items() if (text := vocabulary.text_of(role))}
    return tokens | {"add_bos_token": vocabulary.adds_bos, "chat_template": templates}


def _weights(header: Header) -> str:
    """The type that most of the layers' weights have, as the `weights` setting would spell it."""
    counts: Counter[str] = Counter()
    for name, tensor in header.tensors.items():
        if tensor.type is not None and name.startswith("blk."):
            values, size = gguf.GGML_QUANT_SIZES[tensor.type]
            integers = "int4" if 8 * size < 6 * values else "int8"
            counts[_FLOAT_TYPES.get(tensor.type.name, integers)] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default="float32")
