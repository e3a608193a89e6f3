"""Constants that go straight to disk. OpenVINO saves a model from memory, where it may not fit."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from infermux_openvino.runtime import ops, ov

_ALIGNMENT = 64


class WeightFile:
    """Parameters stand in for its constants, until `merge` puts those in their place in the saved model."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "streamed.bin"
        self._regions: dict[str, tuple[int, int]] = {}  # The offset and size, by the parameter's name.
        self.parameters: list[ov.Node] = []

    def constant(
        self, pieces: Iterable[NDArray[Any]], element_type: ov.Type, shape: Sequence[int]
    ) -> ov.Node:
        """The pieces' bytes, end to end. Each is dropped before the next is asked for."""
        with self._path.open("ab") as file:
            start = file.tell()
            for piece in pieces:
                file.write(np.ascontiguousarray(piece).data)
                del piece
            size = file.tell() - start
            file.write(bytes(-file.tell() % _ALIGNMENT))
        return self._stand_in(start, size, element_type, shape)

    def halves(self, whole: ov.Node) -> list[ov.Node]:
        """The first and the last half of a constant's rows, in the same bytes."""
        (start, size), (rows, *rest) = self._regions[whole.get_friendly_name()], whole.shape
        kind, shape = whole.get_element_type(), [rows // 2, *rest]
        return [self._stand_in(offset, size // 2, kind, shape) for offset in (start, start + size // 2)]

    def merge(self, model_file: Path) -> None:
        if not self._regions:
            return
        saved, shift = model_file.with_suffix(".bin"), self._path.stat().st_size
        with self._path.open("ab") as file, saved.open("rb") as rest:
            shutil.copyfileobj(rest, file)
        self._path.replace(saved)
        tree = ElementTree.parse(model_file)
        for layer in tree.iterfind("layers/layer"):
            for data in layer.iterfind("data"):
                if layer.get("type") == "Const":
                    data.set("offset", str(int(data.attrib["offset"]) + shift))
                elif region := self._regions.get(layer.attrib["name"]):
                    layer.set("type", "Const")
                    data.attrib.update(offset=str(region[0]), size=str(region[1]))
        tree.write(model_file, encoding="utf-8")

    def _stand_in(self, start: int, size: int, element_type: ov.Type, shape: Sequence[int]) -> ov.Node:
        name = f"streamed.{len(self._regions)}"
        self._regions[name] = (start, size)
        self.parameters.append(ops.parameter(list(shape), element_type, name=name))
        return self.parameters[-1]
