"""Run outside the checkout, in an environment that holds a plain install and nothing else."""

import importlib.util
import os
import subprocess
import tempfile

assert not [name for name in ("torch", "pytest", "openvino") if importlib.util.find_spec(name)]
with tempfile.TemporaryDirectory() as cache:
    env = os.environ | {"INFERMUX_CACHE_DIR": cache}
    # The README's command.
    command = ["infermux", "run", "-m", "ibm-granite/granite-4.0-350m", "What is the capital of Italy?"]
    answer = subprocess.check_output(command, env=env, text=True)
    listing = subprocess.check_output(["infermux", "backends"], env=env, text=True)
print(answer, listing, sep="")
assert "Rome" in answer
assert "openvino: runtime missing" in listing
