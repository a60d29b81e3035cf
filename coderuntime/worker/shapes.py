"""A value's type and size in a few words, for when the value itself is not shown."""

import ast
from itertools import islice
from typing import Any

from coderuntime.core.wire.frames import ASSIGNED

_TABLES = ("numpy", "pandas", "polars", "pyarrow")
_NAMES = 12
_SIZELESS = (bool, float, int)


def assigned(last: ast.stmt, variables: dict[str, Any]) -> str:
    """Never a value: a snippet may fetch what the model has no need to read."""
    if type(last) is ast.Assign:  # A `match` would add a twentieth to a short run.
        first, *others = last.targets
        if type(first) is ast.Name and not others and (kind := type(variables.get(first.id))) in _SIZELESS:
            return f"{ASSIGNED}{first.id}: {kind.__name__}"
        names = [name for target in last.targets for name in _variables(target)]
    elif isinstance(last, (ast.AugAssign, ast.AnnAssign)) and last.value is not None:
        names = _variables(last.target)
    else:
        return ""
    shapes = [f"{name}: {shape(variables[name])}" for name in names[:_NAMES] if name in variables]
    return f"{ASSIGNED}{'; '.join(shapes)}".encode(errors="backslashreplace").decode() if shapes else ""


def shape(value: Any) -> str:
    name = "None" if value is None else type(value).__name__
    try:
        return name + _size(value)
    except Exception:  # A class of the snippet's own may do anything.
        return name


def _size(value: Any) -> str:
    if isinstance(value, (str, bytes)):
        return f" of length {len(value):,}"
    if isinstance(value, dict):
        return _of(len(value), "key") + (f" {_names(value)}" if 0 < len(value) <= _NAMES else "")
    if isinstance(value, (list, tuple, set, frozenset)):
        if not value:
            return " of 0 items"
        first = next(iter(value))
        keys = f" with keys {_names(first)}" if isinstance(first, dict) else ""
        name = type(first).__name__
        return f"{_of(len(value), 'item')}, the first a{'n' * (name[:1].lower() in 'aeio')} {name}{keys}"
    if type(value).__module__.partition(".")[0] in _TABLES and hasattr(type(value), "shape") and value.shape:
        columns = getattr(value, "column_names", None) if hasattr(type(value), "column_names") else None
        if hasattr(type(value), "columns"):
            return f" of shape {value.shape}, columns {_names(columns or value.columns)}"
        return f" of shape {value.shape}, dtype {value.dtype}"
    return ""


def _of(count: int, noun: str) -> str:
    return f" of {count:,} {noun}{'s' * (count != 1)}"


def _names(keys: Any) -> str:
    return str([*islice(keys, _NAMES), *["..."] * (len(keys) > _NAMES)])[:300]


def _variables(target: ast.expr) -> list[str]:
    match target:
        case ast.Name(name):
            return [name]
        case ast.Tuple(parts) | ast.List(parts):
            return [name for part in parts for name in _variables(part)]
        case ast.Starred(inner) | ast.Subscript(inner) | ast.Attribute(inner):
            return _variables(inner)
    return []
