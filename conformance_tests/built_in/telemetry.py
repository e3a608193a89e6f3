"""Needs Linux, strace and unshare, so pytest runs it only when it is named."""

import os
import re
import subprocess
import sys

import huggingface_hub.constants

import infermux

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A runtime may upload from a background thread some time after it starts, or as it ends.
PROGRAM = "import sys, time, infermux.cli\ntry: infermux.cli.main()\nfinally: time.sleep(12)"


def test_a_cached_model_makes_no_attempt_to_connect(backend, tmp_path):
    infermux.load(MODEL, backend=backend).close()
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    # Nothing but these: no CI, no ORT_DISABLE_TELEMETRY, and no opt-out file in the new home.
    env = {name: os.environ[name] for name in ("PATH", "INFERMUX_CACHE_DIR")}
    env |= {"HOME": str(home), "HF_HUB_CACHE": huggingface_hub.constants.HF_HUB_CACHE}
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    traced = ["strace", "--seccomp-bpf", "-f", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", trace]
    run = [sys.executable, "-c", PROGRAM, "run", "What is the capital of France?", "-m", MODEL, "-b", backend]
    done = subprocess.run([*isolated, *traced, *run], env=env, capture_output=True, text=True, check=False)
    assert "Paris" in done.stdout, done.stderr
    assert "exited with 0" in trace.read_text()
    assert re.findall(r".*(?:connect\(|AF_INET).*", trace.read_text()) == []
    assert list(home.rglob("*")) == []
