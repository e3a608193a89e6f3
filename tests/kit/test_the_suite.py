"""The conformance suite itself: it catches each fault, and lets nothing pass quietly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PLUGINS = Path(__file__).with_name("plugins")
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


@pytest.fixture
def conform(cli, tmp_path):
    def run(name, *clauses, flags=(), fault="", fails=False):
        arguments = [f"--clause={clause}" for clause in clauses]
        env = {"PYTHONPATH": PLUGINS, "FAULT": fault}
        done = cli("conformance", name, *arguments, *flags, "--report", "out.json", env=env, fails=fails)
        report = json.loads((tmp_path / "out.json").read_bytes())
        assert report["passed"] != fails
        return {entry["clause"]: entry for entry in report["clauses"]}, done.stdout + done.stderr

    return run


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
    decoder = {"D6", "D7", "D8", "D9", "D10", "H4", "H5"}
    graphs = {*(f"N{number}" for number in range(1, 7)), *(f"V{number}" for number in range(1, 9))}
    assert undeclared == decoder | graphs | {"S13", "K1", "K2", "P1", "P3"}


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
