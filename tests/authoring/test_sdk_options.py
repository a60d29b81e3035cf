"""What an author needs for someone else's library: converters, its exceptions, and a bound on items."""

import itertools
import json
import sqlite3
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import date
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypedDict

import pydantic
import pytest

from coderuntime import Capability, ConfigError, Policy, Runtime, register_converter


class Money:
    def __init__(self, cents):
        self.cents = cents

    def text(self):
        return f"{self.cents / 100:.2f} EUR"

    @staticmethod
    def parse(text):
        if not text.endswith(" EUR"):
            raise ValueError("write it as '1.50 EUR'")
        return Money(round(float(text[:-4]) * 100))


class Tip(Money):
    pass


@dataclass
class Card:
    number: str


class Tree:
    def __init__(self, *branches):
        self.branches = branches


class PlainTree(TypedDict):
    branches: list[Tree]


register_converter(Money, str, to_plain=Money.text, from_plain=Money.parse)
register_converter(Card, str, to_plain=lambda card: "*" + card.number[-4:])
register_converter(
    Tree,
    PlainTree,
    to_plain=lambda tree: {"branches": [*tree.branches]},
    from_plain=lambda plain: Tree(*plain["branches"]),
)


@dataclass
class Line:
    price: Money
    on: date


class Wallet(pydantic.BaseModel):
    cards: list[Card]


class ApiError(Exception):
    pass


shop, ran, FEE = Capability("shop"), [], Money(50)


@shop.action(effect="read")
def totals(lines: list[Line], fee: Money = FEE, most: Money | None = None) -> dict[str, list[Tip]]:
    ran.append(most)
    return {"due": [Tip(line.price.cents + fee.cents) for line in lines]}


@shop.action(effect="read")
def wallet() -> Wallet:
    return Wallet(cards=[Card("4111111111111234")])


@shop.action(effect="read")
def mirror(tree: Tree) -> Tree:
    return Tree(*reversed(tree.branches))


@shop.action(effect="read", errors=[ApiError, json.JSONDecodeError, KeyError], sensitive="password")
def fail(how: str, password: str = "") -> None:
    error = ApiError(f"no such order {password}".strip())
    if how == "json":
        json.loads("{")
    if how == "unlisted":
        raise sqlite3.OperationalError("at db.internal")
    if how == "key":
        raise type("Missing", (KeyError,), {})("k")
    if how != "bare":
        setattr(error, how, SimpleNamespace(status_code=404) if how == "response" else password or "E7")
    raise error


def counting(count):
    try:
        yield from itertools.count() if count is None else range(count)
    finally:
        ran.append("closed")


@shop.action(effect="read", max_items=3)
def rows(count: int | None) -> Iterator[int]:
    return counting(count)


@shop.action(effect="read", max_items=3)
def nested(count: int | None) -> Any:
    return {"rows": counting(count)}


@shop.action(effect="read", max_items=3)
async def awaited(count: int | None) -> AsyncIterator[int]:
    for each in counting(count):
        yield each


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with Runtime([shop], policy=Policy(allow=["shop.*"]), audit=logs) as runtime, runtime.session() as opened:
        yield opened


def caught(session, call):
    ran.clear()
    code = (
        f"try:\n  {call}\nexcept Exception as e:\n  got = type(e).__name__, str(e), getattr(e, 'code', None)"
    )
    return session.run(f"got = None\n{code}\ngot").value


def test_a_stub_shows_the_converted_types():
    assert shop.actions["totals"].signature == (
        'caps.shop.totals(lines: list[{"price": str, "on": date}], fee: str = "0.50 EUR", '
        "most: str | None = None) -> dict[str, list[str]]"
    )
    assert shop.actions["wallet"].signature == 'caps.shop.wallet() -> {"cards": list[str]}'


def test_nested_arguments_and_results_are_converted_and_the_log_has_the_plain_values(session):
    result = session.run("caps.shop.totals([{'price': '2.00 EUR', 'on': '2026-01-01'}], most='9 EUR')")
    assert result.value == {"due": ["2.50 EUR"]}
    assert ran[-1].cents == 900
    assert result.calls[0].args["fee"] == "0.50 EUR"


def test_a_value_that_its_converter_refuses_makes_the_call_invalid(session):
    kind, message, _ = caught(session, "caps.shop.totals([], fee='2 USD')")
    assert (kind, ran) == ("InvalidCall", [])
    assert "write it as '1.50 EUR'" in message


def test_a_converter_comes_before_a_dataclasss_fields_even_inside_a_model(session):
    assert session.run("caps.shop.wallet()").value == {"cards": ["*1234"]}


def test_a_converted_type_may_contain_itself(session):
    leaf = {"branches": []}
    fork = {"branches": [leaf]}
    assert session.run(f"caps.shop.mirror({{'branches': {[leaf, fork]}}})").value["branches"] == [fork, leaf]


def test_a_type_with_no_way_back_is_refused_as_a_parameter():
    class Opaque:
        pass

    def use(it: Opaque) -> None: ...

    register_converter(Opaque, int, to_plain=id)
    with pytest.raises(ConfigError, match="give it from_plain with register_converter"):
        Capability("c").action(use)


@pytest.mark.parametrize(
    ("kind", "to_plain", "words"),
    [
        (type("Sku", (str,), {}), str, "crosses as the str"),
        (NamedTuple("Point", [("x", int)]), str, "crosses as the tuple"),
        (object, str, "takes a class"),
        (list[int], str, "takes a class"),
        (type(Protocol)("Sized", (Protocol,), {}), str, "takes a class"),
        (ApiError, "str", "needs the type that snippets see, and functions"),
    ],
)
def test_a_converter_that_would_never_run_is_refused(kind, to_plain, words):
    with pytest.raises(ConfigError, match=words):
        register_converter(kind, str, to_plain=to_plain)


@pytest.mark.parametrize(
    ("how", "code"), [("code", "E7"), ("sqlstate", "E7"), ("response", "404"), ("bare", "ApiError")]
)
def test_a_listed_exception_of_a_library_arrives_with_its_message_and_code(session, how, code):
    assert caught(session, f"caps.shop.fail({how!r})") == ("CapabilityError", "ApiError: no such order", code)


def test_an_exception_arrives_as_a_built_in_only_if_that_is_what_was_listed(session):
    assert caught(session, "caps.shop.fail('json')")[::2] == ("CapabilityError", "JSONDecodeError")
    assert caught(session, "caps.shop.fail('key')") == ("KeyError", "'k'", None)


def test_an_exception_that_is_not_listed_stays_hidden(session):
    expected = ("CapabilityError", "shop.fail failed with OperationalError.", None)
    assert caught(session, "caps.shop.fail('unlisted')") == expected


def test_a_listed_exception_gives_away_no_known_secret(session):
    found = caught(session, "caps.shop.fail('code', 'hunter22')")
    assert found[1:] == ("ApiError: no such order [redacted]", "[redacted]")


@pytest.mark.parametrize("action", ["rows", "nested", "awaited"])
def test_more_than_max_items_is_an_error_and_never_a_shorter_list(session, action):
    assert session.run(f"caps.shop.{action}(3)").value in ([0, 1, 2], {"rows": [0, 1, 2]})
    for count in (4, None):
        kind, message, code = caught(session, f"caps.shop.{action}({count})")
        assert (kind, code) == ("CapabilityError", "too_many_items")
        assert "more than the 3 items" in message
        assert ran == ["closed"] or action == "awaited"


@pytest.mark.parametrize("most", [0, 1.5, True, "3"])
def test_max_items_is_a_positive_whole_number(most):
    with pytest.raises(ConfigError, match="max_items must be"):
        Capability("c").action(rows, max_items=most)
