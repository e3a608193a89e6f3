"""Gathers settings from arguments, `INFERMUX_*` variables and a TOML file, strongest first."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
import platformdirs

from infermux.contract.errors import ConfigError
from infermux.contract.fields import nearest, normal_key, normal_table, parse_fields, suggest
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.loading.kinds import KINDS, Kind, with_default_model
from infermux.loading.toml_file import read_toml

FILE_NAME = "infermux.toml"
_PREFIX = "INFERMUX_"
_ENGINE_KEYS = attrs.fields_dict(EngineSettings)
_SESSION_KEYS = attrs.fields_dict(SessionOptions)
_TABLES = ("session", "backends", "targets", "models", *KINDS)
_INHERITED_KEYS = ("backend", "device", "allow_emulation", "self_check", "threads", "cache_dir")
#: The settings of a transcriber, a speaker or a painter.
PIPELINE_KEYS = ("model", "revision", "variant", "weights", *_INHERITED_KEYS)
# These describe one model, so a `[models.NAME]` table does not inherit them.
_OWN_KEYS = ("model", "revision", "variant", "draft_model", "draft_backend")
_NAME_KEYS = ("backend", "draft_backend", "device")
_DEVICE = re.compile(r"[a-z][a-z0-9_-]*(:[0-9]+)?")


@attrs.frozen(kw_only=True)
class Layer:
    """What one source says."""

    source: str
    engine: Mapping[str, Any]
    session: Mapping[str, Any]
    #: Unchecked: only a backend knows its own options.
    backends: Mapping[str, Mapping[str, Any]]
    targets: tuple[Mapping[str, Any], ...]
    #: The tables `[transcriber]`, `[speaker]` and `[painter]`.
    pipelines: Mapping[str, "Layer"]
    #: The tables `[models.NAME]`, and in each of those the model's further names.
    models: Mapping[str, "Layer"]
    aliases: tuple[str, ...] = ()
    #: The config file's folder, from which its paths count.
    folder: Path | None
    #: False for a file that was merely found in the working folder.
    trusted: bool = True


@attrs.frozen(kw_only=True)
class Config:
    #: Weakest first.
    layers: tuple[Layer, ...]
    file: Path | None
    #: `None` for a chat model.
    kind: Kind | None = None

    def for_pipeline(self, name: str) -> "Config":
        """In each source, the table of that name over the few settings that it inherits."""
        return self._narrowed(KINDS[name], lambda layer: layer.pipelines.get(name))

    def for_model(self, name: str, kind: Kind | None = None) -> "Config":
        """Likewise for `[models.NAME]`. A chat model inherits all but the choice of model."""
        if kind:
            for table in (layer.models[name] for layer in self.layers if name in layer.models):
                _require_pipeline_settings(table)
        config = self._narrowed(kind, lambda layer: layer.models.get(name))
        return config.with_defaults({"model": name})

    def as_kind(self, kind: Kind | None) -> "Config":
        """For the top-level model, once it has turned out to be of that kind."""
        if kind is None:
            return self

        def own_table(layer: Layer) -> Layer:
            engine = {key: value for key, value in layer.engine.items() if key in _OWN_KEYS}
            return attrs.evolve(layer, engine=engine, session={}, backends={}, targets=())

        return self._narrowed(kind, own_table)

    def with_defaults(self, settings: Mapping[str, Any]) -> "Config":
        """`settings`, where no source says otherwise."""
        return attrs.evolve(self, layers=(_layer(settings, "defaults"), *self.layers))

    def _narrowed(self, kind: Kind | None, own_table: Callable[[Layer], Layer | None]) -> "Config":
        keys = _INHERITED_KEYS if kind else _ENGINE_KEYS.keys() - _OWN_KEYS

        def inherited(table: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in table.items() if key in keys}

        layers = []
        for layer in self.layers:
            targets, session = tuple(map(inherited, layer.targets)), {} if kind else layer.session
            layers.append(
                attrs.evolve(layer, engine=inherited(layer.engine), session=session, targets=targets)
            )
            if own := own_table(layer):
                layers.append(attrs.evolve(own, trusted=layer.trusted))
        return Config(layers=tuple(layers), file=self.file, kind=kind)

    def with_settings(self, settings: EngineSettings) -> "Config":
        """Just these settings, with the backends' own options."""
        layers = [attrs.evolve(layer, engine={}, session={}, targets=()) for layer in self.layers]
        layers[-1] = attrs.evolve(layers[-1], engine=attrs.asdict(settings, recurse=False))
        return attrs.evolve(self, layers=tuple(layers))

    @property
    def session(self) -> dict[str, Any]:
        return {key: value for layer in self.layers for key, value in layer.session.items()}

    @property
    def settings(self) -> EngineSettings:
        """Leaving `targets` aside."""
        return self._merged({}, 0)

    @property
    def targets(self) -> list[EngineSettings]:
        """The settings to try in order; none where a stronger source names a backend or a device."""
        for rank, layer in reversed(list(enumerate(self.layers))):
            if layer.targets:
                return [self._merged(target, rank + 1) for target in layer.targets]
            if layer.engine.keys() & {"backend", "device"}:
                break
        return []

    def _merged(self, target: Mapping[str, Any], rank: int) -> EngineSettings:
        tables = [layer.engine for layer in self.layers]
        tables.insert(rank, target)
        merged = {key: value for table in tables for key, value in table.items()}
        return with_default_model(self.kind, merged) if self.kind else EngineSettings(**merged)


def read_config(file: str | os.PathLike[str] | None, arguments: Mapping[str, Any]) -> Config:
    named = file or os.environ.get(f"{_PREFIX}CONFIG")
    if named is not None and not isinstance(named, str | os.PathLike):
        raise ConfigError(
            f"config is the path of a TOML file, not {named!r:.80}. Pass settings as arguments."
        )
    local = Path(FILE_NAME).absolute()
    found = [local, platformdirs.user_config_path("infermux", appauthor=False) / FILE_NAME]
    path = Path(named).expanduser().absolute() if named else next(filter(os.path.isfile, found), None)
    layers = [_layer(_variables(), f"{_PREFIX}* variables"), _layer(arguments, "arguments")]
    if path is not None:
        layer = _layer(read_toml(path), str(path), path.parent)
        layers.insert(0, attrs.evolve(layer, trusted=bool(named) or path != local))
    return Config(layers=tuple(layers), file=path)


def _variables() -> dict[str, Any]:
    table: dict[str, Any] = {"session": {}}
    for name, value in os.environ.items():
        key = name.removeprefix(_PREFIX).lower()
        if not name.startswith(_PREFIX) or not value or key == "config":
            continue
        if key in _ENGINE_KEYS:
            table[key] = value
        elif key in _SESSION_KEYS:
            table["session"][key] = value
        elif match := nearest(key, [*_ENGINE_KEYS, *_SESSION_KEYS, "config"], cutoff=0.85):
            # Anything less alike may be a plugin's or a script's own.
            raise ConfigError(f"Unknown variable {name}. Did you mean {_PREFIX}{match.upper()}?")
    return table


def _layer(given: Mapping[str, Any], source: str, folder: Path | None = None) -> Layer:
    table = normal_table(given, source)
    pipelines = {
        name: _pipeline_layer(table.pop(name), f"{source}, [{name}]", folder)
        for name in KINDS
        if name in table
    }
    models = _model_layers(table.pop("models", {}), source, folder)
    session = normal_table(table.pop("session", {}), f"{source}, [session]")
    backends = normal_table(table.pop("backends", {}), f"{source}, [backends]")
    targets = table.pop("targets", [])
    if not isinstance(targets, list | tuple):
        raise ConfigError(f"{source}: targets is a list of tables. In TOML, head each with [[targets]].")
    for key in session.keys() - _SESSION_KEYS.keys():
        _refuse_misplaced(key, f"{source}, [session]", list(_SESSION_KEYS))
    session = parse_fields(SessionOptions, session, f"{source}, [session]")
    if folder is not None and "lora_path" in session:
        session["lora_path"] = folder / session["lora_path"]
    return Layer(
        source=source,
        folder=folder,
        pipelines=pipelines,
        models=models,
        engine=_engine_table(table, source, folder),
        session=session,
        backends={name: normal_table(t, f"{source}, [backends.{name}]") for name, t in backends.items()},
        targets=tuple(_engine_table(t, f"{source}, target {n}", folder) for n, t in enumerate(targets, 1)),
    )


def _pipeline_layer(given: object, source: str, folder: Path | None) -> Layer:
    table = normal_table(given, source)
    _refuse_others(table, (*PIPELINE_KEYS, "backends", "targets"), source)
    _require_pipeline_settings(layer := _layer(table, source, folder))
    return layer


def _require_pipeline_settings(layer: Layer) -> None:
    tables = (layer.engine, layer.session, *layer.targets)
    _refuse_others((key for table in tables for key in table), PIPELINE_KEYS, layer.source)


def _refuse_others(keys: Iterable[str], allowed: tuple[str, ...], source: str) -> None:
    if unknown := [key for key in keys if key not in allowed]:
        raise ConfigError(f"{source}: '{unknown[0]}' is no setting here. {suggest(unknown[0], allowed)}")


def _model_layers(given: object, source: str, folder: Path | None) -> dict[str, Layer]:
    if not (isinstance(given, Mapping) and all(isinstance(table, Mapping) for table in given.values())):
        raise ConfigError(
            f"{source}: models holds a table for each model. In TOML, head each with [models.NAME]."
        )
    return {name: _model_layer(name, t, f"{source}, [models.{name}]", folder) for name, t in given.items()}


def _model_layer(name: str, given: object, source: str, folder: Path | None) -> Layer:
    table = normal_table(given, source)
    tables = ("session", "backends", "targets")
    for key, value in table.items():
        if isinstance(value, Mapping) and key not in tables and not nearest(key, tables):
            raise ConfigError(f'{source}: a name with a dot needs quotes, as in [models."{name}.{key}"].')
    _refuse_others(table.keys() - _SESSION_KEYS, (*_ENGINE_KEYS, *tables, "aliases"), source)
    aliases = table.pop("aliases", ())
    aliases = tuple(aliases) if isinstance(aliases, list | tuple) else (aliases,)
    if not all(isinstance(text, str) and text.strip() and text.isprintable() for text in (name, *aliases)):
        raise ConfigError(f'{source}: a name is a line of text, as in aliases = ["whisper-1"].')
    if folder is not None:  # The name may be a path, which counts from the file.
        table.setdefault("model", name)
    return attrs.evolve(_layer(table, source, folder), aliases=aliases)


def _engine_table(given: object, source: str, folder: Path | None) -> dict[str, Any]:
    table = normal_table(given, source)
    for key in table.keys() - _ENGINE_KEYS.keys():
        _refuse_misplaced(key, source, [*_ENGINE_KEYS, *_TABLES])
    table = parse_fields(EngineSettings, table, source)
    for key in table.keys() & {"model", "draft_model", "revision", "variant", *_NAME_KEYS}:
        table[key] = table[key].strip().lower() if key in _NAME_KEYS else table[key].strip()
        if not table[key]:
            raise ConfigError(f"{source}: {key} is empty. Give it a value, or leave it out.")
        if min(table[key]) < " ":
            raise ConfigError(
                f"{source}: {key} = {table[key]!r} holds a control character. In TOML, put a "
                "path with backslashes in 'single quotes'."
            )
    if not _DEVICE.fullmatch(table.get("device", "auto")):
        raise ConfigError(f"{source}: device = {table['device']!r} is not a name such as cpu, gpu or cuda:1.")
    if folder is not None:  # A file's paths count from the file, wherever the program is started.
        if "cache_dir" in table:
            table["cache_dir"] = folder / table["cache_dir"]
        for key in table.keys() & {"model", "draft_model"}:
            if table[key][0] == "." or os.path.exists(folder / table[key]):  # noqa: PTH110
                table[key] = str(folder / table[key])
    return table


def _refuse_misplaced(key: str, source: str, here: list[str]) -> None:
    places = dict.fromkeys(attrs.fields_dict(Request), "in each request, or as a flag")
    places |= dict.fromkeys(_ENGINE_KEYS, "at the top of the config, above any [table]")
    places |= dict.fromkeys(_SESSION_KEYS, "under [session], or in create_session")
    match = nearest(normal_key(key), {*places, *here})
    if match is None or key in here:
        raise ConfigError(
            f"{source}: unknown setting '{key}'. The settings are: {', '.join(_allowed(here))}."
        )
    if match == key:
        raise ConfigError(f"{source}: '{key}' belongs {places[key]}.")
    place = "" if match in here else f" It belongs {places[match]}."
    raise ConfigError(f"{source}: unknown setting '{key}'. Did you mean '{match}'?{place}")


def _allowed(keys: list[str]) -> list[str]:
    return [key for key in keys if key not in _TABLES]
