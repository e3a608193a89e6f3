"""What the two older protocols of OpenAI put around their choices."""

import secrets
import time
from collections.abc import Sequence

from infermux.contract.results import Response
from infermux.server.events import Json


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def heading(id_prefix: str, kind: str, model: str) -> Json:
    return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": model}


def usage(responses: Sequence[Response], unanswered_tokens: int = 0) -> Json:
    """`unanswered_tokens` are of prompts that were only scored."""
    counts = [response.metrics for response in responses]
    prompt = sum(count.num_input_tokens for count in counts) + unanswered_tokens
    generated = sum(count.num_generated_tokens for count in counts)
    reasoning = sum(choice.num_reasoning_tokens for response in responses for choice in response.candidates)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(count.num_cached_tokens for count in counts)},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
