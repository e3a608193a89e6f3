from pathlib import Path

import attrs

from infermux.plugin import setting


@attrs.frozen(kw_only=True)
class MLCOptions:
    """The config's `[backends.mlc]`."""

    model_lib: Path | None = setting(
        None, "The model's compiled library. Default: compile one, and cache it.", loads_native_code=True
    )
