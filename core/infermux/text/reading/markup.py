"""The markup that one reply may hold."""

from collections.abc import Mapping

import attrs

from infermux.contract.replies import ReplyFormat
from infermux.text.schemas import Schema
from infermux.text.tools import CallIds

THINK = ("<think>", "</think>")


@attrs.frozen(kw_only=True)
class Markup:
    """A model's format, as it applies after one prompt. By default there is none, as in a raw session."""

    format: ReplyFormat = ReplyFormat(name="plain")
    #: The prompt ends inside the reasoning.
    is_thinking: bool = False
    #: The model is known to reason, so a constraint leaves room for that.
    may_think: bool = False
    #: The schema of the arguments of each tool that may be called, by name.
    tools: Mapping[str, Schema] = attrs.Factory(dict)
    #: The model knows the format only from the prompt, so a grammar holds every call.
    is_prompted: bool = False
    #: The control tokens that are spelt out in the reply, which decoding would otherwise skip.
    controls: Mapping[str, int] = attrs.Factory(dict)
    call_ids: CallIds = CallIds()


#: For a chat whose template is not known.
THOUGHTS_ONLY = Markup(format=ReplyFormat(name="thoughts", thoughts=THINK))
