import os

import pytest

import infermux
from infermux.contract.fields import normal_key
from infermux.loading.registry import Registry
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.clauses import not_applicable
from infermux_conformance.plugin import FACTS
from infermux_conformance.probes import Driver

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
    checkpoint = write_checkpoint(folder / "checkpoint")
    (folder / "prepared").mkdir()
    (folder / "empty.toml").touch()
    backend = registry.backends[name]
    settings = {
        "model": option("infermux_model") or backend.prepare_test_model(checkpoint, folder / "prepared"),
        "backend": name,
        "device": option("infermux_device") or "auto",
        "allow_emulation": option("infermux_allow_emulation"),
        "config": option("infermux_config") or folder / "empty.toml",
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
def driver(subject):
    """On an engine of its own, so that no session holds a part of a fixed pool."""
    if not hasattr(subject, "bare_engine"):
        subject.bare_engine = subject.load()
    driver = Driver(subject.bare_engine)
    yield driver
    driver.close_all()
