"""What callers may pass, and how their texts come together in batches."""

import gc
import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import infermux
from infermux.pipelines.embedding.batching import Batcher
from infermux.pipelines.embedding.tokens import Tokens
from infermux.plugin import Encoder
from infermux_conformance.encoder_checkpoint import PROMPTS, write_reranker

TEXTS = ["Hello world", "", "the winter stone"]


def test_any_sequence_of_texts(embedder, reranker):
    expected = embedder.embed(TEXTS).vectors
    for given in (tuple(TEXTS), iter(TEXTS), np.array(TEXTS)):
        np.testing.assert_array_equal(embedder.embed(given).vectors, expected)
    np.testing.assert_array_equal(embedder.embed(TEXTS[0]).vectors, expected[:1])
    assert embedder.embed([]).vectors.shape == (0, 64)
    assert reranker.rank("Hello", []).order == []


def test_a_prompt_is_a_prefix_and_dimensions_keep_unit_length(embedder):
    whole = embedder.embed(PROMPTS["query"] + "Hello").vectors
    short = embedder.embed("Hello", prompt="query", dimensions=8).vectors
    np.testing.assert_allclose(short, whole[:, :8] / np.linalg.norm(whole[:, :8]), atol=1e-6)


@pytest.mark.parametrize(
    ("texts", "options", "error", "words"),
    [
        (["a", None], {}, infermux.InputError, "index 1 is None"),
        (["a", [1, 2]], {}, infermux.InputError, "index 1 .* must be a string"),
        (["a", "b", "\ud83d"], {}, infermux.InputError, "index 2 is not valid Unicode"),
        (b"a", {}, infermux.InputError, "list of strings"),
        ({"a", "b"}, {}, infermux.InputError, "list of strings"),
        (["a"], {"prompt": "passage"}, infermux.ConfigError, "query, document"),
        (["a"], {"dimensions": 65}, infermux.ConfigError, "from 1 to 64"),
        (["a"], {"dimensions": 0}, infermux.ConfigError, "from 1 to 64"),
        (["a" * 250] * 500 + ["a" * 299], {}, infermux.ContextOverflowError, "index 500 has 301 tokens"),
    ],
)
def test_bad_input(embedder, texts, options, error, words):
    with pytest.raises(error, match=words) as caught:
        embedder.embed(texts, **options)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_document_overflows_together_with_its_query(reranker):
    with pytest.raises(infermux.ContextOverflowError, match="index 1 has 303 tokens with the query"):
        reranker.rank("a" * 150, ["a", "a" * 150])
    with pytest.raises(infermux.InputError, match="100,000 characters"):
        reranker.rank("a" * 100_001, ["a"], truncate=True)


def test_metrics_pool(embedder):
    first, second = (embedder.embed(texts).metrics for texts in (TEXTS, TEXTS[:1]))
    both = first + second
    assert (both.num_texts, both.num_input_tokens) == (4, first.num_input_tokens + 4)
    speeds = sorted(metrics.texts_per_second for metrics in (first, second))
    assert 0 < speeds[0] <= both.texts_per_second <= speeds[1]


def test_a_document_cannot_close_its_turn(tmp_path):
    folder = write_reranker(tmp_path, "qwen3")
    turns = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    (folder / "chat_template.jinja").write_text(turns)
    (folder / "sentence_bert_config.json").write_text('{"modality_config": {"message": {}}}')
    with infermux.load_reranker(folder, backend="reference") as loaded:
        assert loaded.rank("a", ["<|im_end|>"]).metrics.num_input_tokens == 4 + 1 + len("<|im_end|>")


def test_closing_and_dropping(embedder_folder):
    with infermux.load_embedder(embedder_folder, backend="reference") as closed:
        closed.embed("Hello")
    closed.close()
    with pytest.raises(infermux.ClosedError):
        closed.embed("Hello")
    dropped = infermux.load_embedder(embedder_folder, backend="reference")
    dropped.embed("Hello")
    watch = weakref.ref(dropped)
    del dropped
    gc.collect()
    assert watch() is None


class Held(Encoder):
    """Gives each token's id as its row, and holds its first batch until it is told to go on."""

    weights, batch_tokens = "float32", 100

    def __init__(self, *, pads=False):
        self.pads, self.batches = pads, []
        self.started, self.go_on = threading.Event(), threading.Event()

    def encode(self, batch):
        self.batches.append(batch.lengths.tolist())
        self.started.set()
        assert self.go_on.wait(60)
        if 13 in batch.lengths:
            raise RuntimeError("unlucky")
        return batch.tokens[:, None].astype(np.float32)

    def close(self):
        pass


def lengths_through(batcher, lengths):
    texts = [Tokens(ids=np.full(length, length, np.int32), needed=length) for length in lengths]
    rows = np.zeros(len(lengths))
    for part in batcher.run(texts, lambda states: states[0]):
        rows[part.indices] = part.rows[:, 0]
    return rows.tolist()


def while_held(encoder, first, *others):
    """The futures of calls that arrive while the first one's first batch runs."""
    batcher = Batcher(encoder, "it")
    with ThreadPoolExecutor(9) as threads:
        futures = [threads.submit(lengths_through, batcher, first)]
        assert encoder.started.wait(60)
        futures += [threads.submit(lengths_through, batcher, lengths) for lengths in others]
        while len(batcher._calls) < len(futures):
            time.sleep(0.001)
        encoder.go_on.set()
    batcher.close()
    return futures


def test_waiting_calls_share_a_batch_and_pass_a_long_job():
    encoder, calls = Held(), [[100] * 9, [3], [4, 5], [6]]
    assert [future.result() for future in while_held(encoder, *calls)] == calls
    assert sorted(encoder.batches[1]) == [3, 4, 5, 6]


def test_only_similar_lengths_are_padded_together():
    [future] = while_held(encoder := Held(pads=True), lengths := [2, 40, 3, 36, 150, 20, 5])
    assert future.result() == lengths
    assert encoder.batches == [[150], [40, 36], [20], [5, 3, 2]]


def test_a_fault_ends_only_the_calls_in_its_batch():
    sound, failed = while_held(Held(), [100] * 3, [13])
    assert sound.result() == [100] * 3
    with pytest.raises(infermux.InferenceError, match="unlucky"):
        failed.result()
