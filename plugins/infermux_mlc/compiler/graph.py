"""A `Program` as the Relax functions of MLC's model-library interface."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np
from tvm import relax, tirx

from infermux_mlc.compiler.kernels import Kernels, PrimFunc
from infermux_mlc.program import MAX_ROWS, MAX_TOKENS, Node, Program

Value = Any
#: Whose logits a function gives.
Rows = Literal["last", "chosen", "all"]

_ROTATE_BEFORE_CACHING = 1
_BOUNDS = {"tokens": MAX_TOKENS, "rows": MAX_ROWS}


def build_module(program: Program, kernels: Kernels, metadata: Mapping[str, Any]) -> Any:
    graph = _Graph(program, kernels)
    graph.add_metadata(metadata)
    graph.add_cache()
    graph.add_embed()
    graph.add_forward("prefill", (1, "tokens"), "last")
    graph.add_forward("decode", (1, 1), "all")
    graph.add_forward("batch_prefill", (1, "tokens"), "chosen")
    graph.add_forward("batch_decode", ("rows", 1), "all")
    graph.add_forward("batch_verify", (1, "tokens"), "all")
    return graph.builder.finalize()


class _Graph:
    def __init__(self, program: Program, kernels: Kernels) -> None:
        self.builder = relax.BlockBuilder()
        self._program, self._kernels = program, kernels
        self._numbers = {parameter.name: number for number, parameter in enumerate(program.parameters)}
        self._added: dict[object, Value] = {}

    def add_metadata(self, metadata: Mapping[str, Any]) -> None:
        with self.builder.function("_metadata", []):
            self.builder.emit_func_output(relax.StringImm(json.dumps(metadata)))

    def add_cache(self) -> None:
        heads, layers = self._program.heads, self._program.layers
        sizes = [_size(name) for name in ("sequences", "capacity", "chunk", "page", "sliding")]
        arguments = [relax.Var(size.name, relax.ShapeType([size])) for size in sizes]
        made = attrs.asdict(self._kernels.cache(heads), recurse=False)
        kernel = {name: self.builder.add_func(function, f"cache_{name}") for name, function in made.items()}
        attentions = ("prefill_new", "prefill_cached", "decode")
        with self.builder.function("create_tir_paged_kv_cache", arguments):
            frequencies = relax.const(np.array(heads.rope_frequencies, np.float32))
            # Required, but only for debugging and for trees of drafts. Calling it raises.
            absent = relax.ExternFunc("vm.builtin.null_value")
            cache = relax.call_pure_packed(
                "vm.builtin.paged_attention_kv_cache_create",
                relax.ShapeExpr(sizes),
                relax.ShapeExpr([0, layers]),
                *map(relax.prim_value, (heads.queries, heads.keys, heads.size, heads.size)),
                relax.ShapeExpr([0] * layers),  # Plain multi-head attention.
                *map(relax.prim_value, (False, _ROTATE_BEFORE_CACHING, 1.0, 1.0)),
                frequencies,  # In place of LongRoPE's factors, which are handed to the rotating kernel.
                frequencies,  # Only its type and device count: they become the cache's.
                kernel["append"],
                absent,
                *(relax.Tuple([relax.StringImm("tirx"), kernel[name]]) for name in attentions),
                *[relax.Tuple([])] * 5,  # Sliding windows, trees and latent attention.
                relax.Tuple([kernel["merge"]]),
                kernel["split_and_rotate"],
                kernel["copy_page"],
                absent,
                absent,
                ty_args=relax.AnyType(),
            )
            self.builder.emit_func_output(self.builder.emit(cache))

    def add_embed(self) -> None:
        node, count = self._program.nodes[0], _size("tokens")
        tokens, parameters = relax.Var("ids", relax.TensorType([count], "int32")), self._parameters()
        with self.builder.function("embed", [tokens, parameters], attrs=_planning(["tokens"], result=True)):
            inputs = [tokens, *self._weights(node, parameters)]
            self.builder.emit_func_output(self._call(self._kernel(node, count), inputs, [count, node.width]))

    def add_forward(self, name: str, leading: tuple[int | str, int | str], rows: Rows) -> None:
        nodes = self._program.nodes
        shape = [_size(extent) if isinstance(extent, str) else extent for extent in leading]
        bounded = [extent for extent in leading if isinstance(extent, str)]
        x = relax.Var("embedded", relax.TensorType([*shape, nodes[0].width], "float32"))
        cache, parameters = relax.Var("cache", relax.AnyType()), self._parameters()
        chosen = []
        if rows == "chosen":
            chosen = [relax.Var("positions", relax.TensorType([_size("rows")], "int32"))]
            bounded.append("rows")
        # Room for every token's logits would be too much to set aside.
        planning = _planning(bounded, result=rows != "all" or "tokens" not in bounded)
        with self.builder.function(name, [x, *chosen, cache, parameters], attrs=planning):
            is_column = leading[0] != 1
            values = [self._reshape(x, [1, shape[0], nodes[0].width]) if is_column else x]
            for node in nodes[1:]:
                inputs = [values[number] for number in node.inputs]
                if node.operation == "attention":
                    values.append(self._attention(node, inputs[0], cache))
                elif node.operation == "wanted_rows":
                    values.append(self._wanted_rows(node, inputs[0], rows, chosen))
                else:
                    count = _count(inputs[0])
                    inputs += self._weights(node, parameters)
                    values.append(self._call(self._kernel(node, count), inputs, [1, count, node.width]))
            logits = self._reshape(values[-1], [*shape, nodes[-1].width]) if is_column else values[-1]
            self.builder.emit_func_output(relax.Tuple([logits, cache]))

    def _attention(self, node: Node, qkv: Value, cache: Value) -> Value:
        heads, count = self._program.heads, _count(qkv)
        by_head = self._reshape(qkv, [count, heads.queries + 2 * heads.keys, heads.size])
        result = relax.call_dps_packed(
            "vm.builtin.attention_kv_cache_attention_with_fused_qkv",
            [cache, relax.prim_value(node.layer), relax.prim_value(node.scale), by_head],
            relax.TensorType([count, heads.queries, heads.size], "float32"),
        )
        return self._reshape(self.builder.emit(result), [1, count, node.width])

    def _wanted_rows(self, node: Node, x: Value, rows: Rows, chosen: Sequence[Value]) -> Value:
        if rows == "last":
            kernel = self._once(
                ("last_row", node.width), "last_row", lambda: self._kernels.last_row(node.width)
            )
            return self._call(kernel, [x], [1, 1, node.width])
        if rows == "chosen":
            count = chosen[0].ty.shape[0]
            return self._call(self._kernel(node, count), [x, *chosen], [1, count, node.width])
        return x

    def _kernel(self, node: Node, count: Value) -> Value:
        """Layers of one shape share their kernels, so depth adds next to nothing to the compile time."""
        one_row = self._kernels.specializes and isinstance(count, tirx.IntImm)
        key = (attrs.evolve(node, inputs=(), weights=None), one_row)
        return self._once(key, node.operation, lambda: self._kernels.operation(node, one_row=one_row))

    def _once(self, key: object, name: str, make: Callable[[], PrimFunc]) -> Value:
        if key not in self._added:
            self._added[key] = self.builder.add_func(make(), f"{name}_{len(self._added)}")
        return self._added[key]

    def _parameters(self) -> Value:
        types = [relax.TensorType(part.shape, part.dtype) for part in self._program.parameters]
        return relax.Var("parameters", relax.TupleType(types))

    def _weights(self, node: Node, parameters: Value) -> list[Value]:
        numbers = (self._numbers[part.name] for part in node.parameters(self._program.layout))
        return [self.builder.emit(relax.TupleGetItem(parameters, number)) for number in numbers]

    def _call(self, kernel: Value, inputs: Sequence[Value], shape: Sequence[Value]) -> Value:
        return self.builder.emit(relax.call_tir(kernel, inputs, relax.TensorType(shape, "float32")))

    def _reshape(self, x: Value, shape: Sequence[Value]) -> Value:
        return self.builder.emit(relax.op.reshape(x, shape))


def _size(name: str) -> Value:
    return tirx.Var(name, "int64")


def _count(x: Value) -> Value:
    return x.ty.shape[1]


def _planning(bounded: Sequence[str], *, result: bool) -> dict[str, Any]:
    """With bounds, memory is planned once, rather than pooled for every length that comes."""
    return {
        "tir_var_upper_bound": {name: _BOUNDS[name] for name in bounded},
        "relax.memory_plan_dynamic_func_output": result,
    }
