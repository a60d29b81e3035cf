"""numpy and pandas values as plain parts, and back, with their dtypes and indexes. No pickle.

The parts may come from a worker, so each dtype is matched against a short list, and nothing is built that
is much larger than the bytes that described it.
"""

import math
import re
import sys
from datetime import UTC, timedelta, timezone
from functools import cached_property
from importlib import import_module
from typing import Any

from coderuntime.core.wire.bounds import Malformed, TooLarge, Unsupported, cannot_cross, spread

# Kinds that are just their bytes: no objects, fields, or padded long doubles.
_RAW = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,8}|[mM]8(\[\d{0,6}[A-Za-z]{1,2}\])?)")
_MASKED = re.compile(r"boolean|U?Int(8|16|32|64)|Float(32|64)")
_ZONE = re.compile(r"[\w+-]+(/[\w+-]+)*")
_FIXED_STEP = re.compile(r"-?\d*(D|h|min|[mun]?s)")
_FINER = ("ns", "ps", "fs", "as")
_MOST_CALENDAR_STEPS = 5000
_MOST_BYTES = 1 << 30
_MOST_WITHOUT_DATA = 1 << 20
"""Rows or elements that a value may claim while holding none: whoever loops over it pays for each."""


class UnbuiltTable:
    """An array, series or frame whose library this process had not imported when it arrived.

    A tag in a value must not make the host load pandas. The application's first use of the table does.
    """

    def __init__(self, tag: str, parts: Any) -> None:
        self._encoded = tag, parts

    @cached_property
    def built(self) -> Any:
        from coderuntime.core.wire.values import from_json, to_json

        return from_json(to_json(self), importing=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # pickle, copy and the like look for these.
            raise AttributeError(name)
        return getattr(self.built, name)

    def __getitem__(self, key: Any) -> Any:
        return self.built[key]

    def __iter__(self) -> Any:
        return iter(self.built)

    def __len__(self) -> int:
        return len(self.built)

    def __repr__(self) -> str:
        return f"<{self._encoded[0]}, not built yet: use .built, or import its library before the run>"


def take_apart(item: Any) -> tuple[str | None, Any]:
    """The tag and parts of an array, frame or series; or None, and the plain value of a scalar."""
    if type(item) is UnbuiltTable:
        return item._encoded
    np, pd = sys.modules["numpy"], sys.modules.get("pandas")
    if isinstance(item, np.ndarray) and not hasattr(item, "mask"):
        return "ndarray", _array_parts(np.asarray(item))
    if isinstance(item, np.datetime64):
        return None, (item if np.datetime_data(item.dtype)[0] in "YMWD" else item.astype("M8[us]")).item()
    if isinstance(item, np.timedelta64):
        span = (item.astype("m8[us]") if np.datetime_data(item.dtype)[0] in _FINER else item).item()
        if type(span) is not int:  # Months, years and what a timedelta can't hold come as a bare count.
            return None, span
    elif isinstance(item, np.generic) and item.dtype.kind in "biufcSU":
        return None, {"f": float, "c": complex}.get(item.dtype.kind, np.generic.item)(item)
    if pd is not None:
        if item is pd.NA or item is pd.NaT:
            return None, None
        if isinstance(item, pd.Series):
            return "Series", {
                "name": item.name,
                "index": _index_parts(item.index),
                "data": _column_parts(item),
            }
        if isinstance(item, pd.DataFrame):
            data = [_column_parts(column) for _, column in item.items()]
            axes = {"index": _index_parts(item.index), "columns": _index_parts(item.columns)}
            return "DataFrame", {**axes, "data": data}
        if isinstance(item, pd.Index):
            return None, item.tolist()
        if isinstance(item, pd.api.extensions.ExtensionArray):
            return None, list(item)
    raise _unsupported(f"a value of type {type(item).__name__}")


def steps_to(table: Any, steps: str) -> str:
    """The steps to a cell of the table, given those to its place among the parts."""
    found = re.match(r"(?:\['data'\](?:\[(\d+)\])?)?\['items'\]\[(\d+)\]", steps)
    if found is None:
        return ""
    column, row = found.groups()
    cell = f".iloc[{row}, {column}]" if column else f".{'iloc' if hasattr(table, 'iloc') else 'flat'}[{row}]"
    return cell + steps[found.end() :]


def count_arrays(parts: Any) -> int:
    """How many arrays and indexes the parts describe."""
    if type(parts) is dict:
        return (not parts.keys().isdisjoint(("dtype", "kind", "range"))) + sum(
            count_arrays(each) for key, each in parts.items() if key != "items"
        )
    return sum(map(count_arrays, parts)) if type(parts) is list else 0


def put_together(name: str, parts: Any, importing: bool) -> Any:
    """The value that `take_apart` described. Any error means that the parts are malformed."""
    needed = "numpy" if name == "ndarray" and parts.keys().isdisjoint(("NA", "NaT")) else "pandas"
    if needed not in sys.modules and not importing:
        return UnbuiltTable(name, parts)
    try:
        module = import_module(needed)
    except ImportError:
        raise Malformed(
            f"a {name} needs {needed} on both sides: install it, and pass imports=[{needed!r}] to Runtime"
        ) from None
    if name == "ndarray":
        return _array(parts)
    if name == "Series":
        data = _column(parts["data"])
        index = _index(parts["index"], len(data))
        return module.Series(data, index=index, name=parts["name"], dtype=data.dtype, copy=False)
    columns = [_column(each) for each in parts["data"]]
    index = _index(parts["index"], len(columns[0]) if columns else None)
    # With its dtype stated, a column of objects is not taken for text or dates.
    series = [module.Series(each, dtype=each.dtype, copy=False) for each in columns]
    if any(len(each) != len(index) for each in series):
        raise ValueError("columns differ in length")
    frame = module.DataFrame(dict(enumerate(series)), index=module.RangeIndex(len(index)))
    frame.index, frame.columns = index, _index(parts["columns"], len(columns))
    return frame


def _array_parts(array: Any) -> dict[str, Any]:
    if array.nbytes > _MOST_BYTES:  # A broadcast view can claim terabytes.
        raise TooLarge(f"an array of {array.nbytes:,} bytes is too large to cross. Pass it in smaller parts")
    if array.dtype.kind in "OT":
        items = array.ravel().tolist()
        # Alone, either would cross as None.
        gaps = {name: at for name in ("NA", "NaT") if (at := _positions(items, name))}
        return {"dtype": "object", "shape": list(array.shape), "items": items, **gaps}
    if not _RAW.fullmatch(array.dtype.str):
        raise _unsupported(f"an array of dtype {array.dtype}")
    return {"dtype": array.dtype.str, "shape": list(array.shape), "bytes": array.tobytes()}


def _positions(items: list[Any], name: str) -> list[int]:
    gap = getattr(sys.modules.get("pandas"), name, None)
    return [] if gap is None else [at for at, item in enumerate(items) if item is gap]


def _array(parts: dict[str, Any]) -> Any:
    np, shape = import_module("numpy"), parts["shape"]
    if len(shape) > 64 or not all(type(size) is int and 0 <= size < 1 << 40 for size in shape):
        raise ValueError("bad shape")
    if 0 in shape and math.prod(filter(None, shape)) > _MOST_WITHOUT_DATA:
        raise ValueError("bad shape")
    if parts["dtype"] == "object":
        array = np.fromiter(parts["items"], object, len(parts["items"]))
        for name in ("NA", "NaT"):
            for at in parts.get(name, ()):
                array[int(at)] = getattr(import_module("pandas"), name)
        return array.reshape(shape)
    if not _RAW.fullmatch(parts["dtype"]) or type(parts["bytes"]) is not bytes:
        raise ValueError("bad dtype")
    dtype, data = np.dtype(parts["dtype"]), parts["bytes"]
    if dtype.kind == "U" and np.frombuffer(data, f"{dtype.str[0]}u4").max(initial=0) > sys.maxunicode:
        raise ValueError("not text")
    if dtype.kind in "mM" and np.datetime_data(dtype)[1] < 1:  # numpy would divide by it.
        raise ValueError("bad unit")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _column_parts(column: Any) -> dict[str, Any]:
    """The values of a series or flat index."""
    np, pd = sys.modules["numpy"], sys.modules["pandas"]
    dtype, values = column.dtype, column.array
    if isinstance(dtype, np.dtype):
        return {"kind": "array", **_array_parts(column.to_numpy())}
    if isinstance(dtype, pd.StringDtype):
        items = values.to_numpy(object, na_value=None).tolist()
        return {"kind": "string" if dtype.na_value is pd.NA else "str", "items": items}
    if isinstance(dtype, pd.CategoricalDtype):
        return {
            "kind": "category",
            "codes": _array_parts(values.codes),
            "categories": _index_parts(dtype.categories),
            "ordered": bool(dtype.ordered),
        }
    if isinstance(dtype, pd.DatetimeTZDtype):
        utc = _array_parts(values.tz_convert(None).to_numpy())
        return {"kind": "zoned", "zone": _zone_parts(dtype.tz), "utc": utc}
    if isinstance(dtype, pd.PeriodDtype):
        return {"kind": "period", "unit": dtype.name[7:-1], "ordinals": _array_parts(values.asi8)}
    if isinstance(dtype, pd.IntervalDtype):
        ends = {"left": _column_parts(values.left), "right": _column_parts(values.right)}
        return {"kind": "interval", "closed": dtype.closed, **ends}
    if _MASKED.fullmatch(dtype.name):
        filled = values.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return {"kind": "masked", "values": _array_parts(filled), "mask": _array_parts(values.isna())}
    raise _unsupported(f"a column of dtype {dtype}")


def _column(parts: dict[str, Any]) -> Any:
    pd = import_module("pandas")
    match parts["kind"]:
        case "array":
            return _vector(parts)
        case "str" | "string" as kind:
            if not set(map(type, parts["items"])) <= {str, type(None)}:
                raise ValueError("not text")
            # Before pandas 3 there is no "str" dtype, and text is held as objects.
            dtype = object if kind == "str" and int(pd.__version__.split(".")[0]) < 3 else kind
            return pd.array(list(parts["items"]), dtype=dtype)
        case "category":
            categories = _index(parts["categories"], None)
            return pd.Categorical.from_codes(_vector(parts["codes"], "i"), categories, bool(parts["ordered"]))
        case "zoned":
            return pd.array(_vector(parts["utc"], "M")).tz_localize(UTC).tz_convert(_zone(parts["zone"]))
        case "period":
            dtype = pd.PeriodDtype(_short(parts["unit"]))
            return pd.arrays.PeriodArray(_vector(parts["ordinals"], "i").astype("i8"), dtype=dtype)
        case "interval":
            ends = _column(parts["left"]), _column(parts["right"])
            return pd.arrays.IntervalArray.from_arrays(*ends, closed=parts["closed"])
        case "masked":
            values = _vector(parts["values"], "biuf")
            build = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray}.get(values.dtype.kind)
            return (build or pd.arrays.IntegerArray)(values, _vector(parts["mask"], "b"))
    raise ValueError("unknown kind of column")


def _vector(parts: dict[str, Any], kinds: str = "biufcmMOSU") -> Any:
    array = _array(parts)
    if array.ndim != 1 or array.dtype.kind not in kinds:
        raise ValueError("not a column")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _index_parts(index: Any) -> dict[str, Any]:
    pd = sys.modules["pandas"]
    if isinstance(index, pd.RangeIndex):
        return {"name": index.name, "range": [index.start, index.stop, index.step]}
    if isinstance(index, pd.MultiIndex):
        levels = [_index_parts(level) for level in index.levels]
        return {"names": list(index.names), "levels": levels, "codes": [*map(_array_parts, index.codes)]}
    parts = {"name": index.name, "values": _column_parts(index)}
    if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) and index.freq is not None:
        parts["step"] = index.freqstr
    return parts


def _index(parts: dict[str, Any], length: int | None) -> Any:
    pd = import_module("pandas")
    if "range" in parts:
        index = pd.RangeIndex(*map(int, parts["range"][:3]), name=parts["name"])
        if length is None and len(index) > _MOST_WITHOUT_DATA:
            raise ValueError("too many empty rows")
    elif "levels" in parts:
        codes = [_vector(each, "i") for each in parts["codes"]]
        # A range takes a few bytes to claim, so together they get the allowance of one.
        levels = [_index(level, None) for level in parts["levels"] if "levels" not in level]
        if sum(len(level) for level in levels if isinstance(level, pd.RangeIndex)) > _MOST_WITHOUT_DATA:
            raise ValueError("too many empty rows")
        index = pd.MultiIndex(levels, codes, names=parts["names"])
    else:
        values = _column(parts["values"])
        if length is None and values.dtype == object:  # pandas hashes categories and levels, all in one step.
            list(spread(values.tolist()))
        index = pd.Index(values, dtype=values.dtype, name=parts["name"], tupleize_cols=False)
        if "step" in parts:
            index = _with_step(index, _short(parts["step"]))
    if length is not None and len(index) != length:
        raise ValueError("the index and the data differ in length")
    return index


def _with_step(index: Any, step: str) -> Any:
    """Keep the frequency if the values bear it out. A custom calendar can't be rebuilt from its name."""
    if len(index) > _MOST_CALENDAR_STEPS and not _FIXED_STEP.fullmatch(step):
        return index  # pandas checks those one date at a time.
    try:
        return type(index)(index, freq=step)
    except ValueError:
        return index


def _zone_parts(zone: Any) -> str | float:
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if isinstance(name, str):
        return name
    if (offset := zone.utcoffset(None)) is None:
        raise _unsupported(f"a column in a time zone of type {type(zone).__name__}")
    return float(offset.total_seconds())


def _zone(parts: str | float) -> Any:
    """Never a string for pandas to read: it takes "dateutil/<path>" as a file to open."""
    if not isinstance(parts, str):
        return timezone(timedelta(seconds=parts)) if parts else UTC
    if not _ZONE.fullmatch(parts):
        raise ValueError("bad time zone")
    return import_module("zoneinfo").ZoneInfo(parts)


def _short(text: str) -> str:
    if not re.fullmatch(r"-?\d{0,6}[A-Za-z][\w-]{0,20}|<[ -~]{0,200}>", text):
        raise ValueError("bad frequency")
    return text


def _unsupported(what: str) -> Unsupported:
    return cannot_cross(what, "Convert it first, with astype(), tolist() or str()")
