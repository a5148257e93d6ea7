"""What can be learned from a reward's file without running it."""

import ast
import warnings
from pathlib import Path

from millrace_schemas.errors import BadInput


def parse_reward(path: Path) -> ast.Module:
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
    return [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]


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
