"""Each expert's matrices, out of the tensors that stack them all."""

import numpy as np

from infermux.contract.experts import Experts
from infermux.contract.model.expert_layers import MixExperts
from infermux.contract.model.graph import Tensor
from infermux.contract.operations import Blocks, Linear, Matrix, StoredBlocks
from infermux.contract.protocols import Floats
from infermux.models.graph.weights import Weights


def read_experts(mix: MixExperts, weights: Weights) -> Experts:
    count, read = mix.gate_up.shape[0], weights.read
    gains = read(mix.gains, slice(None)) if mix.gains else np.ones(count, np.float32)

    def linears(stacked: Tensor, biases: Tensor | None, gains: Floats, *, takes_turns: bool) -> list[Linear]:
        outputs, inputs = stacked.shape[:0:-1] if mix.is_transposed else stacked.shape[1:]
        order = np.r_[0:outputs:2, 1:outputs:2] if takes_turns else slice(None)
        form = weights.block_format(stacked)
        all_biases = read(biases, slice(None))[:, order] * gains[:, None] if biases else [None] * count

        def matrix(expert: int) -> Matrix:
            def load() -> Floats:
                [values] = read(stacked, slice(expert, expert + 1))
                return np.ascontiguousarray(
                    (values.T if mix.is_transposed else values)[order] * gains[expert]
                )

            def load_blocks() -> Blocks:
                found, gain = weights.read_blocks(stacked, slice(expert, expert + 1)), gains[expert]
                offsets = None if found.offsets is None else found.offsets[order] * gain
                return Blocks(codes=found.codes[order], scales=found.scales[order] * gain, offsets=offsets)

            blocks = StoredBlocks(format=form, load=load_blocks) if form else None
            return Matrix(name=f"{stacked.name}.{expert}", shape=(outputs, inputs), load=load, blocks=blocks)

        return [Linear(weight=matrix(expert), bias=all_biases[expert]) for expert in range(count)]

    return Experts(
        chosen=mix.chosen,
        normalizes=mix.normalizes,
        function=mix.function,
        gate_up=linears(mix.gate_up, mix.gate_up_bias, np.ones_like(gains), takes_turns=mix.is_transposed),
        down=linears(mix.down, mix.down_bias, gains, takes_turns=False),
    )
