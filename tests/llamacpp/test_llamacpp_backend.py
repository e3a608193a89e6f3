"""What the conformance suite does not ask of the llamacpp backend."""

import json
import re
import subprocess
import sys
import urllib.request

import gguf
import numpy as np
import pytest

import infermux
from infermux_llamacpp import sizing
from infermux_llamacpp.context import Context
from infermux_llamacpp.devices import device_name
from infermux_llamacpp.writing import write_gguf


def reply(engine, text="[other end]", **request):
    session = engine.create_session()
    session.add_query_chunk(text)
    return session.predict(**request)


def write_mamba(vocabulary_file, path):
    """An architecture that infermux has no family for, with state and no attention."""
    writer, rng, width, inner = gguf.GGUFWriter(path, "mamba"), np.random.default_rng(0), 32, 64
    sizes = {"context_length": 512, "embedding_length": width, "block_count": 1, "ssm.inner_size": inner}
    sizes |= {"ssm.conv_kernel": 4, "ssm.state_size": 8, "ssm.time_step_rank": 4}
    for key, value in (sizes | {"feed_forward_length": 0, "attention.head_count": 0}).items():
        writer.add_uint32(f"mamba.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    fields = gguf.GGUFReader(vocabulary_file).fields
    for key in (key for key in fields if key.startswith("tokenizer.")):
        writer.add_key_value(key, fields[key].contents(), fields[key].types[0])
    shapes = {
        "token_embd.weight": (len(fields["tokenizer.ggml.tokens"].data), width),
        "output_norm.weight": (width,),
        "blk.0.attn_norm.weight": (width,),
        "blk.0.ssm_in.weight": (2 * inner, width),
        "blk.0.ssm_conv1d.weight": (inner, 4),
        "blk.0.ssm_conv1d.bias": (inner,),
        "blk.0.ssm_x.weight": (4 + 2 * 8, inner),
        "blk.0.ssm_dt.weight": (inner, 4),
        "blk.0.ssm_dt.bias": (inner,),
        "blk.0.ssm_d": (inner,),
        "blk.0.ssm_out.weight": (width, inner),
    }
    for name, shape in shapes.items():
        writer.add_tensor(name, rng.normal(0, 0.5, shape).astype(np.float32))
    writer.add_tensor("blk.0.ssm_a", -rng.uniform(0.01, 1, (inner, 8)).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_auto_picks_it_only_for_what_is_not_converted(gguf_file, tmp_path):
    with infermux.load(gguf_file, weights="float32") as engine:
        assert engine.info.backend != "llamacpp"
    with infermux.load(write_mamba(gguf_file, tmp_path / "mamba.gguf")) as engine:
        assert (engine.info.backend, "architecture is 'mamba'" in engine.info.reason) == ("llamacpp", True)
        both = reply(engine, "Hello world", max_new_tokens=12, ignore_eos=True, num_responses=2).candidates
        alone = reply(engine, "Hello world", max_new_tokens=12, ignore_eos=True)
        assert [candidate.token_ids for candidate in both] == [alone.token_ids] * 2


def test_llama_cpp_tokenizes_where_infermux_cannot(checkpoint, tmp_path):
    with infermux.load(write_gguf(checkpoint, tmp_path / "model.gguf", pre_tokenizer="falcon")) as engine:
        assert (engine.info.backend, reply(engine, "[thai]").text) == ("llamacpp", "สวัสดี")
        assert reply(engine, "Hello", regex="(north|ferry)").text in ("north", "ferry")
        tokenizer = engine.tokenizer
    assert tokenizer.decode(tokenizer.encode("Hello 很<|im_end|>")) == "Hello 很"


def test_what_llama_cpp_refuses_has_its_reason(checkpoint, tmp_path):
    with pytest.raises(infermux.ModelError, match=r"unknown pre-tokenizer type: 'novel'"):
        infermux.load(write_gguf(checkpoint, tmp_path / "model.gguf", pre_tokenizer="novel"))


def test_sequences_survive_the_pools_growth(gguf_file, monkeypatch):
    monkeypatch.setattr(sizing, "_FIRST_CELLS", 256)
    moves, write_all = [], Context.write_all
    monkeypatch.setattr(
        Context, "write_all", lambda self, x: (moves.append(self.spec.cells), write_all(self, x))
    )

    def replies(backend):
        with infermux.load(gguf_file, backend=backend) as engine:
            sessions = []
            for seed in range(3):
                sessions.append(session := engine.create_session())
                session.add_tokens(np.random.default_rng(seed).integers(256, size=200).tolist())
                session.predict(max_new_tokens=2)
                sessions.append(session.clone())
            return [session.predict(max_new_tokens=8).token_ids for session in sessions]

    assert replies("llamacpp") == replies("reference")
    assert moves == [512, 1024]


def test_more_sessions_than_sequences(gguf_file):
    with infermux.load(gguf_file, backend="llamacpp") as engine:
        sessions = [engine.create_session() for _ in range(70)]
        for number, session in enumerate(sessions):
            session.add_query_chunk(f"{number} Hello [other end]")
        assert {session.predict().text for session in sessions} == {"bye"}


def test_a_split_file(checkpoint, tmp_path):
    write_gguf(checkpoint, tmp_path / "tiny.gguf", "Q8_0", tensors_a_part=8)
    with infermux.load(tmp_path, backend="llamacpp") as engine:
        assert (engine.info.weights, reply(engine).text) == ("int8", "bye")


def test_a_saved_session_resumes_on_mlc(gguf_file, tmp_path):
    with infermux.load(gguf_file, backend="llamacpp") as engine:
        session = engine.create_session()
        session.add_message("user", "Hello world")
        session.predict(max_new_tokens=8)
        session.add_message("user", "the ferry")
        session.save(tmp_path / "session.json")
        expected = session.predict(max_new_tokens=8).token_ids
    with infermux.load(gguf_file, backend="mlc", device="cpu", weights="float32") as engine:
        assert (
            engine.restore_session(tmp_path / "session.json").predict(max_new_tokens=8).token_ids == expected
        )


def test_a_gpu_that_the_build_lacks_says_how_to_get_it(gguf_file):
    with pytest.raises(infermux.DeviceUnavailableError, match="GGML_SYCL=ON"):
        infermux.load(gguf_file, backend="llamacpp", device="sycl")
    assert list(map(device_name, ["CUDA1", "MTL0", "Vulkan10"])) == ["cuda:1", "metal:0", "vulkan:10"]


def test_bench_and_compare(gguf_file, cli):
    flags = ["-m", gguf_file, "--threads", "1", "--backends"]
    small = ["--prompt-tokens", "8", "--new-tokens", "3", "--rounds", "1", "--json"]
    [result] = json.loads(cli("bench", *flags, "llamacpp", *small).stdout)["results"]
    assert result["backend"] == "llamacpp"
    compared = cli("compare", "Hello", "--max-new-tokens", "6", *flags, "llamacpp,reference")
    assert "All 6 tokens are the same" in compared.stdout


def test_serve(gguf_file):
    flags = ["-m", gguf_file, "--backend", "llamacpp", "--threads", "1", "--name", "tiny", "--port", "0"]
    command = [sys.executable, "-u", "-m", "infermux", "serve", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
        try:
            url = next(
                match[1] for line in server.stdout if (match := re.search(r" on (http://\S+/v1)", line))
            )
            body = json.dumps({"model": "tiny", "prompt": "[other end]"}).encode()
            request = urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request, timeout=120) as response:
                assert json.load(response)["choices"][0]["text"] == "bye"
        finally:
            server.terminate()
