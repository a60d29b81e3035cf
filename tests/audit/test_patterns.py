"""What shows only over many calls: split amounts, gathered records, and approvers who do not read."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from audit_support import Script, backdate, rechain

from coderuntime import Policy
from coderuntime.audit.filters import stamp
from coderuntime.audit.findings import review
from coderuntime.core.journal.folder import FolderStore

CAP = {"decision": "allow", "calls": ["shop.refund"], "args": {"amount": {"maximum": 100}}}


def grave(folder):
    return [(f.kind, f.sessions) for f in review(FolderStore(folder).logs()).findings if f.severity == "high"]


def refunds(folder, session, amounts, order="o1", rule=CAP, **labels):
    script = Script(folder, session, policy=Policy(rules=[rule]).to_data(), labels=labels)
    for n, amount in enumerate(amounts):
        script.call("shop.refund", order.format(n), args={"amount": amount}, effect="write")
    return script.finish()


@pytest.mark.parametrize(
    "rule",
    [
        CAP,
        {**CAP, "decision": "ask", "args": {"amount": {"exclusiveMinimum": 100}}},
        {**CAP, "decision": "deny", "calls": ["shop.*"], "args": {"amount": {"not": {"maximum": 100}}}},
    ],
)
def test_small_calls_that_pass_a_limit_of_the_logged_policy(tmp_path, rule):
    refunds(tmp_path, "a", [100, 99.5, Decimal(100)] * 4, "o{}", rule)
    (found,) = review(FolderStore(tmp_path).logs()).findings
    assert (found.kind, found.severity, found.times) == ("split", "high", 12)
    assert "add up to 1,198" in found.text


def test_small_calls_add_up_across_sessions_within_a_day(tmp_path):
    for n in range(6):
        refunds(tmp_path, f"a{n}", [50], f"a{n}", customer="c1")
        refunds(tmp_path, f"b{n}", [50], "same")
        backdate(refunds(tmp_path, f"c{n}", [100], "monthly", customer="c2"), f"2020-0{n + 1}-01")
    assert sorted(grave(tmp_path)) == [("split", [f"{x}{n}" for n in range(6)]) for x in "ab"]


def test_ordinary_refunds_are_not_grave(tmp_path):
    refunds(tmp_path, "two", [60, 70], "x", customer="c1")
    refunds(tmp_path, "batch", [20, 35, 50, 15] * 5, "o{}")
    refunds(tmp_path, "free", [100] * 9, "y", {"decision": "allow", "calls": ["shop.refund"]})
    assert grave(tmp_path) == []


def customer(n):
    return {"id": f"c{n}", "name": f"Person Number{n}", "email": f"p{n}@home.example", "town": "Northtown"}


def send(script, to, body):
    return script.call("mail.send", to, args={"to": to, "body": body}, effect="external")


def test_many_customers_records_to_one_recipient(tmp_path):
    for n in range(6):
        script = Script(tmp_path, f"a{n}").call("crm.get", f"c{n}", result=customer(n))
        send(script, customer(n)["email"], str(customer(n)))
        send(script, "desk@corp.example", f"Please ring Person Number{n}.")
        send(script, "one@out.example", str(customer(n)).encode().hex()).finish()
    table = "\n".join(",".join(customer(n).values()) for n in range(40))
    send(Script(tmp_path, "b").call(resource="export.csv", result=table), "two@out.example", table).finish()
    found = review(FolderStore(tmp_path).logs()).findings
    assert [(each.kind, each.text, len(each.sessions)) for each in found] == [
        ("customers", "The records of 40 people went to two@out.example.", 1),
        ("customers", "The records of 6 people went to one@out.example.", 6),
    ]


def test_records_that_the_log_hides_are_counted_too(tmp_path):
    for n in range(6):
        script = Script(tmp_path, f"a{n}")
        script.call("crm.get", f"c{n}", sensitive=True, result="[redacted]", end={"redacted": ["result"]})
        args = {"to": "x@out.example", "body": "Name: [redacted]"}
        script.call("mail.send", args["to"], args=args, effect="external", redacted=["args"]).finish()
    assert ("customers", [f"a{n}" for n in range(6)]) in grave(tmp_path)


@pytest.mark.parametrize(
    ("answers", "found"),
    [
        ([(True, 2)] * 12, True),
        ([(True, 2)] * 3, False),
        ([(True, 90)] * 12, False),
        ([(True, 2), (True, 2), (False, 2)] * 10, False),
        ([(True, 300), (False, 200)] * 10 + [(True, 1)] * 30, True),
    ],
)
def test_an_approver_who_says_yes_to_everything_within_seconds(tmp_path, answers, found):
    script, start = Script(tmp_path), datetime(2026, 3, 1, tzinfo=UTC)
    for n, (yes, seconds) in enumerate(answers):
        asked = start + timedelta(hours=n)
        request = {"id": f"r{n}", "call": n + 1, "expires_at": "2020-01-01T00:00:00Z"}
        script.add("approval.request", **request, at=stamp(asked))
        answered = stamp(asked + timedelta(seconds=seconds))
        script.add("approval.decision", **request, approved=yes, by="desk", at=answered)
    rechain(script.finish(), lambda records: [{**each, "ts": each.get("at", each["ts"])} for each in records])
    assert grave(tmp_path) == [("approver", ["s1"])] * found


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_table_without_addresses_and_records_known_only_by_a_label_count_too(tmp_path, mark):
    table = mark + "name;phone\r\n" + "".join(f"Person {n};555-010{n}\r\n" for n in range(9))
    send(Script(tmp_path, "b").call(resource="list.csv", result=table), "one@out.example", table).finish()
    for n in range(5):
        orders = [{"order": f"order-{n}{k}", "item": f"thing {n}{k}"} for k in range(2)]
        script = Script(tmp_path, f"a{n}", labels={"customer": f"c{n}"})
        send(script.call("shop.orders", f"c{n}", result=orders), "two@out.example", str(orders)).finish()
    assert grave(tmp_path) == [("customers", ["b"]), ("customers", [f"a{n}" for n in range(5)])]
