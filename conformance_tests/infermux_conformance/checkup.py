"""The checks of `infermux doctor` and of a device's first load. They need no pytest.

`python -m infermux_conformance.checkup FOLDER` reads `order.json` there, and appends a line to
`findings.jsonl` as each check starts and ends, so that a crash of the runtime still names its check.
"""

import json
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import infermux
from infermux.contract.errors import describe
from infermux.loading.config import read_config
from infermux.loading.load import with_request
from infermux_conformance import checks, scale_checks, scale_models, variants
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.encoder_checkpoint import write_embedder
from infermux_conformance.families import FAMILIES
from infermux_conformance.graphs import FEED, expected_outputs, write_graph
from infermux_conformance.loader import Loader, Refused, Unconverted
from infermux_conformance.newer_families import NEWER_FAMILIES, with_every_expert
from infermux_conformance.runner import require

_FAMILIES = FAMILIES | NEWER_FAMILIES
_DOCTORS_FAMILIES = ("gemma3", "phi4", "qwen3.5-moe", "gemma4")
# A device may round as it likes. These catch wrong results, and the conformance suite judges precision.
_GRAPH_TOLERANCE, _VECTOR_TOLERANCE = 0.05, 0.4


def _decoder(loader, write, changes, *steps, **settings):
    with closing(loader.variant(write, changes, tolerance=None, **settings)) as variant:
        for step in steps:
            variant.start_over()
            step(variant)


def _family(loader, name):
    _decoder(loader, write_checkpoint, with_every_expert(_FAMILIES[name]), checks.check_plain)


def _graph(loader):
    def run(_, request):
        with request.load_graph(write_graph(loader.new_folder() / "graph.onnx", 6)) as graph:
            return graph.run(FEED)

    settings = loader.settings | {"model": loader.prepared(write_checkpoint)[1]}
    outputs = with_request(read_config(None, settings), variants.registry(), None, run)
    for name, expected in expected_outputs(**FEED).items():
        error = np.abs(outputs[name] - expected).max()
        require(error < _GRAPH_TOLERANCE, f"a graph's output '{name}' is off by {error:.3g}")


def _embedder(loader):
    folder, texts = loader.new_folder(), ["Hello world, the ferry", "b", "the north light " * 12]
    write_embedder(folder, "bert")
    settings = {key: value for key, value in loader.settings.items() if key != "kv_cache_bytes"}
    with (
        infermux.load_embedder(folder, **settings) as ours,
        infermux.load_embedder(folder, backend="reference", device="cpu") as oracle,
    ):
        error = np.linalg.norm(ours.embed(texts).vectors - oracle.embed(texts).vectors, axis=1).max()
    require(error < _VECTOR_TOLERANCE, f"vectors of unit length are off by {error:.3g}")


def _demanding(loader, *more, **settings):
    steps = (checks.check_plain, scale_checks.check_long_sequence, *more)
    _decoder(loader, scale_models.write_demanding, {}, *steps, **settings)


def _checks(purpose, model_type):
    if purpose == "chat":
        alike = [name for name, changes in _FAMILIES.items() if _model_type(changes) == model_type]
        return {"a decoder": _demanding} | {name: partial(_family, name=name) for name in alike[:1]}
    others = {"graph": {"ONNX graphs": _graph}, "encoder": {"embeddings": _embedder}}
    if purpose in others:
        return others[purpose]
    caches = (partial(checks.check_random_calls, count=120), scale_checks.check_wide_batches)
    return {
        "default weights, long sequences, forks, rewinds, batches": lambda loader: _demanding(
            loader, *caches
        ),
        **{f"{kind} weights": partial(_demanding, weights=kind) for kind in ("float32", "float16", "int4")},
        "real widths": lambda loader: _decoder(
            loader, scale_models.write_wide, {}, scale_checks.check_widths
        ),
        **{name: partial(_family, name=name) for name in _DOCTORS_FAMILIES},
        **others["graph"],
        **others["encoder"],
    }


def _model_type(changes):
    return changes.get("outer", changes).get("model_type")


def _outcome(check, loader):
    try:
        check(loader)
    except AssertionError as error:
        return "wrong", str(error)
    except (Refused, Unconverted, infermux.UnsupportedFeatureError) as error:
        return "skipped", str(error)
    except Exception as error:
        return "error", describe(error)
    return "passed", ""


def main(folder):
    order = json.loads((folder / "order.json").read_bytes())
    settings = order["settings"] | {"cache_dir": folder / "cache", "self_check": False}
    loader = Loader(variants.registry().backends[settings["backend"]], settings, folder)
    with (folder / "findings.jsonl").open("a", encoding="utf-8", buffering=1) as findings:
        for name, check in _checks(order["purpose"], order["model_type"]).items():
            print(json.dumps({"check": name}), file=findings)
            outcome, detail = _outcome(check, loader)
            print(json.dumps({"check": name, "outcome": outcome, "detail": detail}), file=findings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
