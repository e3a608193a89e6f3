"""Reads an ONNX graph's interface from its file."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np
import onnx

from infermux.plugin import ModelError, ModelFiles
from infermux_onnxruntime.decode.feeds import ADAPTER_PREFIX, STEP_INPUTS, Input
from infermux_onnxruntime.decode.interface import CacheTensor, Interface

_LENGTH_INPUTS = {"attention_mask", "last_positions"}
# They choose a branch (LongRoPE) or a scale for all rows at once, or take a batch of one.
_WHOLE_BATCH_OPERATORS = {"If", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "Gemm"}
_WEIGHT_TYPES = {"FLOAT": "float32", "UINT8": "int8", "UINT4": "int4"}
_ACTIVATION_TYPES = {2: "float16", 4: "int8"}  # By `MatMulNBits`' accuracy level.


def read_graph(path: Path, model: ModelFiles) -> Interface:
    graph = onnx.load(path, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in constants}
    outputs = {value.name: value for value in graph.output}
    cache = tuple(
        _cache_tensor(value, present, model)
        for name, value in inputs.items()
        if (present := name.replace("past_key_values", "present").replace("past", "present")) != name
        and present in outputs
    )
    adapted = {name for name in inputs if name.startswith(ADAPTER_PREFIX)}
    others = inputs.keys() - {tensor.past for tensor in cache} - adapted
    if not cache or "input_ids" not in others or "logits" not in outputs or others - STEP_INPUTS.keys():
        raise ModelError(
            f"{path} is not a decoder-only model with a KV cache: it takes "
            f"{', '.join(sorted(others)[:6])} and {len(cache)} cache tensors. "
            "Export it with `optimum-cli export onnx --task text-generation-with-past`."
        )
    nodes = [node for subgraph in _graphs(graph) for node in subgraph.node]
    in_place = {name for node in nodes if node.op_type == "GroupQueryAttention" for name in node.input[3:5]}
    weights, activations = _types(graph, nodes)
    return Interface(
        weights=weights,
        activations=activations or cache[0].dtype,
        inputs={name: _input(inputs[name]) for name in others},
        adapter_inputs={name: _input(inputs[name]) for name in adapted},
        cache=cache,
        vocab_size=_dimensions(outputs["logits"])[-1] or _config(model)["vocab_size"],
        has_all_rows=_dimensions(outputs["logits"])[-2] != 1,
        appends_in_place=bool(others & _LENGTH_INPUTS) and all(tensor.past in in_place for tensor in cache),
        takes_batches=not _dimensions(inputs["input_ids"])[0]
        and not any(node.op_type in _WHOLE_BATCH_OPERATORS for node in nodes),
    )


def _input(value: onnx.ValueInfoProto) -> Input:
    return Input(dtype=_dtype(value), shape=tuple(_dimensions(value)))


def _cache_tensor(past: onnx.ValueInfoProto, present: str, model: ModelFiles) -> CacheTensor:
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
        past=past.name, present=present, heads=dimensions[1], head_size=head_size, dtype=_dtype(past)
    )


def _config(model: ModelFiles) -> dict[str, int]:
    genai = model.read_json("genai_config.json").get("model", {})
    config = model.read_json("config.json")
    return {"head_size": config.get("head_dim", 0), **config, **genai, **genai.get("decoder", {})}


def _types(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> tuple[str, str | None]:
    """The weights' type, and the activations' where it is not the cache's."""
    blocked = [{a.name: a.i for a in node.attribute} for node in nodes if node.op_type == "MatMulNBits"]
    if blocked:
        bits = min(attributes.get("bits", 4) for attributes in blocked)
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
