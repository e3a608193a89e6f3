"""What a later load needs to know of a GGUF file, so that it starts without parsing the header."""

import json
from pathlib import Path

import attrs

from infermux.contract.files import ModelFiles

_FILE = "gguf.json"


@attrs.frozen(kw_only=True)
class Summary:
    weights: str
    #: Why it cannot be converted, as a clause. Empty if it can.
    refusal: str

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(attrs.asdict(self)), encoding="utf-8")


def read_summary(model: ModelFiles) -> Summary:
    return Summary(**model.read_json(_FILE))


def gguf_weights(model: ModelFiles) -> str:
    """The type of a GGUF file's weights, as the `weights` setting spells it. Under 6 bits is `int4`."""
    return read_summary(model).weights
