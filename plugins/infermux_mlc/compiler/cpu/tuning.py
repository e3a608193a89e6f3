"""What suits a CPU's instructions and vector registers."""

import attrs


@attrs.frozen(kw_only=True)
class Tuning:
    #: In LLVM's names.
    features: frozenset[str]
    #: The type of the matrix products' inputs, and of the KV cache.
    activations: str = "float32"
    cache_type: str = "float32"

    @property
    def lanes(self) -> int:
        """Of 32 bits, in a register."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def vectors(self) -> int:
        """Of sums for each of six rows. They leave a quarter of the registers for what is summed."""
        return 4 if self.features & {"avx512bw", "neon"} else 2

    @property
    def fetches_in_streams(self) -> bool:
        """Intel's cores with AVX-512. Only AMD's have SSE4a, and whether they would gain is not measured."""
        return self.lanes == 16 and "sse4a" not in self.features
