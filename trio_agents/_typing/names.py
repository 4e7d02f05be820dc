"""Evaluates annotations, with the names that only a type checker sees.

Such a name is bound under `if TYPE_CHECKING:` or in an enclosing function, so it is looked up in
the module's source.
"""

import ast
import functools
import importlib
import importlib.util
import linecache
import sys
import traceback
import types
import typing
from collections.abc import Iterator
from typing import Any

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Unresolved(type):
    """Each of its classes stands for a name that was not found, and takes what a type takes."""

    arguments: tuple[Any, ...]

    @staticmethod
    def named(name: str, arguments: tuple[Any, ...] = ()) -> "Unresolved":
        return Unresolved(ascii(name)[1:-1], (), {"arguments": arguments})

    def __getitem__(cls, arguments: Any) -> "Unresolved":
        return cls.named(cls.__name__, arguments if type(arguments) is tuple else (arguments,))

    def __getattr__(cls, name: str) -> "Unresolved":
        if name.startswith("_"):
            raise AttributeError(name)
        return cls.named(name)


def evaluate(
    annotation: Any, module: dict[str, Any], local: dict[str, Any], line: int, *, lenient: bool
) -> Any:
    """`module` has the globals, and `line` is where the annotation's owner is defined."""
    holder, local = types.SimpleNamespace(__annotations__={"it": annotation}), dict(local)
    while True:
        try:
            return typing.get_type_hints(holder, module, local, include_extras=True)["it"]
        except NameError as error:
            if not (name := error.name) or name in local:
                raise
            local[name] = Unresolved.named(name)  # An alias may refer to itself.
            try:
                local[name] = _find(name, module, local, line, lenient)
            except LookupError:
                if not lenient:
                    raise error from None


def value_of(alias: Any) -> Any:
    """What a `type` statement stands for. Python evaluates it only now."""
    local = {variable.__name__: variable for variable in alias.__type_params__}
    try:
        value = alias.__value__
    except NameError as error:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        try:
            return _find(alias.__name__, frame.f_globals, local, line, lenient=True)
        except (LookupError, TypeError):
            return Unresolved.named(alias.__name__)
    if not (isinstance(value, str) or _has_quoted_part(value)):
        return value
    # An alias made with `TypeAliasType(...)`, as pydantic's `JsonValue` is, quotes its own name.
    module = getattr(sys.modules.get(alias.__module__), "__dict__", {})
    return evaluate(value, module, local | {alias.__name__: alias}, 0, lenient=True)


def _has_quoted_part(annotation: Any) -> bool:
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return False
    return any(
        isinstance(part, str | typing.ForwardRef) or _has_quoted_part(part)
        for part in (parts[:1] if origin is typing.Annotated else parts)
    )


def _find(
    name: str, module: dict[str, Any], local: dict[str, Any], line: int, lenient: bool
) -> Any:
    source = "".join(linecache.getlines(module.get("__file__") or "", module))
    for node in reversed([*_statements(_parse(source), line)]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if name == (alias.asname or alias.name.partition(".")[0]):
                    return _imported(node, alias, module.get("__package__"), lenient)
        elif (value := _assigned(node, name)) is not None:
            return evaluate(ast.unparse(value), module, local, line, lenient=lenient)
    raise LookupError(name)


@functools.lru_cache(maxsize=8)
def _parse(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # The file has changed since it was imported.
        return ast.Pass()


def _statements(parent: ast.AST, line: int) -> Iterator[ast.stmt]:
    """Those of the module, and of each function and class around `line`."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt):
            yield node
            if not isinstance(node, _SCOPES) or node.lineno < line <= (node.end_lineno or 0):
                yield from _statements(node, line)


def _assigned(node: Any, name: str) -> ast.expr | None:
    """What an alias of this name stands for. One with a call in it is never run."""
    targets = [
        *getattr(node, "targets", ()),
        *[getattr(node, it, None) for it in ("target", "name")],
    ]
    value: ast.expr | None = getattr(node, "value", None)
    if value is None or name not in [getattr(target, "id", None) for target in targets]:
        return None
    return None if any(isinstance(part, ast.Call) for part in ast.walk(value)) else value


def _imported(
    node: ast.Import | ast.ImportFrom, alias: ast.alias, package: str | None, lenient: bool
) -> Any:
    load = sys.modules.__getitem__ if lenient else importlib.import_module
    try:
        if isinstance(node, ast.Import):
            whole = load(alias.name)
            return whole if alias.asname else load(alias.name.partition(".")[0])
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        return getattr(load(source), alias.name, None) or load(f"{source}.{alias.name}")
    except ImportError as error:
        raise LookupError(alias.name) from error
