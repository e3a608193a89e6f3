"""What suits a CPU's vector registers."""

from collections.abc import Sequence
from typing import Self

import attrs


@attrs.frozen(kw_only=True)
class Tuning:
    #: Rows that share each load of weights, largest first. Their sums must fit the vector registers.
    tiles: tuple[int, ...]
    #: Floats of attention's output that are summed in registers at once.
    attention_sums: int
    #: The 32-bit lanes of `pmaddwd`, or `None` to multiply quantised weights as floats.
    integer_lanes: int | None

    @classmethod
    def choose(cls, features: Sequence[str], activations: str) -> Self:
        wide = "avx512bw" in features
        return cls(
            tiles=(8, 4, 1) if wide else (4, 2, 1),
            attention_sums=256 if wide else 64,
            integer_lanes=(16 if wide else 8) if activations == "int16" else None,
        )
