"""The conformance suite itself: it catches each fault, and lets nothing pass quietly."""

import shutil
import subprocess
import sys

import pytest

CAUGHT_BY = {
    "fork shares memory": "D7",
    "truncate is off by one": "D8",
    "wrong positions after a chunk": "D3",
    "state leaks between sessions": "D5",
    "rows in reverse": "D6",
    "a batch in reverse": "D10",
    "the device is misreported": "B3",
    "weights are ignored": "B6",
    "max_num_tokens is ignored": "E3",
    "top_p is ignored": "R3",
    "the last chunk is lost": "G1",
    "cancel does nothing": "G5",
    "invented metrics": "M2",
    "a bare runtime exception": "G9",
    "a thread leaks": "E11",
    "closed caches are kept": "E12",
    "a clone is the same session": "A1",
    "a skip": "S1",
}


def test_without_a_fault_those_clauses_pass(conform):
    clauses, _ = conform("faulty", *CAUGHT_BY.values())
    assert {number: entry["outcome"] for number, entry in clauses.items()} == dict.fromkeys(
        CAUGHT_BY.values(), "passed"
    )


@pytest.mark.parametrize(("fault", "clause"), CAUGHT_BY.items())
def test_each_fault_is_caught_by_its_clause(conform, fault, clause):
    clauses, printed = conform("faulty", clause, fault=fault, fails=True)
    assert clauses[clause]["outcome"] == "failed"
    assert f"{clause} failed: {clauses[clause]['text']}" in printed


def test_a_failure_shows_the_smallest_input(conform):
    clauses, _ = conform("faulty", "D8", fault="truncate is off by one", fails=True)
    assert "2 tokens truncated to 1" in clauses["D8"]["detail"]


def test_known_failures_show_and_must_fail(conform, tmp_path):
    (tmp_path / "known.txt").write_text("# Ours\r\n\r\nd8: under repair\r\n", encoding="utf-8-sig")
    flags = ["--known-failures", "known.txt"]
    clauses, printed = conform("faulty", "D1", "D8", flags=flags, fault="truncate is off by one")
    assert [entry["outcome"] for entry in clauses.values()] == ["passed", "known failure"]
    assert "D8 known failure" in printed
    assert "drop it from the known failures" in conform("faulty", "D8", flags=flags, fails=True)[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent"], "installed are"),
        (["reference", "--device", "npu"], "no device"),
        (["reference", "--clause", "Z9"], "Z9"),
    ],
)
def test_what_cannot_run_is_a_failure(cli, arguments, words):
    done = cli("conformance", *arguments, fails=True)
    assert words in done.stdout + done.stderr


def test_a_missing_runtime_is_a_failure(cli, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('No module named onnxruntime')")
    done = cli("conformance", "onnxruntime", env={"PYTHONPATH": tmp_path}, fails=True)
    assert "pip install onnxruntime" in done.stdout + done.stderr
    assert " passed" not in done.stdout


def test_a_model_of_one_file_with_its_own_tokenizer_conforms(conform):
    clauses, _ = conform("onefile")
    undeclared = {number for number, entry in clauses.items() if entry["outcome"] == "not applicable"}
    needs = {
        number: set(entry["needs"]) - {"decoder", "token_ids", "logits"} for number, entry in clauses.items()
    }
    encoders = {number for number in clauses if number[0] == "Q"}
    lacking = {number for number in clauses if needs[number]} | encoders | {"H4", "H5", "P3"}
    assert undeclared == lacking | {"H6", "H8", "H9", "U3"}  # Those need operations that it does not state.
    assert next(iter(clauses)) == "D1"
    assert conform.report["complete"]


def test_a_run_is_not_complete_where_the_converter_skips_a_model(conform):
    clauses, printed = conform("onefile", "D15", "H1", fault="it converts only the first model")
    assert conform.report["untested"] == ["D15", "H1"]
    assert "it is right up to 512 tokens" in clauses["D15"]["detail"]
    assert "This run is not complete." in printed


def test_a_crash_while_loading_a_family_is_no_refusal(conform):
    clauses, _ = conform("faulty", "H1", fault="it crashes on Gemma", fails=True)
    assert "KeyError" in clauses["H1"]["detail"]


def test_x_stops_at_the_first_failure(conform):
    clauses, _ = conform("faulty", flags=["-x"], fault="wrong positions after a chunk", fails=True)
    assert list(clauses) == ["D1", "D2", "D3"]
    assert not conform.report["complete"]


def test_a_model_file_is_the_one_that_is_damaged(conform, checkpoint, tmp_path):
    shutil.move(shutil.make_archive(tmp_path / "tiny", "zip", checkpoint), tmp_path / "tiny.bundle")
    (tmp_path / "larger.bin").write_bytes(bytes(2**21))
    assert conform("onefile", "B8", flags=["--model", "tiny.bundle"])[0]["B8"]["outcome"] == "passed"


def test_an_authors_own_model_and_own_pytest_run(cli, conform, tmp_path):
    subprocess.run([sys.executable, "-m", "infermux_conformance", "tiny"], cwd=tmp_path, check=True)
    cli("convert", "-m", "tiny", "-b", "onnxruntime", "--weights", "int8", "--output", "converted")
    clauses, _ = conform("onnxruntime", "D1", "S10", "B8", flags=["--model", "converted"])
    assert [entry["outcome"] for entry in clauses.values()] == ["passed"] * 3
    own = ["pytest", "--pyargs", "infermux_conformance", "--infermux-backend=reference", "-k", "test_counts"]
    done = subprocess.run(
        [sys.executable, "-m", *own], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "1 passed" in done.stdout
