"""TVM's ONNX importer, scheduled for this CPU. Run it as a module, with GRAPH.onnx and LIBRARY."""

import sys
from pathlib import Path
from typing import Any

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from infermux_mlc.format.job import STAGE_DONE
from infermux_mlc.graph import outside_weights

# A tile of a product that fits the registers of AVX2 and NEON.
_TILE_ROWS, _TILE_COLUMNS = 4, 16
_SPATIAL = 0  # A kind of iterator; the other is a reduction.


class _MultiHeadAttention(onnx_frontend.OnnxOpConverter):  # type: ignore[misc]
    """The plain form of ONNX Runtime's operator, which the importer lacks."""

    @classmethod
    def _impl_v1(cls, builder: Any, inputs: Any, attributes: Any, _: Any) -> Any:
        if len(inputs) != 3 or attributes.keys() - {"num_heads", "tvm_custom"}:
            raise NotImplementedError("MultiHeadAttention with a mask, a bias, a scale or a cache")
        batch, positions, width = map(int, inputs[0].ty.shape)
        heads = attributes["num_heads"]
        queries, keys, values = (
            relax.op.permute_dims(relax.op.reshape(x, [batch, -1, heads, width // heads]), axes)
            for x, axes in zip(inputs, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = relax.op.matmul(queries * relax.const((width // heads) ** -0.5, "float32"), keys)
        mixed = relax.op.matmul(relax.op.nn.softmax(scores), values)
        return relax.op.reshape(relax.op.permute_dims(mixed, [0, 2, 1, 3]), [batch, positions, width])


def _imported(path: Path) -> Any:
    model = onnx.load(path, load_external_data=False)
    for tensor in outside_weights(model.graph):
        model.graph.input.append(
            onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        )
        model.graph.initializer.remove(tensor)
    onnx.load_external_data_for_model(model, str(path.parent))
    # The importer has no public way to add an operator. This process is ours alone.
    converters = onnx_frontend._get_convert_map() | {"MultiHeadAttention": _MultiHeadAttention}
    onnx_frontend._get_convert_map = lambda: converters
    return onnx_frontend.from_onnx(model)


def _scheduled(function: Any) -> Any:
    """TVM's own loops are scalar, on one thread."""
    schedule = tvm.s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        loops, statement = schedule.get_loops(block), schedule.get(block)
        kinds = [variable.iter_type for variable in statement.iter_vars]
        spatial = loops[: next((i for i, kind in enumerate(kinds) if kind != _SPATIAL), len(kinds))]
        if len(loops) != len(kinds) or not spatial:
            continue
        if statement.name_hint == "matmul" and len(spatial) > 1:
            _tile_product(schedule, block, loops)
        else:
            schedule.parallel(schedule.fuse(*spatial[: max(1, len(spatial) - 1)]))
    return schedule.mod["main"].with_attrs(function.attrs).without_attr("global_symbol")


def _tile_product(schedule: Any, block: Any, loops: list[Any]) -> None:
    def split(loop: Any, most: int) -> Any:
        extent = int(schedule.get(loop).extent)
        return schedule.split(loop, [None, max(n for n in range(1, most + 1) if extent % n == 0)])

    *batch, rows, columns, depth = loops
    (rows, row), (columns, column) = split(rows, _TILE_ROWS), split(columns, _TILE_COLUMNS)
    schedule.reorder(columns, rows, depth, row, column)
    schedule.parallel(schedule.fuse(*batch, columns, rows))
    schedule.unroll(row)
    schedule.vectorize(column)
    schedule.decompose_reduction(block, depth)


def main(graph: str, library: str) -> None:
    target = tvm.target.Target.from_device("cpu")
    with target:
        passes = [relax.transform.FuseTransposeMatmul(), relax.transform.LegalizeOps()]
        passes += [relax.transform.RewriteDataflowReshape(), relax.transform.DeadCodeElimination()]
        module = tvm.transform.Sequential(passes)(_imported(Path(graph)))
        print(STAGE_DONE, flush=True)
        for name, function in module.functions_items():
            if isinstance(function, tvm.tirx.PrimFunc):
                module[name] = _scheduled(function)
        executable = relax.build(module, target)
    print(STAGE_DONE, flush=True)
    executable.export_library(library)
    print(STAGE_DONE, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
