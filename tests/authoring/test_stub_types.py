"""A result has the type that its stub shows, and a parameter's hint takes the value that it names."""

import enum
import ipaddress
import re
import sqlite3
from collections import Counter, deque
from collections.abc import Collection, ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from msgspec import Meta

from coderuntime import Capability, InvalidCall
from coderuntime.core.wire.values import as_data, decode, encode


class Point(NamedTuple):
    x: int
    at: time


@dataclass
class Tagged:
    tags: set[str]


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Stamp(pydantic.BaseModel):
    on: date

    @pydantic.field_serializer("on")
    def as_text(self, on: date) -> str:
        return on.isoformat()


class Code(pydantic.BaseModel):
    number: int

    @pydantic.model_serializer
    def as_text(self) -> str:
        return f"#{self.number}"


def action(hint, returns=Any):
    def give(value):
        return value

    give.__annotations__ = {"value": hint, "return": returns}
    capability = Capability("kit")
    capability.action(give)
    return capability.actions["give"]


def shown(hint):
    return action(Any, hint).signature.partition(" -> ")[2]


def read(annotation):
    """A stub's annotation as a hint. A record is a dict of hints, and a named tuple a list of pairs."""
    annotation = re.sub(r"Point\((\w+): (\w+), (\w+): (\w+)\)", r"[('\1', \2), ('\3', \4)]", annotation)
    return eval(annotation)


def has_type(value, hint):
    origin, parts = get_origin(hint), get_args(hint)
    if type(hint) is dict:
        return value.keys() == hint.keys() and all(has_type(value[key], hint[key]) for key in hint)
    if type(hint) is list:
        return isinstance(value, tuple) and all(has_type(getattr(value, key), each) for key, each in hint)
    if origin is None:
        return type(value) is hint
    if not (isinstance(value, origin) and len(value)):
        return False
    if origin is dict:
        return all(has_type(pair, tuple[parts]) for pair in value.items())
    parts = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
    return all(has_type(*pair) for pair in zip(value, parts, strict=True))


RESULTS = [
    (time, time(9), "time"),
    (timedelta, timedelta(1), "timedelta"),
    (complex, 1j, "complex"),
    (Fraction, Fraction(1, 3), "Fraction"),
    (tuple[int, ...], (1, 2), "tuple[int, ...]"),
    (tuple, (1, 2), "tuple"),
    (tuple[int, str], (1, "a"), "tuple[int, str]"),
    (set[UUID], {UUID(int=1)}, "set[str]"),
    (frozenset[int], frozenset({1}), "frozenset[int]"),
    (Sequence[int], (1,), "Sequence[int]"),
    (Collection[int], {1}, "Collection[int]"),
    (Iterable[int], (1,), "Iterable[int]"),
    (Iterator[Path], iter([Path("a")]), "list[str]"),
    (deque[date], deque([date.min]), "list[date]"),
    (range, range(2), "list[int]"),
    (ItemsView[str, int], {"a": 1}.items(), "list[tuple[str, int]]"),
    (Mapping[Path, Decimal], {Path("a"): Decimal(1)}, "dict[str, Decimal]"),
    (Counter, Counter("a"), "dict"),
    (bytearray, bytearray(1), "bytes"),
    (memoryview, memoryview(b"a"), "bytes"),
    (Point, Point(1, time(9)), "Point(x: int, at: time)"),
    (Tagged, Tagged({"a"}), '{"tags": set[str]}'),
    (Access, Access.READ | Access.WRITE, "int"),
    (ipaddress.IPv6Network, ipaddress.ip_network("::/0"), "str"),
    (Stamp, Stamp(on=date.min), '{"on": str}'),
    (Code, Code(number=1), "str"),
]
FIELDS = [
    (pydantic.HttpUrl, "https://a.test/", "str"),
    (pydantic.PostgresDsn, "postgres://a.test/db", "str"),
    (pydantic.IPvAnyAddress, "::1", "str"),
    (pydantic.ByteSize, "1kb", "int"),
    (pydantic.PastDate, "2000-01-01", "date"),
    (pydantic.AwareDatetime, "2000-01-01T00:00Z", "datetime"),
    (pydantic.Json[list[int]], "[1]", "list[int]"),
    (re.Pattern, "a+", "str"),
    (ZoneInfo, "UTC", "str"),
    (timedelta, 5, "timedelta"),
    (list[Point], [(1, "09:00")], "list[Point(x: int, at: time)]"),
    (Annotated[Decimal, pydantic.PlainSerializer(float)], 1, "float"),
    (Annotated[Decimal, pydantic.PlainSerializer(float, when_used="json")], 1, "Decimal"),
]


@pytest.mark.parametrize(("hint", "value", "annotation"), RESULTS, ids=[each[2] for each in RESULTS])
def test_a_result_has_the_type_that_its_stub_shows(hint, value, annotation):
    assert shown(hint) == annotation
    assert has_type(as_data(value), read(annotation))


@pytest.mark.parametrize(("hint", "given", "annotation"), FIELDS, ids=[each[2] for each in FIELDS])
def test_so_has_a_field_of_a_model(hint, given, annotation):
    model = pydantic.create_model("Model", field=(hint, ...))
    assert shown(model) == f'{{"field": {annotation}}}'
    assert has_type(as_data(model(field=given)), read(shown(model)))


def test_a_fraction_in_a_model_is_whatever_pydantic_makes_of_it():
    model = pydantic.create_model("Model", field=(Fraction, ...))
    assert has_type(as_data(model(field=Fraction(1, 3))), read(shown(model)))


def test_a_stub_promises_no_secret_and_shows_a_row_as_a_dict():
    assert shown(pydantic.SecretStr | None) == "Never | None"
    assert shown(list[sqlite3.Row]) == "list[dict]"


def bound(hint, value):
    """What rules and hooks see, and what the handler gets."""
    made = action(hint)
    args = made.bind([decode(encode(value))], {})
    return args["value"], made.invoke(args, None)


LONG = timedelta(days=500_000, microseconds=1)
ZONED = time(9, tzinfo=ZoneInfo("Asia/Tokyo"))
MOMENT = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("hint", "value", "seen", "handled"),
    [
        (timedelta, timedelta(hours=-1), -3600, timedelta(hours=-1)),
        (timedelta, timedelta(seconds=0.1), 0.1, timedelta(seconds=0.1)),
        (timedelta, 90, 90, timedelta(seconds=90)),
        (timedelta, "PT45M", 2700, timedelta(minutes=45)),
        (timedelta, LONG, LONG, LONG),
        (list[timedelta | None], [timedelta(1)], [86400], [timedelta(1)]),
        (int | timedelta, timedelta(1), timedelta(1), timedelta(1)),
        (int | timedelta, 5, 5, 5),
        (float | timedelta, "PT1S", timedelta(seconds=1), timedelta(seconds=1)),
        (list[int] | list[timedelta], (timedelta(1),), [timedelta(1)], [timedelta(1)]),
        (time, time(9, 30), "09:30:00", time(9, 30)),
        (time, "09:30", "09:30", time(9, 30)),
        (time, ZONED, ZONED, ZONED),
        (time, time(2, fold=1), time(2, fold=1), time(2, fold=1)),
        (str | time, time(9), time(9), time(9)),
        (complex, "1+2j", 1 + 2j, 1 + 2j),
        (complex, 2, 2 + 0j, 2 + 0j),
        (Fraction, "1/3", Fraction(1, 3), Fraction(1, 3)),
        (Fraction, 0.1, Fraction(1, 10), Fraction(1, 10)),
        (float, Fraction(1, 4), 0.25, 0.25),
        (int, Fraction(6, 3), 2, 2),
        (list[int], Point(1, 2), [1, 2], [1, 2]),
        (deque[int], ["1"], [1], deque([1])),
        (ipaddress.IPv4Address, "10.0.0.1", "10.0.0.1", ipaddress.ip_address("10.0.0.1")),
        (pydantic.PastDate, date(2000, 1, 1), "2000-01-01", date(2000, 1, 1)),
    ],
)
def test_an_argument_reaches_the_handler_as_its_hint_says(hint, value, seen, handled):
    assert repr(bound(hint, value)) == repr((seen, handled))


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (float, timedelta(1)),
        (str, time(9)),
        (float, Fraction(1, 3)),
        (float, 1j),
        (Fraction, "1/0"),
        (Fraction, Decimal("1e999999")),
        (Fraction, float("nan")),
        (complex, True),
        (timedelta, 1e300),
        (Annotated[timedelta, Meta(le=60)], timedelta(seconds=61)),
        (Annotated[timedelta, Meta(le=60)], LONG),
        (Annotated[int | timedelta, Meta(le=60)], timedelta(seconds=61)),
        (Annotated[timedelta, pydantic.Field(le=timedelta(minutes=1))], 61),
        (Annotated[time, Meta(pattern="^09")], time(10, fold=1)),
        (Annotated[Fraction, Meta(lt=0.3)], Fraction(3, 10)),
    ],
)
def test_an_argument_that_would_lose_something_or_pass_a_limit_is_refused(hint, value):
    with pytest.raises(InvalidCall, match="argument 'value'"):
        bound(hint, value)


def test_times_and_spans_show_as_such_and_keep_the_released_schema():
    def book(at: time, span: timedelta = timedelta(minutes=1)): ...

    desk = Capability("desk")
    desk.action(book)
    made = desk.actions["book"]
    assert made.stub == "caps.desk.book(at: time, span: timedelta = timedelta(seconds=60.0))"
    assert made.schema["properties"]["span"] == {"type": "number", "description": "seconds", "default": 60}
    assert made.fingerprint == "238c19815b4fabc2"
