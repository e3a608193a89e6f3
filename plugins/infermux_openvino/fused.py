"""OpenVINO's fused operators, which Python has no constructors for, but which it reads from IR."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from infermux_openvino.runtime import ov, shared_core


def fused_node(kind: str, inputs: Sequence[ov.Node], outputs: int, **attributes: str) -> ov.Node:
    """Reads a model of just this operator, and connects it to `inputs`."""
    net = Element("net", name=kind, version="11")
    layers, edges = SubElement(net, "layers"), SubElement(net, "edges")

    def add(kind: str, version: str, data: dict[str, str], sources: Sequence[str], outputs: int) -> str:
        own = str(len(layers))
        layer = SubElement(layers, "layer", id=own, name=own, type=kind, version=version)
        SubElement(layer, "data", data)
        taken, given = SubElement(layer, "input"), SubElement(layer, "output")
        for port in range(outputs):
            SubElement(given, "port", id=str(port), precision="FP32")
        for port, source in enumerate(sources, outputs):
            SubElement(taken, "port", id=str(port))
            ends = {"from-layer": source, "from-port": "0", "to-layer": own, "to-port": str(port)}
            SubElement(edges, "edge", ends)
        return own

    def stand_in(x: ov.Node) -> str:
        shape, kind = str(x.get_output_partial_shape(0)).strip("[]"), x.get_element_type().get_type_name()
        return add("Parameter", "opset1", {"shape": shape, "element_type": kind}, [], 1)

    sources = list(map(stand_in, inputs))
    add("Result", "opset1", {}, [add(kind, "extension", attributes, sources, outputs)], 0)
    core = shared_core()
    core.get_versions("CPU")  # Loads the plugin that defines the operator.
    node = core.read_model(tostring(net)).output().get_node().input_value(0).get_node()
    for port, source in zip(node.inputs(), inputs, strict=True):
        port.replace_source_output(source.output(0))
    node.set_friendly_name(node.get_name())
    return node
