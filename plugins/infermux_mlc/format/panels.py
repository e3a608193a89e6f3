"""How a matrix lies in memory for the CPU's kernels.

A *panel* holds the weights of 64 outputs, so that each lane of a vector sums one output. It is cut along the
inputs into *stretches* that fit the first-level cache. A stretch holds its values, its scales and any
offsets, each as `[..., PANEL]`, so a thread reads one stream. Quantised values are unsigned. A 32-bit word
has four neighbouring inputs in its bytes, and at 4 bits the next four in the bytes' high halves.
"""

from typing import Literal

import attrs

#: `spread` matrices were multiplied by a Hadamard matrix, as their inputs will be. `blocks` and `offset` keep
#: the groups of a GGUF file. `rows8` has one exact scale a row.
Kind = Literal[
    "float32", "float16", "spread8", "spread4", "blocks8", "blocks4", "offset8", "offset4", "rows8"
]

PANEL = 64
#: Inputs that share a scale in `blocks` and `offset`.
GROUP = 32
#: What the codes of `spread4` stand for. Spread weights are close to normal, and these levels suit that best.
LEVELS = (-58, -44, -34, -27, -20, -14, -8, -3, 3, 8, 14, 20, 27, 34, 44, 58)
#: No 16 spread weights that AVX2 sums in one 16-bit lane have a greater Euclidean norm. See `ShortSums`.
WEIGHT_NORM = 232
_STRETCHES = (256, 192, 128, 64)


@attrs.frozen(kw_only=True)
class Panels:
    kind: Kind
    #: The inputs in a stretch.
    stretch: int

    @classmethod
    def of(cls, kind: Kind, inputs: int) -> "Panels":
        padded = inputs + -inputs % _STRETCHES[-1]
        sizes = _STRETCHES[-1:] if kind.startswith("float") else _STRETCHES
        return cls(kind=kind, stretch=next(size for size in sizes if padded % size == 0))

    @property
    def is_quantised(self) -> bool:
        return not self.kind.startswith("float")

    @property
    def is_spread(self) -> bool:
        return self.kind.startswith("spread")

    @property
    def has_offsets(self) -> bool:
        return self.kind.startswith("offset")

    @property
    def bits(self) -> int:
        return int(self.kind[-1 if self.is_quantised else -2 :])

    @property
    def zero(self) -> int:
        """The byte that stands for 0, once a code of `spread4` has been looked up."""
        return 8 if self.bits == 4 and not self.is_spread else 128

    @property
    def run(self) -> int:
        """The inputs that share a scale."""
        return GROUP if self.kind.startswith(("blocks", "offset")) else self.stretch

    @property
    def runs(self) -> int:
        return self.stretch // self.run

    @property
    def hadamard_size(self) -> int:
        return self.stretch & -self.stretch

    @property
    def scale_type(self) -> str:
        return "bfloat16" if self.is_spread else "float32" if self.kind == "rows8" else "float16"

    @property
    def value_bytes(self) -> int:
        """In a stretch of a panel."""
        return self.stretch * PANEL * self.bits // 8

    @property
    def stretch_bytes(self) -> int:
        scales = self.is_quantised * self.runs * PANEL * int(self.scale_type[-2:]) // 8
        return self.value_bytes + scales * (1 + self.has_offsets)

    def stretches(self, inputs: int) -> int:
        return -(-inputs // self.stretch)

    def shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        """Of a matrix, as bytes."""
        return -(-outputs // PANEL), self.stretches(inputs), self.stretch_bytes
