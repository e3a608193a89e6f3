"""A model as a graph of operations. It holds no weights: it names the tensors that a checkpoint must have."""

from collections.abc import Iterator
from typing import ClassVar

import attrs

from infermux.contract.operations import Function, GateFunction


@attrs.frozen
class Tensor:
    name: str
    shape: tuple[int, ...]


@attrs.frozen(kw_only=True)
class Rope:
    """Rotary position embeddings. The first `2 * len(frequencies)` values of each head rotate."""

    #: Radians a position.
    frequencies: tuple[float, ...]
    #: Multiplies the rotated values.
    scale: float = 1
    #: LongRoPE's, for a context longer than the model was first trained on.
    long_frequencies: tuple[float, ...] | None = None


@attrs.frozen
class Operation:
    #: The method of a backend's `Operations` that builds it.
    name: ClassVar[str]
    #: Whether it must see every token of a step, and not only those whose logits are wanted.
    needs_all_rows: ClassVar[bool] = False

    def tensors(self) -> Iterator[Tensor]:
        """Those that it reads from the checkpoint."""
        for field in attrs.astuple(self, recurse=False):
            for part in field if isinstance(field, tuple) else [field]:
                if isinstance(part, Tensor):
                    yield part
                elif isinstance(part, Operation):
                    yield from part.tensors()
                elif isinstance(part, Module):
                    yield from filter(None, (part.weight, part.bias))


@attrs.frozen(eq=False, repr=False)
class Value:
    """The result of an operation: one row of `width` numbers for each token. It takes `+` and `*`.

    A product with a narrower value multiplies each run of this one, such as a head, by its own factor.
    """

    operation: Operation
    inputs: tuple["Value", ...]
    width: int

    def __add__(self, other: "Value") -> "Value":
        return self._pair(Add(), other)

    def __mul__(self, other: "Value | float") -> "Value":
        if not isinstance(other, Value):
            return self if other == 1 else Value(Scale(float(other)), (self,), self.width)
        if other.width < self.width and not self.width % other.width:
            return Value(MultiplyGroups(), (self, other), self.width)
        return self._pair(Multiply(), other)

    def _pair(self, operation: Operation, other: "Value") -> "Value":
        if other.width != self.width:
            raise ValueError(f"cannot {operation.name} rows of {self.width} and {other.width} values")
        return Value(operation, (self, other), self.width)

    def history(self) -> list["Value"]:
        """All that this value is computed from, each after its inputs, and last itself."""
        done: dict[Value, None] = {}
        pending = [self]  # A stack, since a model is deeper than Python may recurse.
        while pending:
            if missing := next((x for x in pending[-1].inputs if x not in done), None):
                pending.append(missing)
            else:
                done[pending.pop()] = None
        return list(done)


@attrs.frozen(kw_only=True)
class Embed(Operation):
    name = "embedding"
    needs_all_rows = True
    table: Tensor
    #: Set by the pass that spreads outliers.
    is_spread: bool = False


@attrs.frozen
class ReplaceRows(Operation):
    """Puts an image's rows in the place of its tokens' embeddings."""

    name = "replace_rows"
    needs_all_rows = True


@attrs.frozen(kw_only=True)
class Normalize(Operation):
    """RMS norm of the whole row, times `(weight + offset) * gain`."""

    name = "norm"
    weight: Tensor | None
    epsilon: float
    offset: float = 0
    gain: float = 1


@attrs.frozen(kw_only=True)
class NormalizeGroups(Operation):
    """`norm` on each run of `size` values, such as a head."""

    name = "grouped_norm"
    norm: Normalize
    size: int


@attrs.frozen(kw_only=True)
class LayerNormalize(Operation):
    name = "layer_norm"
    weight: Tensor | None
    bias: Tensor | None
    epsilon: float


@attrs.frozen(kw_only=True)
class Module:
    """One linear layer of a checkpoint, with its result multiplied by `gain`."""

    name: str
    inputs: int
    outputs: int
    biased: bool = False
    gain: float = 1

    @property
    def weight(self) -> Tensor:
        return Tensor(f"{self.name}.weight", (self.outputs, self.inputs))

    @property
    def bias(self) -> Tensor | None:
        return Tensor(f"{self.name}.bias", (self.outputs,)) if self.biased else None


@attrs.frozen(kw_only=True)
class Project(Operation):
    """Linear layers that read the same input, stacked so that one product does for all."""

    name = "linear"
    modules: tuple[Module, ...]
    #: It gives the logits.
    is_head: bool = False
    #: The embeddings, which serve as the weights unless the checkpoint holds different ones.
    tied_to: Tensor | None = None
    # Passes set the rest.
    sensitive: bool = False
    lora_rank: int | None = None
    #: Its input is spread, and these norm weights have moved into its matrix.
    reads_spread: Normalize | None = None
    writes_spread: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return sum(module.outputs for module in self.modules), self.modules[0].inputs

    @property
    def matrix_name(self) -> str:
        return "+".join(m.weight.name + ("" if m.gain == 1 else f" times {m.gain}") for m in self.modules)


@attrs.frozen(kw_only=True)
class Attend(Operation):
    """Causal attention. Its input holds the queries, then the keys, then the values."""

    name = "attention"
    needs_all_rows = True
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    window: int | None = None
    query_norm: Normalize | None = None
    key_norm: Normalize | None = None


@attrs.frozen(kw_only=True)
class AttendWithSinks(Attend):
    name = "sink_attention"
    sinks: Tensor


@attrs.frozen(kw_only=True)
class AttendShared(Operation):
    """Its inputs are the queries, and the result of the `Attend` whose keys and values they read."""

    name = "shared_attention"
    needs_all_rows = True
    query_norm: Normalize | None = None


@attrs.frozen
class Gate(Operation):
    """`function` of the first half of its input, times the second half."""

    name = "activation"
    function: GateFunction


@attrs.frozen
class Apply(Operation):
    name = "apply"
    function: Function


@attrs.frozen
class Add(Operation):
    name = "add"


@attrs.frozen
class Multiply(Operation):
    name = "multiply"


@attrs.frozen
class MultiplyGroups(Operation):
    """Its second input has one factor for each run of the first."""

    name = "multiply_groups"


@attrs.frozen
class Weigh(Operation):
    name = "weigh"
    #: As wide as the row, or one value for all.
    weights: Tensor


@attrs.frozen
class Scale(Operation):
    name = "scale"
    factor: float


@attrs.frozen(kw_only=True)
class ScaleByPosition(Operation):
    name = "scale_by_position"
    needs_all_rows = True
    growth: float
    period: int


@attrs.frozen
class Columns(Operation):
    name = "columns"
    start: int


@attrs.frozen(kw_only=True)
class GroupedColumns(Operation):
    name = "grouped_columns"
    start: int
    stop: int
    size: int


@attrs.frozen
class Concatenate(Operation):
    name = "concatenate"


@attrs.frozen
class WantedRows(Operation):
    name = "wanted_rows"
