"""Reads an ONNX graph's interface from its file."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
import onnx

from infermux.plugin import ModelError, ModelFiles
from infermux_onnxruntime.decode.feeds import ADAPTER_PREFIX, RING_INPUTS, STEP_INPUTS, Input
from infermux_onnxruntime.decode.interface import CacheTensor, Interface, StateTensor

_LENGTH_INPUTS = {"attention_mask", "last_positions", *RING_INPUTS}
# Their past, which is their fourth input, and attention's fifth, can be their present too.
_IN_PLACE = {"GroupQueryAttention", "CausalConvWithState", "LinearAttention"}
# They choose a branch (LongRoPE) or a scale for all rows at once, or take a batch of one.
_WHOLE_BATCH_OPERATORS = {"If", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "Gemm"}
_WEIGHT_TYPES = {"FLOAT": "float32", "UINT8": "int8", "UINT4": "int4"}
_ACTIVATION_TYPES = {2: "float16", 4: "int8"}  # By `MatMulNBits`' accuracy level.


def read_graph(path: Path, model: ModelFiles) -> Interface:
    graph = onnx.load(path, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in constants}
    outputs = {value.name: value for value in graph.output}
    nodes = [node for subgraph in _graphs(graph) for node in subgraph.node]
    readers = {name: node for node in nodes if node.op_type in _IN_PLACE for name in node.input[3:5]}
    presents = {
        name: present
        for name in inputs
        if (present := name.replace("past_key_values", "present").replace("past", "present")) != name
        and present in outputs
    }
    states = tuple(
        _state_tensor(inputs[name], presents[name]) for name in presents if _is_state(inputs[name])
    )
    cache = tuple(
        _cache_tensor(inputs[name], present, readers.get(name), model)
        for name, present in presents.items()
        if not _is_state(inputs[name])
    )
    adapted = {name for name in inputs if name.startswith(ADAPTER_PREFIX)}
    others = inputs.keys() - presents.keys() - adapted
    if not presents or "input_ids" not in others or "logits" not in outputs or others - STEP_INPUTS.keys():
        raise ModelError(
            f"{path} is not a decoder-only model with a KV cache: it takes "
            f"{', '.join(sorted(others)[:6])} and {len(presents)} cache tensors. "
            "Export it with `optimum-cli export onnx --task text-generation-with-past`."
        )
    readers |= {node.input[6]: node for node in nodes if node.op_type == "GatedDeltaNet" and node.input[6:]}
    attentions = [node for node in nodes if node.op_type == "GroupQueryAttention"]
    sliding = [a["local_window_size"] for a in map(_attributes, attentions) if a.get("sliding_window_cache")]
    casts = {node.output[0] for node in nodes if node.op_type == "Cast"}
    is_cache_narrowed = "logit_rows" in others and any(node.input[0] in casts for node in attentions)
    weights, activations = _types(graph, nodes)
    return Interface(
        weights=weights,
        activations=activations or ("float32" if is_cache_narrowed else _dtype(inputs[max(presents)])),
        inputs={name: _input(inputs[name]) for name in others},
        adapter_inputs={name: _input(inputs[name]) for name in adapted},
        cache=cache,
        states=states,
        least_capacity=max(sliding, default=0),
        vocab_size=_dimensions(outputs["logits"])[-1] or _config(model)["vocab_size"],
        has_all_rows=_dimensions(outputs["logits"])[-2] != 1,
        appends_in_place=(not cache or bool(others & _LENGTH_INPUTS)) and presents.keys() <= readers.keys(),
        takes_batches=not _dimensions(inputs["input_ids"])[0]
        and not any(node.op_type in _WHOLE_BATCH_OPERATORS for node in nodes),
    )


def _input(value: onnx.ValueInfoProto) -> Input:
    return Input(dtype=_dtype(value), shape=tuple(_dimensions(value)))


def _is_state(past: onnx.ValueInfoProto) -> bool:
    return all(_dimensions(past)[1:]) and not past.name.endswith(("key", "value"))


def _state_tensor(past: onnx.ValueInfoProto, present: str) -> StateTensor:
    return StateTensor(
        past=past.name, present=present, shape=tuple(_dimensions(past)[1:]), dtype=_dtype(past)
    )


def _cache_tensor(
    past: onnx.ValueInfoProto, present: str, reader: onnx.NodeProto | None, model: ModelFiles
) -> CacheTensor:
    dimensions = _dimensions(past)
    if len(dimensions) != 4 or not dimensions[1] or dimensions[2]:
        raise ModelError(
            f"{past.name} of {model.name} has the shape {dimensions}, and only caches of "
            "[batch, heads, any number of tokens, head size] are supported."
        )
    head_size = dimensions[3] or _config(model).get("head_size")
    if not head_size:
        raise ModelError(f"{model.name} leaves its head size open. Put its genai_config.json beside it.")
    return CacheTensor(
        past=past.name,
        present=present,
        heads=dimensions[1],
        head_size=head_size,
        dtype=_dtype(past),
        window=_attributes(reader)["local_window_size"]
        if reader and RING_INPUTS[0] in reader.input
        else None,
    )


def _attributes(node: onnx.NodeProto) -> dict[str, int]:
    return {attribute.name: attribute.i for attribute in node.attribute}


def _config(model: ModelFiles) -> dict[str, int]:
    genai = model.read_json("genai_config.json").get("model", {})
    config = model.read_json("config.json")
    return {"head_size": config.get("head_dim", 0), **config, **genai, **genai.get("decoder", {})}


def _types(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> tuple[str, str | None]:
    """The weights' type, and the activations' where it is not the cache's."""
    blocked = [_attributes(node) for node in nodes if node.op_type in ("MatMulNBits", "QMoE")]
    if blocked:
        bits = min(attributes.get("bits", attributes.get("expert_weight_bits", 4)) for attributes in blocked)
        return f"int{bits}", _ACTIVATION_TYPES.get(blocked[0].get("accuracy_level", 0))
    if any(
        node.op_type in ("MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat") for node in nodes
    ):
        return "int8", "int8"
    tables = {name for node in nodes if node.op_type == "GroupQueryAttention" for name in node.input}
    sizes: Counter[str] = Counter()
    for tensor in (t for subgraph in _graphs(graph) for t in subgraph.initializer if t.name not in tables):
        sizes[onnx.TensorProto.DataType.Name(tensor.data_type)] += prod(tensor.dims)
    commonest = max(sizes, key=sizes.__getitem__, default="FLOAT")
    return _WEIGHT_TYPES.get(commonest, commonest.lower()), None


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node if node.op_type == "If" for a in node.attribute):
        yield from _graphs(attribute.g)


def _dimensions(value: onnx.ValueInfoProto) -> list[int]:
    """0 stands for a size that the graph leaves open."""
    return [max(0, dimension.dim_value) for dimension in value.type.tensor_type.shape.dim]


def _dtype(value: onnx.ValueInfoProto) -> str:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)).name
