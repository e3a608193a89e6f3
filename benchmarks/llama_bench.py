"""Any build of `llama-bench` as a contender: llama.cpp's own, or a fork's such as ik_llama.cpp."""

import json
import subprocess
from pathlib import Path

from contenders import NEW_TOKENS
from harness import Trial


def on_llama_bench(program: Path, file: Path, prompt_tokens: int, threads: int) -> Trial:
    """With flash attention and a float16 cache. A process loads the file anew for each round, untimed."""
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
    common = f"-t {threads} -fa 1 -r 1 -o json"
    if "--run-time-repack" in usage:  # ik_llama.cpp
        runs = [f"-rtr 1 -thp 1 -w 0 -p {prompt_tokens} -n 0 -gp {prompt_tokens},{NEW_TOKENS}"]
    else:
        common += " --no-warmup --mmap 0"
        runs = [f"-p {prompt_tokens} -n 0", f"-p 0 -n {NEW_TOKENS} -d {prompt_tokens}"]
    commands = [[program, "-m", file, *common.split(), *run.split()] for run in runs]

    def trial() -> dict[str, float]:
        outputs = (subprocess.run(command, capture_output=True, check=True) for command in commands)
        prefill, decoding = (
            test["avg_ts"] for x in outputs for test in json.loads(x.stdout[x.stdout.index(b"[") :])
        )
        ttft, tpot = 1000 * prompt_tokens / prefill, 1000 / decoding
        return {"ttft": ttft, "tpot": tpot, "total": ttft + tpot * (NEW_TOKENS - 1)}

    return trial
