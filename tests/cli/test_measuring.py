"""`infermux bench` and `infermux compare`."""

import itertools
import json
import os
import tomllib
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import infermux
from infermux.cli import app
from infermux.cli.measuring.accuracy import mean_divergence
from infermux.cli.measuring.report import as_text, save_plot
from infermux.cli.measuring.trials import Workload, in_new_process
from infermux.loading.config import read_config

SMALL = ("--threads", "1", "--prompt-tokens", "40", "--new-tokens", "3")
PROMPT = "Hello world, the ferry"


@pytest.fixture(scope="module")
def command(checkpoint):
    """In this process, which is quicker than the `cli` fixture."""

    def run(name, *arguments):
        arguments = [name, "-m", *map(str, (checkpoint, *arguments))]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


@pytest.fixture(scope="module")
def summary(command):
    backends = "onnxruntime/int4, reference/int8,onnxruntime/float32"
    return json.loads(command("bench", *SMALL, "--backends", backends, "--rounds", 2, "--json"))


def test_bench_measures_each_contender_and_says_why_others_did_not_run(summary):
    rounded, exact = summary["results"]
    assert [(row["backend"], row["weights"]) for row in (rounded, exact)] == [
        ("onnxruntime", "int4"),
        ("onnxruntime", "float32"),
    ]
    assert exact["kl"] == 0 < summary["max_kl"] < rounded["kl"] < 0.5
    for figure in ("load_ms", "ttft_ms", "tpot_ms", "memory_bytes"):
        first, second = (timing[figure] for timing in rounded["rounds"])
        assert rounded[figure] == pytest.approx((first + second) / 2)
        assert first > 0
    (skipped,) = summary["skipped"]
    assert skipped["backend"] == "reference"
    assert "int8" in skipped["reason"]


def test_the_printed_config_is_the_fastest_that_is_close_enough(summary):
    text = as_text(summary)
    assert "Skipped reference/int8" in text
    assert f"{summary['results'][0]['kl']:.4f}" in text
    lines = tomllib.loads(text[text.index("# The fastest") :])
    assert lines == {"backend": "onnxruntime", "device": "cpu", "weights": "float32"}


def test_the_plot_keeps_the_models_name_as_text(summary, tmp_path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        save_plot(summary | {"model": r"$\x$ <b>"}, tmp_path / "plot.svg")
    drawn = "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert r"$\x$ <b>" in drawn
    assert "onnxruntime int4" in drawn


def test_without_float32_among_them_the_reference_is_the_standard(cli, checkpoint, summary, tmp_path):
    flags = ("-b", "onnxruntime", "--weights", "int4", "--rounds", "1", "--plot", "plot.png")
    output = cli("bench", "-m", checkpoint, *SMALL, *flags).stdout
    (row,) = (line.split() for line in output.splitlines() if line.startswith("onnxruntime"))
    assert float(row[-1]) == pytest.approx(summary["results"][0]["kl"], abs=0.0002)
    assert "Nothing is within --max-kl 0.01" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def _crash(engine, workload):
    os._exit(9)


def test_a_contenders_crash_is_a_typed_error(checkpoint):
    config = read_config(None, {"model": checkpoint, "backend": "reference"})
    with pytest.raises(infermux.InferenceError, match="ended abruptly"):
        in_new_process(_crash, config, Workload(text="a", prompt_tokens=1, new_tokens=2))


def test_divergence():
    exact, actual = np.log([[0.5, 0.5], [0.2, 0.8]]), np.log([[0.25, 0.75], [0.2, 0.8]])
    assert mean_divergence(exact, actual) == pytest.approx(np.log(4 / 3) / 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--backends", "onxruntime"], "Did you mean 'onnxruntime'"),
        (["bench", "--backends", "reference/int3"], "no weight type"),
        (["bench", "--backends", "reference", "-b", "reference"], "either"),
        (["bench", "--plot", "plot.txt"], "must end in"),
        (["bench", "--plot", "missing/plot.png"], "folder that exists"),
        (["bench", "--max-kl", "nan"], "--max-kl"),
        (
            ["bench", "--backends", "reference/float32", "--new-tokens", 600],
            "856 tokens, but its limit is 512",
        ),
        (["compare", "Hi", "--backends", "reference"], "needs two backends"),
    ],
)
def test_mistakes(command, arguments, message):
    with pytest.raises(infermux.InfermuxError, match=message):
        command(*arguments)


def test_compare_gives_both_sides_one_seed(command, monkeypatch):
    seeds = itertools.count(7)  # Every draw differs, but every run is the same: some seeds end a reply early.
    monkeypatch.setattr("secrets.randbits", lambda _: next(seeds))
    flags = ("--backends", "reference,onnxruntime/float32", "--temperature", 1, "--max-new-tokens", 6)
    assert "All 6 tokens are the same. Seed: 7." in command("compare", PROMPT, "--raw", *flags)


def test_compare_finds_the_first_difference(command, checkpoint):
    replies = []
    for weights in ("float32", "int4"):
        with infermux.load(checkpoint, backend="onnxruntime", weights=weights) as engine:
            session = engine.create_session(temperature=1, seed=3)
            session.add_message("user", PROMPT)
            replies.append(session.predict(max_new_tokens=128).token_ids)
    index = next(i for i, (a, b) in enumerate(zip(*replies, strict=False)) if a != b)
    flags = ("--backends", "onnxruntime/float32,onnxruntime/int4", "--temperature", 1, "--seed", 3)
    outcome = json.loads(command("compare", PROMPT, *flags, "--json"))
    assert outcome["first_difference"] == index
    assert [[token["token_id"] for token in reply["tokens"]] for reply in outcome["replies"]] == replies
    text = command("compare", PROMPT, *flags)
    assert f"differ at token {index + 1}." in text
    assert all(f"(id {reply[index]})" in text for reply in replies)
