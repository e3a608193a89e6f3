"""Pages Mamba 2's scans. OpenVINO's own pass refuses a model that holds the fused operator already."""

import numpy as np

from infermux_openvino.decode.inputs import parameter
from infermux_openvino.fused import fused_node
from infermux_openvino.runtime import ops, ov

#: In the order in which the paged recurrent operators take them.
STATE_TABLE = (
    "subsequence_begins",
    "la.block_indices",
    "la.block_indices_begins",
    "la.past_lens",
    "la.cache_interval",
)


def page_scans(model: ov.Model) -> None:
    """In place, before that pass, which then shares the inputs that this adds."""
    scans = [node for node in model.get_ordered_ops() if node.get_type_name() == "SelectiveSSM"]
    if not scans:
        return
    table = [parameter(name, [-1], np.int32) for name in STATE_TABLE]
    model.add_parameters(table)
    for index, scan in enumerate(scans):
        rates, steps, b, x, c, state = scan.input_values()
        states = parameter(f"selective_ssm_state_table.{index}", [-1, *_sizes(state)[1:]], np.float32)
        model.add_parameters([states])
        rows = [ops.reshape(y, [-1, *_sizes(y)[2:]], special_zero=False) for y in (steps, b, x, c)]
        paged = fused_node("PagedSelectiveSSM", [rates.get_node(), *rows, states, *table], 1)
        scan.output(0).replace(ops.reshape(paged, ops.shape_of(x), special_zero=False).output(0))
        scan.output(1).replace(state)
    for sink in [sink for sink in model.get_sinks() if sink.get_variable_id().startswith("selective_scan.")]:
        model.remove_sink(sink)
        model.remove_variable(model.get_variable_by_id(sink.get_variable_id()))


def _sizes(x: ov.Output) -> list[int]:
    return [size.get_length() if size.is_static else -1 for size in x.get_partial_shape()]
