"""Log-probabilities in the layouts of the two text routes. Neither shows the end token."""

from collections.abc import Sequence
from typing import Any

from infermux.contract.protocols import Tokenizer
from infermux.contract.results import TokenLogprob

MAX_ALTERNATIVES = 20
# OpenAI's stand-in for minus infinity, which JSON lacks.
_IMPOSSIBLE = -9999.0


def chat_logprobs(tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        # A model's vocabulary may be padded beyond its tokenizer's.
        data = tokenizer.token_bytes(token_id) if token_id < tokenizer.vocab_size else b""
        token = data.decode(errors="backslashreplace")
        return {"token": token, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(data)}

    content = [
        entry(token.token_id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.top]}
        for token in logprobs
        if token.token_id not in tokenizer.eos_ids
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: Tokenizer, logprobs: Sequence[TokenLogprob], offset: int
) -> dict[str, Any]:
    """`offset` counts the reply's characters before the first of these tokens."""
    content, offsets = chat_logprobs(tokenizer, logprobs)["content"], []
    for entry in content:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # The bytes that begin a character.
    return {
        "tokens": [entry["token"] for entry in content],
        "token_logprobs": [entry["logprob"] for entry in content],
        "top_logprobs": [{e["token"]: e["logprob"] for e in (*c["top_logprobs"], c)} for c in content],
        "text_offset": offsets,
    }
