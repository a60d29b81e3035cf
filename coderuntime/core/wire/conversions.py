"""What a value becomes if its own type can't cross. Stubs read the same table, so they show what arrives.

Classes are listed by package and name, so that none has to be imported. Nothing falls back on `str()`.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from functools import lru_cache
from io import IOBase
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, NoReturn, TypedDict

import msgspec

from coderuntime.core.wire.bounds import Unsupported, cannot_cross
from coderuntime.core.wire.named import named


class Conversion(NamedTuple):
    convert: Callable[[Any], Any]
    arrives: Any
    """The hint for what arrives, or None where the class's own fields or schema say that."""


class Fields(dict[str, Any]):
    """The attributes of an object. They cross as a dict, but an error's place reads `.name`."""


@dataclasses.dataclass
class Items:
    """What crosses as a list, without being built first: it may be endless."""

    source: Any


class _Range(TypedDict):
    lower: Any
    upper: Any
    bounds: str
    empty: bool


def _range(item: Any) -> Fields:
    bounds = "(["[bool(item.lower_inc)] + ")]"[bool(item.upper_inc)]
    return Fields(lower=item.lower, upper=item.upper, bounds=bounds, empty=item.isempty)


def _row(item: Any) -> dict[str, Any]:
    row = dict(zip(item.keys(), item, strict=True))
    if len(row) < len(item):
        raise cannot_cross("a row with two columns of one name", "Rename one with AS")
    return row


def _zone(item: Any) -> str:
    if item.key is None:
        raise cannot_cross("a time zone without a name", "Pass a name such as 'Europe/Oslo'")
    return str(item.key)


def _refusal(advice: str) -> Conversion:
    def refuse(item: Any) -> NoReturn:
        raise cannot_cross(f"a value of type {type(item).__name__}", advice)

    return Conversion(refuse, NoReturn)


_TEXT = Conversion(str, str)
_ITEMS = Conversion(Items, list)
_PAGES = Conversion(iter, list[dict[str, Any]])
_RANGE = Conversion(_range, _Range)
_ROW = Conversion(_row, dict)
_SECRET = _refusal("It is a secret: leave it out, or reveal it on purpose with get_secret_value()")
_FILE = _refusal("It is an open file: pass what read() gives")
_BY_NAME = {
    "array.array": _ITEMS,
    "asyncpg.Range": _RANGE,
    "asyncpg.Record": _ROW,
    "boto3.Binary": Conversion(bytes, bytes),
    "botocore.EventStream": _PAGES,
    "botocore.PageIterator": _PAGES,
    "bson.Decimal128": Conversion(methodcaller("to_decimal"), Any),
    "bson.ObjectId": _TEXT,
    "builtins.memoryview": Conversion(lambda view: view.tobytes(), bytes),
    "builtins.range": Conversion(Items, list[int]),
    "collections.UserString": _TEXT,
    "enum.Enum": Conversion(attrgetter("value"), None),
    "ipaddress._IPAddressBase": _TEXT,
    "msgspec.Struct": Conversion(lambda item: Fields(msgspec.structs.asdict(item)), None),
    "pathlib.PurePath": _TEXT,
    "psycopg.Range": _RANGE,
    "psycopg._JsonWrapper": Conversion(attrgetter("obj"), Any),
    "psycopg2.Range": _RANGE,
    "pydantic.BaseModel": Conversion(lambda item: _restored(item.model_dump(), item), None),
    "pydantic.NameEmail": _TEXT,
    "pydantic._SecretBase": _SECRET,
    "pydantic._SecretField": _SECRET,
    "pydantic_core.MultiHostUrl": _TEXT,
    "pydantic_core.Url": _TEXT,
    "re.Pattern": Conversion(attrgetter("pattern"), str),
    "sqlalchemy.Row": Conversion(lambda row: named("Row", tuple(row._fields), row), tuple),
    "sqlite3.Row": _ROW,
    "uuid.UUID": _TEXT,
    "zoneinfo.ZoneInfo": Conversion(_zone, str),
}
REGISTERED: dict[type, Conversion] = {}
"""The application's own, which come first. Clear the cache of `conversion_of` after a change."""


def registered(kind: type) -> Conversion | None:
    return next((REGISTERED[base] for base in kind.__mro__ if base in REGISTERED), None)


@lru_cache(256)
def conversion_of(kind: type) -> Conversion | None:
    if found := registered(kind):
        return found
    for base in kind.__mro__:
        if found := _BY_NAME.get(f"{str(base.__module__).partition('.')[0]}.{base.__name__}"):
            return found
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return Conversion(lambda item: Fields({name: getattr(item, name) for name in names}), None)
    if issubclass(kind, Mapping):
        return Conversion(dict, dict)
    if issubclass(kind, IOBase):
        return _FILE
    if hasattr(kind, "__get_pydantic_core_schema__") and "pydantic" in sys.modules:
        return Conversion(_pydantic_field, None)
    return _ITEMS if issubclass(kind, (Iterator, MappingView, Sequence)) else None


def converted(item: Any) -> Any:
    """The plainer value that stands for `item`. Raises Unsupported."""
    if (found := conversion_of(type(item))) is None:  # type: ignore[arg-type]
        raise unknown(item)
    return found.convert(item)


def unknown(item: Any) -> Unsupported:
    advice = "Convert it to plain data, such as text, a number, a date, a list or a dict"
    return cannot_cross(f"a value of type {type(item).__name__}", advice)


def _pydantic_field(item: Any) -> Any:
    """`HttpUrl` and its kin, as pydantic writes them in JSON."""
    try:
        return _adapter(type(item)).dump_python(item, mode="json", warnings="error")  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        raise unknown(item) from None


@lru_cache(256)
def _adapter(kind: type) -> Any:
    return sys.modules["pydantic"].TypeAdapter(kind)


def _restored(dumped: Any, source: Any) -> Any:
    """`model_dump` forgets the names of a tuple's fields, and which dicts were objects."""
    if type(dumped) not in (dict, list, tuple):
        return dumped
    if REGISTERED and registered(type(source)):  # pydantic has taken apart what has its own converter.
        return source
    if getattr(type(source), "__pydantic_root_model__", False):
        return _restored(dumped, source.root)
    if type(dumped) is dict:
        kind, parts = (
            (dict, source) if isinstance(source, dict) else (Fields, getattr(source, "__dict__", {}))
        )
        return kind({key: _restored(each, parts.get(key)) for key, each in dumped.items()})
    if not isinstance(source, type(dumped)) or len(source) != len(dumped):
        return dumped
    items = map(_restored, dumped, source)
    fields = getattr(source, "_fields", None)
    return named(type(source).__name__, fields, items) if fields else type(dumped)(items)
