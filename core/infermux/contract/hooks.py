"""The hooks of the `infermux` entry-point group. They only register things."""

from collections.abc import Iterable

import pluggy

from infermux.contract.backend import Backend
from infermux.contract.model.family import Family

hookspec = pluggy.HookspecMarker("infermux")
#: Marks a plugin's implementation of a hook.
hookimpl = pluggy.HookimplMarker("infermux")


@hookspec
def infermux_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """The backends that this plugin provides."""


@hookspec
def infermux_families() -> Iterable[Family]:  # type: ignore[empty-body]
    """The model families that this plugin provides. One may take the place of a built-in family."""
