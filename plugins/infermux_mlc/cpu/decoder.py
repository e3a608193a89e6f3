"""The decoder over our CPU library: a step of any mix of sequences is one call."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from infermux.plugin import (
    CacheFullError,
    CacheSpec,
    Decoder,
    DecoderInfo,
    Feature,
    Floats,
    InputError,
    LoadRequest,
    Step,
)
from infermux_mlc.cpu.cache import RING_MARGIN, CpuCache, PageList
from infermux_mlc.cpu.library import CpuLibrary
from infermux_mlc.cpu.machine import Machine, Parameters
from infermux_mlc.cpu.memory import address_of
from infermux_mlc.cpu.pages import PagePool
from infermux_mlc.cpu.planner import make_plan
from infermux_mlc.cpu.weights import adapter_weights, load_weights, long_context_weights
from infermux_mlc.format.call import CHUNK_ROWS, MOST_SLICES, PAGE, TILE_ROWS, Row
from infermux_mlc.format.folder import Folder
from infermux_mlc.format.program import MAX_ROWS, MAX_TOKENS, Program

# A lone row's attention is cut into about this many tasks, of at least this many tokens.
_ATTENTION_TASKS, _SLICE_TOKENS = 32, 256
_FEATURES = {Feature.FORK, Feature.REWIND, Feature.BATCH, Feature.MULTI_ROW_LOGITS, Feature.INPUT_EMBEDDINGS}


class CpuDecoder(Decoder[CpuCache]):
    def __init__(
        self, request: LoadRequest, library: CpuLibrary, folder: Folder, program: Program, max_tokens: int
    ) -> None:
        plan = make_plan(program, library.cache_type)
        library.require_kernels(plan, str(folder.path))
        self._program, self._machine = program, Machine(plan, library, request.threads)
        self._weights = {**load_weights(program, folder.records), **adapter_weights(program, None)}
        self._plain = Parameters(self._weights)
        self._parameters = WeakValueDictionary[tuple[str | None, bool], Parameters]()
        self._parameters[None, False] = self._plain
        self._most_slices = min(MOST_SLICES, -(-_ATTENTION_TASKS // max(program.heads.keys, 1)))
        self._pools = [PagePool(group.page_bytes) for group in plan.page_groups]
        # A ring is counted whole for each session, so it only pays well below the longest that one may be.
        rings = [_ring_pages(group.window) for group in plan.page_groups]
        rings = [pages if 2 * pages * PAGE <= max_tokens else 0 for pages in rings]
        self._windows = [
            x.window if pages else None for x, pages in zip(plan.page_groups, rings, strict=True)
        ]
        sizes = [(pool.page_bytes, pages) for pool, pages in zip(self._pools, rings, strict=True)]
        # The toolkit counts tokens. Each sequence's last page is partly empty, and rings slide after a step.
        self._most_bytes = request.kv_cache_bytes + (MAX_ROWS + MAX_TOKENS // PAGE) * sum(x for x, _ in sizes)
        self.info = DecoderInfo(
            vocab_size=program.nodes[-1].width,
            weights=folder.weights,
            cache_bytes_per_token=sum(size // PAGE for size, pages in sizes if not pages),
            cache_type=library.cache_type,
            state_bytes=plan.state_bytes,
            ring_bytes=sum(size * pages for size, pages in sizes),
            features=_FEATURES | {Feature.LORA for node in program.nodes if node.from_adapter},
            max_step_tokens=MAX_TOKENS,
            preferred_step_tokens=3 * CHUNK_ROWS,
            max_sequences=MAX_ROWS,
        )

    def new_cache(self, spec: CacheSpec) -> CpuCache:
        key = (spec.adapter.digest if spec.adapter else None, spec.long_context)
        if (parameters := self._parameters.get(key)) is None:
            tensors = {
                **self._weights,
                **(adapter_weights(self._program, spec.adapter) if spec.adapter else {}),
            }
            tensors |= long_context_weights(tensors) if spec.long_context else {}
            parameters = self._parameters[key] = Parameters(tensors)
        return CpuCache([*map(PageList, self._pools, self._windows)], self.info.state_bytes, parameters)

    def forward(self, steps: Sequence[Step[CpuCache]]) -> list[Floats]:
        groups: dict[Parameters, list[Step[CpuCache]]] = {}
        needed = 0
        for step in steps:  # The library would read past its table.
            if not 0 <= min(step.tokens) <= max(step.tokens) < self.info.vocab_size:
                raise InputError(
                    f"mlc got a token id outside this model's vocabulary of {self.info.vocab_size}."
                )
            groups.setdefault(step.cache.parameters, []).append(step)
            needed += step.cache.bytes_to_add(len(step.tokens))
        if needed and needed + sum(pool.used_bytes for pool in self._pools) > self._most_bytes:
            raise CacheFullError("The KV cache of mlc is full. Close some sessions, or raise kv_cache_bytes.")
        results = {}
        for parameters, group in groups.items():
            logits, start = self._run(parameters, group), 0
            if len(groups) > 1:
                logits = logits.copy()
            for step in group:
                results[step.cache] = logits[start : (start := start + step.logit_rows)]
                step.cache.slide()
        return [results[step.cache] for step in steps]

    def close(self) -> None:
        del self._machine, self._weights, self._plain, self._pools

    def _run(self, parameters: Parameters, steps: Sequence[Step[CpuCache]]) -> Floats:
        rows: list[tuple[int, ...]] = []
        wanted: list[int] = []
        sequences, tiles, embeddings = [], [], []
        for number, step in enumerate(steps):
            cache, first, count = step.cache, len(rows), len(step.tokens)
            rows += [(token, at, number, 0, 0, 0) for at, token in enumerate(step.tokens, cache.length)]
            wanted += range(len(rows) - step.logit_rows, len(rows))
            cache.extend(count)
            slices = 1 if count > 1 else min(self._most_slices, -(-cache.length // _SLICE_TOKENS))
            sequences.append((first, count, slices, cache.state_address, cache.table_address))
            for row in range(first, len(rows), TILE_ROWS):
                tiles += [(row, min(TILE_ROWS, len(rows) - row), number, part) for part in range(slices)]
            if given := step.embeddings:
                shaped = np.reshape(given.rows, (len(given.positions), self._program.nodes[0].width))
                values = np.ascontiguousarray(shaped, np.float32)
                embeddings += [(first + at, row) for at, row in zip(given.positions, values, strict=True)]
        machine = self._machine
        machine.reserve(len(rows), len(wanted), len(sequences), len(tiles))
        machine.rows[: len(rows)], machine.rows[: len(wanted), Row.WANTED] = rows, wanted
        machine.sequences[: len(sequences)], machine.tiles[: len(tiles)] = sequences, tiles
        for row, values in embeddings:
            machine.rows[row, Row.EMBEDDING] = address_of(values)
        return machine.run(parameters)[: len(wanted)]


def _ring_pages(window: int | None) -> int:
    return (window + RING_MARGIN) // PAGE + 2 if window else 0
