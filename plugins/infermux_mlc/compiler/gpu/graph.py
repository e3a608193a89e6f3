"""A `Program` as the Relax functions of MLC's model-library interface."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import attrs
from tvm import relax, tirx

from infermux_mlc.compiler.gpu.cache import add_cache
from infermux_mlc.compiler.gpu.kernels import GpuKernels
from infermux_mlc.format.program import MAX_ROWS, MAX_TOKENS, Node, Program, last_reads

Value = Any
#: Whose logits a function gives.
Rows = Literal["last", "chosen", "all"]

_BOUNDS = {"tokens": MAX_TOKENS, "rows": MAX_ROWS}


def build_module(program: Program, kernels: GpuKernels, metadata: Mapping[str, Any]) -> Any:
    graph = _Graph(program, kernels)
    with graph.builder.function("_metadata", []):
        graph.builder.emit_func_output(relax.StringImm(json.dumps(metadata)))
    add_cache(graph.builder, program, kernels)
    graph.add_embed()
    graph.add_forward("prefill", (1, "tokens"), "last")
    graph.add_forward("decode", (1, 1), "all")
    graph.add_forward("batch_prefill", (1, "tokens"), "chosen")
    graph.add_forward("batch_decode", ("rows", 1), "all")
    graph.add_forward("batch_verify", (1, "tokens"), "all")
    return graph.builder.finalize()


class _Tensors:
    """One function's tensors. All layers write into the same few: making one costs as much as a norm."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder
        self._spare: dict[object, list[Value]] = defaultdict(list)
        self._views: dict[object, Value] = {}

    def take(self, *shape: Value) -> Value:
        if spare := self._spare[_key(shape)]:
            return spare.pop()
        return self._builder.emit(relax.op.builtin.alloc_tensor(relax.ShapeExpr(shape), "float32", 0))

    def give_back(self, tensor: Value) -> None:
        self._spare[_key(tensor.ty.shape)].append(tensor)

    def view(self, tensor: Value, *shape: Value) -> Value:
        if (key := (tensor, _key(shape))) not in self._views:
            self._views[key] = self._builder.emit(relax.op.reshape(tensor, shape))
        return self._views[key]

    def by_head(self, tensor: Value, size: int) -> Value:
        return self.view(tensor, _count(tensor), int(tensor.ty.shape[2]) // size, size)


@attrs.frozen(kw_only=True, eq=False)
class _Arguments:
    """Of a function that gives logits."""

    embedded: Value
    #: The rows whose logits are wanted, where the caller chooses them.
    chosen: Value | None
    cache: Value
    parameters: Value
    #: The names of the sizes that vary.
    bounded: list[str]

    @classmethod
    def of(cls, leading: Sequence[int | str], width: int, rows: Rows, parameter_types: Any) -> Self:
        shape = [_size(extent) if isinstance(extent, str) else extent for extent in leading]
        chooses = rows == "chosen"
        return cls(
            embedded=relax.Var("embedded", relax.TensorType([*shape, width], "float32")),
            chosen=relax.Var("positions", relax.TensorType([_size("rows")], "int32")) if chooses else None,
            cache=relax.Var("cache", relax.AnyType()),
            parameters=relax.Var("weights", parameter_types),
            bounded=[extent for extent in leading if isinstance(extent, str)] + ["rows"] * chooses,
        )

    @property
    def in_order(self) -> list[Value]:
        return [x for x in (self.embedded, self.chosen, self.cache, self.parameters) if x is not None]


class _Graph:
    def __init__(self, program: Program, kernels: GpuKernels) -> None:
        self.builder = relax.BlockBuilder()
        self._program, self._kernels = program, kernels
        parameters = program.parameters
        self._numbers = {parameter.name: number for number, parameter in enumerate(parameters)}
        self._parameter_types = relax.TupleType([relax.TensorType(p.shape, p.dtype) for p in parameters])
        self._added: dict[object, Value] = {}

    def add_embed(self) -> None:
        node, count = self._program.nodes[0], _size("tokens")
        tokens = relax.Var("ids", relax.TensorType([count], "int32"))
        parameters = relax.Var("parameters", self._parameter_types)
        with self._function("embed", [tokens, parameters], ["tokens"], plans_result=True):
            out = _Tensors(self.builder).take(count, node.width)
            self._call(self._kernel(node, count), tokens, *self._weights(node, parameters), out)
            self.builder.emit_func_output(out)

    def add_forward(self, name: str, leading: tuple[int | str, int | str], rows: Rows) -> None:
        nodes = _for_all_rows(self._program.nodes) if rows == "all" else self._program.nodes
        given = _Arguments.of(leading, nodes[0].width, rows, self._parameter_types)
        # Room for every token's logits would be too much to set aside.
        plans_result = rows != "all" or "tokens" not in given.bounded
        with self._function(name, given.in_order, given.bounded, plans_result=plans_result):
            tensors, shape = _Tensors(self.builder), list(given.embedded.ty.shape)
            is_column = leading[0] != 1
            x = tensors.view(given.embedded, 1, shape[0], shape[2]) if is_column else given.embedded
            position_type = relax.TensorType([_count(x)], "int32")
            positions = self._call(_of_cache("get_query_positions"), given.cache, result=position_type)
            values = [x]
            for node, finished in zip(nodes[1:], last_reads(nodes)[1:], strict=True):
                values.append(self._emit(node, [values[n] for n in node.inputs], positions, given, tensors))
                for number in filter(None, finished):  # The first value is the caller's.
                    tensors.give_back(values[number])
            logits = tensors.view(values[-1], *shape[:2], nodes[-1].width) if is_column else values[-1]
            self.builder.emit_func_output(relax.Tuple([logits, given.cache]))

    def _emit(
        self, node: Node, inputs: list[Value], positions: Value, given: _Arguments, tensors: _Tensors
    ) -> Value:
        count = _count(inputs[0]) if inputs else positions.ty.shape[0]
        if node.operation == "wanted_rows":
            count, inputs = (
                (given.chosen.ty.shape[0], [*inputs, given.chosen])
                if given.chosen is not None
                else (1, inputs)
            )
        elif node.operation in ("angles", "scale_by_position"):
            inputs = [*inputs, positions]
        out = tensors.take(1, count, node.width)
        arguments = [*inputs, *self._weights(node, given.parameters), out]
        if node.operation in ("rotate", "attention"):
            arguments[0], arguments[-1] = (
                tensors.by_head(x, self._program.heads.size) for x in (inputs[0], out)
            )
        if node.operation == "attention":
            self._attention(node, given.cache, *arguments)
        else:
            self._call(self._kernel(node, count, last_row=given.chosen is None), *arguments)
        return out

    def _function(self, name: str, inputs: list[Value], bounded: Sequence[str], *, plans_result: bool) -> Any:
        attributes = {
            # With bounds, memory is planned once, rather than pooled for every length that comes.
            "tir_var_upper_bound": {size: _BOUNDS[size] for size in bounded},
            "relax.memory_plan_dynamic_func_output": plans_result,
            # The last is the weights. They are checked at load, and need not be again at every step.
            "num_input": len(inputs) - 1,
        }
        return self.builder.function(name, inputs, attributes, pure=False)

    def _attention(self, node: Node, cache: Value, qkv: Value, out: Value) -> None:
        settings = map(relax.prim_value, (node.layer, 1.0))  # The queries have had their scale already.
        attend = _of_cache("attention_with_fused_qkv")
        self._call(attend, cache, *settings, qkv, out, result=relax.TupleType([]))

    def _kernel(self, node: Node, count: Value, *, last_row: bool = False) -> Value:
        """Layers of one shape share their kernels, so depth adds next to nothing to the compile time."""
        one_row = isinstance(count, int | tirx.IntImm)
        last_row &= node.operation == "wanted_rows"
        if (key := (attrs.evolve(node, inputs=(), weights=None), one_row, last_row)) not in self._added:
            if last_row:
                function = self._kernels.last_row(node.width)
            elif node.operation == "rotate":
                function = self._kernels.rotate(node, self._program.heads, one_row=one_row)
            else:
                function = self._kernels.operation(node, one_row=one_row)
            # The builder keeps equal functions once.
            self._added[key] = self.builder.add_func(function, f"{node.operation}_{len(self._added)}")
        return self._added[key]

    def _weights(self, node: Node, parameters: Value) -> list[Value]:
        numbers = (self._numbers[part.name] for part in node.parameters(self._program.layout))
        return [self.builder.emit(relax.TupleGetItem(parameters, number)) for number in numbers]

    def _call(self, function: Value, *arguments: Value, result: Any = None) -> Value:
        return self.builder.emit(relax.Call(function, arguments, ty_args=[] if result is None else [result]))


def _for_all_rows(nodes: Sequence[Node]) -> list[Node]:
    """Without `wanted_rows`, which would only copy."""
    kept: list[Node] = []
    numbers: list[int] = []
    for node in nodes:
        inputs = tuple(numbers[source] for source in node.inputs)
        if node.operation == "wanted_rows":
            numbers.append(inputs[0])
        else:
            numbers.append(len(kept))
            kept.append(attrs.evolve(node, inputs=inputs))
    return kept


def _of_cache(name: str) -> Value:
    return relax.ExternFunc(f"vm.builtin.attention_kv_cache_{name}")


def _size(name: str) -> Value:
    return tirx.Var(name, "int64")


def _count(x: Value) -> Value:
    return x.ty.shape[1]


def _key(shape: Sequence[Value]) -> tuple[str | int, ...]:
    return tuple(extent.name if isinstance(extent, tirx.Var) else int(extent) for extent in shape)
