"""What can be learned from a user's Python file without running it."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path

from millrace_schemas.errors import BadInput

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = _Function | ast.Lambda | ast.ClassDef
_BRANCHES = ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.TryStar | ast.Match | ast.For | ast.While


def parse_source(path: Path) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes(), str(path))
            compile(tree, str(path), "exec", dont_inherit=True)  # finds more, such as a stray `return`
    except SyntaxError as error:
        raise BadInput(f"{path.name} line {error.lineno or 1}: not valid Python ({error.msg})") from error
    except ValueError as error:
        raise BadInput(f"{path.name}: not valid Python ({error}); save it as UTF-8") from error
    except OSError as error:
        raise BadInput(f"{path}: cannot be read ({error.strerror})") from error
    return tree


def may_define(tree: ast.Module, name: str) -> bool:
    """False only where the file surely lacks the name."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                if node.name in (name, "__getattr__"):
                    return True
            case ast.alias() if (node.asname or node.name) in (name, "*"):
                return True
            case ast.Name() if node.id in (name, "globals"):
                return True
    return False


def function_names(tree: ast.Module) -> list[str]:
    return [node.name for node in tree.body if isinstance(node, _Function)]


def class_names(tree: ast.Module) -> list[str]:
    return [node.name for node in tree.body if isinstance(node, ast.ClassDef)]


def field_spellings(tree: ast.Module) -> set[str]:
    """Every name by which the file might ask for a column: `Label`, `row["Label"]`, `row.get("Label")`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case (
                ast.arg(arg=name)
                | ast.Subscript(slice=ast.Constant(value=str(name)))
                | ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[ast.Constant(value=str(name)), *_])
            ):
                names.add(name)
    return names


def never_returns_a_value(tree: ast.Module, name: str) -> bool:
    """True only where the function is written out in the file, and each `return` in it gives None."""
    function = _definition(tree, name)
    if not isinstance(function, _Function):
        return False
    values = [node.value for node in _walk(function) if isinstance(node, ast.Return)]
    return all(value is None or (isinstance(value, ast.Constant) and value.value is None) for value in values)


def setup_needs(tree: ast.Module, class_name: str) -> list[str]:
    """The parameters of the class's own `setup` that have no default."""
    owner = _definition(tree, class_name)
    setup = _definition(owner, "setup") if isinstance(owner, ast.ClassDef) else None
    if not isinstance(setup, _Function) or setup.decorator_list:
        return []
    given = setup.args
    positional = [*given.posonlyargs, *given.args]
    named = [each for each, default in zip(given.kwonlyargs, given.kw_defaults, strict=True) if not default]
    return [each.arg for each in positional[1 : len(positional) - len(given.defaults)] + named]


def rollout_needs(tree: ast.Module, name: str) -> list[str]:
    """The keys that `run(client, task)` reads from its task before it takes any branch."""
    function = _definition(tree, name)
    if not isinstance(function, _Function) or function.decorator_list or len(function.args.args) < 2:
        return []
    task = function.args.args[1].arg
    keys = []
    for node in _walk(function):
        match node:
            case ast.Subscript(value=row, slice=ast.Constant(value=str(key))):
                if ast.unparse(row) in (task, f"{task}.fields"):
                    if not isinstance(node.ctx, ast.Load):
                        break
                    keys.append(key)
            case (
                ast.Name(id=target, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id=target), attr="setdefault" | "update")
            ) if target == task:
                break  # from here on, the task may have keys that the row lacks
            case _ if isinstance(node, _BRANCHES):
                break
    return keys


def _definition(scope: ast.Module | ast.ClassDef, name: str) -> ast.stmt | None:
    """The `def` or `class` of that name, unless something else in the scope binds the name too."""
    bindings = [
        node
        for node in _walk(scope)
        if (isinstance(node, _Function | ast.ClassDef) and node.name == name)
        or (isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.alias) and (node.asname or node.name) == name)
    ]
    return bindings[0] if len(bindings) == 1 and isinstance(bindings[0], ast.stmt) else None


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of one scope, in the order of the source."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from _walk(child)
