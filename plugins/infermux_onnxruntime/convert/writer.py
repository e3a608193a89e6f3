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
