"""Families that plugins bring, and backends that lack one of a family's operations."""

import types

import pytest

import infermux
from infermux.loading.config import read_config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry, State
from infermux.plugin import BASIC_OPERATIONS, Family, hookimpl
from infermux_conformance import every_operation
from infermux_conformance.seeding import write_family_checkpoint
from infermux_reference.backend import ReferenceBackend


def giving(result):
    return lambda: result


def plugin(**hooks):
    module = types.ModuleType("made")
    for name, result in hooks.items():
        setattr(module, f"infermux_{name}", hookimpl(giving(result)))
    return lambda: module


def backend(name, priority=0, **members):
    made = type("Made", (ReferenceBackend,), {"name": name, "priority": priority, **members})
    return plugin(backends=[made()])


def refusing(model_type, words):
    def build(config, net):
        raise infermux.ModelError(words)

    return Family(model_types=(model_type,), build=build)


def load(registry, model, **settings):
    return load_engine(read_config(None, {"model": model, **settings}), registry)


def with_family(**plugins):
    return Registry({"family": lambda: every_operation, **plugins})


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made_up")
    return write_family_checkpoint(folder, every_operation.MODEL_TYPE, registry=with_family())


def test_a_family_loads_only_with_its_plugin(made_up):
    with pytest.raises(infermux.ModelError, match=r"model_type 'every_operation'.*llama"):
        load(Registry({"able": backend("able")}), made_up)
    registry = with_family(able=backend("able"))
    assert (registry.added_families, registry.names) == ({"every_operation": "family"}, ["able"])
    with load(registry, made_up) as engine:
        assert engine.create_session(temperature=0).next_logprobs([70, 71]).shape[0] == 2


def test_a_plugin_replaces_a_built_in_family_but_not_another_plugins(checkpoint):
    first, second = (plugin(families=[refusing("llama", words)]) for words in ("by the first", "later"))
    registry = Registry({"a": first, "b": second, "able": backend("able")})
    assert registry.notices == ["The plugins 'a' and 'b' both describe 'llama'. The first is used."]
    with pytest.raises(infermux.ModelError, match="by the first"):
        load(registry, checkpoint)


@pytest.mark.parametrize(("families", "words"), [(["llama"], "Family records"), (None, "gives nothing")])
def test_a_broken_family_plugin_harms_no_other(checkpoint, families, words):
    registry = Registry({"bad": plugin(families=families), "able": backend("able")})
    assert registry.status("bad").state is State.BROKEN
    assert words in registry.status("bad").reason
    load(registry, checkpoint).close()


def test_a_misspelt_hook_is_reported():
    registry = Registry({"typo": plugin(families=[refusing("other", "")], familys=[])})
    assert ["infermux_familys" in notice for notice in registry.notices] == [True]


def test_a_missing_operation_is_named_before_the_weights_are_read(made_up, tmp_path):
    for file in made_up.iterdir():
        (tmp_path / file.name).write_bytes(b"" if file.suffix == ".safetensors" else file.read_bytes())
    lacking = ReferenceBackend.operations - {"layer_norm", "scale_by_position"}
    plugins = {"partial": backend("partial", operations=lacking)}
    cause = "the partial backend lacks: layer_norm, scale_by_position. "
    with pytest.raises(infermux.UnsupportedFeatureError, match=cause + "No installed backend has them"):
        load(with_family(**plugins), tmp_path, backend="partial")
    with pytest.raises(infermux.UnsupportedFeatureError, match=cause + "Use a backend that has them: able"):
        load(with_family(**plugins, able=backend("able")), tmp_path, backend="partial")


@pytest.mark.parametrize("members", [{"operations": BASIC_OPERATIONS}, {"api_version": (1, 0)}])
def test_auto_passes_over_a_backend_that_lacks_an_operation(made_up, checkpoint, members):
    registry = with_family(basic=backend("basic", priority=5, **members), able=backend("able"))
    for model, expected in ((checkpoint, "basic"), (made_up, "able")):
        with load(registry, model) as engine:
            assert engine.info.backend == expected
