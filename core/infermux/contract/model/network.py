"""The layers that a family describes its model with."""

import itertools
from collections.abc import Mapping, Sequence

import attrs

from infermux.contract.errors import ModelError
from infermux.contract.model import graph
from infermux.contract.model.config import ModelConfig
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

    def at(self, name: str) -> "Network":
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
    ) -> Value:
        """Causal grouped-query attention over the KV cache. With a `window`, a token sees only that many.

        `scale` multiplies the scores, and defaults to `head_size ** -0.5`.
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
        return Value(attend, (self.concatenate(queries, keys, values),), queries.width)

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

    def concatenate(self, *parts: Value) -> Value:
        return Value(graph.Concatenate(), parts, sum(part.width for part in parts))

    def _tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(self._prefix + name, shape)


def _same_width(operation: graph.Operation, x: Value) -> Value:
    return Value(operation, (x,), x.width)
