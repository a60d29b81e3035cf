import json
import re
import subprocess
import sys
from collections import Counter, OrderedDict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from itertools import count, islice
from pathlib import Path
from unittest import mock
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from coderuntime.core.wire import decoding, encoding, frames
from coderuntime.core.wire.values import Malformed, TooLarge, Unsupported, decode, dump_json, encode, to_json

pytestmark = pytest.mark.stress

texts = st.text(st.characters()) | st.sampled_from(["$type", "$sha256", "value", '"$type"'])
keys = texts | st.integers() | st.none() | st.booleans() | st.binary() | st.tuples(st.integers(), texts)
moments = st.datetimes(timezones=st.none() | st.just(UTC)).map(lambda each: each.replace(fold=0))
scalars = keys | st.floats() | st.dates() | moments | st.decimals()
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(anything)
def test_a_value_arrives_as_it_left(value):
    assert repr(decode(encode(value))) == repr(value)


@given(anything)
def test_the_quick_encoding_is_the_careful_one_and_is_strict_json(value):
    quick = encode(value)
    with mock.patch.multiple(encoding, _plain=lambda *_: (b"", 0), _is_small=lambda _: False):
        assert encode(value) == quick == dump_json(to_json(value))
    assert b"\n" not in encode(value)
    json.loads(encode(value), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    "value",
    [
        {1, "a", (2, 3)},
        frozenset({1}),
        [10**5000, -(2**63) - 1, 2**64],
        [1e308, 1e308],
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=-3.5))),
        {"$type": "bytes", "value": "AA=="},
    ],
    ids=lambda value: type(value).__name__,
)
def test_awkward_values_survive(value):
    back = decode(encode(value))
    assert (back, type(back)) == (value, type(value))
    if isinstance(value, datetime):
        assert (back.tzinfo, back.utcoffset()) == (value.tzinfo, value.utcoffset())


def test_a_subclass_arrives_as_its_base():
    sent = [Counter("aa"), OrderedDict(a=1), type("T", (tuple,), {})([1]), type("S", (str,), {})("s")]
    assert repr(decode(encode(sent))) == "[{'a': 2}, {'a': 1}, (1,), 's']"


def test_what_handlers_return_becomes_plain_data():
    @dataclass
    class Order:
        day: date
        total: Decimal

    class Model(pydantic.BaseModel):
        id: UUID

    sent = [
        Order(date(2026, 1, 2), Decimal("1.10")),
        Model(id=UUID(int=1)),
        Enum("E", {"A": "a"}).A,
        Path("a"),
    ]
    plain = [{"day": date(2026, 1, 2), "total": Decimal("1.10")}, {"id": str(UUID(int=1))}, "a", "a"]
    assert decode(encode(sent, rich=True)) == plain
    with pytest.raises(Unsupported, match="Order"):
        encode(sent)


@pytest.mark.parametrize("wrap", [lambda v: [v], lambda v: (v,), lambda v: {"k": v}])
def test_depth_is_counted_alike_on_both_paths(wrap):
    value = 1
    for _ in range(5):
        value = wrap(value)
    assert decode(encode(value, max_depth=5)) == value
    with pytest.raises(TooLarge):
        encode(wrap(value), max_depth=5)


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_small_value_that_unfolds_into_a_huge_one_is_refused(kind):
    doubling = kind()
    for _ in range(80):
        doubling = kind([doubling, doubling])
    with pytest.raises(TooLarge):
        encode(doubling, 1 << 20)


@pytest.mark.parametrize("limit", [4300, 0])
def test_ints_of_any_size_cross_whatever_the_limit_on_digits(limit):
    sent = [
        sign * (10**digits + step) for digits in (4298, 4299, 4300) for step in (-1, 0) for sign in (1, -1)
    ]
    sys.set_int_max_str_digits(limit)
    try:
        encoded = [encode([each]) for each in sent]
    finally:
        sys.set_int_max_str_digits(4300)
    assert [decode(each)[0] for each in encoded] == sent


def test_elements_are_counted_before_decoding_and_text_is_not_counted():
    with pytest.raises(TooLarge):
        decode(b"[" + b"[]," * 300_000 + b"[]]", 1 << 20)
    text = '\\",[{' * 100_000
    assert decode(encode(text), 1 << 20) == text


def test_keys_picked_to_collide_are_refused():
    colliding = [n * (2**61 - 1) for n in range(2000)] + list(range(1, 1000))
    with pytest.raises(TooLarge):
        decode(dump_json({"$type": "set", "value": colliding}))


tags = st.sampled_from([*decoding._FROM_TEXT, "set", "dict", "tuple", "ndarray", "DataFrame", "x"])
trees = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.fixed_dictionaries({"$type": tags | inner, "value": inner}),
    max_leaves=8,
)


@given(st.binary() | trees.map(dump_json))
def test_any_bytes_decode_or_give_a_typed_error(data):
    try:
        value = decode(data)
    except (Malformed, TooLarge):
        return
    assert encode(decode(encode(value))) is not None


@given(st.lists(st.tuples(st.integers(1, 9), st.binary(max_size=30))), st.integers(1, 40))
def test_frames_come_out_whole_however_the_stream_is_cut(sent, step):
    stream, reader = b"".join(frames.pack(*frame) for frame in sent), frames.Reader()
    assert [f for at in range(0, len(stream), step) for f in reader.feed(stream[at : at + step])] == sent


@given(st.binary(min_size=7) | st.binary(min_size=5).map(b"\xde\xc0".__add__))
def test_a_reader_holds_no_more_than_its_limit(data):
    try:
        received = frames.Reader(64).feed(data)
    except frames.BadFrame:
        return
    assert all(len(payload) <= 64 for _, payload in received)
    assert int.from_bytes(data[3:7], "little") <= 64


def test_very_many_small_arrays_are_refused():
    one = encode(pytest.importorskip("numpy").zeros(1))
    assert len(decode(b"[%b]" % b",".join([one] * 2000), 1 << 26)) == 2000
    with pytest.raises(TooLarge, match="arrays"):
        decode(b"[%b]" % b",".join([one] * 30_000), 1 << 26)


@given(anything | st.lists(st.frozensets(keys)), st.integers(1, 3))
def test_a_value_written_in_pieces_has_the_same_bytes(value, batch):
    whole = encode(value)
    with mock.patch.multiple(encoding, _BATCH=batch, _FEW=batch - 1, _SHORT=0, _STEP=3 * 64**batch // 64):
        assert encode(value) == whole


class Coded(str, Enum):  # noqa: UP042
    """Its text and its value differ."""

    def __new__(cls, text, code):
        member = str.__new__(cls, text)
        member._value_ = code
        return member

    OPEN = "open", 1


@pytest.mark.parametrize("rows", [1, 600])
@pytest.mark.parametrize("key", [Coded.OPEN, Path("open"), type("Text", (str,), {})("open")], ids=type)
def test_a_key_that_stands_for_text_is_written_as_that_text(key, rows):
    plain = [{"open": 1}] * rows
    assert encode([*plain, {key: 1}], rich=True) == dump_json([*plain, {"open": 1}])


def read_in_steps(data, window):
    with mock.patch.object(decoding, "_WINDOW", window):
        return decode(data, 0) if len(data) > window else decode(data.ljust(window + 1), 0)


@given(anything, st.integers(1, 9), st.sampled_from([48, 52, 64, 200]), st.booleans())
def test_a_value_read_in_steps_is_the_same_value(row, rows, window, spaced):
    value = [row] * rows
    data = json.dumps(to_json(value), indent=1).encode() if spaced else encode(value)
    assume(not re.search(rb"\d{40}| {48}", data) and len(data) < 5000)
    assert repr(read_in_steps(data.ljust(window // 2), window)) == repr(value)


def outcome(read, data):
    try:
        return repr(read(data))
    except Malformed:
        return "malformed"


PIECES = [*'[[]]{},,,: "\\', '"a"', '"a":', '{"a":', "1,1", "null", "é", "\\ud83d", "\\ude00"]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["[%s]", "[1,1,1,%s]", '["0123456789abcdef%s"]']))
def test_reading_in_steps_takes_exactly_what_json_takes(pieces, frame):
    data = (frame % "".join(pieces)).encode()
    assume(b" " * 8 not in data and b"1" * 8 not in data)
    assert outcome(lambda data: read_in_steps(data, 16), data) == outcome(decode, data)


@pytest.mark.parametrize(
    "item",
    [
        b'{{"$type":"str","value":"YQ=="}:1}',
        b'{"$type":{"$type":"str","value":"dHVwbGU="},"value":[1]}',
        b'{"\\u0024type":"tuple","value":[1]}',
        b'[{"\\u0024type":"tuple","value":[1]},"%b","$type"]' % (b"a" * 300),
        b'{"$type":"tuple","value":[1],"more":{"$type":"none"}}',
        b'{"$type":"bytes","value":"YQ==YQ=="}',
    ],
)
@pytest.mark.parametrize("window", [16, 64])
def test_an_odd_spelling_means_the_same_in_a_large_value_as_in_a_small_one(item, window):
    data = b"[%b,%b]" % (item, b",".join([b"0"] * 40))
    assert outcome(lambda data: read_in_steps(data, window), data) == outcome(decode, data)


SETS = [set(range(300, 300 + n)) for n in (0, 5, 19, 77, 307)]


@pytest.mark.parametrize("item", [[], [0.5], [["ab"]], {}, {"ab": "éé"}, "😀a", 2**70, (), *SETS])
def test_a_value_goes_unweighed_only_if_it_weighs_no_more_than_was_assumed(item):
    data, weighed = encode([item] * 200), decoding._Decoding(1 << 30)
    weighed._weigh([decode(data)])
    assert weighed._memory <= decoding._worst_memory(data)


def test_a_large_value_as_a_tree_keeps_its_tags():
    assert to_json([(n,) for n in range(50_000)]) == [{"$type": "tuple", "value": [n]} for n in range(50_000)]


ORDINARY = {
    "numbers": lambda: [n / 7 for n in range(1_000_000)],
    "rows": lambda: [{f"field{k}": f"v{n}" if k % 2 else n for k in range(10)} for n in range(100_000)],
    "text": lambda: 'a "line" of café\n' * 2_900_000,
    "bytes": lambda: bytes(range(256)) * 180_000,
    "keyed": lambda: {(n, "a"): {n} for n in range(20_000)} | {"k" * 100_000: "\ud800" * 100_000},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_large_data_crosses_at_the_default_limit(name):
    value = ORDINARY[name]()
    same = decode(encode(value, 64 << 20), 64 << 20) == value
    assert same


@pytest.mark.parametrize(
    "item", [b"[]", b"{}", b"[[[[[[[[0]]]]]]]]", b'{"a":1}', b"0.5", b'"ab"', b'{"$type":"set","value":[]}']
)
def test_a_value_that_is_small_only_as_text_is_refused_for_the_memory_it_would_take(item):
    data = b"[%b]" % b",".join([item] * (((4 << 20) - 2) // (len(item) + 1)))
    with pytest.raises(TooLarge, match=r"value_bytes.*smaller parts"):
        decode(data, 4 << 20)


def test_one_wide_character_counts_for_the_whole_string():
    assert len(decode(encode("a" * 4_000_000), 4 << 20)) == 4_000_000
    with pytest.raises(TooLarge, match="memory"):
        decode(encode("a" * 4_000_000 + "😀"), 4 << 20)


def test_what_a_log_holds_decodes_whatever_it_would_cost_a_worker_to_send():
    for value in ([[]] * 200_000, 1 << 17_000_000, {10**2000, 10**2000 + 2**61 - 1}):
        with pytest.raises(TooLarge):
            decode(encode(value), 1 << 20 if type(value) is list else 64 << 20)
        same = decode(encode(value)) == value
        assert same


def test_a_huge_int_is_never_compared_with_a_decimal_of_the_same_hash():
    huge = {"$type": "int", "value": hex(((2**61 - 1) << 8_000_000) + 5)}
    with pytest.raises(TooLarge, match="collide"):
        decode(dump_json({"$type": "set", "value": [to_json(Decimal(5)), huge]}), 64 << 20)


def test_keys_that_differ_in_hash_but_probe_the_same_slots_are_refused():
    size, slot, chain = 1 << 17, 0, []
    for _ in range(size // 2):  # The slots that CPython tries in turn, once it has used up a hash's bits.
        chain.append(slot)
        slot = (5 * slot + 1) % size
    taken, start = set(chain), set(chain[: len(chain) // 2])

    def joins_the_chain(key):
        slot, bits = key % size, key
        while bits and slot in taken:
            bits >>= 5
            slot = (5 * slot + bits + 1) % size
        return slot in start

    late = [*islice(filter(joins_the_chain, count(size)), 15_000)]
    with pytest.raises(TooLarge, match="collide"):
        decode(dump_json({"$type": "dict", "value": [[key, 0] for key in chain + late]}), 64 << 20)


def test_keys_that_collide_by_chance_cross():
    value = {(x, y, z) for x in range(-3, 3) for y in range(-3, 3) for z in range(-3, 3)}
    assert decode(encode(value), 1 << 20) == value


@pytest.mark.parametrize(
    "wrap", [lambda v: [v, b""], lambda v: (v,), lambda v: {"k": v, "b": b""}, lambda v: {1: v}]
)
def test_the_greatest_depth_that_limits_allow_crosses(wrap):
    value = 1
    for _ in range(200):
        value = wrap(value)
    assert decode(encode(value), 1 << 20) == value


WITHOUT_PANDAS = """
import pickle, sys
from coderuntime import Capability, Policy, Runtime
from coderuntime.core.wire.values import decode

decode(b'{"$type":"Series","value":{}}', 1 << 20)
echo = Capability("echo")
echo.action(lambda table: table, name="back")
with Runtime([echo], policy=Policy(["*"]), imports=["pandas"], audit=sys.argv[1]) as runtime:
    result = runtime.run("import pandas as pd\\ncaps.echo.back(pd.DataFrame({'n': [1, 2]})) * 2")
    table = pickle.loads(pickle.dumps(result.value))
    assert "DataFrame" in repr(result) and runtime.run("int(t.n.sum())", inputs={"t": table}).value == 6
    assert not {"numpy", "pandas"} & set(sys.modules)
    assert table["n"].tolist() == [2, 4] and table.shape == (2, 1) and len(table) == 2
    again = runtime.run("t", inputs={"t": table}).value
    assert type(table.built) is type(again) is sys.modules["pandas"].DataFrame
"""


def test_a_table_loads_its_library_only_when_the_application_uses_it(tmp_path):
    pytest.importorskip("pandas")
    subprocess.run([sys.executable, "-c", WITHOUT_PANDAS, tmp_path], check=True)
