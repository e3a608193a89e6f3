"""The reply formats that a chat template does not show in full. Every other is learnt from its template."""

import attrs

from infermux.contract.hooks import hookimpl
from infermux.contract.replies import CallFormat, LiteralArguments, ReplyFormat

_OBJECT = '{"name": "$name", "arguments": $arguments}'
#: Also the format that is described to a model whose template has no tools.
HERMES = CallFormat(call=f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n")
_LLAMA = CallFormat(call='{"name": "$name", "parameters": $arguments}', separator="; ")
_PYTHON_LIST = CallFormat(
    opening="<|tool_call_start|>[",
    call="$name$arguments",
    arguments=LiteralArguments(),
    separator=", ",
    closing="]<|tool_call_end|>",
)
_NEXT_MESSAGE, _FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
_HARMONY_CALLS = (
    "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
    "<|channel|>commentary to=functions.$name json<|message|>$arguments",
    "<|channel|>commentary to=functions.$name<|message|>$arguments",
    " to=functions.$name<|channel|>commentary json<|message|>$arguments",
    " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
)
BUILT_IN = [
    ReplyFormat(
        name="harmony",
        signs=("<|channel|>analysis<|message|>",),
        thoughts=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        calls=tuple(CallFormat(call=call, closing="<|call|>") for call in _HARMONY_CALLS),
        answer_opening=_FINAL,
        ignored=(_NEXT_MESSAGE, _FINAL, "<|channel|>commentary<|message|>", "<|return|>"),
    ),
    ReplyFormat(
        name="apriel",
        signs=("[BEGIN FINAL RESPONSE]",),
        thoughts=("Here are my reasoning steps:\n", "\n[BEGIN FINAL RESPONSE]\n"),
        ignored=("[END FINAL RESPONSE]",),
    ),
    ReplyFormat(name="lfm2", signs=("List of tools: ",), calls=(_PYTHON_LIST,)),
    ReplyFormat(
        name="granite-3",
        signs=("<|tool_call|>",),
        calls=(CallFormat(opening="<|tool_call|>[", call=_OBJECT, separator=", ", closing="]"),),
    ),
    ReplyFormat(
        name="llama",
        signs=("<|python_tag|>", "ipython"),
        calls=(_LLAMA, attrs.evolve(_LLAMA, opening="<|python_tag|>")),
    ),
    ReplyFormat(name="hermes", signs=("<tool_call>",), calls=(HERMES,)),
]


@hookimpl
def infermux_reply_formats() -> list[ReplyFormat]:
    return BUILT_IN
