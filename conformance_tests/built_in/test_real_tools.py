"""Real models complete a tool call, and answer from its result."""

import infermux

SETTINGS = {"backend": "onnxruntime", "weights": "int8", "max_num_tokens": 1024}
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "The city's name"}},
        "required": ["city"],
    },
}


def call_and_answer(engine, **request):
    session = engine.create_session(tools=[WEATHER], temperature=0)
    session.add_message("user", "What is the weather in Oslo?")
    (call,) = session.predict(max_new_tokens=60, **request).tool_calls
    assert (call.name, call.arguments) == ("get_weather", {"city": "Oslo"})
    session.add_message("tool", '{"temperature": 17, "sky": "rain"}', tool_call_id=call.id)
    answer = session.predict(max_new_tokens=24)
    assert ("17" in answer.text, answer.tool_calls) == (True, []), answer.text


def test_a_model_that_was_trained_for_tools():
    with infermux.load("ibm-granite/granite-4.0-350m", **SETTINGS) as engine:
        call_and_answer(engine)


def test_a_model_whose_template_has_no_tools():
    with infermux.load("HuggingFaceTB/SmolLM2-360M-Instruct", **SETTINGS) as engine:
        call_and_answer(engine, tool_choice="required")
