import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil

import infermux
from infermux_conformance.probes import decoder_of

LIMIT = 96


def test_threads_that_cancel_each_other_in_a_cache_too_small_for_them(backend, checkpoint, pytestconfig):
    with infermux.load(checkpoint, backend=backend, weights="float32") as roomy:
        budget = LIMIT * decoder_of(roomy).info.cache_bytes_per_token
        engine = infermux.load(
            checkpoint, backend=backend, weights="float32", kv_cache_bytes=budget, sequence_batch_size=7
        )
        sessions = [engine.create_session() for _ in range(8)]
        replies, memory = [], []

        def work(seed):
            rng, thread = random.Random(seed), seed % 4
            for _ in range(pytestconfig.getoption("operations") // 16):
                index = 2 * thread + rng.randrange(2)
                session, action = sessions[index], rng.randrange(6)
                if len(session.token_ids) > LIMIT - 30:
                    session.rewind(rng.randrange(30))
                session.add_tokens(rng.choices(range(70, 90), k=rng.randint(1, 12)))
                before, ids = session.token_ids, []
                if action == 0:
                    rng.choice(sessions).cancel()
                elif action == 1:
                    sessions[index] = session.clone()
                    session.close()
                elif action == 2:
                    ids = [
                        i for chunk in islice(session.stream(max_new_tokens=9), 3) for i in chunk.token_ids
                    ]
                elif action == 3:
                    ids = session.predict_async(lambda chunk: None, max_new_tokens=5).result(120).token_ids
                else:
                    ids = session.predict(max_new_tokens=5, num_responses=action - 3).token_ids
                assert sessions[index].token_ids == before + ids
                replies.append((before, ids))

        with engine, ThreadPoolExecutor(4) as pool:
            for quarter in range(4):
                list(pool.map(work, range(4 * quarter, 4 * quarter + 4), timeout=600))
                memory.append(psutil.Process().memory_info().rss)
        assert memory[-1] - memory[0] < 16 << 20  # `replies` takes a part of that.
        replay = roomy.create_session()
        for before, ids in replies:
            if ids:
                rows = replay.next_logprobs(before + ids)[len(before) - 1 : -1]
                assert max(row.max() - row[token] for row, token in zip(rows, ids, strict=True)) < 1e-3
