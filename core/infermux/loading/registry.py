"""Finds backends through pluggy, one plugin at a time, so that a bad one harms no other."""

import enum
import importlib.metadata
from collections.abc import Callable, Iterable, Mapping

import attrs
import pluggy

from infermux.contract import hooks
from infermux.contract.backend import API_VERSION, Backend, Device
from infermux.contract.errors import ConfigError, describe
from infermux.contract.fields import nearest, normal_key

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
        for name, load in plugins.items():
            try:
                for backend in self._backends_of(name, load()):
                    self._add(backend, name)
            except (Exception, SystemExit) as error:
                if normal_key(name) not in self.backends:
                    self._statuses[normal_key(name)] = _broken(name, error)

    @classmethod
    def installed(cls) -> "Registry":
        points = sorted(importlib.metadata.entry_points(group=GROUP), key=lambda point: point.name)
        names = [point.name for point in points]
        # Two packages may use one name; the clash is reported when their backends are added.
        return cls({p.name if names.index(p.name) == i else p.value: p.load for i, p in enumerate(points)})

    @property
    def names(self) -> list[str]:
        return sorted({*self.backends, *self._statuses})

    @property
    def by_priority(self) -> list[str]:
        """The backends that `auto` may pick, in its order."""
        ranked = [(-b.priority, name) for name, b in self.backends.items() if b.priority is not None]
        return [name for _, name in sorted(ranked)]

    def refuse_misspelling(self, name: str, source: str) -> None:
        """One config serves many machines, so a name that is unlike any here may be another's plugin."""
        if name not in self.names and (match := nearest(name, self.names, cutoff=0.75)):
            raise ConfigError(f"{source}: no backend is named '{name}'. Did you mean '{match}'?")

    def status(self, name: str) -> Status:
        """The first call for a backend imports its runtime."""
        if name not in self._statuses:
            self._statuses[name] = _probe(self.backends[name])
        return self._statuses[name]

    def _backends_of(self, name: str, plugin: object) -> Iterable[Backend]:
        self._manager.register(plugin, name)
        others = [other for other in self._manager.get_plugins() if other is not plugin]
        results = self._manager.subset_hook_caller("infermux_backends", others)()
        if not results:
            raise TypeError(
                "it has no infermux_backends function that is marked @hookimpl and gives backends"
            )
        return [backend for result in results for backend in result]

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
