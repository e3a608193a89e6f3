"""`/v1/completions`, the model list and the metrics, through the official client."""

import openai
import pytest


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


def test_models(server):
    names = [model.id for model in server.client.models.list()]
    assert names == ["tiny", "./whisper", "./voice", "./painter"]
    assert server.client.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("some/other")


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
