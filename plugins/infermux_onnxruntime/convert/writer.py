"""The core's writer of ONNX graphs, with what a decoder needs besides."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from infermux import plugin

MICROSOFT = "com.microsoft"


class GraphWriter(plugin.GraphWriter):
    def input(self, name: str, shape: Sequence[int | str], dtype: DTypeLike = np.float32) -> ir.Value:
        """The first call with a name adds it to the graph."""
        known = next((value for value in self.graph.inputs if value.name == name), None)
        return known or super().input(name, shape, dtype)

    def cast(self, x: ir.Value, dtype: DTypeLike) -> ir.Value:
        return self.op("Cast", x, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        """A size of 0 keeps that axis as it is, and -1 takes what is left."""
        return self.op("Reshape", x, self.integers(shape))

    def split(self, x: ir.Value, widths: Sequence[int]) -> Sequence[ir.Value]:
        return self.ops("Split", x, self.integers(widths), outputs=len(widths), axis=-1)

    def multiply_groups(self, x: ir.Value, factors: ir.Value, size: int, width: int) -> ir.Value:
        """Each run of `size` values times its own factor."""
        if size == width:
            return self.op("Mul", x, factors)
        product = self.op("Mul", self.reshape(x, 0, -1, size), self.reshape(factors, 0, -1, 1))
        return self.reshape(product, 0, -1, width)

    def fuse_residual_norms(self) -> None:
        """Make one operator of each sum and the norm that reads it. The runtime does not, for this norm."""
        for norm in [node for node in self.graph if node.op_type == "SimplifiedLayerNormalization"]:
            total, weight = norm.inputs
            if total and (add := total.producer()) and add.op_type == "Add":
                inputs, epsilon = [*add.inputs, weight], {"epsilon": norm.attributes["epsilon"]}
                if any(value and value.is_initializer() for value in add.inputs):
                    continue  # A bias, which is not of the same shape.
                fused = ir.node(f"Skip{norm.op_type}", inputs, epsilon, domain=MICROSOFT, num_outputs=4)
                self.graph.insert_after(add, fused)
                fused.outputs[1].name = fused.outputs[2].name = ""
                norm.outputs[0].replace_all_uses_with(fused.outputs[0])
                total.replace_all_uses_with(fused.outputs[3])
                self.graph.remove([norm, add], safe=True)
