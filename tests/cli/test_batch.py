import json
import subprocess
import sys
import time

import pytest

import infermux
from infermux.cli.batch.jobs import read_jobs
from infermux.cli.batch.results import open_results
from infermux_conformance.encoder_checkpoint import write_embedder

PROMPTS = ["Hello world", "Größe\u2028b", "b"]
LINES = [
    json.dumps(
        {"custom_id": f"r{n}", "body": {"messages": [{"role": "user", "content": p}]}}, ensure_ascii=False
    )
    for n, p in enumerate(PROMPTS)
]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def batch(checkpoint):
    return ["batch", "in.jsonl", "-o", "out.jsonl", "-m", checkpoint, "-b", "reference"]


def results_in(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text(encoding="utf-8").splitlines()]


def jobs_of(path, data):
    path.write_bytes(data)
    return read_jobs(path, {}, None, "")


def test_results_come_in_order_and_a_bad_line_is_reported_and_can_be_mended(cli, batch, checkpoint, tmp_path):
    completion = {"model": "gpt-4o", "prompt": "[other end]", "max_tokens": 20}
    lines = [
        *LINES,
        '{"custom_id": "cut", "body": {',
        json.dumps({"custom_id": "raw", "method": "POST", "url": "/v1/completions", "body": completion}),
        '{"prompt": "b", "temperature": 9}',
        LINES[0],
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines), encoding="utf-8")
    errors = cli(*batch, "--max-new-tokens", "6", fails=True).stderr
    assert "line 4: It is not JSON" in errors and "line 6: Invalid value of 'temperature'" in errors
    assert "line 7: Its custom_id is also that of line 1" in errors and "names 'gpt-4o'" in errors
    first = results_in(tmp_path)
    assert [r["custom_id"] for r in first] == ["r0", "r1", "r2", "line-4", "raw", "line-6", "r0"]
    assert [r["error"]["line"] for r in first if r["error"]] == [4, 6, 7]
    assert first[4]["response"]["body"]["choices"][0]["text"] == "bye"
    with infermux.load(checkpoint, backend="reference") as engine:
        for prompt, result in zip(PROMPTS, first, strict=False):
            (session := engine.create_session()).add_message("user", prompt)
            expected = session.predict(max_new_tokens=6).text
            assert result["response"]["body"]["choices"][0]["message"]["content"] == expected

    (tmp_path / "in.jsonl").write_text("\n".join([*LINES, '"b"', lines[4]]), encoding="utf-8")
    cli(*batch, "--max-new-tokens", "6")
    second = results_in(tmp_path)
    assert second[:3] + second[4:] == first[:3] + first[4:5]
    assert second[3]["response"]["body"]["choices"] == first[2]["response"]["body"]["choices"]
    assert "no result of this input" in cli(*batch, "--max-new-tokens", "7", fails=True).stderr
    assert results_in(tmp_path) == second


def test_a_batch_of_embeddings(cli, tmp_path):
    model = write_embedder(tmp_path / "embedder")
    (tmp_path / "in.jsonl").write_text('{"url": "/v1/embeddings", "body": {"input": "Hello"}}')
    cli("batch", "in.jsonl", "-o", "out.jsonl", "-m", model, "-b", "reference")
    (result,) = results_in(tmp_path)
    with infermux.load_embedder(model, backend="reference") as embedder:
        expected = embedder.embed(["Hello"]).vectors[0]
    assert result["response"]["body"]["data"][0]["embedding"] == pytest.approx(expected, abs=1e-6)


def test_after_a_kill_each_result_is_there_once(cli, batch, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f"Hello {n}\n" for n in range(120)))
    output, batch = tmp_path / "out.jsonl", [*batch, "--max-new-tokens", "4", "--max-sessions", "4"]
    with subprocess.Popen([sys.executable, "-m", "infermux", *batch], cwd=tmp_path) as process:
        while not output.exists() or output.read_bytes().count(b"\n") < 10:
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    kept = b"".join(output.read_bytes().splitlines(keepends=True)[:60])
    output.write_bytes(kept + b'{"id": "batch_req_12')
    cli(*batch)
    assert output.read_bytes().startswith(kept)
    assert [result["custom_id"] for result in results_in(tmp_path)] == [f"line-{n + 1}" for n in range(120)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", " \r\n\r\n").encode(),
        CLEAN.rstrip().replace("\n", "\r").encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        CLEAN.replace('{"custom_id"', '{"url": null, "prompt": null, "custom_id"').encode(),
    ],
    ids=["bom", "powershell", "blank lines", "no last line end", "joined files", "pandas"],
)
def test_files_as_people_save_them(tmp_path, saved):
    jobs = jobs_of(tmp_path / "in.jsonl", saved)
    assert [job.body["messages"][0]["content"] for job in jobs] == PROMPTS
    assert [job.id for job in jobs] == [job.id for job in jobs_of(tmp_path / "in.jsonl", CLEAN.encode())]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ('{"prompt": "é"}'.encode("latin-1"), "not UTF-8"),
        (b"[1]", "neither a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"question": "b"}', "It needs 'body'"),
        (b'{"body": {}, "url": "/metrics"}', "one of: /v1/chat/completions"),
        (b'{"body": "b"}', "must be a JSON object"),
        (b'{"prompt": "b", "stream": true}', "cannot stream"),
        (b'{"prompt": "b", "custom_id": []}', "custom_id must be text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_harms_no_other(tmp_path, line, fault):
    *good, bad = jobs_of(tmp_path / "in.jsonl", CLEAN.encode() + line)
    assert [job.fault for job in good] == [None] * 3
    assert bad.line == 4 and fault in bad.fault


def test_lines_of_a_text_file_are_prompts_whatever_they_look_like(tmp_path):
    jobs = jobs_of(tmp_path / "in.txt", b'{"a": 1} is what?\n"Quoted"')
    assert [job.body["messages"][0]["content"] for job in jobs] == ['{"a": 1} is what?', '"Quoted"']


@pytest.mark.parametrize("whole", [[{"prompt": "b"}], {"prompt": "b"}, ["a", "b"]])
def test_json_that_spans_lines_is_refused_with_a_remedy(tmp_path, whole):
    with pytest.raises(infermux.InputError, match="jq -c"):
        jobs_of(tmp_path / "in.json", json.dumps(whole, indent=2).encode())


def test_an_output_that_is_another_file_or_in_use_stays_as_it_is(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(infermux.InputError, match="Line 1"), open_results(notes, []):
        pass
    assert notes.read_text() == "mine"
    with (
        open_results(tmp_path / "out", []),
        pytest.raises(infermux.InputError, match="Another batch"),
        open_results(tmp_path / "out", []),
    ):
        pass
