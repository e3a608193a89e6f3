import json
import sys

import numpy as np
import pytest

import infermux
from infermux.cli import app
from infermux.cli.embedding import records

TEXTS = ["Hello world", "很好\u2028the stone", "[1] the ferry"]
LINES = "\n".join(TEXTS)
OBJECTS = "\n".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) for n, text in enumerate(TEXTS))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, embedder_folder, reranker_folder):
    """In this process, with runs of two texts."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(records, "_RUN_TEXTS", 2)

    def run(command, content, *flags, name="in"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        model = embedder_folder if command == ["embed"] else reranker_folder
        app([*command, name, "-m", str(model), "-b", "reference", *flags], standalone_mode=False)
        sys.stdout.flush()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES + "\n\n\n",
        LINES.replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.replace("\n", "\r").encode("utf-16"),
        OBJECTS.replace("\n", "\r\n\r\n"),
        "\n".join(map(json.dumps, TEXTS)),
    ],
)
def test_files_as_they_are_saved(run, embedder, content):
    run(["embed"], content, "-o", "out.npy", name="in.jsonl" if content[0] == '"' else "in")
    np.testing.assert_allclose(np.load("out.npy"), embedder.embed(TEXTS).vectors, atol=1e-6)


def test_json_lines_keep_their_fields_and_a_blank_line_its_place(run, embedder):
    printed = run(["embed"], OBJECTS, "--dimensions", "4", "--prompt", "query").out
    vectors = embedder.embed(TEXTS, dimensions=4, prompt="query").vectors.tolist()
    assert [json.loads(line) for line in printed.split("\n")[:-1]] == [
        {"index": n, "id": n, "text": TEXTS[n], "embedding": pytest.approx(vectors[n])} for n in range(3)
    ]
    printed = run(["embed"], "\na\n\nb").out
    assert [json.loads(line)["text"] for line in printed.splitlines()] == ["", "a", "", "b"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\n", "is empty"),
        ("a\ncafé".encode("cp1252"), "Line 2 of in is not UTF-8"),
        (OBJECTS + "\n{", "Line 4 of in is not JSON"),
        ('{"body": "a"}', "Set --field to one of: body"),
        ('[\n"a"\n]', "jq -c"),
        (LINES + "\n" + "a" * 400, "Line 4 of in has 402 tokens.*--truncate"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_lost(run, tmp_path, content, words):
    (tmp_path / "out.npy").write_text("earlier")
    with pytest.raises(infermux.InputError, match=words):
        run(["embed"], content, "-o", "out.npy")
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out.npy"}
    assert (tmp_path / "out.npy").read_text() == "earlier"


def test_the_output_is_not_the_input(run):
    with pytest.raises(infermux.InputError, match="destroy"):
        run(["embed"], OBJECTS, "-o", "in.jsonl", name="in.jsonl")


def test_truncation_is_reported(run):
    assert "1 of 2 texts were cut" in run(["embed"], "a\n" + "a" * 400, "--truncate").err


def test_rerank(run, reranker):
    ranking = reranker.rank("stone", TEXTS)
    printed = run(["rerank", "stone"], LINES, "--top-n", "2").out
    assert printed == "".join(f"{ranking.scores[n]:.4f}\t{TEXTS[n]}\n" for n in ranking.order[:2])
    results = json.loads(run(["rerank", "stone"], OBJECTS, "--json").out)["results"]
    assert [(x["index"], x["document"]["id"]) for x in results] == [(n, n) for n in ranking.order]


def test_from_a_pipe(cli, embedder_folder):
    done = cli("embed", "-m", embedder_folder, "-b", "reference", "--stats", stdin=LINES.encode())
    assert [json.loads(line)["text"] for line in done.stdout.split("\n")[:-1]] == TEXTS
    assert "reference on cpu, float32" in done.stderr
