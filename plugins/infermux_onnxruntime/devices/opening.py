"""Opens an ONNX file with the request's settings, and checks that it runs where it was asked to."""

from collections import Counter
from pathlib import Path

from infermux.plugin import LoadRequest, UnsupportedFeatureError
from infermux_onnxruntime.devices.provider import CPU, Provider
from infermux_onnxruntime.devices.saturation import byte_products_saturate
from infermux_onnxruntime.options import OnnxRuntimeOptions
from infermux_onnxruntime.runtime import ort

_FATAL_ONLY = 4  # Errors arrive as exceptions; the log would print them a second time.
# Parts of operators' names. Softmax stands for an attention that is spelt out.
_HEAVY = ("Attention", "MatMul", "Gemm", "MoE", "Einsum", "Softmax")


def open_session(
    path: Path,
    provider: Provider,
    request: LoadRequest,
    *,
    takes_turns: bool = False,
    bounds_pairs: bool = False,
) -> ort.InferenceSession:
    """One that `takes_turns` with other sessions stops its threads spinning against theirs.

    A graph that `bounds_pairs`, as ours do, needs no slower kernel to keep its products of bytes exact.
    """
    own: OnnxRuntimeOptions = request.options
    on_cpu, options = request.device.kind == "cpu", ort.SessionOptions()
    options.intra_op_num_threads = request.threads
    options.log_severity_level = _FATAL_ONLY
    switches = {
        "intra_op.allow_spinning": own.spin,
        "force_spinning_stop": takes_turns,
        "x64quantprecision": on_cpu and not bounds_pairs and byte_products_saturate(),
        "record_ep_graph_assignment_info": not on_cpu,
    }
    for name, is_on in switches.items():
        options.add_session_config_entry(f"session.{name}", str(int(is_on)))
    # Work is handed out in shrinking pieces, so that a slow core does not set the pace.
    options.add_session_config_entry("session.dynamic_block_base", "4")
    if own.custom_ops_library:
        options.register_custom_ops_library(str(own.custom_ops_library))
    with provider.lock:
        session = provider.open(path, options)
        if on_cpu or not (strays := _count_strays(session)):
            return session
        del session  # Or the refusal's traceback would keep the weights on the device.
    operators = ", ".join(f"{count} {name}" for name, count in sorted(strays.items()))
    raise UnsupportedFeatureError(
        f"onnxruntime would run these operators of {request.model.name} on the CPU, not on "
        f"{request.device.name}: {operators}. Load the original checkpoint, an export for that device, "
        "or set device='cpu'."
    )


def _count_strays(session: ort.InferenceSession) -> Counter[str]:
    """The heavy operators that went to the CPU, as does whatever a provider has no kernel for."""
    return Counter(
        node.op_type
        for subgraph in session.get_provider_graph_assignment_info()
        if subgraph.ep_name == CPU
        for node in subgraph.get_nodes()
        if any(part in node.op_type for part in _HEAVY)
    )
