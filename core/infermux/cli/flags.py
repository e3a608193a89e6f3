"""Makes a flag of every setting, so that the two can never drift apart."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import typer

from infermux.cli.terminal import utf8_text
from infermux.contract.errors import ConfigError
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.loading.config import PIPELINE_KEYS, Config, read_config

Command = Callable[..., None]
Fields = Sequence["attrs.Attribute[Any]"]
#: What was given, by panel and name.
Flags = dict[str, dict[str, Any]]

_SHORT = {"model": ["-m"], "backend": ["-b"]}
_METAVARS = {int: "N", float: "X", Path: "PATH", dict: "JSON"}

ConfigFlag = Annotated[
    Path | None, typer.Option("--config", help="A TOML file. Default: ./infermux.toml, then the user's own.")
]
CacheDirFlag = Annotated[Path | None, typer.Option(help="Where converted models are kept.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ModelArgument = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="A hub id or a folder. Default: the config's model.")
]
RawFlag = Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")]
SystemFlag = Annotated[str | None, typer.Option(help="A system message.")]
StatsFlag = Annotated[bool, typer.Option("--stats", help="Print the speed to standard error.")]


def with_settings(command: Command) -> Command:
    """Fill a command's `config` from the engine's flags, and its `request`, if it has one, from the rest."""
    panels: dict[str, Fields] = {"Engine": attrs.fields(EngineSettings)}
    if "request" in inspect.signature(command).parameters:
        shared = attrs.fields_dict(SessionOptions)
        panels["Session"] = attrs.fields(SessionOptions)
        panels["Request"] = [field for field in attrs.fields(Request) if field.name not in shared]

    def fill(file: Path | None, flags: Flags) -> dict[str, Any]:
        config = read_config(file, flags["Engine"] | {"session": flags.get("Session", {})})
        if "Request" not in flags:
            return {"config": config}
        stops = [utf8_text(stop) for stop in flags["Request"].get("stop", ())]
        return {"config": config, "request": flags["Request"] | {"stop": stops}}

    return with_flags(command, panels, fill)


def with_model_argument(command: Command) -> Command:
    """As `with_settings`, where the argument MODEL, which the command declares as `name`, stands for `-m`."""
    panels: dict[str, Fields] = {"Engine": attrs.fields(EngineSettings)}

    def named(*, name: str | None, flags: dict[str, Any], file: Path | None, **given: Any) -> None:
        if name is not None and flags.setdefault("model", name) != name:
            raise ConfigError(f"Two models are named, {name} and {flags['model']}. Give one.")
        command(name=name, config=read_config(file, flags), **given)

    return with_flags(
        functools.wraps(command)(named), panels, lambda file, flags: {"file": file, "flags": flags["Engine"]}
    )


def with_pipeline_settings(name: str, options: type | None = None) -> Callable[[Command], Command]:
    """Fill `config` for the pipeline of that name, and `request` from the fields of the class `options`."""
    panels: dict[str, Fields] = {
        "Model": [f for f in attrs.fields(EngineSettings) if f.name in PIPELINE_KEYS]
    }
    if options:
        panels["Request"] = attrs.fields(options)

    def fill(file: Path | None, flags: Flags) -> dict[str, Any]:
        config = read_config(file, {name: flags["Model"]}).for_pipeline(name)
        return {"config": config} | ({"request": flags["Request"]} if options else {})

    return lambda command: with_flags(command, panels, fill)


def with_flags(
    command: Command, panels: dict[str, Fields], fill: Callable[[Path | None, Flags], dict[str, Any]]
) -> Command:
    """Give `command` a flag for each field. `fill` turns those that were given into its own arguments."""

    @functools.wraps(command)
    def wrapper(config: Path | None, **given: Any) -> None:
        flags = {
            panel: {field.name: value for field in fields if (value := given.pop(field.name)) is not None}
            for panel, fields in panels.items()
        }
        command(**fill(config, flags), **given)

    own = inspect.signature(command).parameters.values()
    parameters = [p for p in own if p.annotation is not Config and p.name != "request"]
    parameters.append(
        inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ConfigFlag)
    )
    parameters += [_flag(field, panel) for panel, fields in panels.items() for field in fields]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _flag(field: "attrs.Attribute[Any]", panel: str) -> inspect.Parameter:
    """The value stays text: the code that checks a config file checks it too."""
    inner = next((kind for kind in (field.type, *get_args(field.type)) if get_origin(kind) is Literal), None)
    kinds = {get_origin(kind) or kind for kind in (field.type, *get_args(field.type))}
    choices = f" One of {', '.join(get_args(inner))}." if inner else ""
    name = field.name.replace("_", "-")
    option = typer.Option(
        f"--{name}/--no-{name}" if field.default is True else f"--{name}",
        *_SHORT.get(field.name, []),
        help=field.metadata["help"] + choices,
        metavar=None
        if bool in kinds
        else next((name for kind, name in _METAVARS.items() if kind in kinds), "TEXT"),
        rich_help_panel=panel,
        show_default=False,
    )
    value: Any = bool if bool in kinds else list[str] if tuple in kinds else str
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[value | None, option]
    )
