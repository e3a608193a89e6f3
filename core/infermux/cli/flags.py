"""Makes a flag of every setting, so that the two can never drift apart."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import attrs
import typer

from infermux.cli.terminal import utf8_text
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.loading.config import Config, read_config

_SHORT = {"model": ["-m"], "backend": ["-b"]}
_METAVARS = {int: "N", float: "X", Path: "PATH", dict: "JSON"}

ConfigFlag = Annotated[
    Path | None, typer.Option("--config", help="A TOML file. Default: ./infermux.toml, then the user's own.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
SystemFlag = Annotated[str | None, typer.Option(help="A system message.")]
StatsFlag = Annotated[bool, typer.Option("--stats", help="Print the speed to standard error.")]


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Fill a command's `config` from the engine's flags, and its `request`, if it has one, from the rest."""
    own = inspect.signature(command).parameters
    engine = attrs.fields(EngineSettings)
    session = attrs.fields(SessionOptions) if "request" in own else ()
    request = [
        field
        for field in attrs.fields(Request)
        if session and field.name not in attrs.fields_dict(SessionOptions)
    ]

    @functools.wraps(command)
    def wrapper(config: Path | None, **given: Any) -> None:
        def take(fields: Any) -> dict[str, Any]:
            values = {field.name: given.pop(field.name) for field in fields}
            return {name: value for name, value in values.items() if value is not None}

        settings = take(engine) | {"session": take(session)}
        if request:
            asked = take(request)
            given["request"] = asked | {"stop": [utf8_text(stop) for stop in asked.get("stop", ())]}
        command(config=read_config(config, settings), **given)

    parameters = [p for p in own.values() if p.annotation is not Config and p.name != "request"]
    parameters.append(
        inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=ConfigFlag)
    )
    for panel, fields in (("Engine", engine), ("Session", session), ("Request", request)):
        parameters += [_flag(field, panel) for field in fields]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _flag(field: "attrs.Attribute[Any]", panel: str) -> inspect.Parameter:
    """The value stays text: the code that checks a config file checks it too."""
    inner = next((kind for kind in (field.type, *get_args(field.type)) if get_origin(kind) is Literal), None)
    kinds = {get_origin(kind) or kind for kind in (field.type, *get_args(field.type))}
    choices = f" One of {', '.join(get_args(inner))}." if inner else ""
    option = typer.Option(
        f"--{field.name.replace('_', '-')}",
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
