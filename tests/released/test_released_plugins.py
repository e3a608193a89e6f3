"""The first release's four backends, renamed and installed as a third party's."""

import re
from contextlib import closing

import numpy as np
import pytest

import infermux
from infermux_conformance import checks, variants
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import COVERING, FAMILIES
from infermux_conformance.newer_families import NEWER_FAMILIES

BACKENDS = ("reference", "onnxruntime", "openvino", "mlc")
THEY_RAN = ("llama3", "mistral", "qwen2", "qwen3", "phi3", "phi4", "gemma3", "gemma3-multimodal", "smollm3")
THEY_RAN += ("smolvlm", "smolvlm-phi4")
EVERY = FAMILIES | NEWER_FAMILIES
IDS = np.random.default_rng(0).integers(65, 90, 60).tolist()


@pytest.fixture(scope="module", autouse=True)
def _installed(release, install, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    for backend in BACKENDS:
        for source in (release / f"plugins/infermux_{backend}").rglob("*.py"):
            code = source.read_text(encoding="utf-8").replace(f"infermux_{backend}", f"old_{backend}")
            code = code.replace(f'    name = "{backend}"', f'    name = "old_{backend}"')
            target = folder / re.sub("^infermux", "old", str(source.relative_to(release / "plugins")))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(code, encoding="utf-8")
    install(folder, **{f"old_{backend}": f"old_{backend}" for backend in BACKENDS})


def logprobs(checkpoint, backend):
    with infermux.load(checkpoint, backend=backend, weights="float32", threads=1) as engine:
        assert engine.info.backend == backend
        session = engine.create_session()
        return np.concatenate([session.next_logprobs(IDS), session.next_logprobs(IDS[:1])])


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        cases = [(backend, family) for backend in BACKENDS for family in EVERY]
        if not metafunc.config.getoption("every_family"):  # mlc takes seconds to compile each.
            few = (COVERING[0], "granite4", "qwen3.5", "gpt-oss")
            cases = [(backend, family) for backend, family in cases if backend != "mlc" or family in few]
        metafunc.parametrize(("backend", "family"), cases)


def test_a_family_is_right_or_if_newer_refused(tmp_path, backend, family):
    checkpoint = write_checkpoint(tmp_path, **EVERY[family])
    try:
        actual = logprobs(checkpoint, f"old_{backend}")
    except infermux.UnsupportedFeatureError as refusal:
        assert family not in THEY_RAN
        assert re.search(f"old_{backend} backend lacks: .*Use a backend that has them", str(refusal))
    else:
        np.testing.assert_allclose(actual, logprobs(checkpoint, "reference"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_int8_with_adapters_and_images(tmp_path, backend):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", **FAMILIES[COVERING[1]])
    engine = infermux.load(
        checkpoint, backend=f"old_{backend}", threads=1, supported_lora_ranks=variants.RANKS
    )
    with closing(variants.Variant(engine, checkpoint)) as variant:
        assert engine.info.weights == "int8"
        checks.check_forks_and_rewinds(variant)
        checks.check_embeddings(variant)
        checks.check_adapters(variant)
