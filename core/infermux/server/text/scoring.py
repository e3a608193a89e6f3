"""The log-probabilities of a prompt's own tokens."""

import numpy as np

from infermux.contract.errors import UnsupportedFeatureError
from infermux.contract.protocols import Session
from infermux.contract.results import TokenLogprob

# Each token takes a row as wide as the vocabulary, so a long prompt is scored in parts.
_MOST_FLOATS, _MOST_ROWS = 1 << 21, 1024


def ids_of(session: Session) -> list[int]:
    if (ids := session.token_ids) is None:
        raise UnsupportedFeatureError("This backend hides its tokens, so it cannot count or score a prompt.")
    return ids


def score(session: Session, ids: list[int], alternatives: int, vocab_size: int) -> list[TokenLogprob]:
    """Of each token but the first. The session must be empty."""
    scored, step = [], min(max(1, _MOST_FLOATS // vocab_size), _MOST_ROWS)
    for start in range(0, len(ids) - 1, step):
        following = ids[start + 1 : start + 1 + step]
        given = ids[start : start + len(following)]
        for token, row in zip(following, session.next_logprobs(given), strict=True):
            likeliest = np.argpartition(row, -alternatives)[len(row) - alternatives :]
            top = sorted(((int(other), float(row[other])) for other in likeliest), key=lambda pair: -pair[1])
            scored.append(TokenLogprob(token_id=token, logprob=float(row[token]), top=top))
        session.add_tokens(given)
    return scored
