"""Run outside the checkout, in an environment that holds a plain install and nothing else."""

import importlib.util
import os
import subprocess
import tempfile

assert not [name for name in ("torch", "pytest", "openvino") if importlib.util.find_spec(name)]
with tempfile.TemporaryDirectory() as cache:
    env = os.environ | {"INFERMUX_CACHE_DIR": cache}
    # The README's prompt. Each token of its answer leads by more than rounding moves it on another CPU.
    answer = subprocess.check_output(["infermux", "run", "Name the capital of France."], env=env, text=True)
    listing = subprocess.check_output(["infermux", "backends"], env=env, text=True)
print(answer, listing, sep="")
assert "Paris" in answer
assert "openvino: runtime missing" in listing
