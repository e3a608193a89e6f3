"""Gumbel noise that depends only on the seed, the candidate, the draw and the token id.

A token's noise does not depend on which other tokens are in the running, so a tiny change to the
logits, such as another backend's rounding, almost never changes the winner.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray


def gumbel(seed: int, candidate: int, draw: int, token_ids: NDArray[np.intp]) -> NDArray[np.float64]:
    digest = hashlib.blake2b(f"{seed},{candidate},{draw}".encode(), digest_size=8).digest()
    # SplitMix64, jumped straight to each token's place in the stream.
    bits = token_ids.astype(np.uint64) * 0x9E3779B97F4A7C15
    bits += int.from_bytes(digest, "little")
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= multiplier
    bits ^= bits >> 31
    uniform = ((bits >> 12).view(np.int64) + 0.5) * 2.0**-52  # Strictly between 0 and 1.
    noise: NDArray[np.float64] = -np.log(-np.log(uniform))
    return noise
