"""How large a model's caches are, and so how large its pool may be."""

from contextlib import closing

import attrs

from infermux.plugin import LoadRequest
from infermux_llamacpp.context import CELL_STEP, Context, ContextSpec, Run
from infermux_llamacpp.model import Model

_FIRST_CELLS = 2048
_MOST_SEQUENCES = 64
# The state of every sequence is allocated at load, in at most this share of `kv_cache_bytes`.
_STATE_SHARE = 1 / 8
_FEWEST_SEQUENCES = 4


@attrs.frozen(kw_only=True)
class Sizes:
    token_bytes: int
    state_bytes: int
    first: ContextSpec
    most_cells: int
    #: The most tokens in one sequence.
    capacity: int


def measure(model: Model, request: LoadRequest, kv_type: str) -> Sizes:
    probe = ContextSpec(cells=CELL_STEP, sequences=1, threads=request.threads, kv_type=kv_type)
    token_bytes, state_bytes = _cache_bytes(model, probe)
    budget, sequences = request.kv_cache_bytes, _MOST_SEQUENCES
    if state_bytes:
        sequences = min(sequences, max(_FEWEST_SEQUENCES, int(_STATE_SHARE * budget / state_bytes)))
    longest = request.settings.max_num_tokens or model.window or _FIRST_CELLS
    most = min(budget // token_bytes if token_bytes else _FIRST_CELLS, sequences * longest)
    first = _FIRST_CELLS
    if short := model.short_rope_tokens:  # Growing must not change the frequencies under the cached keys.
        if longest > short:
            first = short + 1
        else:
            most = min(most, short)
    most = _whole_steps(most)
    return Sizes(
        token_bytes=token_bytes,
        state_bytes=state_bytes,
        first=attrs.evolve(probe, cells=min(_whole_steps(first), most), sequences=sequences),
        most_cells=most,
        capacity=most if token_bytes else longest,
    )


def _cache_bytes(model: Model, spec: ContextSpec) -> tuple[int, int]:
    """Of a token, and of the recurrent state. Only a trial tells them for every architecture."""
    with closing(Context(model, spec)) as context:
        sizes = []
        for position in range(2):
            context.decode([Run(sequence=0, start=position, tokens=[0], logit_rows=1)])
            sizes.append(context.sequence_bytes(0))
        return sizes[1] - sizes[0], len(context.read_state(0)) if model.has_state else 0


def _whole_steps(cells: int) -> int:
    return max(CELL_STEP, cells + -cells % CELL_STEP)
