"""Memory, threads and interrupted conversions, each in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import infermux
from infermux_conformance.checkpoint import write_checkpoint

PEAK = "def peak(): return int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"


def start(code, **names):
    script = f"import infermux, os\n{PEAK}\nglobals().update({names!r})\n{textwrap.dedent(code)}"
    return subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def printed(process):
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return json.loads(output)


def assert_works(model, **settings):
    with infermux.load(model, **settings) as engine:
        session = engine.create_session()
        session.add_query_chunk("[other end]")
        assert session.predict().text == "bye"


def test_a_long_prompt_needs_no_logits_for_each_of_its_tokens(backend, tmp_path):
    model = write_checkpoint(tmp_path, vocab_size=150_000, max_position_embeddings=8192)
    code = """
        session = infermux.load(model, backend=backend).create_session()
        session.add_tokens([70] * 8000)
        before = peak()
        session.predict(max_new_tokens=1)
        print(peak() - before)
    """
    assert printed(start(code, model=str(model), backend=backend)) < 8000 * 150_000 * 4 / 20


def test_sessions_share_the_weights(backend):
    code = """
        engine = infermux.load("HuggingFaceTB/SmolLM2-135M-Instruct", backend=backend, max_num_tokens=64)
        import psutil
        sessions, sizes = [engine.create_session() for _ in range(5)], []
        for session in sessions:
            session.add_query_chunk("Hello")
            session.predict(max_new_tokens=2)
            sizes.append(psutil.Process().memory_info().rss)
        print(sizes[-1] - sizes[0])
    """
    assert printed(start(code, backend=backend)) < 60e6  # One more copy would be 135 MB at least.


def test_one_thread_under_a_quota_of_one(backend):
    code = """
        import gc, psutil
        from infermux.loading import machine
        machine.default_threads = lambda: 1
        session = infermux.load("HuggingFaceTB/SmolLM2-135M-Instruct", backend=backend).create_session()
        session.add_tokens(range(100, 300))
        busy = lambda: {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}
        gc.disable()  # A full collection on the main thread takes as long as this prompt.
        before = busy()
        session.predict(max_new_tokens=4)
        print(sorted(seconds - before.get(id, 0) for id, seconds in busy().items()))
    """
    *others, busiest = printed(start(code, backend=backend))
    assert sum(others) < busiest / 4


def test_conversion_holds_one_tensor_at_a_time(runtime, tmp_path):
    code = """
        from infermux.loading import config, load, registry
        folder, _ = load.convert(config.read_config(None, settings), registry.Registry.installed())
        print([peak(), sum(path.stat().st_size for path in folder.iterdir())])
    """
    (small_peak, small_output), (large_peak, large_output) = (
        printed(
            start(
                code,
                settings={
                    "model": f"HuggingFaceTB/SmolLM2-{size}-Instruct",
                    "backend": runtime,
                    "cache_dir": str(tmp_path),
                },
            )
        )
        for size in ("135M", "360M")
    )
    allowed = large_output - small_output + 3 * 49152 * 960 * 4
    print(
        f"{runtime}: the peak grew by {(large_peak - small_peak) / 1e6:.0f} MB of {allowed / 1e6:.0f} allowed"
    )
    assert large_peak - small_peak <= allowed


def test_a_conversion_killed_half_way_is_done_again(runtime, checkpoint, tmp_path):
    settings = {"backend": runtime, "cache_dir": str(tmp_path)}
    code = """
        def die_half_way(stage, done, total):
            if done > total / 2:
                os.kill(os.getpid(), 9)
        infermux.load(model, on_progress=die_half_way, **settings)
    """
    with start(code, model=str(checkpoint), settings=settings) as process:
        assert process.wait() == -9
    assert list(tmp_path.glob("converted/*.partial"))
    assert_works(checkpoint, **settings)
    assert not list(tmp_path.glob("converted/*.partial"))


def test_two_conversions_at_once_do_the_work_once(runtime, checkpoint, tmp_path):
    settings = {"backend": runtime, "cache_dir": str(tmp_path)}
    code = """
        stages = set()
        infermux.load(model, on_progress=lambda stage, *_: stages.add(stage), **settings)
        print(int("convert" in stages))
    """
    processes = [start(code, model=str(checkpoint), settings=settings) for _ in range(2)]
    assert sorted(map(printed, processes)) == [0, 1]


def test_a_disk_that_fills_up(runtime, checkpoint, tmp_path):
    settings = {"backend": runtime, "cache_dir": str(tmp_path), "weights": "float32"}
    code = """
        import json, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            infermux.load(model, **settings)
        except infermux.ModelError as error:
            print(json.dumps(str(error)))
    """
    assert "Free some space" in printed(start(code, model=str(checkpoint), settings=settings))
    assert_works(checkpoint, **settings)


def test_a_truncated_entry_of_the_cache_is_converted_again(runtime, checkpoint, tmp_path):
    # In another process: truncating a library that this one had loaded would crash it.
    code = "infermux.load(model, backend=backend, cache_dir=cache).close(); print(0)"
    printed(start(code, model=str(checkpoint), backend=runtime, cache=str(tmp_path)))
    os.truncate(max(filter(Path.is_file, tmp_path.rglob("*")), key=os.path.getsize), 1000)
    assert_works(checkpoint, backend=runtime, cache_dir=tmp_path)


def test_a_forked_child_may_exit_normally(backend, checkpoint):
    code = """
        import signal, sys
        session = infermux.load(model, backend=backend).create_session()
        session.add_query_chunk("Hello")
        session.predict(max_new_tokens=1)
        if not os.fork():
            signal.alarm(30)
            try:
                session.predict(max_new_tokens=1)
            except infermux.ClosedError:
                session.close()
                sys.exit(7)
        print([os.waitstatus_to_exitcode(os.wait()[1]), len(session.predict(max_new_tokens=2).token_ids)])
    """
    assert printed(start(code, model=str(checkpoint), backend=backend)) == [7, 2]
