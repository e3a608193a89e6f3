"""The hooks of the `infermux` entry-point group. They only register things."""

from collections.abc import Iterable

import pluggy

from infermux.contract.backend import Backend
from infermux.contract.model.family import Family
from infermux.contract.replies import ReplyFormat

hookspec = pluggy.HookspecMarker("infermux")
#: Marks a plugin's implementation of a hook.
hookimpl = pluggy.HookimplMarker("infermux")


@hookspec
def infermux_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """The backends that this plugin provides."""


@hookspec
def infermux_families() -> Iterable[Family]:  # type: ignore[empty-body]
    """The model families that this plugin provides. One may take the place of a built-in family."""


@hookspec
def infermux_reply_formats() -> Iterable[ReplyFormat]:  # type: ignore[empty-body]
    """Ways to mark thoughts and tool calls that cannot be learnt from a model's chat template."""
