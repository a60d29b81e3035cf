"""Totals, windows and shared counts, without a gate."""

import sqlite3
from contextlib import closing
from decimal import Decimal
from fractions import Fraction

import pytest

from coderuntime import Policy
from coderuntime.core.journal.folder import FolderStore
from coderuntime.core.policy import CountedCall
from coderuntime.core.policy.counts import Counts, StoredCounts
from coderuntime.core.policy.vouching import MOST_VALUES, Vouched

BUDGET = {"decision": "allow", "calls": ["shop.refund"], "max_total": {"amount": 500}}
DAILY = {**BUDGET, "per": ["labels.customer"], "window": "24h"}
EVERYTHING = {"decision": "allow", "calls": "*"}
NOON = 1_800_014_400


def refund(ledger, amount, at=None, order="o1"):
    call = CountedCall("shop.refund", "write", {"amount": amount}, [("shop.refund", order)], at=at)
    decision = ledger.decide(call.name, call.effect, call.args, call.needs, at=at)
    if decision.verdict != "deny" and not (refusal := ledger.reserve(call, call.own_checks())):
        call.went_ahead, call.status = True, "ok"
        ledger.apply(call)
        return decision.verdict
    return (decision if decision.verdict == "deny" else refusal).reason


def ledger(*rules, counts=None, customer="a"):
    return Policy(rules=rules).ledger({"customer": customer} if customer else {}, counts)


@pytest.mark.parametrize("tenth", [0.1, Decimal("0.10"), Fraction(1, 10)])
def test_money_is_summed_exactly(tenth):
    own = ledger({**BUDGET, "max_total": {"amount": 0.3}})
    assert [refund(own, tenth) for _ in range(3)] == ["allow"] * 3
    assert "and 0 is left" in refund(own, 1e-300)
    large = ledger({**BUDGET, "max_total": {"amount": 10**30}})
    assert refund(large, 10**30 - 1) == refund(large, 0.99) == "allow"
    assert "and 0.01 is left" in refund(large, 0.02)


@pytest.mark.parametrize("amount", [True, None, "5", -1, -0.01, float("nan"), -float("inf"), Decimal("sNaN")])
def test_a_doubtful_amount_fails_an_allow_and_is_asked_about_without_making_room(amount):
    assert "a finite number, zero or more" in refund(ledger(BUDGET), amount)
    beside = ledger(BUDGET, EVERYTHING)
    assert refund(beside, amount) == refund(beside, 500) == "allow"
    assert "0 is left" in refund(beside, 1)
    asking = ledger({**BUDGET, "decision": "ask"})
    assert refund(asking, amount) == refund(asking, 500) == "ask"
    assert "0 is left" in refund(asking, 1)


@pytest.mark.parametrize(
    "amount", [float("inf"), 10**60, Decimal("1e999999999"), Decimal("9" * 3 + "." + "1" * 500)]
)
@pytest.mark.parametrize("rule", [BUDGET, DAILY, {**BUDGET, "decision": "ask"}], ids=["own", "shared", "ask"])
def test_a_number_that_cannot_be_added_up_is_over_the_limit_whatever_else_allows_it(rule, amount):
    assert "This call alone is over the limit" in refund(ledger(rule, EVERYTHING), amount)


def test_a_session_without_the_label_to_count_by_needs_another_rule():
    assert "has no label customer" in refund(ledger(DAILY, customer=None), 1)
    assert refund(ledger(DAILY, EVERYTHING, customer=None), 600) == "allow"


@pytest.mark.parametrize("rule", [DAILY, {**BUDGET, "window": "1d"}], ids=["shared", "own"])
def test_a_window_slides_and_a_refusal_says_what_is_left_and_when(rule):
    own = ledger(rule)
    assert refund(own, 300, NOON) == refund(own, 150, NOON + 3600) == "allow"
    assert refund(own, 100, NOON + 7200).endswith(
        "and 50 is left. The window reopens for this call at 2027-01-16 12:00:00 UTC, in 22 h 0 min."
    )
    assert "at 2027-01-16 13:00:00 UTC" in refund(own, 400, NOON + 7200)
    assert "This call alone is over the limit" in refund(own, 501, NOON + 7200)
    assert "in 1 s" in refund(own, 100, NOON + 86_399)
    assert refund(own, 350, NOON + 86_400) == "allow"
    assert "0 is left" in refund(own, 1, NOON + 86_401)


def test_a_shared_count_belongs_to_what_its_rule_means():
    counts = Counts()
    rule = {**DAILY, "calls": ["shop.refund", "shop.credit"], "args": {"amount": {"maximum": 900}}}
    assert refund(ledger(rule, counts=counts), 500) == "allow"
    reworded = {"id": "x", "reason": "y", "calls": rule["calls"][::-1], "window": "1d", "decision": "ask"}
    reworded["args"] = {"amount": {"description": "z", "maximum": 900.0}}
    raised = {**rule, **reworded, "max_total": {"amount": 600}, "max_calls": 9}
    assert "100 is left" in refund(ledger({"decision": "deny", "calls": "a.b"}, raised, counts=counts), 101)
    for other in ({"resources": "o*"}, {"window": "7d"}, {"per": "all"}, {"labels": {"customer": "a"}}):
        assert refund(ledger({**rule, **other}, counts=counts), 500) == "allow"
    assert refund(ledger(rule, counts=counts, customer="b"), 500) == "allow"


def test_rules_that_mean_the_same_count_a_call_once_and_a_refused_call_draws_on_none():
    hourly = {"decision": "allow", "calls": "shop.*", "max_calls": 2, "per": "all", "window": "1h"}
    own = ledger(DAILY, {**DAILY, "max_total": {"amount": 400}}, hourly)
    assert refund(own, 100, NOON) == "allow"
    assert "300 is left" in refund(own, 301, NOON)
    assert refund(own, 100, NOON) == "allow"
    assert "max_calls = 2 for all sessions together in any 1h" in refund(own, 100, NOON)
    assert refund(own, 200, NOON + 3600) == "allow"


def test_each_resource_has_one_count_however_it_is_spelled():
    own = ledger({**BUDGET, "per": "resource"})
    for order, again in (
        ("a/1", "a/./1"),
        ("caf\u00e9", "cafe\u0301"),
        ("http://a.test/", "HTTP://A.test:80"),
    ):
        assert refund(own, 500, order=order) == "allow"
        assert "0 is left" in refund(own, 1, order=again)


@pytest.mark.parametrize("window", [{}, {"window": "1000s"}])
def test_a_count_stays_small_and_merging_never_lets_more_through(window):
    counts = Counts()
    own = ledger({**BUDGET, "per": "all", **window}, counts=counts)
    passed = [at for at in range(1300) if refund(own, 1, NOON + at) == "allow"]
    assert passed[:500] == list(range(500))
    assert len(passed) >= (790 if window else 500)
    assert all(later - earlier >= 1000 for earlier, later in zip(passed, passed[500:], strict=False))
    assert [len(entries) <= 384 for entries in counts._kept.values()] == [True]


def test_a_folder_deletes_the_counts_whose_window_has_passed(tmp_path):
    counts = StoredCounts(FolderStore(tmp_path))
    for customer, at in (("a", 1000), ("b", 2000), ("c", None)):
        assert refund(ledger(DAILY, counts=counts, customer=customer), 1, at) == "allow"
    with closing(sqlite3.connect(tmp_path / ".counts/counts.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM counts").fetchall() == [(1,)]


def test_a_folder_that_another_process_keeps_locked_denies_in_the_end(tmp_path, monkeypatch):
    own = ledger(DAILY, counts=StoredCounts(FolderStore(tmp_path)))
    assert refund(own, 1) == "allow"
    monkeypatch.setattr("coderuntime.core.journal.counters._PATIENCE", 0.05)
    with closing(sqlite3.connect(tmp_path / ".counts/counts.sqlite")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert "can't be read now" in refund(own, 1)
    assert refund(own, 499) == "allow"


def test_vouched_values_are_bounded_for_each_source():
    vouched = Vouched()
    vouched.add({"user": vouched.digests(["kept"])})
    vouched.add({"a.b:id": vouched.digests(["old"])})
    vouched.add({"a.b:id": [str(each) for each in range(MOST_VALUES)]})
    assert (vouched.holds(["user"], "kept"), vouched.holds(["a.b:id"], "old")) == (True, False)
