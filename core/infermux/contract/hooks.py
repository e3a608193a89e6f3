"""The hooks of the `infermux` entry-point group. They only register things."""

from collections.abc import Iterable

import pluggy

from infermux.contract.backend import Backend

hookspec = pluggy.HookspecMarker("infermux")
#: Marks a plugin's implementation of a hook.
hookimpl = pluggy.HookimplMarker("infermux")


@hookspec
def infermux_backends() -> Iterable[Backend]:  # type: ignore[empty-body]
    """The backends that this plugin provides."""
