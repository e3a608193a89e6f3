"""What programs may rely on. Run this file to add what is new to `surface.txt`; no line ever leaves it."""

import inspect
from pathlib import Path

import attrs
import typer.main

import infermux
import infermux.plugin
from infermux.cli import app
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.loading.registry import Registry
from infermux.server.app import create_app
from infermux.server.served import Served
from infermux.server.settings import ServerSettings

ROOT = Path(__file__).parents[2]
BUILT_IN = ("mlc", "onnxruntime", "openvino", "reference")
PROMISED = ROOT / "tests/data/surface.txt"


def exports():
    return {
        f"{m.__name__}.{name}": getattr(m, name) for m in (infermux, infermux.plugin) for name in m.__all__
    }


def arguments(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name not in ("self", "cls"):
            place = "" if parameter.kind >= parameter.KEYWORD_ONLY else f"{position}: "
            yield f"{name}({place}{parameter.name})"


def names():
    seen = set()
    for name, value in exports().items():
        yield name
        if id(value) in seen:
            continue
        seen.add(id(value))
        if inspect.isfunction(value):
            yield from arguments(name, value)
        elif inspect.isclass(value):
            for base in (base for base in value.__mro__ if base.__module__.startswith("infermux")):
                yield from members(name, base, is_own=base is value)


def members(name, cls, is_own):
    for member, value in (dict.fromkeys(vars(cls).get("__annotations__", {})) | dict(vars(cls))).items():
        if not member.startswith("_"):
            yield f"{name}.{member}"
        is_constructor = member == "__init__" and is_own and not attrs.has(cls)
        is_ours = inspect.isfunction(value) and value.__module__.startswith("infermux")
        if is_ours and (is_constructor or not member.startswith("_")):
            yield from arguments(f"{name}.{member}", value)


def flags(path, command):
    yield path
    yield from (f"{path} {option}" for parameter in command.params for option in parameter.opts)
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", child)


def routes():
    server = create_app(Served(), ServerSettings())
    public = [route for route in server.routes if route.include_in_schema]
    return [f"{method} {route.path}" for route in public for method in route.methods]


def surface():
    settings = [
        f"{cls.__name__}: {f.name}"
        for cls in (EngineSettings, SessionOptions, Request)
        for f in attrs.fields(cls)
    ]
    backends = Registry.installed().backends
    settings += [f"[backends.{n}] {f.name}" for n in BUILT_IN for f in attrs.fields(backends[n].options)]
    return {*names(), *settings, *flags("infermux", typer.main.get_command(app)), *routes()}


def promised():
    return set(PROMISED.read_text(encoding="utf-8").splitlines())


def test_nothing_goes_away():
    assert sorted(promised() - surface()) == []


def test_what_is_new_is_recorded():
    assert sorted(surface() - promised()) == []


def test_every_export_has_its_own_docstring():
    documented = (inspect.isclass, inspect.isfunction)
    assert [n for n, v in exports().items() if any(f(v) for f in documented) and not v.__doc__] == []


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())), encoding="utf-8")
