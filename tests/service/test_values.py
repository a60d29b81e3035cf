from datetime import date
from decimal import Decimal

import pytest

from coderuntime.core.wire.values import to_json
from coderuntime.service.shown_values import shown_value


@pytest.fixture(scope="module")
def new_database():
    return lambda: None


@pytest.mark.parametrize(
    "value", [(1, "a"), {3}, date(2024, 2, 1), {(1, 2): [b"\xff", Decimal("1.50")]}, {"$type": "x"}, "", 0]
)
def test_a_value_is_shown_as_python_writes_it(value):
    assert shown_value(to_json(value)) == {"text": repr(value), "table": None}


def test_a_long_value_is_shortened():
    assert len(shown_value(to_json(list(range(50_000))))["text"]) <= 20_000
    assert "int" in shown_value(to_json(1 << 20_000))["text"]


def test_the_value_is_served_whatever_was_printed_and_the_result_keeps_its_encoding(served):
    task = served.run("for n in range(600): print('row', n, 'of a long list')\n(1, {2})")
    assert task["result"]["value"]["$type"] == "tuple"
    assert served.client.get(f"/api/tasks/{task['task_id']}/value").json()["text"] == "(1, {2})"
    task = served.run("1 / 0")
    assert served.client.get(f"/api/tasks/{task['task_id']}/value").json() == {"text": None, "table": None}


def test_a_data_frame_or_series_is_a_bounded_table():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "city": ["Köln", "x" * 999],
            "day": pd.to_datetime(["2024-02-01", None]),
            "sum": [0.1 + 0.2, None],
            "n": pd.array([2**60 + 1, None], "Int64"),
        }
    ).set_index("city")
    assert shown_value(to_json(frame))["table"] == {
        "columns": ["city", "day", "sum", "n"],
        "index_columns": 1,
        "rows": [["Köln", "2024-02-01", "0.3", str(2**60 + 1)], ["x" * 200 + "…", "NaT", "NaN", "<NA>"]],
        "total_rows": 2,
        "total_columns": 3,
    }
    series = pd.Series([0.1], pd.MultiIndex.from_tuples([("a", 1)], names=["k", None]), "float32", "v")
    table = shown_value(to_json(series))["table"]
    assert (table["columns"], table["rows"]) == (["k", "", "v"], [["a", "1", "0.1"]])
    large = shown_value(to_json(pd.DataFrame([range(60)] * 150)))["table"]
    assert (len(large["rows"]), len(large["columns"]), large["total_rows"]) == (100, 51, 150)
    assert shown_value(to_json(pd.DataFrame()))["table"]["rows"] == []


@pytest.mark.parametrize(
    ("last", "text"), [("Shape()", "two\nlines"), ("kept = Shape()", None), ("None", None)]
)
def test_a_value_that_stays_in_the_worker_is_shown_by_its_repr(served, last, text):
    shape = "class Shape:\n    def __repr__(self): return 'two\\nlines'\n"
    task = served.run(f"{shape}for n in range(2000): print('row', n)\n{last}")
    assert served.client.get(f"/api/tasks/{task['task_id']}/value").json() == {"text": text, "table": None}
