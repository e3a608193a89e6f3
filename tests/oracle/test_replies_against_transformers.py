"""transformers is the oracle of a model's generation rules, its prompts and its `response_template`."""

import json

import pytest
import torch
import transformers

import infermux
from infermux.text.formats.response_template import stated_format
from infermux.text.reading.markup import Markup
from infermux.text.reading.reader import read_reply
from infermux_conformance.checkpoint import TEMPLATE, write_checkpoint


def rules_against(tokenizer, plain):
    """Each changes the reply whose tokens are `plain`."""
    return [
        {"suppress_tokens": [plain[1]]},
        {"begin_suppress_tokens": [plain[0]]},
        {"bad_words_ids": [plain[1:3]]},
        {"sequence_bias": [[plain[:2], -99.0]]},
        {"no_repeat_ngram_size": 2},
        {"stop_strings": [tokenizer.decode(plain[2:4])]},
        {"max_new_tokens": 3},
        {"max_new_tokens": None, "max_length": 6},
        {"forced_eos_token_id": tokenizer.eos_token_id},
        {"exponential_decay_length_penalty": [2, 3.0], "sequence_bias": [[[tokenizer.eos_token_id], -1.0]]},
        {"min_new_tokens": 4, "sequence_bias": [[[tokenizer.eos_token_id], 999.0]]},
    ]


def test_generation_rules(tmp_path):
    file = write_checkpoint(tmp_path) / "generation_config.json"
    tokenizer, saved = transformers.AutoTokenizer.from_pretrained(tmp_path), json.loads(file.read_text())
    prompt = tokenizer.encode("Hello world")

    def tokens(rules):
        file.write_text(json.dumps(saved | {"max_new_tokens": 24} | rules))
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        expected = model.generate(torch.tensor([prompt]), tokenizer=tokenizer)[0, len(prompt) :].tolist()
        with infermux.load(tmp_path, backend="reference") as engine:
            session = engine.create_session()
            session.add_tokens(prompt)
            assert session.predict().token_ids == expected, rules
        return expected

    plain = tokens({})
    for rules in rules_against(tokenizer, plain):
        assert tokens(rules) != plain, rules


@pytest.mark.parametrize("content", ["m.thinking ~ m.content", "m.content | trim"])
def test_a_continued_message(checkpoint, content):
    template = TEMPLATE.replace("m.content", content)
    messages = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "So the ", "thinking": "Hm"},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
        messages, chat_template=template, continue_final_message=True, return_dict=False
    )
    with infermux.load(checkpoint, backend="reference") as engine:
        session = engine.create_session(chat_template=template)
        for message in messages:
            session.add_message(message["role"], message["content"], reasoning=message.get("thinking"))
        session.predict(continue_final_message=True, max_new_tokens=1)
        assert session.token_ids[:-1] == expected


_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


@pytest.mark.parametrize(
    ("field", "said"),
    [
        (
            {"open": "<c>", "transform": {"type": "function", "function": "{content}"}},
            '<c>{"name": "f", "arguments": {"a": "b"}}</c>',
        ),
        (
            {"content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]}},
            '<c f>{a:<q>b "c"<q>,d:[1]}</c>',
        ),
        (
            {
                "content": "xml-inline",
                "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
            },
            "<c f>\n<p=a>\nb c\n</p>\n</c>",
        ),
        ({"content": "kv-lines"}, "<c f>\na: b\nc: d\n</c>"),
    ],
)
def test_a_response_template(checkpoint, field, said):
    opening = {} if "open" in field else {"open_pattern": r"<c (?P<name>\w+)>"}
    calls = opening | {"close": "</c>", "repeats": True, "content": "json", "transform": _NAMED} | field
    fields = {"thinking": {"open": "<t>", "close": "</t>"}, "tool_calls": calls, "content": {"close": "<e>"}}
    template, reply = {"start_anchor": "assistant\n", "fields": fields}, f"<t>Hm.</t>On it.{said}{said}"
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    expected = tokenizer.parse_response(reply, template, prefix="assistant\n")
    read = read_reply(Markup(format=stated_format(template), tools={"f": {}}), reply, is_whole=True)
    assert (read.reasoning, read.content) == (expected["thinking"], expected["content"])
    assert [{"name": call.name, "arguments": call.arguments} for call in read.tool_calls] == [
        call["function"] for call in expected["tool_calls"]
    ]
