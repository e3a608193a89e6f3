"""Times words by warping the cross-attention of the alignment heads along the audio."""

import string
from collections.abc import Iterable, Sequence

import attrs
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from infermux.contract.protocols import Floats, Tokenizer
from infermux.text.detokenizer import Detokenizer

_UNSPACED_LANGUAGES = ("ja", "lo", "my", "th", "yue", "zh")
_OPENING, _CLOSING = "\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"


def token_ends(attention: Iterable[Floats], filter_width: int) -> list[int]:
    """The tick at which each token ends, from each head's `[tokens, ticks]`."""
    heads = np.stack([_sharpened(head, filter_width) for head in attention])
    return _warp(-np.asarray(heads.mean(axis=0, dtype=np.float64)))


def _sharpened(weights: Floats, width: int) -> Floats:
    spread = weights.std(axis=0)
    scores: Floats = (weights - weights.mean(axis=0)) / np.where(spread > 0, spread, 1)
    half = width // 2
    if scores.shape[1] <= half:
        return scores
    padded = np.pad(scores, ((0, 0), (half, half)), mode="reflect")
    return np.sort(sliding_window_view(padded, 2 * half + 1, axis=1))[..., half]


def _warp(cost: NDArray[np.float64]) -> list[int]:
    """The column at which the cheapest monotonic path from corner to corner enters each row."""
    # A path enters a row at some column and then runs along it, so a row is one running minimum.
    arrivals = np.full(cost.shape[1], np.inf)
    arrivals[0] = 0
    rows = []
    for row in cost:
        running = np.cumsum(row)
        entries = arrivals - (running - row)
        totals = running + np.minimum.accumulate(entries)
        diagonal = np.concatenate([[np.inf], totals[:-1]])
        arrivals = np.minimum(totals, diagonal)
        rows.append((entries, diagonal < totals))
    columns: list[int] = []
    last = cost.shape[1] - 1
    for entries, leaves_diagonally in reversed(rows):
        if columns:
            last = columns[-1] - int(leaves_diagonally[columns[-1]])
        columns.append(int(entries[: last + 1].argmin()))
    return columns[::-1]


@attrs.frozen
class Piece:
    """Text, and the positions of its first and last tokens."""

    text: str
    first: int
    last: int

    def __add__(self, other: "Piece") -> "Piece":
        return Piece(self.text + other.text, self.first, other.last)


def split_words(tokens: Sequence[int], tokenizer: Tokenizer, language: str) -> list[Piece]:
    """Words with their punctuation. Where a language has no spaces, each run of whole characters is one."""
    pieces: list[Piece] = []
    detokenizer, text, first = Detokenizer(tokenizer.decode), "", 0
    for index, token in enumerate(tokens):
        text += detokenizer.push(token)
        if not detokenizer.settled and index < len(tokens) - 1:
            continue
        piece = Piece(text + detokenizer.flush(), first, index)
        text, first = "", index + 1
        begins = piece.text.startswith(" ") or piece.text in string.punctuation
        if piece.text and (not pieces or begins or language in _UNSPACED_LANGUAGES):
            pieces.append(piece)
        elif piece.text:
            pieces[-1] += piece
    words: list[Piece] = []
    for piece in pieces:
        opened = words and words[-1].text.startswith(" ") and not words[-1].text.strip(f" {_OPENING}")
        if opened or (words and piece.text in _CLOSING):
            words[-1] += piece
        else:
            words.append(piece)
    return [word for word in words if word.text.strip()]
