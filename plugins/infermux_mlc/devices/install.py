"""The commands that errors and `infermux backends` give."""

from importlib.util import find_spec

from infermux.plugin import BackendUnavailableError

APACHE_TVM = "pip install apache-tvm==0.26.0 apache-tvm-ffi==0.1.13.post3"
# Both provide the `tvm` package, so one must go first.
MLC_WHEELS = (
    "pip uninstall apache-tvm, then pip install --pre -f https://mlc.ai/wheels "
    "mlc-llm-nightly-cpu mlc-ai-nightly-cpu"
)


def require_cuda_compiler() -> None:
    if not find_spec("cuda"):
        raise BackendUnavailableError("mlc compiles for CUDA through NVRTC. Run: pip install cuda-bindings")
