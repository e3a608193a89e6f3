"""The library's function that makes TVM's paged KV cache, out of our kernels."""

from typing import Any

import attrs
import numpy as np
from tvm import relax, tirx

from infermux_mlc.compiler.gpu.kernels import GpuKernels
from infermux_mlc.format.program import Program

# Layers differ in how they rotate, so the graph has done that already.
_NO_ROTATION = 0


def add_cache(builder: Any, program: Program, kernels: GpuKernels) -> None:
    heads, layers = program.heads, program.layers
    sizes = [tirx.Var(name, "int64") for name in ("sequences", "capacity", "chunk", "page", "sliding")]
    arguments = [relax.Var(size.name, relax.ShapeType([size])) for size in sizes]
    made = attrs.asdict(kernels.cache(heads), recurse=False)
    kernel = {name: builder.add_func(function, f"cache_{name}") for name, function in made.items()}
    attentions = ("prefill_new", "prefill_cached", "decode")
    with builder.function("create_tir_paged_kv_cache", arguments, pure=False):
        # Required, but only for debugging and for trees of drafts. Calling it raises.
        absent = relax.ExternFunc("vm.builtin.null_value")
        settings = [
            relax.ShapeExpr(sizes),
            relax.ShapeExpr([0, layers]),
            *map(relax.prim_value, (heads.queries, heads.keys, heads.size, heads.size)),
            relax.ShapeExpr([0] * layers),  # Plain multi-head attention.
            *map(relax.prim_value, (False, _NO_ROTATION, 1.0, 1.0)),
            relax.prim_value(0),  # No factors for LongRoPE.
            relax.const(np.zeros(1, np.float32)),  # Its type and device become the cache's.
            kernel["append"],
            absent,
            *(relax.Tuple([relax.StringImm("tirx"), kernel[name]]) for name in attentions),
            *[relax.Tuple([])] * 5,  # Sliding windows, trees and latent attention.
            relax.Tuple([kernel["merge"]]),
            kernel["split"],
            kernel["copy_page"],
            absent,
            absent,
        ]
        create = relax.ExternFunc("vm.builtin.paged_attention_kv_cache_create")
        builder.emit_func_output(builder.emit(relax.Call(create, settings, ty_args=[relax.AnyType()])))
