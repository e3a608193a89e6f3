"""Every architecture on every built-in backend. Each needs a conversion, so it runs only when named:

pytest tests/architectures/matrix.py -k "onnxruntime and float32"
"""

from contextlib import closing

import pytest

import infermux
from infermux_conformance import checks, variants
from infermux_conformance.checkpoint import WINDOW, write_checkpoint
from infermux_conformance.families import COVERING, FAMILIES

RUNTIMES = ("onnxruntime", "openvino", "mlc")
CASES = [(backend, "float32", family) for backend in ("reference", *RUNTIMES) for family in FAMILIES]
CASES += [(backend, weights, COVERING[1]) for backend in RUNTIMES for weights in ("int8", "int4")]
CASES += [(backend, "int8", COVERING[0]) for backend in RUNTIMES]


@pytest.mark.parametrize(("backend", "weights", "family"), CASES)
def test_family(tmp_path, backend, weights, family):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", **FAMILIES[family])
    ranks = variants.RANKS if family in ("qwen2", "gemma3-multimodal", COVERING[1]) else ()
    engine = infermux.load(
        checkpoint, backend=backend, weights=weights, threads=1, supported_lora_ranks=ranks
    )
    with closing(variants.Variant(engine, checkpoint)) as variant:
        assert variant.most_tokens >= WINDOW, "the checks would stop short"
        checks.check_positions(variant)
        checks.check_forks_and_rewinds(variant)
        checks.check_together(variant, {}, {}, {})
        if "phi4" in family:
            checks.check_long_context(variant)
        if "smolvlm" in family:
            checks.check_embeddings(variant)
        if ranks:
            checks.check_adapters(variant)
