"""Shows experts as graphs name them, in two tensors a layer, where a checkpoint has three for each expert."""

import re
from collections import Counter

import numpy as np

from infermux.contract.errors import ModelError
from infermux.contract.protocols import Floats
from infermux.models.graph.weights import Tensors

_ONE_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_PARTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_EVERY_ROW = slice(None)


class StackedExperts:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self.name = tensors, tensors.name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._counts: Counter[str] = Counter()
        for name, shape in tensors.shapes.items():
            if match := _ONE_EXPERT.fullmatch(name):
                stacked = f"{match[1]}.{'down_proj' if match[2] == 'down' else 'gate_up_proj'}"
                self._counts[stacked] += 1
                self.shapes[stacked] = ()  # Known once `require` has checked each part.
            else:
                self.shapes[name] = shape

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._counts:
            self._tensors.require(name, shape)
            return
        experts, outputs, inputs = shape
        for expert in range(experts):
            for part in (parts := _parts(name, expert)):
                self._tensors.require(part, (outputs // len(parts), inputs))
        if self._counts[name] > experts * len(parts):
            raise ModelError(f"{self.name} holds more than the {experts} experts of its config.json.")
        self.shapes[name] = shape

    def read(self, name: str, rows: slice = _EVERY_ROW) -> Floats:
        if name not in self._counts:
            return self._tensors.read(name, rows)
        experts = range(self.shapes[name][0])[rows]
        return np.stack([np.concatenate([*map(self._tensors.read, _parts(name, x))]) for x in experts])


def _parts(stacked: str, expert: int) -> list[str]:
    layer, _, kind = stacked.rpartition(".")
    return [f"{layer}.{expert}.{part}_proj.weight" for part in _PARTS[kind]]
