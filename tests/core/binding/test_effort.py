"""Arguments that are cheap to send and dear to check. Without its bound, each of these runs for minutes."""

import json
from decimal import Decimal

import pytest

from coderuntime import Capability, InvalidCall, Policy

HUGE = 1 << 16_000_000
COLLIDING = [n * (2**61 - 1) for n in range(200_000)]


def tool(schema):
    listed = [{"name": "t", "parameters": {"properties": {"x": schema}}}]
    return Capability.from_tools("demo", listed, lambda *_: None).actions["t"]


def typed(hint):
    def function(x): ...

    function.__annotations__["x"] = hint
    capability = Capability("demo")
    capability.action(function)
    return capability.actions["function"]


def refusal(action, value):
    with pytest.raises(InvalidCall) as refused:
        action.bind([value], {})
    assert len(str(refused.value)) < 1000
    return str(refused.value)


def verdicts(schema, value):
    """Whether an allow and a deny with this condition match."""
    rules = [
        {"decision": each, "calls": "a.b", "id": "it", "args": {"x": schema}} for each in ("allow", "deny")
    ]
    ledgers = [Policy(rules=[rule]).ledger() for rule in rules]
    return [each.decide("a.b", "read", {"x": value}, [("a.b", None)]).rule == "it" for each in ledgers]


HOLDS, FAILS, DOUBTFUL = [True, True], [False, False], [False, True]
CONDITIONS = {
    "huge int over a fraction": ({"maximum": 99.99}, HUGE, FAILS),
    "huge int under a fraction": ({"maximum": 99.99}, -HUGE, HOLDS),
    "huge int in an enum": ({"enum": [0.5, 1]}, HUGE, FAILS),
    "huge int as a multiple": ({"multipleOf": 0.01}, HUGE, HOLDS),
    "huge int beside a Decimal": ({"uniqueItems": True}, [HUGE, Decimal("0.5")], HOLDS),
    "huge exponent over a bound": ({"type": "integer", "maximum": 5}, Decimal("1e999999999999"), FAILS),
    "huge exponent as a multiple": ({"multipleOf": 3}, Decimal("1e999999999999"), DOUBTFUL),
    "many digits as a multiple": ({"multipleOf": 3}, Decimal("0." + "3" * 4_000_000), DOUBTFUL),
    "distinct records": ({"uniqueItems": True}, [{"n": n} for n in range(20_000)], HOLDS),
    "one repeat among many": ({"uniqueItems": True}, [*range(20_000), Decimal("7.0")], FAILS),
    "backtracking": ({"pattern": "^(a|aa)+$"}, "a" * 99 + "!", DOUBTFUL),
    "backtracking under not": ({"not": {"pattern": "^(a|aa)+$"}}, "a" * 99 + "!", DOUBTFUL),
    "long text for a format": ({"format": "regex"}, "a?" * 1_000_000, DOUBTFUL),
    "long text for a plain pattern": ({"pattern": "^[a-z]+$"}, "a" * 10_000_000, HOLDS),
    "long text for a repeated group": ({"pattern": "^(ab)+$"}, "ab" * 3_000_000, DOUBTFUL),
    "a brace in a pattern": ({"pattern": "^id{e}$"}, "xx", FAILS),
    "a combining mark ends a word": ({"pattern": r"\bdrop\b"}, "drop\u0301 it", HOLDS),
    "a joiner is no part of a word": ({"pattern": r"^\w+$"}, "a\u200db", FAILS),
    "a mark in a set": ({"pattern": r"[\W\d]"}, "a\ufe0f", HOLDS),
    "a superscript is part of a word": ({"pattern": r"^[\w-]+\B.$"}, "m-²²", HOLDS),
    "a letter whose other case is a mark": ({"pattern": r"(?i)^[^\W\d][\W_]$"}, "\u03b9\u0301", HOLDS),
    "words of ASCII": ({"pattern": r"(?a)^\w$"}, "é", FAILS),
    "no POSIX class": ({"pattern": "^[a[:digit:]]$"}, ":]", HOLDS),
    "a bracket in a comment": ({"pattern": "(?x) a # [ \n [b] \\b"}, "ab\u0301", HOLDS),
    "white space that only Python knows": ({"pattern": r"^\S+$"}, "a\x1cb", FAILS),
    "a float with the digits of its bound": ({"minimum": 10**23}, 1e23, HOLDS),
    "another spelling of a number": ({"const": 0.1}, Decimal("0.100"), HOLDS),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_condition_is_decided_or_doubtful_however_dear_the_argument(name):
    schema, value, expected = CONDITIONS[name]
    assert verdicts(schema, value) == expected


def test_an_array_is_neither_equal_nor_unequal_to_a_constant():
    array = pytest.importorskip("numpy").array(["prod"])
    assert verdicts({"const": "prod"}, array) == verdicts({"not": {"enum": ["prod"]}}, array) == DOUBTFUL


def test_one_allowance_covers_all_the_strings_of_a_call():
    action = tool({"items": {"not": {"pattern": "^(a|aa)+$"}}})
    assert "takes over 1 s" in refusal(action, ["a" * 20 + "!"] * 100_000)
    assert len(action.bind([["b"] * 100_000], {})["x"]) == 100_000


def test_a_huge_int_is_judged_without_being_printed():
    assert "must be <= 9.5, got int (huge)" in refusal(tool({"maximum": 9.5}), HUGE)
    assert tool({"oneOf": [{"type": "string"}, {"minimum": 0}]}).bind([HUGE], {})["x"] is HUGE
    assert len(typed(list).bind([{(HUGE,), "a"}], {})["x"]) == 2


def test_text_that_would_grow_into_a_huge_value_is_refused():
    assert "2,097,152 characters" in refusal(typed(list), json.dumps([[]] * 1_000_000))
    assert "2,097,152 characters" in refusal(typed(list[list]), [json.dumps([[]] * 1000)] * 1000)
    assert "2,097,152 characters" in refusal(typed(list[int]), ["1e4000"] * 1_000_000)
    assert typed(list[int]).bind([json.dumps([1] * 1000)], {}) == {"x": [1] * 1000}


def test_keys_that_collide_only_once_they_are_converted_are_refused():
    assert "collide" in refusal(typed(set[int]), COLLIDING)
    assert "collide" in refusal(typed(dict[int, int]), dict.fromkeys(map(str, COLLIDING[:50_000]), 0))


def test_a_small_list_is_not_made_into_a_huge_table():
    np, pd = pytest.importorskip("numpy"), pytest.importorskip("pandas")
    assert "must be DataFrame" in refusal(typed(pd.DataFrame), [{str(n): 0} for n in range(200_000)])
    assert "4,194,304 elements" in refusal(typed(np.ndarray), ["a" * 1_000_000] + [""] * 100_000)
    assert "4,194,304 elements" in refusal(typed(list), np.zeros(50_000_000, bool))
