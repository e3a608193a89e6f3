"""The layers that a family describes its model with."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Self

import attrs

from infermux.contract.errors import ModelError
from infermux.contract.experts import ClampedGate
from infermux.contract.model import graph, recurrent_layers
from infermux.contract.model.config import ModelConfig
from infermux.contract.model.expert_layers import MixExperts
from infermux.contract.model.family import Family, LanguageModel
from infermux.contract.model.graph import Module, Rope, Tensor, Value
from infermux.contract.operations import Function

# Each of these changes the result when it is set, so a family that does not follow it must not run.
_SWITCHES = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "per_layer_config",
    "qk_layer_norms",
    "rope_interleaved",
    "use_bidirectional_attention",
    "use_resampler",
)


@attrs.frozen
class Network:
    """Each method gives the result of one layer. A `name` is the layer's in the checkpoint.

    Describe the model plainly. Stacking matrices and folding constants into weights come later.
    """

    _families: Mapping[str, Family]
    _prefix: str = ""
    _sees_images: bool = False

    def at(self, name: str) -> Self:
        """The same, with every name under this one."""
        return attrs.evolve(self, prefix=f"{self._prefix}{name}.")

    def text_model(self, config: ModelConfig, *, sees_images: bool = False) -> LanguageModel:
        """The model that `config` names, by its own family, as the text part of a multimodal checkpoint."""
        if (family := self._families.get(config.get("model_type", ""))) is None:
            raise ModelError(f"the model types that are converted are {', '.join(sorted(self._families))}")
        if key := next((key for key in _SWITCHES if config.get(key) and key not in family.handles), None):
            raise ModelError(f"{key} in config.json is not supported")
        if config.get("is_causal") is False:
            raise ModelError("is_causal = false in config.json is not supported")
        return family.build(config, attrs.evolve(self, sees_images=sees_images))

    def embedding(self, name: str, vocab_size: int, width: int) -> Value:
        x = Value(graph.Embed(table=self._tensor(f"{name}.weight", vocab_size, width)), (), width)
        return _same_width(graph.ReplaceRows(), x) if self._sees_images else x

    def linear(self, x: Value, name: str, outputs: int, *, bias: bool = False) -> Value:
        module = Module(name=self._prefix + name, inputs=x.width, outputs=outputs, biased=bias)
        return Value(graph.Project(modules=(module,)), (x,), outputs)

    def head(self, x: Value, name: str, *, tied: bool, bias: bool = False) -> Value:
        """The logits. A `tied` head has the embeddings' weights."""
        table = next(v.operation.table for v in x.history() if isinstance(v.operation, graph.Embed))
        module = Module(name=self._prefix + name, inputs=x.width, outputs=table.shape[0], biased=bias)
        head = graph.Project(modules=(module,), is_head=True, tied_to=table if tied else None)
        return Value(head, (x,), module.outputs)

    def norm(
        self, x: Value, name: str | None, epsilon: float, *, size: int | None = None, offset: float = 0
    ) -> Value:
        """RMS norm of each run of `size` values, or of the whole row. `offset` is added to its weights."""
        size = size or x.width
        if x.width % size:
            raise ValueError(f"a row of {x.width} values has no groups of {size}")
        weight = self._tensor(f"{name}.weight", size) if name else None
        norm = graph.Normalize(weight=weight, epsilon=epsilon, offset=offset)
        return _same_width(norm if size == x.width else graph.NormalizeGroups(norm=norm, size=size), x)

    def layer_norm(self, x: Value, name: str | None, epsilon: float, *, bias: bool = True) -> Value:
        """Without a `name`, it has no weights."""
        weight = self._tensor(f"{name}.weight", x.width) if name else None
        shift = self._tensor(f"{name}.bias", x.width) if name and bias else None
        return _same_width(graph.LayerNormalize(weight=weight, bias=shift, epsilon=epsilon), x)

    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        *,
        head_size: int,
        rope: Rope | None,
        scale: float | None = None,
        window: int | None = None,
        sinks: str | None = None,
    ) -> Value:
        """Causal grouped-query attention over the KV cache. With a `window`, a token sees only that many.

        `scale` multiplies the scores, and defaults to `head_size ** -0.5`. `sinks` names a tensor with a
        score for each head, which joins its softmax.
        """
        if keys.width != values.width or queries.width % head_size or keys.width % head_size:
            raise ValueError(f"queries, keys and values must be whole heads of {head_size}")
        heads, kv_heads = queries.width // head_size, keys.width // head_size
        if heads % kv_heads:
            raise ModelError(
                f"config.json is malformed: {heads} heads cannot share {kv_heads} key-value heads"
            )
        attend = graph.Attend(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=head_size**-0.5 if scale is None else scale,
            rope=rope,
            window=window,
        )
        if sinks:
            fields = attrs.asdict(attend, recurse=False)
            attend = graph.AttendWithSinks(**fields, sinks=self._tensor(sinks, heads))
        return Value(attend, (self.concatenate(queries, keys, values),), queries.width)

    def shared_attention(self, queries: Value, earlier: Value) -> Value:
        """Like the `attention` that gave `earlier`, and over its keys and values, but with other queries."""
        if type(earlier.operation) is not graph.Attend or queries.width != earlier.width:
            raise ValueError("shared attention needs the result of a plain attention with as many heads")
        return Value(graph.AttendShared(), (queries, earlier), queries.width)

    def convolution(
        self, x: Value, name: str, taps: int, *, bias: bool = False, function: Function | None = None
    ) -> Value:
        """Causal, and of each column alone, over the last `taps` tokens."""
        convolve = recurrent_layers.Convolve(
            weight=self._tensor(f"{name}.weight", x.width, 1, taps),
            bias=self._tensor(f"{name}.bias", x.width) if bias else None,
            function="silu" if function == "silu" else None,
        )
        y = _same_width(convolve, x)
        return self.apply(function, y) if function and function != convolve.function else y

    def delta_rule(
        self, qkv: Value, steps: Value, strengths: Value, *, key_heads: int, key_size: int
    ) -> Value:
        """Gated DeltaNet, with the tensors `A_log` and `dt_bias`. `steps` has a value for each value head."""
        rule = recurrent_layers.FollowDeltaRule(**self._decay(steps), key_heads=key_heads, key_size=key_size)
        width = _width_of_heads(qkv.width - 2 * key_heads * key_size, steps.width, key_heads)
        return Value(rule, (qkv, steps, strengths), width)

    def selective_scan(self, xbc: Value, steps: Value, *, groups: int, state_size: int) -> Value:
        """Mamba 2, with the tensors `A_log`, `dt_bias` and `D`. `steps` has a value for each head."""
        skip = self._tensor("D", steps.width)
        scan = recurrent_layers.Scan(**self._decay(steps), groups=groups, state_size=state_size, skip=skip)
        return Value(
            scan, (xbc, steps), _width_of_heads(xbc.width - 2 * groups * state_size, steps.width, groups)
        )

    def experts(
        self,
        x: Value,
        scores: Value,
        name: str,
        *,
        size: int,
        chosen: int,
        function: Function | ClampedGate,
        normalize: bool = True,
        bias: bool = False,
        gains: str | None = None,
        transposed: bool = False,
    ) -> Value:
        """Gated feed-forward blocks of inner width `size`, of which a row uses those with its best `scores`.

        Their weights are the softmax of the `chosen` scores, or without `normalize` that of all. `gains`
        names a tensor with a factor for each expert. `transposed` is gpt-oss's way of storing them.
        """
        count, order = scores.width, -1 if transposed else 1
        if chosen > count:
            raise ModelError(f"config.json is malformed: a token cannot use {chosen} of {count} experts")
        if not (isinstance(function, ClampedGate) or function == "silu" or function == "gelu_tanh"):
            raise ModelError(f"experts with the activation function '{function}' are not supported")
        mix = MixExperts(
            chosen=chosen,
            normalizes=normalize,
            function=function,
            gate_up=self._tensor(f"{name}.gate_up_proj", count, *(2 * size, x.width)[::order]),
            down=self._tensor(f"{name}.down_proj", count, *(x.width, size)[::order]),
            gate_up_bias=self._tensor(f"{name}.gate_up_proj_bias", count, 2 * size) if bias else None,
            down_bias=self._tensor(f"{name}.down_proj_bias", count, x.width) if bias else None,
            gains=self._tensor(gains, count) if gains else None,
            is_transposed=transposed,
        )
        return Value(mix, (x, scores), x.width)

    def weigh(self, x: Value, name: str, *, size: int | None = None) -> Value:
        """Each row times the tensor of exactly this name. It is as wide, unless `size` is 1."""
        return _same_width(graph.Weigh(self._tensor(name, size or x.width)), x)

    def apply(self, function: Function, x: Value) -> Value:
        return _same_width(graph.Apply(function), x)

    def scale_by_position(self, x: Value, *, growth: float, period: int) -> Value:
        """Each row times `1 + growth * log(1 + position // period)`."""
        return _same_width(graph.ScaleByPosition(growth=growth, period=period), x)

    def split(self, x: Value, widths: Sequence[int]) -> list[Value]:
        if sum(widths) != x.width:
            raise ValueError(f"cannot split a row of {x.width} values into {list(widths)}")
        starts = itertools.accumulate(widths, initial=0)
        return [
            Value(graph.Columns(start), (x,), width) for width, start in zip(widths, starts, strict=False)
        ]

    def split_groups(self, x: Value, widths: Sequence[int]) -> list[Value]:
        """`split` on each run of `sum(widths)` values, such as a head. A part has its columns of each."""
        size, bounds = sum(widths), itertools.pairwise(itertools.accumulate(widths, initial=0))
        if x.width % size:
            raise ValueError(f"a row of {x.width} values has no groups of {size}")
        return [
            Value(graph.GroupedColumns(start=a, stop=b, size=size), (x,), x.width // size * (b - a))
            for a, b in bounds
        ]

    def concatenate(self, *parts: Value) -> Value:
        return Value(graph.Concatenate(), parts, sum(part.width for part in parts))

    def _decay(self, steps: Value) -> dict[str, Tensor]:
        names = {"log_rates": "A_log", "step_bias": "dt_bias"}
        return {field: self._tensor(name, steps.width) for field, name in names.items()}

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(self._prefix + name, shape)


def _width_of_heads(width: int, heads: int, groups: int) -> int:
    if width <= 0 or width % heads or heads % groups:
        raise ModelError(f"config.json is malformed: {width} values are not {heads} heads in {groups} groups")
    return width


def _same_width(operation: graph.Operation, x: Value) -> Value:
    return Value(operation, (x,), x.width)
