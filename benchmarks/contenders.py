"""One request on each library: token ids in, a fixed number of tokens out, from an empty cache.

Each library is imported only by its own contender, so that none pays for another's start or memory.
"""

import itertools
import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness import Trial

PROSE = Path(__file__).parents[1] / "tests/data/prose.txt"
PROMPT_TOKENS, NEW_TOKENS = 256, 64


def prompt_ids(model: str, count: int = PROMPT_TOKENS, text: Path = PROSE) -> list[int]:
    """The text, repeated if it is too short."""
    from exports import checkpoint
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
    ids = tokenizer.encode(text.read_text(encoding="utf-8")).ids
    return list(itertools.islice(itertools.cycle(ids), count))


def load(model: str, **settings: Any) -> Any:
    """An engine that computes every prompt anew."""
    import infermux

    return infermux.load(model, **{"device": "cpu", "prefix_cache_bytes": 0} | settings)


def on_infermux(prompt: list[int], **settings: Any) -> Trial:
    """Timed from outside, as the peers are."""
    engine = load(**settings)

    def trial() -> dict[str, float]:
        started = time.perf_counter()
        with engine.create_session() as session:
            session.add_tokens(prompt)
            called = time.perf_counter()
            metrics = session.predict(temperature=0, max_new_tokens=NEW_TOKENS, ignore_eos=True).metrics
            ended = time.perf_counter()
        return _figures(started, called + metrics.ttft.mean / 1000, ended, metrics.num_generated_tokens)

    return trial


def on_onnxruntime_genai(prompt: list[int], folder: Path, threads: int) -> Trial:
    import numpy as np
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    # Its default can be a single thread.
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    with suppress(RuntimeError):  # It lacks some newer models' tokenizers.
        genai.Tokenizer(model)  # Every other contender loads one too.
    ids, length = np.array(prompt, np.int32), len(prompt) + NEW_TOKENS

    def trial() -> dict[str, float]:
        started = time.perf_counter()
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(ids)
        times = []
        for _ in itertools.takewhile(lambda _: not generator.is_done(), range(NEW_TOKENS)):
            generator.generate_next_token()
            times.append(time.perf_counter())
        return _figures(started, times[0], times[-1], len(times))

    return trial


def on_openvino_genai(
    prompt: list[int], folder: Path, threads: int, attention: str, **properties: Any
) -> Trial:
    import numpy as np
    import openvino
    import openvino_genai as genai

    properties |= {"INFERENCE_NUM_THREADS": threads, "ATTENTION_BACKEND": attention}
    if attention == "PA":  # Or it would find the repeated prompt in its prefix cache.
        properties["scheduler_config"] = genai.SchedulerConfig()
        properties["scheduler_config"].enable_prefix_caching = False
    pipeline = genai.LLMPipeline(str(folder), "CPU", **properties)
    ids = openvino.Tensor(np.array([prompt], np.int64))

    def trial() -> dict[str, float]:
        started = time.perf_counter()
        result = pipeline.generate(ids, max_new_tokens=NEW_TOKENS, ignore_eos=True, do_sample=False)
        ended = time.perf_counter()
        return _figures(
            started, started + result.perf_metrics.get_ttft().mean / 1000, ended, len(result.tokens[0])
        )

    return trial


def open_llama_cpp(file: Path, threads: int, **settings: Any) -> Any:
    from llama_cpp import Llama

    return Llama(str(file), n_threads=threads, n_threads_batch=threads, verbose=False, **settings)


def on_llama_cpp(prompt: list[int], file: Path, threads: int, flash_attention: bool) -> Trial:
    """Without its Python sampler, and with no copy of the logits."""
    import llama_cpp
    import numpy as np

    model = open_llama_cpp(file, threads, n_ctx=len(prompt) + NEW_TOKENS, flash_attn=flash_attention)

    def trial() -> dict[str, float]:
        started = time.perf_counter()
        model.reset()
        tokens, times = prompt, []
        for _ in range(NEW_TOKENS):
            model.eval(tokens)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), [model.n_vocab()])
            tokens = [int(logits.argmax())]
            times.append(time.perf_counter())
        return _figures(started, times[0], times[-1], len(times))

    return trial


def _figures(started: float, first: float, ended: float, tokens: int) -> dict[str, float]:
    if tokens != NEW_TOKENS:
        raise RuntimeError(f"{tokens} tokens came instead of {NEW_TOKENS}")
    return {
        "total": (ended - started) * 1000,
        "ttft": (first - started) * 1000,
        "tpot": (ended - first) * 1000 / (tokens - 1),
    }
