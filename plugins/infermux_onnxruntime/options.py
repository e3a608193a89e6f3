from pathlib import Path

import attrs

from infermux.plugin import setting


@attrs.frozen(kw_only=True)
class OnnxRuntimeOptions:
    """The config's `[backends.onnxruntime]`."""

    spin: bool = setting(
        True, "Let idle threads spin between operators: faster, but harder on a shared machine."
    )
    custom_ops_library: Path | None = setting(
        None, "A library of custom operators that the model needs.", loads_native_code=True
    )
