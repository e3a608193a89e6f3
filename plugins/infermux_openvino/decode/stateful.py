"""The decoder for models and devices that cannot page: each sequence is the state of its own request."""

from collections.abc import Sequence
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from infermux.plugin import Cache, CacheSpec, Decoder, DecoderInfo, Feature, Floats, Step
from infermux_openvino.decode.inference import Ports, Runner
from infermux_openvino.runtime import ov


class StateLayout:
    def __init__(self, model: ov.Model) -> None:
        shapes = {v.get_info().variable_id: list(v.get_info().data_shape) for v in model.get_variables()}
        open_axes = {
            name: [i for i, size in enumerate(shape) if size.is_dynamic] for name, shape in shapes.items()
        }
        #: The axes of the batch and the tokens, which keys and values leave open.
        self.axes = {name: (axes[0], axes[1]) for name, axes in open_axes.items() if len(axes) == 2}
        #: False where there is other state, such as a recurrent layer's, which cannot be cut.
        self.is_all_tokens = len(self.axes) == len(shapes)
        self.values_per_token: int = sum(
            prod(size.get_length() for size in shapes[name] if size.is_static) for name in self.axes
        )


def sequence_feeds(tokens: Sequence[int], start: int) -> dict[str, ArrayLike]:
    """The inputs of a stateful model for `tokens` from the position `start`."""
    end = start + len(tokens)
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(start, end)[None],
        "beam_idx": np.zeros(1, np.int32),
    }


class StatefulCache(Cache):
    def __init__(self, ports: Ports, token_axes: dict[str, int], spec: CacheSpec) -> None:
        self._ports = ports
        self._token_axes = token_axes
        self.spec = spec
        self.runner = Runner(ports)
        self.length = 0

    def fork(self) -> Self:
        twin = type(self)(self._ports, self._token_axes, self.spec)
        twin._take_state(self, self.length)
        return twin

    def truncate(self, length: int) -> int:
        self._take_state(self, length)
        return length

    def close(self) -> None:
        del self.runner, self._ports

    def _take_state(self, source: "StatefulCache", length: int) -> None:
        states = {state.name: state for state in source.runner.request.query_state()}
        for state in self.runner.request.query_state():
            kept = np.take(states[state.name].state.data, range(length), axis=self._token_axes[state.name])
            state.state = ov.Tensor(kept)
        self.length = length


class StatefulDecoder(Decoder[StatefulCache]):
    def __init__(self, compiled: ov.CompiledModel, model: ov.Model, weights: str) -> None:
        self._ports = Ports(compiled)
        layout = StateLayout(model)
        self._token_axes = {name: token_axis for name, (_, token_axis) in layout.axes.items()}
        can_cut = [Feature.FORK, Feature.REWIND] if layout.is_all_tokens else []  # Or it is replayed.
        self.info = DecoderInfo(
            vocab_size=self._ports.vocab_size,
            weights=weights,
            cache_bytes_per_token=layout.values_per_token * compiled.get_property("KV_CACHE_PRECISION").size,
            features={Feature.MULTI_ROW_LOGITS, *can_cut, *self._ports.features},
        )

    def new_cache(self, spec: CacheSpec) -> StatefulCache:
        return StatefulCache(self._ports, self._token_axes, spec)

    def forward(self, steps: Sequence[Step[StatefulCache]]) -> list[Floats]:
        return [self._run(step) for step in steps]

    def close(self) -> None:
        del self._ports

    def _run(self, step: Step[StatefulCache]) -> Floats:
        logits = step.cache.runner.run([step], sequence_feeds(step.tokens, step.cache.length))
        step.cache.length += len(step.tokens)
        return logits[: step.logit_rows]
