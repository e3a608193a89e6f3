"""A trained model of another family than SmolLM2's, which was also trained to call tools."""

import json

import numpy as np

import infermux

MODEL = "ibm-granite/granite-4.0-350m"
WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def test_float32_gives_transformers_tokens(runtime, data, tmp_path):
    with infermux.load(MODEL, backend=runtime, weights="float32", cache_dir=tmp_path) as engine:
        for case in json.loads((data / "granite-4.0-350m.json").read_bytes())["cases"]:
            session = engine.create_session(temperature=0)
            session.add_message(**case["messages"][0])
            assert session.token_ids == case["prompt_ids"]
            assert session.predict(max_new_tokens=24).token_ids == case["output_ids"]


def test_int8_stays_close_and_answers_from_a_tool(runtime, prose, tmp_path):
    ids, expected = prose(MODEL, 256)
    with infermux.load(MODEL, backend=runtime, weights="int8", cache_dir=tmp_path) as engine:
        actual = engine.create_session().next_logprobs(ids)
        divergence = (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()
        print(f"{runtime}: KL {divergence:.4f}")
        assert divergence <= 0.01

        session = engine.create_session(tools=[WEATHER], temperature=0)
        session.add_message("user", "What is the weather in Boston?")
        (call,) = session.predict(max_new_tokens=48).tool_calls
        assert (call.name, call.arguments) == ("get_weather", {"city": "Boston"})
        session.add_message("tool", '{"celsius": 17, "sky": "rain"}', tool_call_id=call.id)
        assert "17" in session.predict(max_new_tokens=32).text
