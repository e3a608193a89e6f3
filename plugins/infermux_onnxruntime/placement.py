"""Checks where the heavy operators went. The runtime gives the CPU whatever a provider has no kernel for."""

from collections import Counter

from infermux.plugin import LoadRequest, UnsupportedFeatureError
from infermux_onnxruntime.provider import CPU
from infermux_onnxruntime.runtime import ort

#: The session's config entry without which nothing is recorded.
RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"
# Parts of operators' names. Softmax stands for an attention that is spelt out.
_HEAVY = ("Attention", "MatMul", "Gemm", "MoE", "Einsum", "Softmax")


def count_strays(session: ort.InferenceSession) -> Counter[str]:
    """The heavy operators that went to the CPU."""
    return Counter(
        node.op_type
        for subgraph in session.get_provider_graph_assignment_info()
        if subgraph.ep_name == CPU
        for node in subgraph.get_nodes()
        if any(part in node.op_type for part in _HEAVY)
    )


def require_on_device(strays: Counter[str], request: LoadRequest) -> None:
    if strays:
        operators = ", ".join(f"{count} {name}" for name, count in sorted(strays.items()))
        raise UnsupportedFeatureError(
            f"onnxruntime would run these operators of {request.model.name} on the CPU, not on "
            f"{request.device.name}: {operators}. Load the original checkpoint, an export for that device, "
            "or set device='cpu'."
        )
