"""A small chat template for each call format, with the way in which its models write a call."""

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"$ref": "#/$defs/days"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
        },
    },
}
CLOCK = {"name": "clock"}


def _template(calls, result="{{ m.content }}"):
    return (
        "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}\n{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% if 'tool_calls' in m %}}{calls}{{% endif %}}<|im_end|>\n{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _each(body):
    return "{% for c in m.tool_calls %}" + body + "{% endfor %}"


_OBJECT = '{"name": "{{ c.function.name }}", "%s": {{ c.function.arguments | tojson }}}'
_OSLO = '{"name": "weather", "%s": {"city": "Oslo"}}'
_STRICT_ID = "{% if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
#: Each format's template, and its call of `weather` for Oslo.
FORMATS = {
    "hermes": (
        _template(_each(f"<tool_call>\n{_OBJECT % 'arguments'}\n</tool_call>")),
        f"<tool_call>\n{_OSLO % 'arguments'}\n</tool_call>",
    ),
    "llama": (_template(_each(_OBJECT % "parameters"), "ipython {{ m.content }}"), _OSLO % "parameters"),
    "mistral": (
        _template(f"[TOOL_CALLS][{_each(_OBJECT % 'arguments')}]", _STRICT_ID + "{{ m.content }}"),
        f"[TOOL_CALLS][{_OSLO % 'arguments'}]",
    ),
    "mistral-by-name": (
        _template(_each("[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}")),
        '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}',
    ),
}
