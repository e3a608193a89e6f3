"""`/v1/embeddings` and `/v1/rerank`"""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse
from servers import serving, valid

import infermux

TEXTS = ["Hello world", "", "很好 the winter stone"]
LONG = "a" * 400


@pytest.fixture(scope="module")
def embedder(models):
    with infermux.load_embedder(models / "embedder", backend="onnxruntime") as loaded:
        yield loaded


def vectors(server, texts, **parameters):
    reply = server.client.embeddings.create(model="./embedder", input=texts, **parameters)
    return np.array([entry.embedding for entry in reply.data])


def test_floats_and_base64(server, embedder):
    expected = embedder.embed(TEXTS)
    reply = valid(CreateEmbeddingResponse, server.http.post("/v1/embeddings", json={"input": TEXTS}).json())
    assert (reply.model, reply.usage.prompt_tokens) == ("./embedder", expected.metrics.num_input_tokens)
    assert [entry.index for entry in reply.data] == [0, 1, 2]
    np.testing.assert_allclose([entry.embedding for entry in reply.data], expected.vectors, atol=1e-5)
    # The client asks for base64.
    short = vectors(server, TEXTS[0], dimensions=8, extra_body={"prompt": "query"})
    np.testing.assert_allclose(
        short, embedder.embed(TEXTS[0], dimensions=8, prompt="query").vectors, atol=1e-5
    )


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        ([1, 2], "check_embedding_ctx_length=False"),
        ([[1, 2], [3]], "check_embedding_ctx_length=False"),
        ([], "at least 1"),
        (["a"] * 2049, "at most 2048"),
        (["a", LONG], "index 1 has 402 tokens"),
    ],
)
def test_refusals(server, texts, words):
    with pytest.raises(openai.BadRequestError, match=words):
        vectors(server, texts)


def test_rerank(server, models):
    with infermux.load_reranker(models / "reranker", backend="onnxruntime") as reranker:
        ranking = reranker.rank("stone", [*TEXTS, LONG], truncate=True)
    request = {"query": "stone", "documents": [*TEXTS, {"text": LONG}], "top_n": 3, "return_documents": True}
    error = server.http.post("/v1/rerank", json=request).json()["error"]
    assert (error["param"], error["code"]) == ("documents[3]", "context_length_exceeded")
    assert server.http.post("/v1/rerank", json=request | {"truncate": True}).json()["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(ranking.scores[index], abs=1e-5),
            "document": {"text": [*TEXTS, LONG][index]},
        }
        for index in ranking.order[:3]
    ]


def test_concurrent_requests_get_their_own_vectors(server, embedder):
    texts = [f"the {'stone ' * count}" for count in range(24)]
    with ThreadPoolExecutor(12) as threads:
        results = np.concatenate(list(threads.map(lambda text: vectors(server, text), texts)))
    np.testing.assert_allclose(results, embedder.embed(texts).vectors, atol=1e-5)


def test_a_short_request_passes_a_long_one_which_ends_with_its_client(server):
    body = json.dumps({"input": ["a" * 290] * 2048})
    before = server.metric("infermux_requests_total", route="/v1/embeddings", status="499")
    with socket.create_connection(server.address, timeout=60) as connection:
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        server.wait_for("infermux_open_requests", 1)
        for _ in range(3):
            vectors(server, "Hello")
    server.wait_for("infermux_open_requests", 0)
    assert server.metric("infermux_requests_total", route="/v1/embeddings", status="499") == before + 1


def test_without_a_chat_model_the_weights_flag_is_the_embedders(models, tmp_path):
    with infermux.load_embedder(models / "embedder", backend="reference") as exact:
        expected = exact.embed(TEXTS).vectors
    with serving(tmp_path, None, "--embedder", models / "embedder") as server:
        data = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    np.testing.assert_allclose([entry["embedding"] for entry in data], expected, atol=1e-5)


def test_the_operator_sets_truncation_and_kinds_are_recognised(models, tmp_path):
    flags = ["-m", models / "reranker", "-m", models / "embedder", "--truncate"]
    with serving(tmp_path, None, *flags) as server:
        for path, request in (
            ("embeddings", {"input": LONG}),
            ("rerank", {"query": "a", "documents": [LONG]}),
        ):
            assert server.http.post(f"/v1/{path}", json=request).json()["usage"]["total_tokens"] == 300
            assert server.http.post(f"/v1/{path}", json=request | {"truncate": False}).status_code == 400
        assert server.metric("infermux_tokens_total", kind="prompt") == 600
