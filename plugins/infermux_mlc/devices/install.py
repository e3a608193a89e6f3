"""The commands that errors and `infermux backends` give."""

#: Our GPU compiler is written for this release. Others rename what it uses.
TVM_VERSION = "0.26.0"
APACHE_TVM = f"pip install apache-tvm=={TVM_VERSION} apache-tvm-ffi==0.1.13.post3"
VULKAN_TVM = f"Build TVM {TVM_VERSION} with USE_VULKAN=ON, as docs/mlc.md shows."
# Both provide the `tvm` package, so they cannot share an environment.
MLC_WHEELS = (
    "in another environment, pip install --pre -f https://mlc.ai/wheels the mlc-llm-nightly and "
    "mlc-ai-nightly packages for your device, and run mlc_llm compile"
)
