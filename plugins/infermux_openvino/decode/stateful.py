"""The decoder for models and devices that cannot page: each sequence is the state of its own request."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from infermux.plugin import Cache, CacheSpec, Decoder, DecoderInfo, Feature, Floats, Step
from infermux_openvino.decode.inference import Ports, Runner
from infermux_openvino.runtime import ov, type_name


class StateLayout:
    def __init__(self, model: ov.Model) -> None:
        shapes = {v.get_info().variable_id: list(v.get_info().data_shape) for v in model.get_variables()}
        open_axes = {
            name: [i for i, size in enumerate(shape) if size.is_dynamic] for name, shape in shapes.items()
        }
        #: The axes of the batch and the tokens, which keys and values leave open.
        self.axes = {name: (axes[0], axes[1]) for name, axes in open_axes.items() if len(axes) == 2}
        #: In the other variables, which are those of recurrent layers.
        self.state_values: int = sum(
            prod(size.get_length() for size in shapes[name] if size.is_static)
            for name in shapes.keys() - self.axes.keys()
        )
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
        if self.length:
            twin._take(self._read(self.length) | self.snapshot(), self.length)
        return twin

    def truncate(self, length: int) -> int:
        self._take(self._read(length), length)
        return length

    def snapshot(self) -> dict[str, Floats]:
        variables = self.runner.request.query_state()
        return {v.name: np.array(v.state.data) for v in variables if v.name not in self._token_axes}

    def restore(self, snapshot: Mapping[str, Floats], length: int) -> None:
        self._take({**self._read(length), **snapshot}, length)

    def close(self) -> None:
        del self.runner, self._ports

    def _read(self, length: int) -> dict[str, Floats]:
        """The keys and values of the first `length` tokens."""
        variables, axes = self.runner.request.query_state(), self._token_axes
        return {
            v.name: np.take(v.state.data, range(length), axes[v.name]) for v in variables if v.name in axes
        }

    def _take(self, values: Mapping[str, Floats], length: int) -> None:
        for variable in self.runner.request.query_state():
            variable.state = ov.Tensor(values[variable.name])
        self.length = length


class StatefulDecoder(Decoder[StatefulCache]):
    def __init__(self, compiled: ov.CompiledModel, model: ov.Model, weights: str) -> None:
        self._ports = Ports(compiled)
        layout = StateLayout(model)
        self._token_axes = {name: token_axis for name, (_, token_axis) in layout.axes.items()}
        cache_type = compiled.get_property("KV_CACHE_PRECISION")
        self.info = DecoderInfo(
            vocab_size=self._ports.vocab_size,
            weights=weights,
            cache_type=type_name(cache_type),
            cache_bytes_per_token=layout.values_per_token * cache_type.size,
            state_bytes=layout.state_values * ov.Type.f32.size,
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS, *self._ports.features},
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
