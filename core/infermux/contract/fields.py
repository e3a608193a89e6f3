"""Builds settings records from what people type: arguments, flags, variables and TOML."""

import difflib
import json
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import attrs
import cattrs

from infermux.contract.errors import ConfigError

T = TypeVar("T")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def setting(
    default: Any,
    help: str,
    *,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
    loads_native_code: bool = False,
) -> Any:
    """A field of a settings class, with its help text and its range.

    One that `loads_native_code` is refused in a config file that was merely found in the working folder.
    """
    bounds = {"minimum": minimum, "above": above, "maximum": maximum}
    metadata = {"help": help, "bounds": bounds, "loads_native_code": loads_native_code}
    return attrs.field(default=default, metadata=metadata)


def normal_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_").replace(" ", "_")


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word, list(choices), n=1, cutoff=cutoff)), None)


def suggest(word: str, choices: Collection[str]) -> str:
    if match := nearest(word, choices):
        return f"Did you mean '{match}'?"
    return f"The choices are: {', '.join(choices) or 'none'}."


def normal_table(table: object, source: str) -> dict[str, Any]:
    """`table` with its keys in their one spelling, and without the values that are unset."""
    if not isinstance(table, Mapping):
        raise ConfigError(f"{source}: expected a table of settings, not {table!r}.")
    result: dict[str, Any] = {}
    for key, value in table.items():
        if normal_key(key) in result:
            raise ConfigError(f"{source}: '{normal_key(key)}' is set twice, the second time as '{key}'.")
        if value is not None:
            result[normal_key(key)] = value
    return result


def parse_fields(cls: type, table: object, source: str) -> dict[str, Any]:
    """The values that `table` gives for the fields of `cls`, converted and checked."""
    fields = attrs.fields_dict(attrs.resolve_types(cls))
    parsed = {}
    for key, value in normal_table(table, source).items():
        if key not in fields:
            raise ConfigError(f"{source}: unknown setting '{key}'. {suggest(key, fields)}")
        try:
            parsed[key] = _converter.structure(value, _without_none(fields[key].type))
            _check_bounds(parsed[key], **fields[key].metadata.get("bounds", {}))
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            raise ConfigError(f"{source}: {key} = {value!r:.80} is not valid: {error}.") from None
    return parsed


def parse(cls: type[T], table: object, source: str) -> T:
    values = parse_fields(cls, table, source)
    try:
        return cls(**values)
    except (TypeError, ValueError) as error:  # From a plugin's own validators.
        raise ConfigError(f"{source}: {error.args[0] if error.args else error}") from None


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType) and get_args(annotation)[1:] == (NoneType,):
        return get_args(annotation)[0]
    return annotation or Any


def _check_bounds(
    value: Any, minimum: float | None = None, above: float | None = None, maximum: float | None = None
) -> None:
    limits: list[tuple[str, float | None, Callable[[float], bool]]] = [
        ("at least", minimum, lambda bound: value >= bound),
        ("above", above, lambda bound: value > bound),
        ("at most", maximum, lambda bound: value <= bound),
    ]
    stated = [(f"{words} {bound}", holds(bound)) for words, bound, holds in limits if bound is not None]
    if not all(holds for _, holds in stated):
        raise ValueError("it must be " + " and ".join(words for words, _ in stated))
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("it must be finite")


def _number(value: object, _: object = None) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            return float(value)
        except ValueError:
            pass
    raise ValueError("it must be a number, such as 0.5")


def _integer(value: object, _: object) -> int:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            if isinstance(value, str) or float(value).is_integer():
                return int(value)  # type: ignore[arg-type]
        except ValueError:
            pass
    raise ValueError("it must be a whole number")


def _boolean(value: object, _: object) -> bool:
    if (word := normal_key(value)) not in _TRUTH:
        raise ValueError("it must be true or false")
    return _TRUTH[word]


def _text(value: object, _: object = None) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("it must be text, in quotes")
    return str(os.fspath(value))


def _path(value: object, _: object) -> Path:
    text = _text(value).strip()
    if not text:
        raise ValueError("it must be a path")
    if min(text) < " ":
        raise ValueError(
            "it holds a control character; in TOML, put a path with backslashes in 'single quotes'"
        )
    return Path(os.path.expanduser(text))  # noqa: PTH111 - Path's own raises on an unknown user.


def _choice(value: object, annotation: Any) -> str:
    choices = {normal_key(choice): choice for choice in get_args(annotation)}
    if normal_key(value) not in choices:
        raise ValueError(f"it must be one of {', '.join(choices.values())}")
    return str(choices[normal_key(value)])


def _table(value: object, annotation: Any) -> dict[Any, Any]:
    table = json.loads(value) if isinstance(value, str) else value  # Flags and variables hold JSON.
    if not isinstance(table, Mapping):
        raise ValueError("it must be a table")
    keys, values = get_args(annotation)
    return {_converter.structure(k, keys): _converter.structure(v, values) for k, v in table.items()}


def _several(value: Any, annotation: Any) -> tuple[Any, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    return tuple(_converter.structure(item, get_args(annotation)[0]) for item in items)


def _has_origin(origin: object) -> Callable[[object], bool]:
    return lambda annotation: get_origin(annotation) is origin


# cattrs' own hooks would read 2.5 as 2 and "false" as True.
_converter = cattrs.Converter(detailed_validation=False)
_converter.register_structure_hook(float, _number)
_converter.register_structure_hook(int, _integer)
_converter.register_structure_hook(bool, _boolean)
_converter.register_structure_hook(str, _text)
_converter.register_structure_hook(Path, _path)
_converter.register_structure_hook_func(_has_origin(Literal), _choice)
_converter.register_structure_hook_func(_has_origin(dict), _table)
_converter.register_structure_hook_func(_has_origin(tuple), _several)
