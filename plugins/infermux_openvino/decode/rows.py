"""The input that says which tokens' logits are wanted, so that the head skips the rest."""

import numpy as np

from infermux_openvino.decode.inputs import ROWS, parameter
from infermux_openvino.runtime import ops, ov

_ELEMENTWISE = ("Add", "Convert", "Divide", "Multiply", "Tanh")  # A bias, a scale or a soft cap.


def flatten(x: ov.Output) -> ov.Node:
    """`[1, tokens, width]`, whether the tokens lie along the first axis (paged) or the second (stateful)."""
    return ops.reshape(x, [1, -1, x.get_partial_shape()[-1].get_length()], special_zero=False)


def pick_rows(x: ov.Output, rows: ov.Node) -> ov.Output:
    return ops.gather(flatten(x), rows, 1).output(0)


def add_rows_input(model: ov.Model) -> None:
    """Give another exporter's model that input, in memory, where its head can be found."""
    if any(ROWS in port.get_names() for port in model.inputs):
        return
    head = model.output("logits").get_node().input_value(0).get_node()
    while head.get_type_name() in _ELEMENTWISE:
        head = head.input_value(0).get_node()
    if head.get_type_name() != "MatMul":
        return
    shape = head.input_value(0).get_partial_shape()
    if len(shape) == 3 and shape[-1].is_static:
        rows = parameter(ROWS, [-1], np.int64)
        head.input(0).replace_source_output(pick_rows(head.input_value(0), rows))
        model.add_parameters([rows])
        model.validate_nodes_and_infer_types()


def remove_rows_input(model: ov.Model) -> None:
    """Undo `pick_rows` in a stateful model of ours, in memory, so that it gives every row."""
    for rows in [p for p in model.get_parameters() if ROWS in p.output(0).get_names()]:
        for gather in [target.get_node() for target in rows.output(0).get_target_inputs()]:
            reshape = gather.input_value(0).get_node()
            gather.output(0).replace(reshape.input_value(0))
        model.remove_parameter(rows)
        model.validate_nodes_and_infer_types()
