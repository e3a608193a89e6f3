"""Small chat templates in the styles that real ones have, each with calls as its model spells them."""

import attrs

TEXT = 'if a < b:\n    print("é", {1})'
_PROPERTIES = {
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "text": {"type": "string"},
    "zip": {"type": "string"},
}
NOTE = {"name": "note", "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["text"]}}
TOOLS = [NOTE, {"name": "clock"}]
ARGUMENTS = {"days": 3, "exact": True, "tags": ["a"], "text": TEXT, "zip": "007"}
CALLS = [("note", ARGUMENTS), ("clock", {})]
_QUOTED = r'"if a < b:\n    print(\"é\", {1})"'
JSON = f'{{"days": 3, "exact": true, "tags": ["a"], "text": {_QUOTED}, "zip": "007"}}'
_PLAIN = {"days": "3", "exact": "True", "tags": '["a"]', "text": TEXT, "zip": "007"}

ENDS = ["<|call|>", "<|return|>"]
CONTROLS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<key>", "</key>", "<value>", "</value>"]
CONTROLS += [
    "[CALLS]",
    "[ARGS]",
    "[ID]",
    "[THINK]",
    "[/THINK]",
    "<|calls|>",
    "<|/calls|>",
    "<|sep|>",
    "<|q|>",
]
CONTROLS += ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]


def template(calls="", thoughts="", prompt=""):
    return (
        "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n" + thoughts + "{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + prompt + "{% endif %}"
    )


def each(body, separator=""):
    between = f"{{{{ {separator!r} if not loop.last }}}}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + body + between + "{% endfor %}"


def pairs(body, separator=""):
    between = f"{{{{ {separator!r} if not loop.last }}}}"
    return "{% for k, v in f.arguments | items %}" + body + between + "{% endfor %}"


def _tagged(form):
    return "".join(form.format(*pair) for pair in _PLAIN.items())


@attrs.frozen
class Dialect:
    template: str
    #: `CALLS[0]` alone, and all of `CALLS`.
    one: str
    several: str


def _dialect(call, note, clock, opening="", separator="", closing=""):
    source = template(opening + each(call, separator) + closing)
    return Dialect(source, opening + note + closing, opening + note + separator + clock + closing)


_NAME, _ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"
_VALUE = "{{ v | tojson if v is sequence and v is not string else v }}"
_QUOTE = "{% macro q(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ v | tojson }}"
_QUOTE += "{% elif v is sequence %}[{% for i in v %}{{ q(i) }}{{ ',' if not loop.last }}{% endfor %}]"
_QUOTE += "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"


def _object(name, arguments, keys=("name", "arguments")):
    return f'{{"{keys[0]}": "{name}", "{keys[1]}": {arguments}}}'


def _of_json(spell, **around):
    return _dialect(spell(_NAME, _ARGUMENTS), spell("note", JSON), spell("clock", "{}"), **around)


DIALECTS = {
    "object in tags": _of_json(
        lambda *call: f"<tool_call>\n{_object(*call)}\n</tool_call>", separator="\n", closing="\n"
    ),
    "list of objects": _of_json(
        lambda *call: _object(*call, ("tool", "input")), opening="[CALLS][", separator=", ", closing="]"
    ),
    "bare object": _of_json(lambda *call: _object(*call, ("name", "parameters")), separator="; "),
    "name as key": _of_json(
        lambda name, arguments: f'{{"{name}": {arguments}}}',
        opening="<|calls|>[",
        separator=", ",
        closing="]<|/calls|>",
    ),
    "fenced": _of_json(
        lambda name, arguments: f"<tool_call>{name}\n```json\n{arguments}\n```</tool_call>",
        opening="<|calls|>",
        separator="\n",
        closing="<|/calls|>",
    ),
    "with ids": _dialect(
        f"[CALLS]{_NAME}[ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}",
        f"[CALLS]note[ID]a1b2c3d4e[ARGS]{JSON}",
        "[CALLS]clock[ID]a1b2c3d4f[ARGS]{}",
    ),
    "counted": _dialect(
        f"<tool_call>functions.{_NAME}:{{{{ loop.index0 }}}}<|sep|>{_ARGUMENTS}</tool_call>",
        f"<tool_call>functions.note:0<|sep|>{JSON}</tool_call>",
        "<tool_call>functions.clock:1<|sep|>{}</tool_call>",
    ),
    "arguments as text": _dialect(
        "<tool_call>{{ f.name + '<|sep|>' + f.arguments }}</tool_call>",
        f"<tool_call>note<|sep|>{JSON}</tool_call>",
        "<tool_call>clock<|sep|>{}</tool_call>",
    ),
    "parameters": _dialect(
        f"<function={_NAME}>\n"
        + pairs("<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
        + "</function>",
        "<function=note>\n" + _tagged("<parameter={}>\n{}\n</parameter>\n") + "</function>",
        "<function=clock>\n</function>",
        separator="\n",
    ),
    "keys and values": _dialect(
        f"<tool_call>{_NAME}{pairs('<key>{{ k }}</key><value>' + _VALUE + '</value>')}</tool_call>",
        f"<tool_call>note{_tagged('<key>{}</key><value>{}</value>')}</tool_call>",
        "<tool_call>clock</tool_call>",
    ),
    "keys as tags": _dialect(
        f'<invoke name="{_NAME}">{pairs("<{{ k }}>" + _VALUE + "</{{ k }}>")}</invoke>',
        f'<invoke name="note">{_tagged("<{0}>{1}</{0}>")}</invoke>',
        '<invoke name="clock"></invoke>',
        opening="<|calls|>",
        closing="<|/calls|>",
    ),
    "python": _dialect(
        f"{_NAME}({pairs('{{ k }}={{ v | tojson if v is string else v }}', ', ')})",
        f"note(days=3, exact=True, tags=['a'], text={_QUOTED}, zip=\"007\")",
        "clock()",
        opening="<|calls|>[",
        separator=", ",
        closing="]<|/calls|>",
    ),
    "own quotes": _dialect(
        f"{_QUOTE}<tool_call>call:{_NAME}{{{{ '{{' }}}}"
        "{% if f.arguments is string %}{{ f.arguments }}{% else %}"
        + pairs("{{ k }}:{{ q(v) }}", ",")
        + "{% endif %}}</tool_call>",
        f"<tool_call>call:note{{days:3,exact:true,tags:[<|q|>a<|q|>],text:<|q|>{TEXT}<|q|>,zip:<|q|>007<|q|>}}"
        "</tool_call>",
        "<tool_call>call:clock{}</tool_call>",
    ),
}
HERMES = DIALECTS["object in tags"].template
CHANNELS = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_ARGUMENTS}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def hermes_call(arguments, name="note"):
    return f"<tool_call>\n{_object(name, arguments)}\n</tool_call>"
