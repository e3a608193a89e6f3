from typing import Literal

import attrs

from infermux.plugin import setting


@attrs.frozen(kw_only=True)
class OpenVINOOptions:
    """The config's `[backends.openvino]`."""

    attention: Literal["auto", "paged", "stateful"] = setting(
        "auto", "How the KV cache is kept. auto pages it where the model and the device allow."
    )
