"""Times, fractions and named tuples on the wire, and what other types become."""

import copy
import io
import ipaddress
import itertools
import pickle
import sqlite3
from collections import deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, time, timedelta, timezone, tzinfo
from fractions import Fraction
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coderuntime.core.wire.values import Malformed, TooLarge, Unsupported, as_data, decode, dump_json, encode

Point = namedtuple("Point", "x count")
ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=-3.5)), ZoneInfo("Europe/Oslo")])


@dataclass(frozen=True)
class Visit:
    when: object


class Holder(pydantic.BaseModel):
    inner: "object | Holder"


@given(st.times(timezones=ZONES) | st.timedeltas() | st.complex_numbers() | st.fractions())
def test_a_value_arrives_as_it_left(value):
    assert repr(decode(encode([value, {value: 1}]), 1 << 20)) == repr([value, {value: 1}])


@pytest.mark.parametrize(
    "value",
    [
        timedelta.min,
        timedelta.max,
        -timedelta.resolution,
        time(2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        complex(float("nan"), float("-inf")),
        complex(-0.0, -0.0),
        Fraction(1 - 10**4299, 10**4299 - 2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_extremes_survive(value):
    assert repr(decode(encode(value), 1 << 20)) == repr(value)


@pytest.mark.parametrize(
    "tagged",
    [
        {"$type": "Fraction", "value": "1/0"},
        {"$type": "Fraction", "value": "1e999999999"},
        {"$type": "Fraction", "value": f"{'7' * 2_000_000}/{'3' * 2_000_000}"},
        {"$type": "Fraction", "value": f"1/{'3' * 4300}"},
        {"$type": "timedelta", "value": f"P{'9' * 100_000}D"},
        {"$type": "time", "value": "25:00"},
        {"$type": "time", "value": "10:00[../../no/such]"},
        {"$type": "complex", "value": [1, 2]},
        {"$type": "tuple", "value": [1], "name": "P", "fields": ["a", "b"]},
        {"$type": "tuple", "value": [1], "name": "P", "fields": [1]},
        {"$type": "tuple", "value": [1], "name": "not a name", "fields": ["a"]},
        {"$type": "tuple", "value": [1] * 2001, "name": "P", "fields": ["a"] * 2001},
    ],
    ids=lambda tagged: tagged["$type"],
)
def test_a_forged_value_is_refused(tagged):
    with pytest.raises(Malformed):
        decode(dump_json(tagged), 64 << 20)


def test_a_value_cannot_make_the_host_build_classes_without_end():
    rows = [{"$type": "tuple", "value": [1], "name": "P", "fields": [f"f{n}"]} for n in range(1000)]
    with pytest.raises(TooLarge, match="memory"):
        decode(dump_json(rows), 1 << 20)
    assert len(decode(dump_json(rows[:1] * 1000), 1 << 20)) == 1000


def test_what_a_named_tuple_holds_counts_towards_the_memory_of_a_value():
    with pytest.raises(TooLarge, match="memory"):
        decode(encode([Point([[]] * 1000, 0)] * 200), 1 << 20)


def test_a_named_tuple_keeps_its_names_and_is_still_a_tuple():
    point = decode(encode(Point(1, 2)))
    x, count = point
    assert (point.x, point.count, point[1], x, count) == (1, 2, 2, 1, 2)
    assert point == (1, 2) == Point(1, 2) and {point: 1}[1, 2] == 1
    assert repr(point._replace(x=5)) == "Point(x=5, count=2)" and point._asdict() == {"x": 1, "count": 2}
    assert pickle.loads(pickle.dumps(point)).x == copy.deepcopy(point).x == 1
    assert list(pd.DataFrame([point]).columns) == ["x", "count"]
    with pytest.raises(AttributeError, match="no field 'y'"):
        _ = point.y


def test_a_field_cannot_pose_as_a_special_method():
    forged = decode(dump_json({"$type": "tuple", "value": [1], "name": "P", "fields": ["__await__"]}))
    assert not hasattr(forged, "__await__")


@pytest.mark.parametrize(
    ("value", "arrives"),
    [
        (range(3), [0, 1, 2]),
        (range(0), []),
        ({"a": 1}.keys(), ["a"]),
        ({"a": 1}.items(), [("a", 1)]),
        (
            deque([1.5, None, "\ud800", float("inf"), {"a": 1}, 2]),
            [1.5, None, "\ud800", float("inf"), {"a": 1}, 2],
        ),
        (map(str, range(2000)), [str(n) for n in range(2000)]),
        (itertools.groupby("aab"), [("a", ["a", "a"]), ("b", ["b"])]),
        (memoryview(b"ab"), b"ab"),
        ({UUID(int=1): Path("a")}, {str(UUID(int=1)): "a"}),
        (ipaddress.ip_interface("10.0.0.1/8"), "10.0.0.1/8"),
        (pydantic.HttpUrl("https://a.test/x"), "https://a.test/x"),
        (pydantic.NameEmail("Ann", "ann@a.test"), "Ann <ann@a.test>"),
        (np.timedelta64(90, "m"), timedelta(minutes=90)),
        (np.timedelta64(1500, "ns"), timedelta(microseconds=1)),
        (np.timedelta64("NaT", "ns"), None),
        (np.complex64(1 + 2j), 1 + 2j),
        (pd.Timedelta(minutes=-1), timedelta(minutes=-1)),
        (pd.Timedelta(np.timedelta64(200_000, "D")), timedelta(days=200_000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_becomes_data(value, arrives):
    assert repr(as_data(value)) == repr(arrives)


def test_a_table_keeps_such_cells():
    cells = [time(9), timedelta(1), 1j, Fraction(1, 3), Point(1, 2)]
    assert repr(decode(encode(pd.DataFrame({"a": cells})))["a"].tolist()) == repr(cells)


def test_rows_of_sqlite_keep_their_columns():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    assert as_data(db.execute("select 1 as id, 'a' as name")) == [{"id": 1, "name": "a"}]
    with pytest.raises(Unsupported, match="Rename one"):
        as_data(db.execute("select 1 as id, 2 as id"))
    db.close()


def test_rows_of_sqlalchemy_keep_their_columns():
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine, query = sqlalchemy.create_engine("sqlite://"), sqlalchemy.text("select 7 as id, count(*)")
    with engine.connect() as db:
        [row] = as_data(db.execute(query))
        assert (row, row.id, row._asdict()) == ((7, 1), 7, {"id": 7, "count(*)": 1})
        assert as_data(db.execute(query).mappings()) == [{"id": 7, "count(*)": 1}]
    engine.dispose()


def test_ranges_of_psycopg_keep_their_bounds():
    ranges = pytest.importorskip("psycopg.types.multirange")
    assert as_data(ranges.Multirange([ranges.Range(1, 5, "(]"), ranges.Range(empty=True)])) == [
        {"lower": 1, "upper": 5, "bounds": "(]", "empty": False},
        {"lower": None, "upper": None, "bounds": "()", "empty": True},
    ]


@pytest.mark.parametrize(
    "endless",
    [itertools.count(), range(10**12), range(10**30), itertools.cycle([{"a": "b" * 500}])],
    ids=type,
)
def test_what_has_no_end_is_refused_at_the_limit(endless):
    with pytest.raises(TooLarge, match="value_bytes"):
        as_data(endless, 1 << 20)


def test_an_iterator_is_used_up_only_on_request():
    items = iter([1, 2])
    with pytest.raises(Unsupported, match="Pass a list"):
        encode({"a": items}, rich=True)
    assert list(items) == [1, 2]


class Seasonal(tzinfo):
    def utcoffset(self, moment):
        return None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"rows": [*[1] * 700, Visit(object())]}, "it['rows'][700].when: a value of type object can't"),
        ({5: (1, Point(0, len))}, "it[5][1].count: a value of type builtin_function_or_method can't"),
        (iter([1, {"a": {object()}}]), "it[1]['a']: a value of type object can't"),
        (Holder(inner=Holder(inner=pydantic.SecretStr("pw"))), "it.inner.inner: a value of type SecretStr"),
        (pd.DataFrame({"a": [1, 2], "b": [1, object()]}), "it.iloc[1, 1]: a value of type object"),
        (pd.Series([[1, object()]]), "it.iloc[0][1]: a value of type object"),
        ([{Visit(1)}], "it[0]: a Visit as a dict's key or in a set can't"),
        ({1: 1, (range(2),): 1}, "it: a range as a dict's key"),
        ({Path("a"): 1, "a": 2}, "it: a dict with two keys that become the same text"),
        ([io.StringIO("a")], "it[0]: a value of type StringIO can't cross the sandbox. It is an open file"),
        ([time(1, tzinfo=Seasonal())], "it[0]: a time in a zone of type Seasonal"),
        ([np.timedelta64(1, "M")], "it[0]: a value of type timedelta64"),
        ([Fraction(1, 10**4299)], "it[0]: a Fraction of over 4,299 digits"),
    ],
    ids=lambda each: each[:20] if type(each) is str else "",
)
def test_a_refusal_names_the_value_and_its_place(value, message):
    with pytest.raises(Unsupported) as caught:
        as_data(value)
    assert caught.value.at("it").startswith(message)
