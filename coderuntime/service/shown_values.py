"""A snippet's last value in a form to show: as Python writes it, and a DataFrame or Series as a table."""

import sys
from typing import Any

from coderuntime import pictures
from coderuntime.core.wire import values
from coderuntime.text import visible
from coderuntime.worker.output import show

_TEXT_CHARS, _CELL_CHARS, _ROWS, _COLUMNS = 20_000, 200, 100, 50


def shown_value(tagged: Any, value_repr: str = "") -> dict[str, Any]:
    """`tagged` is the `value` of a result as JSON. A table in it makes this process load pandas."""
    if tagged is None:
        return {"text": visible(value_repr) or None, "table": None}
    try:
        value = values.from_json(tagged, importing=True)
    except (values.Malformed, values.TooLarge, ImportError) as error:
        return {"text": f"<The server can't show this value: {error}>", "table": None}
    text = show(pictures.labelled(value), len(values.dump_json(tagged)), _TEXT_CHARS)
    pandas = sys.modules.get("pandas")
    is_table = pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))
    return {"text": visible(text), "table": _table(value) if is_table else None}


def _table(value: Any) -> dict[str, Any]:
    whole = value.to_frame("" if value.name is None else value.name) if value.ndim == 1 else value
    part = whole.iloc[:_ROWS, :_COLUMNS]
    levels = range(min(part.index.nlevels, _COLUMNS))
    columns = [part.index.get_level_values(each) for each in levels] + [each for _, each in part.items()]
    names = ["" if name is None else name for name in part.index.names[:_COLUMNS]]
    names += [" / ".join(map(str, name)) if isinstance(name, tuple) else name for name in part.columns]
    return {
        "columns": [_cell(name) for name in names],
        "index_columns": len(levels),
        "rows": [list(row) for row in zip(*map(_cells, columns), strict=True)],
        "total_rows": whole.shape[0],
        "total_columns": whole.shape[1],
    }


def _cells(column: Any) -> list[str]:
    """As pandas prints them: dates without a needless time, and floats without their rounding noise."""
    if column.dtype.kind in "mM":
        return [each if isinstance(each, str) else "NaT" for each in column.astype(str)]
    digits = 15 if getattr(column.dtype, "itemsize", 8) > 4 else 7
    return [
        _cell("NaN" if each != each else float(f"{each:.{digits}g}"))
        if isinstance(each, float)
        else _cell(each)
        for each in column.tolist()
    ]


def _cell(value: Any) -> str:
    try:
        text = str(value)
    except ValueError:  # An integer with too many digits.
        text = f"<{type(value).__name__} too long to show>"
    return visible(text if len(text) <= _CELL_CHARS else text[:_CELL_CHARS] + "…")
