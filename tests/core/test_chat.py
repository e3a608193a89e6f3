import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import infermux
from infermux_conformance.checkpoint import TEMPLATE

TEMPLATES = [
    TEMPLATE,
    TEMPLATE.replace("m.content", "m.content | trim"),
    "{% for m in messages %}{{ m.content }}{{ '>' if m.role == 'user' else eos_token }}{% endfor %}",
]


@pytest.fixture(scope="module")
def engine(checkpoint):
    with infermux.load(checkpoint, backend="reference") as engine:
        yield engine


def chat(engine, messages, **options):
    session = engine.create_session(**options)
    for role, content in messages:
        session.add_message(role, content)
    return session


def say(session, letters):
    """A reply in tokens that `encode` would not choose."""
    for letter in letters:
        (token,) = session.engine.tokenizer.encode(letter)
        session.predict(max_new_tokens=1, logit_bias={token: 999})


def test_a_reply_is_not_mistaken_for_an_example_with_the_same_text(engine):
    session = chat(engine, [("user", "Say Hello"), ("assistant", "Hello"), ("user", "Again")])
    start = len(session.token_ids)
    say(session, "Hello")
    before = session.token_ids
    session.add_message("user", "b")
    assert session.token_ids[: len(before)] == before
    session.rewind(start + 2)
    assert [message.content for message in session.messages] == ["Say Hello", "Hello", "Again", "He"]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.sampled_from(TEMPLATES),
    st.lists(st.tuples(st.booleans(), st.sampled_from(["Hello", " the ", "b"])), max_size=4),
)
def test_every_cut_leaves_the_text_of_a_fresh_render(engine, template, exchanges):
    def text(session):
        return engine.tokenizer.decode(session.token_ids, skip_special_tokens=False)

    session = chat(engine, [("user", "Hello")], chat_template=template)
    for generated, reply in exchanges:
        say(session, reply) if generated else session.add_message("assistant", reply)
        session.add_message("user", reply)
    for length in range(len(session.token_ids), 0, -1):
        kept = session.token_ids[:length]
        try:
            session.rewind(length)
        except infermux.InputError:
            continue
        assert session.token_ids == kept
        clone = session.clone()
        clone.add_message("user", "b")
        assert text(clone) == text(
            chat(engine, [(m.role, m.content) for m in clone.messages], chat_template=template)
        )


def test_the_template_is_sandboxed_and_its_errors_are_typed(engine):
    with pytest.raises(infermux.ConfigError, match="Jinja"):
        engine.create_session(chat_template="{% if %}")
    for template in ("{{ messages.__class__.__mro__ }}", "{{ raise_exception('not this') }}"):
        session = engine.create_session(chat_template=template)
        with pytest.raises(infermux.InputError, match="template refused"):
            session.add_message("user", "b")
        assert session.messages == []


def test_a_clone_renders_with_its_own_variables(engine):
    session = chat(
        engine,
        [("user", ["Hel", "lo"])],
        chat_template="{{ mood }}" + TEMPLATE,
        template_kwargs={"mood": "b"},
    )
    assert engine.tokenizer.decode(session.token_ids).startswith("buser\nHello")
    assert engine.tokenizer.decode(session.clone(template_kwargs={"mood": "c"}).token_ids).startswith("cuser")
