"""Arrays, series and frames keep their dtypes and indexes, and forged parts give a typed error."""

import datetime as dt
import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coderuntime.core.wire import values

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.stress

DAYS = pd.date_range("2021-03-27", periods=3)
COLUMNS = {
    "int": np.array([1, -2, 3], "i2"),
    "uint": np.array([1, 2, 2**64 - 1], "u8"),
    "float": [0.1, np.nan, -np.inf],
    "bool": [True, False, True],
    "complex": [1j, 2, 3],
    "text": ["é", None, ""],
    "string": pd.array(["a", None, "c"], "string"),
    "objects": pd.Series([(1, 2), Decimal("1.5"), dt.date(2020, 1, 1)], dtype=object).to_numpy(),
    "text as objects": pd.Index(["a", "b", "c"], dtype=object),
    "gaps": pd.Index([pd.NA, pd.NaT, None], dtype=object),
    "Int": pd.array([1, None, 2**62], "Int64"),
    "Float": pd.array([1.5, None, 2], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "days": DAYS,
    "nanoseconds": pd.to_datetime([1, None, 3], unit="ns"),
    "zoned": pd.date_range("2021-03-27", periods=3, tz="Europe/Oslo"),
    "utc": DAYS.tz_localize("UTC"),
    "offset": DAYS.tz_localize(dt.timezone(dt.timedelta(hours=5.5))),
    "month ends": pd.date_range("2021-01-31", periods=3, freq="ME"),
    "spans": pd.to_timedelta([1, None, 3], unit="h"),
    "periods": pd.period_range("2020-01", periods=3, freq="M"),
    "quarters": pd.period_range("2020-01", periods=3, freq="Q"),
    "category": pd.Categorical(["b", None, "a"], ["b", "a", "z"], ordered=True),
    "bins": pd.cut([1, 5, 9], 2),
    "range": pd.RangeIndex(10, 4, -2),
}
WIDE = pd.DataFrame({name: pd.Series(column) for name, column in COLUMNS.items()})
FRAMES = {
    "every dtype": WIDE,
    "no rows": WIDE.iloc[:0],
    "no columns": WIDE[[]],
    "empty": pd.DataFrame(),
    "repeated labels": pd.DataFrame([[1, "a"], [2, "b"]], index=[0, 0], columns=["x", "x"]),
    "grouped": WIDE.groupby(["bool", "days"])[["int", "float"]].agg(["sum", "mean"]),
    "transposed": WIDE[["int", "float"]].T.rename_axis(index="i", columns="c"),
}


def crossed(value):
    return values.decode(values.encode(value))


@pytest.mark.parametrize("name", FRAMES)
def test_a_frame_arrives_as_it_left(name):
    pd.testing.assert_frame_equal(
        crossed(FRAMES[name]), FRAMES[name], check_exact=True, check_index_type=True
    )


@pytest.mark.parametrize("name", COLUMNS)
def test_each_dtype_crosses_as_data_and_as_an_index(name):
    series = pd.Series(COLUMNS[name], name=("a", 1))
    series.index = pd.Index(COLUMNS[name], name="key")
    pd.testing.assert_series_equal(crossed(series), series, check_exact=True, check_index_type=True)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=">i4").reshape(2, 3, 4).T,
        np.array(1.5, "f2"),
        np.zeros((0, 3)),
        np.array(["é", "abc"]),
        np.array([b"a", b""]),
        np.array(["2020-01-01", "NaT"], "M8[D]"),
        np.array([[1, "a"], [None, 2.5]], object),
    ],
    ids=lambda array: array.dtype.str,
)
def test_an_array_arrives_as_it_left_and_writable(array):
    arrived = crossed(array)
    np.testing.assert_array_equal(arrived, array, strict=True)
    assert arrived.flags.writeable


def test_scalars_arrive_as_plain_values():
    sent = [np.int8(1), np.float32(0.5), np.float64(2), np.True_, np.str_("a"), pd.NA, pd.NaT, pd.Index([1])]
    assert repr(crossed(sent)) == "[1, 0.5, 2.0, True, 'a', None, None, [1]]"
    moments = [np.datetime64("2020-01-02"), np.datetime64("2020-01-02T03", "ns"), pd.Timestamp("2020-01-02")]
    assert crossed(moments) == [dt.date(2020, 1, 2), dt.datetime(2020, 1, 2, 3), dt.datetime(2020, 1, 2)]


@pytest.mark.parametrize(
    "value",
    [
        np.zeros(1, [("a", "i4")]),
        np.ma.array([1], mask=[True]),
        np.array([object()]),
        np.timedelta64(1, "Y"),
        np.dtype("i4"),
        pd.Series([1], dtype="Sparse[int]"),
        WIDE.groupby("int"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_rest_is_refused_by_name(value):
    with pytest.raises(values.Unsupported, match="can't cross"):
        values.encode(value)


def test_an_array_that_holds_itself_is_too_deep():
    array = np.empty(1, object)
    array[0] = array
    with pytest.raises(values.TooLarge):
        values.encode(array)


def test_a_huge_view_of_little_memory_is_refused_before_it_is_copied():
    with pytest.raises(values.TooLarge):
        values.encode(np.broadcast_to(0.0, (10**6, 10**6)), 1 << 20)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("ndarray", {"dtype": "|O", "shape": [1], "bytes": b"\1" * 8}),
        ("ndarray", {"dtype": "i4,O", "shape": [1], "bytes": b"\1" * 12}),
        ("ndarray", {"dtype": "<i8", "shape": [10**9], "bytes": b""}),
        ("ndarray", {"dtype": "<i8", "shape": [10**11, 0], "bytes": b""}),
        ("ndarray", {"dtype": "<U1", "shape": [1], "bytes": b"\xff" * 4}),
        ("ndarray", {"dtype": "<M8[0s]", "shape": [1], "bytes": b"\1" * 8}),
        ("DataFrame", {"data": [], "index": {"name": None, "range": [0, 10**15, 1]}, "columns": {}}),
    ],
)
def test_forged_parts_are_malformed(name, parts):
    with pytest.raises(values.Malformed):
        values.decode(json.dumps({"$type": name, "value": values.to_json(parts)}).encode())


def test_a_time_zone_cannot_name_a_file(tmp_path):
    from importlib.resources import files

    (zone := tmp_path / "zone").write_bytes(files("tzdata").joinpath("zoneinfo/UTC").read_bytes())
    data = values.encode(pd.Series(COLUMNS["zoned"]))
    with pytest.raises(values.Malformed):
        values.decode(data.replace(b"Europe/Oslo", f"dateutil/{zone}".encode()))


def places(tree):
    for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(each, (dict, list)):
            yield from places(each)


JUNK = [None, True, -1, 0, 2**62, 1.5, "", "object", "<f8", "|b1", "<U2", "category", "D", [], [0, 9, 1], {}]


@settings(max_examples=settings().max_examples * 4)
@given(st.sampled_from(sorted(COLUMNS)), st.data())
@pytest.mark.filterwarnings("ignore")
def test_damaged_parts_give_a_usable_frame_or_a_typed_error(name, data):
    frame = pd.DataFrame({"a": pd.Series(COLUMNS[name]), "b": 1})
    frame.index = data.draw(st.sampled_from([pd.Index(COLUMNS[name]), FRAMES["grouped"].index]))
    tree = json.loads(values.encode(frame))
    found = list(places(tree["value"]))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    other, other_key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = json.loads(json.dumps(data.draw(st.sampled_from([other[other_key]] * 4 + JUNK))))
    try:
        arrived = values.decode(json.dumps(tree).encode())
    except (values.Malformed, values.TooLarge):
        return
    assert arrived.isna().shape == (len(arrived.index), len(arrived.columns))
    assert values.encode(arrived)


def test_categories_picked_to_collide_are_refused():
    tree = values.to_json(pd.Series(pd.Categorical([2**70])))
    colliding = [2**70 + n * (2**61 - 1) for n in range(200_000)]
    tree["value"]["data"]["categories"]["values"] |= {"items": colliding, "shape": [len(colliding)]}
    with pytest.raises(values.TooLarge, match="collide"):
        values.decode(values.dump_json(tree), 64 << 20)
