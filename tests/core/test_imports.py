"""Imports are most of the wait for a small model's first token."""

import subprocess
import sys

import infermux

SLOW = {"asyncio", "filelock", "huggingface_hub.hf_api", "infermux.pipelines", "jinja2", "llguidance", "onnx"}


def test_a_converted_model_starts_without_what_it_does_not_need(checkpoint):
    infermux.load(checkpoint, backend="onnxruntime").close()
    code = f"""
import sys, infermux
session = infermux.load({str(checkpoint)!r}, backend="onnxruntime").create_session()
session.add_query_chunk("Hello")
session.predict(max_new_tokens=1)
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "onnxruntime" in modules
    assert not SLOW.intersection(modules)
