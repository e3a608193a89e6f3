"""Turns a stateful model into one whose KV cache and recurrent state are inputs, in blocks."""

from collections.abc import Mapping, Sequence

import numpy as np

from infermux.plugin import ModelError
from infermux_openvino.decode.inputs import foreign_inputs, parameter
from infermux_openvino.decode.paged_cache import SPARE_TOKENS
from infermux_openvino.decode.paged_scans import STATE_TABLE, page_scans
from infermux_openvino.runtime import ops, ov

CACHE_INPUTS = ("key_cache.", "value_cache.")
STATE_INPUTS = ("conv_state_table.", "gated_delta_state_table.", "selective_ssm_state_table.")
# Paged attention's inputs that say where each sequence's tokens are, by their ports.
_TABLE_PORTS = {"past_lens": 5, "block_indices": 7, "block_indices_begins": 8, "max_context_len": 12}
_OTHER_INPUTS = {"input_ids", "position_ids", *STATE_TABLE, *_TABLE_PORTS}
_CACHE_PORTS, _WINDOW_PORT = (3, 4), 10
_WINDOWS = ["infermux", "windows"]
# Each cache's rings count in full against the budget, which is waste where no sequence gets far past them.
_LEAST_RINGS = 4

#: The names of the cache's inputs that have a table of their own, by their window.
Rings = Mapping[int, set[str]]


def note_windows(model: ov.Model, windows: Sequence[int]) -> None:
    """Paging drops attention's mask, and finds a window in it only in the patterns of a few exporters."""
    if any(windows):
        model.set_rt_info(",".join(map(str, windows)), _WINDOWS)


def ring_prefix(window: int) -> str:
    """Of the names of a ring's table."""
    return f"window{window}."


def page_model(model: ov.Model, longest: int) -> Rings:
    """In place, for sequences of up to `longest` tokens."""
    from openvino._offline_transformations import paged_attention_transformation

    page_scans(model)
    paged_attention_transformation(model)
    _require_whole(model)
    if not model.has_rt_info(_WINDOWS):
        return {}
    by_window: dict[int, list[ov.Node]] = {}
    for layer, window in enumerate(map(int, model.get_rt_info(_WINDOWS).astype(str).split(","))):
        for reader in model.input(f"key_cache.{layer}").get_target_inputs():
            reader.get_node().input(_WINDOW_PORT).replace_source_output(
                ops.constant(np.int32(window)).output(0)
            )
            if window and _LEAST_RINGS * (window + SPARE_TOKENS) <= longest:
                by_window.setdefault(window, []).append(reader.get_node())
    return {window: _give_own_table(model, layers, window) for window, layers in by_window.items()}


def _require_whole(model: ov.Model) -> None:
    """The pass does not say when it has understood only a part of a model."""
    tables, nodes = (*CACHE_INPUTS, *STATE_INPUTS), model.get_ops()
    if unknown := {name for name in foreign_inputs(model, _OTHER_INPUTS) if not name.startswith(tables)}:
        raise ModelError(f"Paged, this model would need the inputs {', '.join(sorted(unknown)[:4])}.")
    kinds = {node.get_type_name() for node in nodes}
    if "ReadValue" in kinds:
        raise ModelError("This model has state of a kind that has no paged kernel.")
    readers = {reader.get_node().get_name() for reader in model.input("position_ids").get_target_inputs()}
    if "Sin" in kinds and readers.isdisjoint(node.get_name() for node in nodes):
        raise ModelError("This model ignores position_ids, so paging would give its tokens wrong positions.")


def _give_own_table(model: ov.Model, layers: Sequence[ov.Node], window: int) -> set[str]:
    """Keys are rotated before they are cached, so a layer cannot tell that its table starts late."""
    for name, port in _TABLE_PORTS.items():
        table = parameter(ring_prefix(window) + name, [] if name == "max_context_len" else [-1], np.int32)
        model.add_parameters([table])
        for layer in layers:
            layer.input(port).replace_source_output(table.output(0))
    return {layer.input_value(port).get_any_name() for layer in layers for port in _CACHE_PORTS}
