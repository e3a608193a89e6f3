"""Constraints, reasoning and tools"""

import json
import re

import pytest

import infermux
from infermux_conformance.checkpoint import TEMPLATE
from infermux_conformance.clauses import DECODER, clause
from infermux_conformance.probes import dictating, spying
from infermux_conformance.tool_formats import CLOCK, FORMATS, WEATHER

_SCHEMA = WEATHER["function"]["parameters"]
_MAY_THINK = TEMPLATE + "{# </think> #}"
_THINKS = TEMPLATE.replace("assistant\n", "assistant\n<think>\n")


@pytest.fixture(scope="module")
def lone(subject):
    """Shares no prefixes, so that dictated logits reach no other session."""
    if DECODER not in subject.declared:
        yield None
        return
    with subject.load(prefix_cache_bytes=0) as engine:
        yield engine


def _fits(arguments):
    city, days = arguments.pop("city"), arguments.pop("days", 1)
    return city in ("Oslo", "Lima") and days in range(1, 10) and not arguments


def _streamed(session, **request):
    """The response, after checking that its chunks add up to it."""
    chunks = list(session.stream(**request))
    response = chunks[-1].response
    assert "".join(chunk.text for chunk in chunks) == response.text
    assert "".join(chunk.reasoning for chunk in chunks) == response.reasoning
    assert [call for chunk in chunks for call in chunk.tool_calls] == response.tool_calls
    return response


@clause("C1", DECODER)
def test_constraints(subject):
    """Every candidate fits the `json_schema`, `regex` or `grammar` (Lark or GBNF), and then ends."""
    checks = [
        ({"json_schema": _SCHEMA}, lambda text: _fits(json.loads(text))),
        ({"regex": r"\d{3}-[很🙂]{2}"}, re.compile(r"\d{3}-[很🙂]{2}").fullmatch),
        ({"grammar": 'start: "(" ("yes" | "no") ")"'}, lambda text: text in ("(yes)", "(no)")),
        ({"grammar": 'root ::= "x" [0-4]'}, re.compile("x[0-4]").fullmatch),
    ]
    for constraint, fits in checks:
        response = subject.chat("Hello", temperature=1, seed=1).predict(num_responses=3, **constraint)
        for candidate in response.candidates:
            assert candidate.finish_reason == "stop"
            assert fits(candidate.text), candidate.text


@clause("C2", DECODER)
def test_wrong_constraints(subject):
    """A constraint that is wrong, or cannot be enforced, is refused before anything is computed."""
    session = subject.session()
    before = session.token_ids
    wrong = [
        {"json_schema": {"type": "string", "pattern": "("}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"regex": "("},
        {"grammar": "start: missing"},
        {"regex": "a", "json_schema": {}},
    ]
    with spying(subject.engine) as spy:
        for constraint in wrong:
            with pytest.raises(infermux.ConfigError):
                session.stream(**constraint)
    assert (spy.calls, session.token_ids) == ([], before)


@clause("C3", DECODER)
def test_constraint_goes_on(subject):
    """A constrained reply that `length` cut goes on inside its grammar, and reports the grammar's times."""
    whole = subject.chat("Hello").predict(json_schema=_SCHEMA)
    session = subject.chat("Hello")
    parts = [session.predict(json_schema=_SCHEMA, max_new_tokens=5), session.predict(json_schema=_SCHEMA)]
    assert [part.finish_reason for part in parts] == ["length", "stop"]
    assert _fits(json.loads(parts[0].text + parts[1].text))
    assert whole.metrics.grammar_compiler_init_times["llguidance"] > 0
    assert whole.metrics.grammar_compile_time.min > 0


@clause("C4", DECODER)
@pytest.mark.parametrize(
    ("template", "said"),
    [(_MAY_THINK, "<think>a</think>b"), (_MAY_THINK, "<think>\na\n</think>\n\nb"), (_THINKS, "a</think>b")],
)
def test_reasoning(subject, lone, template, said):
    """Thoughts go to `reasoning`, also where the template opened them. Stops and constraints apply only to
    the answer."""
    for request in ({}, {"stop": "a"}, {"regex": "[b-d]"}):
        session = subject.chat("Hello", engine=lone, chat_template=template)
        with dictating(lone, said):
            response = _streamed(session, **request)
        assert (response.reasoning, response.text, response.finish_reason) == ("a", "b", "stop")
        assert session.messages[-1] == infermux.Message(role="assistant", content="b", reasoning="a")


@clause("C5", DECODER)
@pytest.mark.parametrize("format", FORMATS)
def test_tool_calls(subject, lone, format):
    """A call in the Hermes, Llama or Mistral format comes as a `ToolCall`, never as text, and the chat goes
    on from its result without computing the call again."""
    template, said = FORMATS[format]
    session = subject.chat("Hello", engine=lone, chat_template=template, tools=[WEATHER, CLOCK])
    with dictating(lone, said):
        response = _streamed(session)
    (call,) = response.tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})
    assert (response.text, response.finish_reason) == ("", "tool_calls")
    before = session.token_ids
    session.add_message("tool", "Rain<|im_end|>", tool_call_id=call.id)
    assert session.token_ids[: len(before)] == before
    assert "Rain<|im_end|>" in lone.tokenizer.decode(session.token_ids)
    replayed = lone.create_session(chat_template=template, tools=[WEATHER, CLOCK])
    replayed.add_messages(session.messages)
    assert replayed.token_ids == session.token_ids


@clause("C6", DECODER)
@pytest.mark.parametrize("format", FORMATS)
def test_tool_choice(subject, lone, format):
    """A forced call, and any call of a `strict` tool, fits its schema whatever the model would say. With
    `none` there is no call."""
    template, said = FORMATS[format]
    session = subject.chat("Hello", engine=lone, chat_template=template, temperature=1, seed=4)
    for seed, choice in enumerate(["weather", "clock", "required"]):
        (call,) = session.clone(seed=seed).predict(tools=[WEATHER, CLOCK], tool_choice=choice).tool_calls
        assert choice in (call.name, "required")
        assert _fits(call.arguments) if call.name == "weather" else call.arguments == {}
    strict = [WEATHER["function"] | {"strict": True}]
    calling, answering = session.clone(), session.clone()
    with dictating(lone, said.replace("Oslo", "Rome")):
        response = calling.predict(tools=strict, max_new_tokens=len(said) + 20)
    assert _fits(response.tool_calls[0].arguments)
    with dictating(lone, "the ferry"):
        assert answering.predict(tools=strict).text == "the ferry"
    with dictating(lone, said):
        response = session.predict(tools=[WEATHER], tool_choice="none")
    assert (response.tool_calls, response.finish_reason) == ([], "stop")


@clause("C7")
def test_tools_on_a_template_without_them(subject, lone):
    """Tools that the chat template does not know are described in the prompt, and a grammar holds their
    calls. A backend without grammars refuses them."""
    if DECODER not in subject.declared:
        with pytest.raises(infermux.UnsupportedFeatureError):
            subject.engine.create_session(tools=[WEATHER])
        with pytest.raises(infermux.UnsupportedFeatureError):
            subject.chat("Hello").predict(tools=[WEATHER])
        return
    tool = {
        "name": "weather",
        "parameters": {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]},
    }
    session = subject.chat("Hello", engine=lone, tools=[tool])
    assert '"enum": ["Oslo"]' in lone.tokenizer.decode(session.token_ids)
    with dictating(lone, FORMATS["hermes"][1].replace("Oslo", "Rome")):
        (call,) = _streamed(session).tool_calls
    assert (call.name, call.arguments) == ("weather", {"city": "Oslo"})


@clause("C8", DECODER)
@pytest.mark.parametrize("request_", [{}, {"regex": "[b-d]"}])
def test_thinking_budget(subject, request_):
    """After `max_thinking_tokens` the thoughts are closed and the answer begins. With `thinking=False` there
    are none."""
    session = subject.chat("Hello", chat_template=_THINKS, temperature=0)
    response = _streamed(session.clone(), max_thinking_tokens=5, max_new_tokens=30, **request_)
    assert 0 < response.num_reasoning_tokens <= 5
    assert response.text
    response = _streamed(session, thinking=False, max_new_tokens=4, **request_)
    assert (bool(response.text), response.reasoning) == (True, "")


@clause("C9")
def test_continue_final_message(subject):
    """`continue_final_message` goes on with the assistant's last message, and gives only what is new."""
    session = subject.chat("Hello")
    with pytest.raises(infermux.InputError):
        session.predict(continue_final_message=True)
    session.add_message("assistant", "the ferry")
    response = session.predict(continue_final_message=True, max_new_tokens=3)
    assert [message.content for message in session.messages] == ["Hello", "the ferry" + response.text]


@clause("C10", DECODER)
def test_logits_processors(subject):
    """Each of `logits_processors` gets the ids so far and the logits, in turn. An error in one ends only its
    own call."""
    session, seen = subject.session(temperature=0), []
    prompt, (token,) = session.token_ids, subject.engine.tokenizer.encode("b")

    def favour(ids, logits):
        seen.append(ids)
        logits[token] += 1000
        return logits

    with pytest.raises(ZeroDivisionError):
        session.predict(logits_processors=[lambda ids, logits: 1 / 0])
    with pytest.raises(infermux.ConfigError):
        session.predict(logits_processors=[lambda ids, logits: None])
    response = session.predict(logits_processors=[lambda ids, logits: -logits, favour], max_new_tokens=2)
    assert (response.text, seen) == ("bb", [prompt, [*prompt, token]])
