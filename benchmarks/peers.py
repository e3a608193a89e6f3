"""The ways to run each peer in int8. The fastest of them is the one to beat."""

from collections.abc import Callable
from functools import partial

from contenders import on_llama_cpp, on_onnxruntime_genai, on_openvino_genai
from exports import genai_export, gguf_export, intel_export
from harness import Trial

Contenders = dict[str, Callable[[], Trial]]


def vendors_of(backend: str, model: str, prompt: list[int], threads: int, ways: int = 2) -> Contenders:
    """The way that has measured faster comes first."""
    if backend == "onnxruntime":
        return {
            f"onnxruntime-genai, {name} export": partial(
                on_onnxruntime_genai, prompt, genai_export(model, tuned=tuned), threads
            )
            for name, tuned in (("tuned", True), ("default", False))[:ways]
        }
    if backend == "openvino":
        return {
            f"openvino-genai, {name}": partial(on_openvino_genai, prompt, intel_export(model), threads, kind)
            for name, kind in (("paged", "PA"), ("stateful", "SDPA"))[:ways]
        }
    return {}


def with_our_cache(backend: str, model: str, prompt: list[int], threads: int) -> Contenders:
    """openvino-genai rounds its KV cache to 8 bits, unless it is told to keep 16 as we do."""
    if backend != "openvino":
        return {}
    paged = partial(on_openvino_genai, prompt, intel_export(model), threads, "PA")
    return {"openvino-genai, paged, float16 cache": partial(paged, KV_CACHE_PRECISION="f16")}


def llama_cpp(model: str, prompt: list[int], threads: int) -> Contenders:
    return {
        f"llama.cpp Q8_0, {name} attention": partial(on_llama_cpp, prompt, gguf_export(model), threads, flash)
        for name, flash in (("flash", True), ("plain", False))
    }
