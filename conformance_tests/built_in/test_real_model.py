import asyncio
import json
import time
from itertools import pairwise

import numpy as np
import pytest

import infermux

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_float32_gives_transformers_tokens(backend, data, tmp_path):
    cases = json.loads((data / "smollm2-135m-instruct.json").read_bytes())["cases"]
    with infermux.load(MODEL, backend=backend, weights="float32", cache_dir=tmp_path) as engine:
        for case in cases:
            session = engine.create_session()
            for message in case["messages"]:
                session.add_message(**message)
            assert session.token_ids == case["prompt_ids"]
            response = session.predict(max_new_tokens=32, logprobs=20)
            assert (response.token_ids, response.text) == (case["output_ids"], case["output_text"])
            actual = [
                [dict(entry.top)[i] for i in ids]
                for entry, ids in zip(response.logprobs, case["top5_ids"], strict=True)
            ]
            np.testing.assert_allclose(actual, case["top5_logprobs"], atol=0.01)


@pytest.mark.parametrize(("weights", "limit"), [("float16", 0.0005), ("int8", 0.005), ("int4", 0.08)])
def test_divergence_from_float32(runtime, prose, weights, limit, tmp_path):
    ids, expected = prose(MODEL, 384)
    with infermux.load(MODEL, backend=runtime, weights=weights, cache_dir=tmp_path) as engine:
        actual = engine.create_session().next_logprobs(ids)
    divergence = (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()
    print(f"{runtime} {weights}: KL {divergence:.4f}")
    assert divergence <= limit


def test_the_runtime_lets_the_event_loop_tick_through_a_prefill(backend, data):
    """A runtime that held the interpreter's lock would stop the ticks for the whole of its one step."""

    async def ticks_during(session):
        ticks = []

        async def tick():
            while True:
                ticks.append(time.perf_counter())
                await asyncio.sleep(0.01)

        ticker = asyncio.create_task(tick())
        await asyncio.sleep(0)
        session.add_message("user", (data / "prose.txt").read_text(encoding="utf-8")[:900])
        chunks = [chunk async for chunk in session.astream(max_new_tokens=2)]
        ticker.cancel()
        return [*ticks, time.perf_counter()], chunks[-1].response.metrics

    with infermux.load(MODEL, backend=backend, sequence_batch_size=256) as engine:
        ticks, metrics = asyncio.run(ticks_during(engine.create_session()))
    assert max(later - earlier for earlier, later in pairwise(ticks)) * 1000 < metrics.ttft.mean * 0.8
