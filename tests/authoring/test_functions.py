from __future__ import annotations

import asyncio
import functools
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, NewType, NotRequired, TypedDict
from uuid import UUID

import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from jsonschema import Draft202012Validator
from msgspec import Meta

from coderuntime import Capability, ConfigError, Context, InvalidCall, Resource

NAN = float("nan")
ID = "0f8fad5b-d9cb-469f-a165-70867728950e"
UserId = NewType("UserId", int)


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Line:
    sku: str
    count: int = 1
    colour: Colour = Colour.RED
    tags: list[str] = field(default_factory=list)

    def __post_init__(self):
        if self.count > 99:
            raise ValueError("at most 99 to a line")


@dataclass
class Tree:
    label: str
    kids: list[Tree] = field(default_factory=list)


class Span(TypedDict):
    start: date
    end: NotRequired[date]


class Point(NamedTuple):
    x: int
    y: int


class Tag(msgspec.Struct):
    text: str
    weight: float = 1.0


class Payment(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(gt=0, description="In euros.")
    payer_name: str = pydantic.Field("nobody", alias="payerName")

    @pydantic.field_validator("payer_name")
    @classmethod
    def not_blank(cls, name):
        if not name.strip():
            raise ValueError("a payer needs a name")
        return name


def only(function, **options):
    capability = Capability("demo")
    assert capability.action(**options)(function) is function
    (action,) = capability.actions.values()
    return action


def taking(hint, **options):
    def echo(value):
        return value

    echo.__annotations__["value"] = hint
    return only(echo, **options)


def case_id(value):
    return "huge" if type(value) is int and value.bit_length() > 99 else None


@pytest.mark.parametrize(
    ("hint", "given", "received"),
    [
        (int, "10", 10),
        (int, 10.0, 10),
        (int, Decimal("1E+2"), 100),
        (int, 10**5000, 10**5000),
        (UserId, "7", 7),
        (float, "2.5", 2.5),
        (float, 3, 3),
        (float, Decimal("0.1"), 0.1),
        (float, float("inf"), float("inf")),
        (bool, "true", True),
        (bytes, b"\xff", b"\xff"),
        (bytes, "é", "é".encode()),
        (str | bytes, "abcd", "abcd"),
        (int | str, "10", "10"),
        (int | None, "10", 10),
        (Decimal, 0.1, Decimal("0.1")),
        (Decimal, "19.990", Decimal("19.990")),
        (date, "2026-01-02", date(2026, 1, 2)),
        (datetime, "2026-01-02T03:04:05Z", datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)),
        (timedelta, 90, timedelta(seconds=90)),
        (UUID, ID.upper(), UUID(ID)),
        (PurePosixPath, "a/b", PurePosixPath("a/b")),
        (Colour, "blue", Colour.BLUE),
        (Literal[1, 2], "2", 2),
        (tuple[int, str], ["1", "a"], (1, "a")),
        (tuple[int, ...], [1, 2], (1, 2)),
        (set[tuple[int, int]], {(1, 2)}, {(1, 2)}),
        (frozenset[str], ["a"], frozenset("a")),
        (list[int], (1, "2"), [1, 2]),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], np.array([1, 2]), [1, 2]),
        (Sequence[Colour], ["red"], [Colour.RED]),
        (dict[int, date], {"1": "2026-01-02"}, {1: date(2026, 1, 2)}),
        (Mapping[Colour, int], {"red": 1}, {Colour.RED: 1}),
        (Any, (1, {2}), (1, {2})),
        (Point, [1, "2"], Point(1, 2)),
        (Span, {"start": "2026-01-02"}, {"start": date(2026, 1, 2)}),
        (Line, {"sku": "a", "count": "2"}, Line("a", 2)),
        (Line | Tag | None, {"text": "a"}, Tag("a")),
        (Tree, {"label": "a", "kids": [{"label": "b"}]}, Tree("a", [Tree("b")])),
        (Payment, {"amount": 1.5, "payerName": "A"}, Payment(amount=Decimal("1.5"), payerName="A")),
        (pydantic.HttpUrl, "https://example.org/", pydantic.HttpUrl("https://example.org/")),
        (pydantic.RootModel[list[int]], ["1"], pydantic.RootModel[list[int]]([1])),
        (Annotated[Decimal, Meta(multiple_of=0.01)], "0.07", Decimal("0.07")),
    ],
    ids=case_id,
)
def test_the_handler_gets_the_type_that_it_asked_for(hint, given, received):
    action = taking(hint)
    got = action.invoke(action.bind([given], {}), None)
    assert (got, type(got)) == (received, type(received))
    Draft202012Validator.check_schema(action.schema)


@pytest.mark.parametrize(
    ("hint", "given", "words"),
    [
        (int, True, "must be int, got bool"),
        (float, False, "must be float, got bool"),
        (bool, 1, "must be bool, got int"),
        (Literal[0, 1], True, "got bool"),
        (int, 1.5, "must be int"),
        (int, "007", "must be int"),
        (int, "1_000", "must be int"),
        (int, 1e22, "must be int"),
        (int, NAN, "must be int"),
        (int, Decimal("1e999999999"), "must be int"),
        (float, "0.12345678901234567890123", "must be float"),
        (float, "1e999", "must be float"),
        (float, "nan", "must be float"),
        (str, 10, "must be str"),
        (str, 10**5000, "must be str"),
        (str, b"a", "must be str, got bytes"),
        (str, date(2026, 1, 2), "must be str, got date"),
        (str, None, "must be str, got None"),
        (str, pd.DataFrame({"a": [1]}), "must be str, got DataFrame"),
        (Colour, np.array([1, 2]), "got ndarray"),
        (date, datetime(2026, 1, 2, 3), "must be date, got datetime"),
        (date, "01/02/2026", "must be date"),
        (datetime, "2026-01-02T03:04:05.123456789", "must be datetime"),
        (list[str], "abc", "must be list[str]"),
        (list[int], [1, "x"], "'value'[1] must be int"),
        (set[int], [1, 1], "free of duplicates"),
        (set[Any], [[1]], "refused by its type"),
        (tuple[int, int], [1], "length >= 2"),
        (dict[int, int], {1: 1, "1": 2}, "each key"),
        (dict[str, int], '{"a": 1, "a": 2}', "must be dict[str, int]"),
        (np.ndarray, [1, "a"], "must be ndarray"),
        (Colour, "green", 'must be "red" | "blue"'),
        (UUID, ID.replace("-", ""), "must be"),
        (Line | None, {"count": 2}, "lacks the key 'sku'"),
        (Line, {"sku": "a", "cont": 2}, "Did you mean 'count'?"),
        (Line, {"sku": "a", "count": 100}, "at most 99 to a line"),
        (Payment, {"amount": 0}, "must be > 0"),
        (Payment, {"amount": 1, "payerName": " "}, "a payer needs a name"),
        (Annotated[float, Meta(le=100)], NAN, "must be <= 100"),
        (Annotated[Decimal, Meta(le=100)], Decimal("sNaN"), "must be <= 100"),
        (Annotated[int | None, Meta(le=100)], 101, "must be <= 100"),
        (Annotated[bytes, Meta(max_length=1)], b"ab", "length <= 1"),
        (Annotated[Decimal, Meta(multiple_of=0.01)], Decimal("1e999999999"), "multiple of 0.01"),
    ],
    ids=case_id,
)
def test_a_value_that_would_lose_something_is_refused_with_the_signature(hint, given, words):
    action = taking(hint)
    with pytest.raises(InvalidCall) as refusal:
        action.bind([given], {})
    assert words in str(refusal.value)
    assert action.signature in str(refusal.value)


@dataclass
class Sum:
    left: Sum | Product | int
    op: Literal["+"]


@dataclass
class Product:
    left: Sum | Product | int
    op: Literal["*"]


def test_a_deep_value_of_a_recursive_union_is_judged_without_exponential_work():
    def nested(leaf):
        return functools.reduce(lambda inner, _: {"left": inner, "op": "*"}, range(40), leaf)

    action = taking(Sum | Product)
    assert action.bind([nested("1")], {}) == {"value": nested(1)}
    with pytest.raises(InvalidCall):
        action.bind([nested("x")], {})


def test_within_a_tagged_union_the_error_is_that_of_the_branch_that_was_meant():
    class Cat(TypedDict):
        kind: Literal["cat"]
        lives: int

    class Dog(TypedDict):
        kind: Literal["dog"]
        bark: str

    def adopt(pet: Cat | Dog): ...

    with pytest.raises(InvalidCall, match="lacks the key 'bark'"):
        only(adopt).bind([{"kind": "dog"}], {})


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the type statement is new in Python 3.12")
def test_a_type_alias_may_contain_itself():
    names = {}
    exec("type Nested = int | list[Nested]", names)
    assert taking(names["Nested"]).bind([[1, ["2"]]], {}) == {"value": [1, [2]]}


def test_a_huge_signature_is_cut_short_in_an_error():
    with pytest.raises(InvalidCall, match=r"see help\(caps\.demo\.echo\)") as refusal:
        taking(Literal[tuple(map(str, range(5000)))]).bind(["x"], {})
    assert len(str(refusal.value)) < 4000


def test_tables_pass_as_they_are_or_are_built_from_json():
    frame = pd.DataFrame({"a": [1, 2]})
    action = taking(pd.DataFrame)
    assert action.bind([frame], {})["value"] is frame
    assert action.bind([[{"a": 1}, {"a": 2}]], {})["value"].equals(frame)
    assert taking(np.typing.NDArray[np.float64]).bind([[1.5]], {})["value"].tolist() == [1.5]


def test_policy_sees_plain_values_with_every_default():
    def order(lines: list[Line], pay: Payment, colour: Colour = Colour.BLUE, *, note: str | None = None): ...

    assert only(order).bind([[{"sku": "a"}], {"amount": "5"}], {}) == {
        "lines": [{"sku": "a", "count": 1, "colour": "red", "tags": []}],
        "pay": {"amount": Decimal(5), "payerName": "nobody"},
        "colour": "blue",
        "note": None,
    }


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ([], {}, "argument 'city' is missing"),
        (["a", "b"], {}, "1 positional arguments at most"),
        (["a"], {"city": "b"}, "given twice"),
        (["a"], {"unti": "c"}, "Did you mean 'unit'?"),
        (["a"], {"ctx": "forged"}, "there is no argument 'ctx'"),
    ],
)
def test_a_call_of_the_wrong_shape_says_what_is_wrong(args, kwargs, words):
    def current(city: str, ctx: Context, *, unit: str = "c"): ...

    with pytest.raises(InvalidCall) as refusal:
        only(current).bind(args, kwargs)
    assert words in str(refusal.value)


def test_the_context_is_passed_wherever_it_stands_and_never_shown():
    def first(ctx: Context, a: int, /, b: int = 2, **more: int):
        return ctx, a, b, more

    action = only(first)
    assert action.invoke(action.bind([1], {"c": "3"}), "the context") == ("the context", 1, 2, {"c": 3})
    assert (action.parameters, action.open_ended, action.needs_context) == (("a", "b"), True, True)
    assert "ctx" not in action.stub + str(action.schema)
    with pytest.raises(InvalidCall, match="no argument 'ctx'"):
        action.bind([1], {"ctx": 1})


def test_a_handler_that_changes_its_arguments_changes_no_record_or_default():
    def grow(rows: list[list[int]], seen: list[int] = []):  # noqa: B006
        rows[0].append(9)
        seen.append(9)

    action = only(grow)
    bound = action.bind([[[1]]], {})
    action.invoke(bound, None)
    assert bound == action.bind([[[1]]], {}) == {"rows": [[1]], "seen": []}


def test_defaults_may_be_sentinels_none_or_pydantic_fields():
    unset = object()

    def find(a: str = unset, b: int = None, c: int = pydantic.Field(5, le=9, description="Page size.")):  # noqa: RUF013
        return a, b, c

    action = only(find)
    assert action.invoke(action.bind([], {}), None) == (unset, None, 5)
    assert (
        action.stub
        == "caps.demo.find(a: str = ..., b: int | None = None, c: int = 5)\n  c: Page size. (<= 9)"
    )


def test_types_defined_inside_a_function_work_with_postponed_annotations():
    class Size(Enum):
        BIG = "big"

    @dataclass
    class Box:
        size: Size
        inner: Box | None = None

    def pack(box: Box) -> Box:
        return box

    action = only(pack)
    bound = action.bind([{"size": "big", "inner": {"size": "big"}}], {})
    assert action.invoke(bound, None) == Box(Size.BIG, Box(Size.BIG))


@pytest.mark.parametrize("given", ["hunter2", {"hunter2": "hunter2"}, {"sku": "a", "hunter2": 1}, 7654321])
@pytest.mark.parametrize("hint", [Line, dict[str, int], Annotated[str, Meta(min_length=9)], Colour])
def test_a_refusal_never_echoes_a_sensitive_value(hint, given):
    with pytest.raises(InvalidCall) as refusal:
        taking(hint, sensitive=["value"]).bind([given], {})
    assert "hunter2" not in str(refusal.value)
    assert "7654321" not in str(refusal.value)


def test_a_sensitive_default_is_used_but_not_shown():
    def login(user: str, password: str = "hunter2") -> str: ...

    action = only(login, sensitive=["password", "return"])
    assert action.bind(["a"], {})["password"] == "hunter2"
    assert "hunter2" not in action.stub + str(action.schema)
    assert (action.sensitive_args, action.sensitive_result) == ({"password"}, True)
    assert only(login, sensitive=True).sensitive_args == {"user", "password"}


def test_a_resource_is_an_argument_or_what_a_function_makes_of_them():
    def move(source: str, targets: list[int], colour: Colour = Colour.RED, note: str | None = None): ...

    def both(source, colour, ctx: Context):
        return [f"{ctx}/{source}", Resource(colour.name, "demo.paint")]

    def resolved(resource):
        action = only(move, resource=resource)
        return action.resolve(action.bind(["a", [1, 2]], {}), "tenant")

    assert resolved("source") == (Resource("a"),)
    assert resolved("targets") == (Resource("1"), Resource("2"))
    assert resolved("colour") == (Resource("red"),)
    assert resolved("note") == ()
    assert resolved(both) == (Resource("tenant/a"), Resource("RED", "demo.paint"))
    assert only(move, resource=both).needs_context
    with pytest.raises(TypeError, match="not NoneType"):
        resolved(lambda source: None)
    previewed = only(move, preview=lambda targets: f"to {targets}")
    assert previewed.preview(previewed.bind(["a", [1]], {}), None) == "to [1]"


def test_an_async_function_is_awaited_even_behind_a_plain_decorator():
    async def double(n: int) -> int:
        return 2 * n

    @functools.wraps(double)
    def wrapped(*args, **kwargs):
        return double(*args, **kwargs)

    for action in (only(double), only(wrapped), only(functools.partial(double))):
        assert action.is_async
        assert asyncio.run(action.invoke(action.bind(["2"], {}), None)) == 4


def refund(order: str, line: Line | None = None): ...
def bad_hint(callback: Callable[[], int]): ...
def bad_name(thing: Missing): ...  # noqa: F821
def bad_return() -> Callable[[], int]: ...
def bad_default(count: int = "many"): ...
def bad_star(*parts: str): ...
def bad_method(self, a: int): ...
def bad_context(a: int, ctx): ...
def bad_secret(**more: str): ...
def _private(): ...
def bad_generator():
    yield 1


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (refund, {"effect": "reed"}, "'reed' is no effect"),
        (refund, {"efect": "read"}, "Did you mean 'effect'?"),
        (refund, {"resource": "ordr"}, "Did you mean 'order'?"),
        (refund, {"resource": lambda ordr: ordr}, "Did you mean 'order'?"),
        (refund, {"resource": 5}, "expected a function"),
        (refund, {"resource": "line"}, "is a record"),
        (refund, {"sensitive": ["card"]}, "no argument 'card'"),
        (refund, {"timeout": 0}, "above 0"),
        (refund, {"timeout": NAN}, "above 0"),
        (refund, {"retries": 2}, "idempotent=True"),
        (refund, {"retries": -1, "effect": "read"}, "0 or more"),
        (refund, {"errors": ["KeyError"]}, "subclasses of Exception"),
        (refund, {"errors": [KeyboardInterrupt]}, "subclasses of Exception"),
        (refund, {"operations": ["read"]}, "such as 'fs.read'"),
        (refund, {"name": "import"}, "Try 'import_'"),
        (bad_hint, {}, "parameter 'callback': Callable can't cross"),
        (bad_name, {}, "name 'Missing' is not defined"),
        (bad_return, {}, "its return type"),
        (bad_default, {}, "default of 'count'"),
        (bad_star, {}, "make *parts a list"),
        (bad_context, {}, "annotate ctx as Context"),
        (bad_method, {}, "not bound"),
        (bad_secret, {"sensitive": True}, "List the names"),
        (bad_generator, {}, "Return a list"),
        (_private, {}, "Try 'private'"),
        (lambda: 1, {}, "Pass name="),
    ],
)
def test_a_mistake_fails_at_registration_naming_the_function(function, options, words):
    capability = Capability("demo")
    with pytest.raises(ConfigError) as refusal:
        capability.action(**options)(function)
    assert words in str(refusal.value)
    assert function.__name__ in str(refusal.value)
    assert not capability.actions


def test_the_stub_shows_the_shapes_of_arguments_and_result():
    def order(lines: list[Line], pay: Payment, on: date = date(2026, 1, 2)) -> tuple[Tree, Span, Payment]:
        """Place an order."""

    assert only(order).stub.splitlines() == [
        'caps.demo.order(lines: list[{"sku": str, "count"?: int = 1, "colour"?: "red" | "blue" = "red", '
        '"tags"?: list[str] = []}], pay: {"amount": Decimal, "payerName"?: str = "nobody"}, '
        'on: date = date(2026, 1, 2)) -> tuple[Tree, {"start": date, "end"?: date}, '
        '{"amount": Decimal, "payer_name": str}]',
        "  Place an order.",
        '  pay["amount"]: In euros. (> 0)',
        '  Tree = {"label": str, "kids": list[Tree]}',
        '  result["amount"]: In euros. (> 0)',
    ]


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city (str): The town,\n        in full: no code.\n    days: How many.",
        "Parameters\n----------\ncity : str\n    The town,\n    in full: no code.\ndays\n    How many.",
        ":param str city: The town,\n    in full: no code.\n:type city: str\n:param days: How many.",
    ],
)
def test_notes_on_parameters_are_read_in_each_docstring_style(section):
    def forecast(city: str, days: int): ...

    forecast.__doc__ = f"The outlook.\n\n{section}\n"
    action = only(forecast)
    notes = [each["description"] for each in action.schema["properties"].values()]
    assert (action.description, notes) == ("The outlook.", ["The town, in full: no code.", "How many."])


def test_the_fingerprint_follows_the_schema_and_effect_but_not_the_wording():
    same = {taking(hint).fingerprint for hint in (int, Annotated[int, "A count."])}
    assert len(same) == 1
    assert same.isdisjoint({taking(str).fingerprint, taking(int, effect="read").fingerprint})


def test_plain_actions_register_and_run_without_importing_jsonschema():
    program = (
        "import sys, typing; from coderuntime import Capability\n"
        "cap = Capability('demo')\n"
        "@cap.action\n"
        "def f(a: str, b: list[int], c: typing.Literal['x'] | None = None) -> dict[str, float]: ...\n"
        "f = cap.actions['f']; f.stub, f.fingerprint\n"
        "print(f.bind(['a', ['1']], {'c': 'x'}), {'jsonschema', 'pydantic'} & sys.modules.keys())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "{'a': 'a', 'b': [1], 'c': 'x'} set()\n"
