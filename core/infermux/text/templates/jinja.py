"""The dialect of Jinja that Hugging Face models ship, in a sandbox that keeps it within a `Budget`."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from infermux.contract.errors import ConfigError
from infermux.text.templates.budget import Budget, current
from infermux.text.templates.growth import require_room_for_call, require_room_for_operator

MAX_TEMPLATE_CHARACTERS = 200_000
# They lay out web pages, and their results have no simple bound.
_DROPPED_FILTERS = ("urlize", "wordwrap", "pprint", "striptags")
# They make nothing new, and templates apply them to the whole chat inside loops.
_FREE_FILTERS = {"length", "count", "first", "last", "default", "d", "safe"}
_SELECTING_FILTERS = {"select", "reject", "selectattr", "rejectattr", "items", "reverse"}
_FREE_METHODS = {"get", "items", "keys", "values", "startswith", "endswith"}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _OwnList(list[Any]):
    """A list that the template made, and so may change."""


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Its text would escape the count.


class _Metering(jinja2.visitor.NodeTransformer):
    """Sends through a filter what the sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.For(iter=nodes.Expr() as items):
                node.iter = _filtered(items, "_counted")
            case nodes.Output():
                node.nodes = [_filtered(child, "_written") for child in node.nodes]
            case nodes.Concat():
                return _filtered(_filtered(nodes.List(node.nodes), "join"), "_made")
            case nodes.List():
                return _filtered(_filtered(node, "_own"), "_made")
            case nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "_made")
            case nodes.Compare():
                return _filtered(node, "_made")  # A search of a long text takes time.
        return node


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        del self.globals["lipsum"]
        self.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace}
        self.filters["tojson"] = _to_json
        self.filters = {
            name: function if name in _FREE_FILTERS else _metered(name, function)
            for name, function in self.filters.items()
            if name not in _DROPPED_FILTERS
        }
        # A filter that takes the context is never run while the template compiles.
        self.filters["_own"] = jinja2.pass_context(lambda _, items: _OwnList(items))
        self.filters["_made"] = jinja2.pass_context(lambda _, value: current.get().made(value))
        self.filters["_written"] = jinja2.pass_context(lambda _, value: current.get().written(value))
        self.filters["_counted"] = jinja2.pass_context(lambda _, items: current.get().counted(items))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        budget = current.get()
        return budget.made("".join(budget.gathered(pieces)))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_own_change = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return is_own_change or super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        budget = current.get()
        if operator != "+":
            require_room_for_operator(budget, operator, left, right)
        return budget.made(self.binop_table[operator](left, right))

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = current.get()
        budget.tick()
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        subject, name = getattr(method, "__self__", None), getattr(method, "__name__", "")
        if isinstance(function, jinja2.runtime.Macro) or name in _FREE_METHODS:
            return super().call(context, function, *args, **kwargs)
        if name == "join" and isinstance(subject, str | bytes) and args:
            args = (_joinable(budget, args[0], [subject]), *args[1:])
        given = [*args, *(value for key, value in kwargs.items() if not key.startswith("_"))]
        require_room_for_call(budget, name, subject, given)
        return budget.made(super().call(context, function, *args, **kwargs))


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)

    @jinja2.pass_context
    def run(context: jinja2.runtime.Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget, given = current.get(), [*args, *kwargs.values()]
        passed: dict[str, list[Any]] = {
            "context": [context],
            "eval_context": [context.eval_ctx],
            "environment": [context.environment],
        }
        if name == "join":
            subject = _joinable(budget, subject, given)
        elif name not in _SELECTING_FILTERS:
            subject = list(subject) if isinstance(subject, Iterator) else subject
            require_room_for_call(budget, name, subject, given)
        result = function(*passed.get(wants or "", ()), subject, *args, **kwargs)
        if name in _SELECTING_FILTERS:
            return budget.counted(result) if isinstance(result, Iterator) else budget.made(result)
        return budget.gathered(result) if isinstance(result, Iterator) else budget.made(result)

    return run


def _joinable(budget: Budget, items: Iterable[Any], separators: list[Any]) -> list[Any]:
    gathered = list(budget.gathered(items))
    budget.require(len(gathered) * sum(map(budget.size_of, separators)))
    return gathered


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """As transformers has it. Jinja's own filter escapes for HTML and sorts keys."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None:
        return encoder.encode(value)
    return "".join(current.get().gathered(encoder.iterencode(value)))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(f"{message!s:.1000}")


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> jinja2.Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise ConfigError(
            f"The chat template has {len(source):,} characters, and the limit is {MAX_TEMPLATE_CHARACTERS:,}."
        )
    sandbox = _Sandbox()
    return sandbox.from_string(_Metering().visit(sandbox.parse(source)).set_environment(sandbox))


def render(source: str, variables: Mapping[str, Any]) -> str:
    template = compile_template(source)
    token = current.set(Budget([source, variables], len(variables["messages"])))
    try:
        return template.render(variables)
    finally:
        current.reset(token)
