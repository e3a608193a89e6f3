"""Looks up the rotary embedding's sines and cosines on an NPU.

It would multiply positions by frequencies in float16, which is off by up to 0.6 radians at position 2,048.
Its pipeline makes such a table only where it finds optimum-intel's pattern.
"""

import numpy as np

from infermux_openvino.runtime import ops, ov

_WAVES = {"Sin": np.sin, "Cos": np.cos}


def use_rotary_tables(model: ov.Model, length: int) -> None:
    """In place, for positions below `length`. Other exporters' models stay as they are."""
    for node in model.get_ops():
        if (wave := _WAVES.get(node.get_type_name())) is None:
            continue
        angles = node.input_value(0).get_node()
        if angles.get_type_name() != "Multiply":
            continue
        frequencies = angles.input_value(1).get_node()
        if frequencies.get_type_name() == "Constant" and _is_positions(angles.input_value(0).get_node()):
            table = wave(np.arange(length, dtype=np.float32)[:, None] * frequencies.data.reshape(-1))
            node.output(0).replace(ops.gather(ops.constant(table), model.input("position_ids"), 0).output(0))


def _is_positions(node: ov.Node) -> bool:
    while node.get_type_name() in ("Convert", "Unsqueeze"):
        node = node.input_value(0).get_node()
    return "position_ids" in node.output(0).get_names()
