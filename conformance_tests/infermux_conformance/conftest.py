import functools
import os
from contextlib import ExitStack, closing

import pytest

import infermux
from infermux.contract.fields import normal_key
from infermux.loading.registry import Registry
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.clauses import not_applicable, untested
from infermux_conformance.families import FAMILIES
from infermux_conformance.loader import Loader, Refused, Unconverted
from infermux_conformance.newer_families import NEWER_FAMILIES
from infermux_conformance.plugin import FACTS
from infermux_conformance.variants import Variant

pytest.register_assert_rewrite("infermux_conformance.subject")


@pytest.fixture(scope="package")
def subject(pytestconfig, tmp_path_factory):
    from infermux_conformance.subject import Subject

    option = pytestconfig.getoption
    name, registry = normal_key(option("infermux_backend") or ""), Registry.installed()
    if name not in registry.names:
        pytest.exit(f"Name a backend with --infermux-backend; installed are: {', '.join(registry.names)}.", 1)
    if not (status := registry.status(name)).devices:
        pytest.exit(str(status), 1)
    folder = tmp_path_factory.mktemp("conformance")
    families = {None: {}} | FAMILIES | NEWER_FAMILIES
    if (family := option("infermux_family")) not in families:
        pytest.exit(f"The suite has no family '{family}'. It has: {', '.join(filter(None, families))}.", 1)
    # Its scripted replies need a head of its own.
    checkpoint = write_checkpoint(folder / "checkpoint", **families[family] | {"tie_word_embeddings": False})
    (folder / "prepared").mkdir()
    (folder / "empty.toml").touch()
    backend = registry.backends[name]
    settings = {
        "model": option("infermux_model") or backend.prepare_test_model(checkpoint, folder / "prepared"),
        "backend": name,
        "device": option("infermux_device") or "auto",
        "allow_emulation": option("infermux_allow_emulation"),
        "config": option("infermux_config") or folder / "empty.toml",
        "self_check": False,  # A fault should show under its clause.
        "cache_dir": folder / "cache",
    }
    with pytest.MonkeyPatch.context() as patch:  # The user's own settings must not decide the verdict.
        patch.setenv("INFERMUX_CONFIG", str(folder / "empty.toml"))
        for variable in [v for v in os.environ if v.startswith("INFERMUX_") and v != "INFERMUX_CONFIG"]:
            patch.delenv(variable)
        try:
            subject = Subject(backend, settings, checkpoint)
        except infermux.InfermuxError as error:
            pytest.exit(f"{name} cannot load the suite's model. {error}", 1)
        subject.loader = Loader(backend, settings, folder, converts=not option("infermux_model"))
        info = subject.engine.info
        pytestconfig.stash[FACTS].update(
            device=info.device, emulated=info.emulated, weights=info.weights, features=sorted(info.features)
        )
        with subject.engine, subject.oracle:
            yield subject


@pytest.fixture(autouse=True)
def _only_what_is_declared(request, subject):
    needs = request.node.get_closest_marker("infermux_clause").args[1:]
    if missing := [need for need in needs if need not in subject.declared]:
        not_applicable(f"the backend does not declare {', '.join(missing)}")


@pytest.fixture
def engine(subject):
    return subject.engine


@pytest.fixture
def variant(_bare_variant):
    """The suite's model on an engine of its own, so that no session holds a part of a fixed pool."""
    _bare_variant().start_over()
    return _bare_variant()


@pytest.fixture(scope="module")
def _bare_variant(subject):
    """Loaded only when asked for: a backend without a decoder has none."""
    from infermux_conformance.subject import TOLERANCE

    with ExitStack() as stack:
        yield functools.cache(
            lambda: stack.enter_context(
                closing(Variant(subject.load(), subject.checkpoint, tolerance=TOLERANCE))
            )
        )


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call():
    try:
        return (yield)
    except Refused as error:
        not_applicable(error)
    except Unconverted as error:
        untested(error)
