"""Finds what plugins provide through pluggy, one plugin at a time, so that a bad one harms no other."""

import enum
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import pluggy

from infermux.contract import hooks
from infermux.contract.backend import API_VERSION, Backend, Catalog, Device
from infermux.contract.errors import ConfigError, describe
from infermux.contract.fields import nearest, normal_key
from infermux.contract.model.encoders import EncoderFamily
from infermux.contract.model.family import Family
from infermux.contract.operations import BASIC_OPERATIONS
from infermux.contract.replies import ReplyFormat
from infermux.models import families as built_in_families
from infermux.text.formats import built_in as built_in_formats

GROUP = "infermux"


class State(enum.StrEnum):
    READY = "ready"
    RUNTIME_MISSING = "runtime missing"
    NO_DEVICE = "no device"
    INCOMPATIBLE = "incompatible API version"
    BROKEN = "broken"


@attrs.frozen(kw_only=True)
class Status:
    name: str
    state: State
    reason: str = ""
    remedy: str = ""
    devices: tuple[Device, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join(filter(None, [f"{self.name}: {self.state}.", self.reason, self.remedy]))


class Registry:
    def __init__(self, plugins: Mapping[str, Callable[[], object]]) -> None:
        """`plugins` maps each plugin's name to a function that imports it."""
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hooks)
        self._statuses: dict[str, Status] = {}
        #: The backends that speak this API, whether or not their runtime is there.
        self.backends: dict[str, Backend] = {}
        #: The plugin that brought each model type, apart from the built-in ones.
        self.added_families: dict[str, str] = {}
        #: What is wrong with plugins that work otherwise.
        self.notices: list[str] = []
        self._families: dict[str, Family] = {}
        self._encoders: dict[str, EncoderFamily] = {}
        self._reply_formats: tuple[ReplyFormat, ...] = ()
        self._register(None, built_in_families)
        self._register(None, built_in_formats)
        for name, load in plugins.items():
            try:
                self._register(name, load())
            except (Exception, SystemExit) as error:
                if normal_key(name) in self.backends:
                    self.notices.append(f"A part of the plugin '{name}' is broken: {describe(error)}.")
                else:
                    self._statuses[normal_key(name)] = _broken(name, error)

    @classmethod
    def installed(cls, **more: Callable[[], object]) -> "Registry":
        points = sorted(importlib.metadata.entry_points(group=GROUP), key=lambda point: point.name)
        names = [point.name for point in points]
        # Two packages may use one name; the clash is reported when their backends are added.
        plugins = {p.name if names.index(p.name) == i else p.value: p.load for i, p in enumerate(points)}
        return cls({**plugins, **more})

    @property
    def names(self) -> list[str]:
        return sorted({*self.backends, *self._statuses})

    @property
    def by_priority(self) -> list[str]:
        """The backends that `auto` may pick, in its order."""
        ranked = [(-b.priority, name) for name, b in self.backends.items() if b.priority is not None]
        return [name for _, name in sorted(ranked)]

    @property
    def catalog(self) -> Catalog:
        operations = {
            b.name: b.operations if states_more(b) else BASIC_OPERATIONS for b in self.backends.values()
        }
        reference = self.backends.get("reference")
        return Catalog(
            eager_operations=reference.eager_operations if reference else None,
            reply_formats=self._reply_formats,
            families=self._families,
            operations=operations,
            encoders=self._encoders,
        )

    def refuse_misspelling(self, name: str, source: str) -> None:
        """One config serves many machines, so a name that is unlike any here may be another's plugin."""
        if name not in self.names and (match := nearest(name, self.names, cutoff=0.75)):
            raise ConfigError(f"{source}: no backend is named '{name}'. Did you mean '{match}'?")

    def status(self, name: str) -> Status:
        """The first call for a backend imports its runtime."""
        if name not in self._statuses:
            self._statuses[name] = _probe(self.backends[name])
        return self._statuses[name]

    def _register(self, name: str | None, plugin: object) -> None:
        self._manager.register(plugin, name)
        callers = self._manager.get_hookcallers(plugin) or []
        self.notices += [
            f"The plugin '{name}' has the hook {caller.name}, which this release does not know. "
            "Check its spelling, or upgrade infermux."
            for caller in callers
            if not caller.has_spec()
        ]
        if not any(caller.has_spec() for caller in callers):
            raise TypeError("it has no infermux_backends or other known function that is marked @hookimpl")
        for backend in self._provided("infermux_backends", plugin):
            self._add(backend, str(name))
        for family in self._provided("infermux_families", plugin):
            self._add_family(family, name)
        formats = self._provided("infermux_reply_formats", plugin)
        if not all(isinstance(format, ReplyFormat) for format in formats):
            raise TypeError("infermux_reply_formats must give ReplyFormat records")
        self._reply_formats = (*formats, *self._reply_formats)

    def _provided(self, hook: str, plugin: object) -> list[Any]:
        others = [other for other in self._manager.get_plugins() if other is not plugin]
        caller = self._manager.subset_hook_caller(hook, others)
        if not (results := caller()) and caller.get_hookimpls():
            raise TypeError(f"its {hook} function gives nothing")
        return [item for result in results for item in result]

    def _add_family(self, family: Family | EncoderFamily, plugin: str | None) -> None:
        if not isinstance(family, Family | EncoderFamily):
            raise TypeError("infermux_families must give Family records")
        for model_type in family.model_types:
            if rival := self.added_families.get(model_type):
                self.notices.append(
                    f"The plugins '{rival}' and '{plugin}' both describe '{model_type}'. The first is used."
                )
                continue
            if isinstance(family, Family):
                self._families[model_type] = family
            else:
                self._encoders[model_type] = family
            if plugin:
                self.added_families[model_type] = plugin

    def _add(self, backend: Backend, plugin: str) -> None:
        name = normal_key(backend.name)
        major, minor = backend.api_version
        if name in self.backends:
            raise ValueError(f"another plugin already provides the backend '{name}'")
        if major != API_VERSION[0] or minor > API_VERSION[1]:
            newer = "infermux" if (major, minor) > API_VERSION else f"the plugin '{plugin}'"
            self._statuses[name] = Status(
                name=backend.name,
                state=State.INCOMPATIBLE,
                reason="It was written for plugin API {}.{}, and this is {}.{}.".format(
                    major, minor, *API_VERSION
                ),
                remedy=f"Upgrade {newer}.",
            )
        elif (
            not isinstance(backend, Backend)
            or isinstance(backend.formats, str)
            or not attrs.has(backend.options)
        ):
            raise TypeError(
                "a backend is an instance of Backend, with a list of formats and an attrs options class"
            )
        else:
            self.backends[name] = backend


def states_more(backend: Backend) -> bool:
    """Whether it knows the members that API 1.1 added. An older one may have other uses for their names."""
    return tuple(backend.api_version) >= (1, 1)


def _probe(backend: Backend) -> Status:
    try:
        devices, notes = tuple(backend.devices()), tuple(backend.notes())
        if not all(isinstance(device, Device) for device in devices):
            raise TypeError("devices() must give Device records")
    except ImportError as error:
        remedy = f"Run: {backend.install_hint}" if backend.install_hint else ""
        return Status(name=backend.name, state=State.RUNTIME_MISSING, reason=f"{error}.", remedy=remedy)
    except (Exception, SystemExit) as error:
        return _broken(backend.name, error)
    if not devices:
        reason, remedy = "Its runtime finds none here.", "Check the device's driver."
        return Status(name=backend.name, state=State.NO_DEVICE, reason=reason, remedy=remedy)
    return Status(name=backend.name, state=State.READY, devices=devices, notes=notes)


def _broken(name: str, error: BaseException) -> Status:
    remedy = "Upgrade or uninstall that plugin."
    return Status(name=name, state=State.BROKEN, reason=f"{describe(error)}.", remedy=remedy)
