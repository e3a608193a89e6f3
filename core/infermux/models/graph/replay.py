"""A graph and its weights, as calls of a backend's operations."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar, cast

import attrs
import numpy as np

from infermux.contract.all_operations import AllOperations
from infermux.contract.model import graph
from infermux.contract.model.expert_layers import MixExperts
from infermux.contract.model.graph import Rope, Value
from infermux.contract.model.recurrent_layers import Recurrent
from infermux.contract.operations import Activation, Attention, BlockFormat, LayerNorm, Operations
from infermux.contract.protocols import Floats
from infermux.models.graph.calibration import BRIEF_TOKENS, SAMPLE_TOKENS, Compute, SampleRun
from infermux.models.graph.expert_weights import read_experts
from infermux.models.graph.recurrent_replay import build_recurrent
from infermux.models.graph.rows import whole_rows_first
from infermux.models.graph.spread_stream import spread_stream
from infermux.models.graph.weights import Weights

T = TypeVar("T")


@attrs.frozen
class GraphArchitecture:
    _logits: Value
    _weights: Weights
    max_positions: int
    #: Gives operations that compute the values of so many tokens of the sample text.
    _calibrate: Callable[[int], Operations[Floats]] | None = None

    @property
    def vocab_size(self) -> int:
        return self._logits.width

    @property
    def block_formats(self) -> set[BlockFormat]:
        return self._weights.block_formats()

    @property
    def operations(self) -> frozenset[str]:
        return frozenset(value.operation.name for value in self._logits.history())

    def build(self, operations: Operations[T]) -> T:
        more = cast(AllOperations[T], operations)  # The backend has stated all that this graph needs.
        built: dict[Value, T] = {}
        order = whole_rows_first(self._logits)
        layers = {
            value: number
            for kind in (graph.Attend, Recurrent)
            for number, value in enumerate(x for x in order if isinstance(x.operation, kind))
        }
        sample, brief = (
            SampleRun(order, partial(self._start_sample, layers, n)) for n in (SAMPLE_TOKENS, BRIEF_TOKENS)
        )
        for value in order:
            inputs = [built[x] for x in value.inputs]
            if isinstance(value.operation, graph.Project):
                linear = self._weights.linear(value.operation)
                weight = attrs.evolve(
                    linear.weight,
                    sample_inputs=partial(sample.input_of, value) if self._calibrate else None,
                    brief_inputs=partial(brief.input_of, value) if self._calibrate else None,
                )
                built[value] = more.linear(inputs[0], attrs.evolve(linear, weight=weight))
            else:
                built[value] = self._build(value, inputs, more, layers)
        return built[self._logits]

    def spread(self) -> "GraphArchitecture | None":
        logits = spread_stream(self._logits)
        return attrs.evolve(self, logits=logits) if logits else None

    def _start_sample(self, layers: Mapping[Value, int], tokens: int) -> Compute:
        assert self._calibrate
        operations = cast(AllOperations[Floats], self._calibrate(tokens))
        return lambda value, inputs: self._build(value, inputs, operations, layers)

    def _build(self, value: Value, inputs: list[T], to: AllOperations[T], layers: Mapping[Value, int]) -> T:
        weights, width = self._weights, value.width
        match value.operation, inputs:
            case graph.Embed() as embed, []:
                return to.embedding(weights.table(embed))
            case graph.ReplaceRows(), [x]:
                return to.replace_rows(x)
            case graph.Project() as project, [x]:
                return to.linear(x, weights.linear(project))
            case graph.Normalize() as norm, [x]:
                return to.norm(x, weights.norm(norm, width))
            case graph.NormalizeGroups(norm=norm, size=size), [x]:
                return to.grouped_norm(x, weights.norm(norm, size), width)
            case graph.LayerNormalize() as norm, [x]:
                weight, bias = weights.array(norm.weight, width, 1), weights.array(norm.bias, width, 0)
                return to.layer_norm(x, LayerNorm(weight=weight, bias=bias, epsilon=norm.epsilon))
            case graph.AttendWithSinks() as attend, [x]:
                return to.sink_attention(
                    x, self._attention(attend, layers[value]), weights.read(attend.sinks)
                )
            case graph.Attend() as attend, [x]:
                return to.attention(x, self._attention(attend, layers[value]))
            case graph.AttendShared(query_norm=query_norm), [x, _]:
                earlier = value.inputs[1]
                like = attrs.evolve(
                    cast(graph.Attend, earlier.operation), query_norm=query_norm, key_norm=None
                )
                return to.shared_attention(x, self._attention(like, layers[earlier]))
            case Recurrent(), _:
                return build_recurrent(value, inputs, to, weights, layers[value])
            case MixExperts() as mix, [x, scores]:
                return to.experts(x, scores, read_experts(mix, weights))
            case graph.Gate(function), [x]:
                return to.activation(x, Activation(function=function, size=width))
            case graph.Apply(function), [x]:
                return to.apply(x, function)
            case graph.Add(), [x, y]:
                return to.add(x, y)
            case graph.Multiply(), [x, y]:
                return to.multiply(x, y)
            case graph.MultiplyGroups(), [x, factors]:
                return to.multiply_groups(x, factors, width // value.inputs[1].width, width)
            case graph.Weigh(tensor), [x]:
                return to.weigh(x, np.resize(weights.read(tensor), width))
            case graph.Scale(factor), [x]:
                return to.scale(x, factor)
            case graph.ScaleByPosition(growth=growth, period=period), [x]:
                return to.scale_by_position(x, growth, period)
            case graph.Columns(start), [x]:
                return to.columns(x, start, start + width)
            case graph.GroupedColumns(start=start, stop=stop, size=size), [x]:
                return to.grouped_columns(x, start, stop, size, value.inputs[0].width)
            case graph.Concatenate(), parts:
                return to.concatenate(parts)
            case graph.WantedRows(), [x]:
                return to.wanted_rows(x)
        raise NotImplementedError(value.operation)

    def _attention(self, attend: graph.Attend, layer: int) -> Attention:
        size = attend.head_size
        rope = attend.rope or Rope(frequencies=(0,) * (size // 2))
        rotary_size = 2 * len(rope.frequencies)
        hides_tokens = attend.window is not None and attend.window < self.max_positions
        return Attention(
            layer=layer,
            heads=attend.heads,
            kv_heads=attend.kv_heads,
            head_size=size,
            scale=attend.scale,
            rope_frequencies=_floats(rope.frequencies),
            rotary_size=None if rotary_size == size else rotary_size,
            rope_scale=None if rope.scale == 1 else rope.scale,
            long_rope_frequencies=_floats(rope.long_frequencies) if rope.long_frequencies else None,
            window=attend.window if hides_tokens else None,
            query_norm=self._weights.norm(attend.query_norm, size) if attend.query_norm else None,
            key_norm=self._weights.norm(attend.key_norm, size) if attend.key_norm else None,
        )


def _floats(values: tuple[float, ...]) -> Floats:
    return np.array(values, np.float32)
