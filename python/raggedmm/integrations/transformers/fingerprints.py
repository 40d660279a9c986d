"""Recognises a method of Transformers by its code, whichever family or release it comes from.

A class's name does not say what it computes, and families are copies of one another. A fingerprint ignores
comments, docstrings, annotations, layout and the names of local variables. Any other edit changes it.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from types import FunctionType, MethodType
from typing import Any

_LIBRARIES = ("transformers.", "torch.nn.")
_IGNORED_FIELDS = ("annotation", "returns", "ctx", "kind", "type_comment")


def fingerprint_of(module: Any, name: str = "forward") -> str:
    """That of the method that a call would run. It is empty for a user's subclass or a patch."""
    method = getattr(module, name, None)
    if not isinstance(method, MethodType) or method.__self__ is not module:
        return ""
    return fingerprint(type(module), method.__func__)


def closure_of(function: Any) -> dict[str, Any]:
    cells = function.__closure__ or ()
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}


# Dynamo looks through functools.cache, so this is the one that is marked as constant.
def fingerprint(owner: type, function: Any) -> str:
    return _fingerprint(owner, function)


@functools.cache
def _fingerprint(owner: type, function: Any) -> str:
    # functools.wraps copies neither the globals nor the code, so a wrapper cannot pass for what it wraps.
    home = function.__globals__.get("__name__", "") if isinstance(function, FunctionType) else ""
    if not (home.startswith(_LIBRARIES) and owner.__module__.startswith(("transformers.", home))):
        return ""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (OSError, SyntaxError, ValueError):  # It was installed without its source.
        return ""
    if not isinstance(definition, ast.FunctionDef):
        return ""
    code = function.__code__
    spelling = _spelled([definition.args, definition.body], {*code.co_varnames, *code.co_cellvars}, {})
    return hashlib.sha256(spelling.encode()).hexdigest()[:10]


def _spelled(node: Any, local_names: set[str], numbers: dict[str, int]) -> str:
    """Unlike ast.dump, it is the same in every version of Python."""
    if isinstance(node, list):
        kept = [
            each for each in node if not isinstance(each, ast.Expr) or type(each.value) is not ast.Constant
        ]
        return f"[{','.join(_spelled(each, local_names, numbers) for each in kept)}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    name = node.arg if isinstance(node, ast.arg) else node.id if isinstance(node, ast.Name) else ""
    if name in local_names:
        return f"${numbers.setdefault(name, len(numbers))}"
    fields = [
        f"{field}={_spelled(value, local_names, numbers)}"
        for field, value in sorted(ast.iter_fields(node))
        if field not in _IGNORED_FIELDS and value is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"
