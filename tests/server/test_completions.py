"""`/v1/completions`, the model list and the metrics, through the official client."""

import re

import numpy as np
import openai
import pytest
from servers import wait_until


def alone(engine, prompt, **request):
    with engine.create_session() as session:
        session.add_query_chunk(prompt)
        return session.predict(**request)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "top_p": 0.9, "seed": 7},
        {"presence_penalty": 2, "frequency_penalty": 1},
        {"logit_bias": {"70": 100}},
    ],
    ids=str,
)
def test_a_completion_is_the_librarys_reply(server, engine, options):
    expected = alone(engine, "Hello world", max_new_tokens=16, **options)
    reply = server.complete(**options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 16, 18)
    assert (
        "".join(chunk.choices[0].text for chunk in server.complete(stream=True, **options)) == expected.text
    )


def test_every_form_of_one_prompt(server, engine):
    ids = engine.tokenizer.encode("Hello world")
    prompts = ["Hello world", ["Hello world"], ids, [ids]]
    assert len({server.complete(prompt).choices[0].text for prompt in prompts}) == 1


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("[unicode]", "很🙂"), ("[near stop]", "a EN"), ("[stop inside]", "a "), ("[stop across]", "a ")],
)
def test_stops_and_split_characters(server, prompt, text):
    (choice,) = server.complete(prompt, stop="END!").choices
    pieces = [chunk.choices[0] for chunk in server.complete(prompt, stop=["END!"], stream=True)]
    assert choice.text == "".join(piece.text for piece in pieces) == text
    assert choice.finish_reason == pieces[-1].finish_reason == "stop"


def test_log_probabilities(server, engine):
    expected = alone(engine, "Hello world", max_new_tokens=16, logprobs=2)
    (choice,) = server.complete(logprobs=2).choices
    found = choice.logprobs
    assert found.token_logprobs == pytest.approx([token.logprob for token in expected.logprobs], abs=1e-4)
    assert [len(top) for top in found.top_logprobs] == [2] * 16
    assert [choice.text[:offset] for offset in found.text_offset] == [
        "".join(found.tokens[:n]) for n in range(16)
    ]
    streamed = [chunk.choices[0].logprobs for chunk in server.complete(logprobs=2, stream=True)]
    assert [offset for piece in streamed for offset in piece.text_offset] == found.text_offset


def test_a_list_of_prompts(server):
    prompts, options = ["Hello world", "the ferry", "north"], {"n": 2, "temperature": 1, "seed": 3}
    expected = [choice.text for prompt in prompts for choice in server.complete(prompt, **options).choices]
    reply = server.complete(prompts, **options)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    *chunks, last = server.complete(prompts, stream=True, stream_options={"include_usage": True}, **options)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert ["".join(p.text for p in pieces if p.index == index) for index in range(6)] == expected
    assert last.usage.total_tokens == reply.usage.total_tokens
    with pytest.raises(openai.BadRequestError, match="context length"):
        server.complete([*prompts, "z " * 600])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_scoring(server, engine, max_tokens):
    end = engine.tokenizer.eos_ids[0]
    prompts = [[end, *range(70, 90), end, 70], [80], [71] * 300]
    reply = server.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (324, 3 * max_tokens)
    for ids, choice in zip(prompts, reply.choices, strict=True):
        with engine.create_session() as session:
            rows = session.next_logprobs(ids)[:-1]
        found, scored = choice.logprobs, slice(1, len(ids))
        assert (len(found.tokens), choice.finish_reason) == (len(ids) + max_tokens, "length")
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        assert found.token_logprobs[scored] == pytest.approx(rows[np.arange(len(rows)), ids[1:]], abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[scored]] == pytest.approx(
            rows.max(1), abs=1e-4
        )


def test_an_echo_comes_before_the_reply(server):
    (choice,) = server.complete(echo=True, logprobs=0).choices
    found = choice.logprobs
    assert choice.text == "Hello world" + server.complete().choices[0].text
    assert [choice.text[:at] for at in found.text_offset] == ["".join(found.tokens[:n]) for n in range(18)]
    assert "".join(chunk.choices[0].text for chunk in server.complete(echo=True, stream=True)) == choice.text
    assert server.complete(max_tokens=0).choices[0].text == ""


def test_models(server):
    names = [model.id for model in server.client.models.list()]
    assert names == ["tiny", "./whisper", "./voice", "./painter", "./embedder", "./reranker"]
    assert server.client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("some/other")


def test_the_log_has_a_line_for_a_request_but_none_of_its_text(server):
    server.complete("a secret plan", max_tokens=7)
    server.http.get("/a-secret-path")
    wait_until(lambda: "GET none status=404" in server.log.read_text())
    line = r"POST /v1/completions status=200 seconds=\S+ model=tiny prompt_tokens=\d+ .* generated_tokens=7"
    assert re.search(line, server.log.read_text()) and "secret" not in server.log.read_text()


def test_health_and_metrics(server):
    def counts():
        return [
            server.metric("infermux_tokens_total", kind="prompt"),
            server.metric("infermux_tokens_total", kind="generated"),
            server.metric("infermux_time_to_first_token_seconds_count"),
            server.metric("infermux_requests_total", route="/v1/completions", status="200"),
        ]

    assert server.http.get("/health").json() == {"status": "ok"}
    server.wait_for("infermux_open_requests", 0)
    before = counts()
    server.complete(max_tokens=5)
    list(server.complete(max_tokens=5, stream=True))
    server.wait_for("infermux_open_requests", 0)
    assert [after - earlier for after, earlier in zip(counts(), before, strict=True)] == [4, 10, 2, 2]
