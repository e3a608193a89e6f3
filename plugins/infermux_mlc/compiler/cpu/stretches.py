"""Reads one stretch of a panel: see `format/panels.py`."""

from tvm import tirx

from infermux_mlc.compiler.cpu import ir
from infermux_mlc.compiler.cpu.ir import Expr
from infermux_mlc.compiler.cpu.tuning import Tuning
from infermux_mlc.format.panels import LEVELS, PANEL, Panels

_PSHUFB = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}


class Stretch:
    """Its methods give `lanes` outputs, from `output` on."""

    def __init__(self, address: Expr, panels: Panels, tuning: Tuning) -> None:
        self.address, self._panels, self._features = address, panels, tuning.features
        self.values = ir.memory(address, "int32" if panels.is_quantised else panels.kind)
        # TVM would rewrite bfloat16 in a pass that we leave out.
        scale_type = panels.scale_type.replace("bfloat", "uint")
        self._scales = ir.memory(address + panels.value_bytes, scale_type)

    def column(self, step: Expr, column: int, output: Expr, lanes: int) -> Expr:
        """Floats, or words of four bytes."""
        if self._panels.bits != 4:
            words = self.values.load((2 * step + column) * PANEL + output, lanes)
            return words if self._panels.is_quantised else ir.cast(words, "float32")
        words = self.values.load(step * PANEL + output, lanes)
        codes = words >> ir.splat(4 * column, lanes, "int32") & ir.splat(0x0F0F0F0F, lanes, "int32")
        return self._levels(codes) if self._panels.is_spread else codes

    def scales(self, run: Expr, output: Expr, lanes: int) -> Expr:
        scales = self._scales.load(run * PANEL + output, lanes)
        if self._panels.scale_type == "bfloat16":
            return ir.bits_as(ir.cast(scales, "uint32") << ir.splat(16, lanes, "uint32"), "float32")
        return ir.cast(scales, "float32")

    def offsets(self, run: Expr, output: Expr, lanes: int) -> Expr:
        return self.scales(self._panels.runs + run, output, lanes)

    def _levels(self, words: Expr) -> Expr:
        codes, levels = ir.let(ir.bits_as(words, "uint8")), [x + self._panels.zero for x in LEVELS]
        count = ir.lanes_of(codes)
        if count in _PSHUFB and self._features & {"ssse3", "neon"}:
            name = "aarch64.neon.tbl1" if "neon" in self._features else _PSHUFB[count]
            found = ir.intrinsic(name, "uint8", count, ir.constants(levels * (count // 16), "uint8"), codes)
        else:
            found = ir.splat(levels[0], count, "uint8")
            for code, level in enumerate(levels[1:], 1):
                is_it = tirx.EQ(codes, ir.splat(code, count, "uint8"))
                found = tirx.Select(is_it, ir.splat(level, count, "uint8"), found)
        return ir.bits_as(found, "int32")
