"""What a JSON schema says about types, and a schema that a program generated, fitted for a grammar."""

import warnings
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# The string formats that llguidance enforces. Any other only annotates.
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_UUIDS = {f"uuid{version}": _UUID % version for version in range(1, 9)}
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator", "$comment"}
_ANNOTATIONS |= {
    "contentEncoding",
    "contentMediaType",
    "contentSchema",
    "readOnly",
    "writeOnly",
    "x-guidance",
}
_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties", "propertyNames"}
_LIST_OF_SCHEMAS = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_TABLE_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def referred(root: Schema, reference: object) -> Any:
    """What a local `$ref` points to, or `None`."""
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        table = {str(i): item for i, item in enumerate(target)} if isinstance(target, list) else target
        target = table.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(table, Mapping) else None
    return target


def types_of_argument(root: Schema, key: str) -> set[str]:
    """The JSON types that an argument may have; none where the schema does not say."""
    found = []
    for schema in _branches(root, [root]):
        properties = schema.get("properties")
        is_listed = isinstance(properties, Mapping) and key in properties
        found.append(schema["properties"][key] if is_listed else schema.get("additionalProperties"))
    types: set[str] = set()
    for schema in _branches(root, found):
        types |= {kind.lower() for kind in _listed(schema.get("type")) if isinstance(kind, str)}
        types |= {type_of(value) for value in _listed(schema.get("enum", []))}
        types |= {type_of(schema["const"])} if "const" in schema else set()
    return types


def _branches(root: Schema, schemas: list[Any]) -> list[Schema]:
    """`schemas`, with all that they refer to or combine."""
    seen: dict[int, Schema] = {}
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen[id(schema)] = schema
            schemas.append(referred(root, schema.get("$ref")))
            schemas += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(key))]
    return list(seen.values())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def fitted(root: Schema) -> dict[str, Any]:
    """Without what only annotates, and with maps and UUIDs in terms that a grammar has."""

    def fit(schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        result = {key: fit_part(key, part) for key, part in schema.items() if key not in _ANNOTATIONS}
        if isinstance(format := result.get("format"), str) and format not in _FORMATS:
            del result["format"]
            result = {"pattern": _UUIDS[format]} | result if format in _UUIDS else result
        if "items" in result and result.pop("uniqueItems", False):
            warnings.warn("uniqueItems is not enforced, so a set may name an item twice.", stacklevel=1)
        if isinstance(names := result.get("propertyNames"), Mapping):
            return _with_names(result, fit_names(names))
        return result

    def fit_part(key: str, part: Any) -> Any:
        if key in _LIST_OF_SCHEMAS and isinstance(part, list | tuple):
            return [fit(item) for item in part]
        if key in _TABLE_OF_SCHEMAS and isinstance(part, Mapping):
            return {name: fit(item) for name, item in part.items()}
        return fit(part) if key in _ONE_SCHEMA else part

    def fit_names(names: Schema) -> dict[str, Any]:
        target = referred(root, names.get("$ref"))
        merged = {**names, **(target if isinstance(target, Mapping) else {})}
        return {key: part for key, part in merged.items() if key not in {*_ANNOTATIONS, "type", "$ref"}}

    return dict(fit(root))


def _with_names(schema: dict[str, Any], names: dict[str, Any]) -> dict[str, Any]:
    """A map whose `propertyNames` become its properties. Any other kind stays, to be refused by name."""
    rest = {key: part for key, part in schema.items() if key != "propertyNames"}
    if not names:
        return rest
    if "properties" in rest or "patternProperties" in rest:
        return schema
    values, closed = rest.get("additionalProperties", {}), rest | {"additionalProperties": False}
    if names.keys() in ({"enum"}, {"const"}):
        return closed | {"properties": dict.fromkeys(names.get("enum") or [names.get("const")], values)}
    if names.get("format") == "uuid":
        return closed | {"patternProperties": {names.get("pattern", _UUID % "[1-8]"): values}}
    if names.keys() == {"pattern"}:
        return closed | {"patternProperties": {names["pattern"]: values}}
    if names.keys() <= {"minLength", "maxLength"}:
        pattern = f"^.{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
        return closed | {"patternProperties": {pattern: values}}
    return schema
