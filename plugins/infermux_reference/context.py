"""What a step's operations know besides their inputs."""

import attrs

from infermux.plugin import Adapter, Embeddings, Floats

#: Keys and values by layer, each `[kv_heads, tokens, head_size]`. The arrays are replaced, never changed.
Layers = dict[int, tuple[Floats, Floats]]
#: By recurrent layer. Likewise.
States = dict[int, Floats]


@attrs.frozen(kw_only=True)
class Context:
    tokens: list[int]
    start: int
    logit_rows: int
    layers: Layers
    states: States
    adapter: Adapter | None
    long_context: bool
    embeddings: Embeddings | None
