"""No grammar and no chat template can crash, freeze or swell the process."""

import subprocess
import sys
from pathlib import Path

import pytest
from dialects import DIALECTS
from puppet import chat, say

import infermux
from infermux.text.grammars.trial import Trials
from infermux.text.templates import budget

_CHAIN = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(1000)} | {"d1000": {"type": "integer"}}
COSTLY = [
    {"json_schema": {"$ref": "#/$defs/d0", "$defs": _CHAIN}},
    {"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(20_000)) + 'r20000: "b"'},
    {"regex": "a?" * 100_000},
    {"json_schema": {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(5000)}}},
]
SWELLING = [
    "{{ 'a' * 10**9 }}",
    "{{ ([1] * 10**9) | length }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'a'.ljust(10**9) }}",
    "{{ 'a' | center(10**9) }}",
    "{{ '%1000000000d' % 1 }}",
    "{{ '{:1000000000}'.format(1) }}",
    "{{ [1] | tojson(indent=10**9) }}",
    "{{ ('a' * 10**5).replace('a', 'b' * 10**5) }}",
    "{{ ('a' * 10**5).join('b' * 10**5) }}",
    "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    "{% set n = namespace(s=[1]) %}{% for i in range(99) %}{% set n.s = [n.s, n.s] %}{% endfor %}{{ n.s }}",
    "{% for i in range(10**5) %}{{ 'a' * 10**5 }}{% endfor %}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
]
_UNDER_A_CAP = """
import pathlib, resource, sys
import infermux
from puppet import chat, load_puppet, say
from test_limits import COSTLY, SWELLING

with load_puppet(pathlib.Path(sys.argv[1])) as engine:
    say(chat(engine), "a", regex="a")
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for constraint in COSTLY:
        try:
            say(chat(engine), "", max_new_tokens=2, **constraint)
        except infermux.ConfigError as error:
            assert "too complex" in str(error), error
    for source in SWELLING:
        try:
            chat(engine, chat_template=source)
        except infermux.InputError:
            continue
        sys.exit(source)
    assert say(chat(engine), "b", regex="a|b").text == "b"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 << 10
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units elsewhere")
def test_the_worst_inputs_under_a_cap(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{_UNDER_A_CAP}"
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": {"$ref": "#"}},
        {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"grammar": "start: start"},
        {"grammar": 'start: "a" b\nb: b'},
        {"regex": "[a&&b]"},
    ],
)
def test_a_constraint_that_nothing_fits(engine, constraint):
    with pytest.raises(infermux.ConfigError, match="cannot be enforced") as refusal:
        chat(engine).stream(**constraint)
    assert "NoExtension" not in str(refusal.value)


@pytest.mark.parametrize("name", ["object in tags", "parameters"])
def test_a_tool_whose_schema_refers_to_itself(engine, name):
    tool = {"name": "f", "parameters": {"$ref": "#"}}
    with pytest.raises(infermux.ConfigError, match="cannot be enforced"):
        say(chat(engine, chat_template=DIALECTS[name].template, tools=[tool]), "", tool_choice="f")


@pytest.mark.parametrize("name", ["object in tags", "parameters", "python"])
def test_a_hundred_strict_tools_are_taken(engine, name):
    properties = {f"key_{i}": {"type": kind} for i, kind in enumerate(["string", "integer", "boolean"] * 3)}
    tools = [
        {"name": f"tool_{i}", "strict": True, "parameters": {"properties": properties | {f"own_{i}": {}}}}
        for i in range(99)
    ]
    session = chat(engine, chat_template=DIALECTS[name].template, tools=[*tools, {"name": "clock"}])
    assert say(session, "Hi").text == "Hi"


def test_a_template_that_never_ends(engine, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.1)
    endless = "{% for a in range(10**5) %}{% for b in range(10**5) %}{% endfor %}{% endfor %}"
    with pytest.raises(infermux.InputError, match="seconds"):
        chat(engine, chat_template=endless)


def test_others_go_on_while_a_grammar_compiles(engine, monkeypatch):
    check, heard = Trials.check, []

    def check_after_another_reply(self, grammar):
        heard.append(say(chat(engine), "meanwhile").text)  # On the worker, this could never end.
        check(self, grammar)

    monkeypatch.setattr(Trials, "check", check_after_another_reply)
    assert (chat(engine).predict(regex="at last").text, heard) == ("at last", ["meanwhile"])
