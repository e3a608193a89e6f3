"""Log-probabilities in the layouts of OpenAI's routes."""

from collections.abc import Sequence
from typing import Any

from infermux.contract.protocols import Tokenizer
from infermux.contract.results import TokenLogprob

# OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


def without_end(tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob] | None) -> list[TokenLogprob]:
    return [token for token in logprobs or () if token.token_id not in tokenizer.eos_ids]


def chat_logprobs(tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob]) -> list[dict[str, Any]]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        # A model's vocabulary may be padded beyond its tokenizer's.
        data = tokenizer.token_bytes(token_id) if token_id < tokenizer.vocab_size else b""
        token = data.decode(errors="backslashreplace")
        return {"token": token, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    return [
        entry(token.token_id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top]}
        for token in logprobs
    ]


def completion_logprobs(
    tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob], offset: int
) -> dict[str, Any]:
    """`offset` counts the characters before the first of these tokens."""
    content, offsets = chat_logprobs(tokenizer, logprobs), []
    for entry in content:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # The bytes that begin a character.
    return {
        "tokens": [entry["token"] for entry in content],
        "token_logprobs": [entry["logprob"] for entry in content],
        "top_logprobs": [_by_spelling([*entry["top_logprobs"], entry]) for entry in content],
        "text_offset": offsets,
    }


def _by_spelling(entries: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Of tokens that are spelt alike, the likeliest."""
    best: dict[str, float] = {}
    for entry in entries:
        best.setdefault(entry["token"], entry["logprob"])
    return best
