import pytest
from audit_scenarios import POLICY
from audit_support import FIXTURES, Script, audit

from coderuntime import Policy
from coderuntime.audit.redecide import redecide
from coderuntime.core.journal.folder import LogFile

SMALL = {"decision": "allow", "calls": ["shop.refund"], "args": {"amount": {"maximum": 100}}}


def verdicts(logs, policy):
    logs = list(map(LogFile, logs))
    return [(each.name, each.now) for each in redecide(logs, policy, pytest.fail) if each.now != each.was]


def test_the_recorded_policy_changes_nothing():
    assert verdicts(sorted(FIXTURES.glob("*.jsonl")), POLICY) == []


def test_the_command_lists_what_would_change(tmp_path):
    (tmp_path / "new.toml").write_text(
        '[[rule]]\ndecision = "allow"\ncalls = ["fs.*", "mail.*"]\n'
        '[[rule]]\ndecision = "allow"\ncalls = ["shop.refund"]\nargs = { amount = { maximum = 100 } }\n'
        '[[rule]]\nid = "leak"\ndecision = "deny"\ncalls = ["mail.*"]\nafter = ["fs.read:secrets/**"]\n'
    )
    ran = audit("replay", FIXTURES / "refunds.jsonl", "--policy", tmp_path / "new.toml", "--json")
    assert (ran.status, ran.json["calls"]) == (1, 8)
    assert [(each["resources"], each["was"], each["now"]) for each in ran.json["changes"]] == [
        (["orders/1041"], "ask", "allow"),
        (["orders/1042"], "ask", "deny"),
        ([".env"], "deny", "allow"),
        ([".env"], "deny", "allow"),
        (["partner@example.com"], "allow", "deny"),
    ]
    assert ran.json["changes"][-1]["rule"] == "leak"


def test_a_call_that_is_now_denied_does_not_trigger_after(tmp_path):
    log = Script(tmp_path).call(resource="secrets/a").call("mail.send", None).finish()
    rule = {"decision": "deny", "calls": ["mail.*"], "after": ["fs.read:secrets/**"]}
    assert verdicts([log], Policy(allow=["mail.*"], rules=[rule])) == [("fs.read", "deny")]


def test_a_child_draws_on_its_parents_count_and_is_judged_once(tmp_path):
    child = Script(tmp_path, "child", parent={"session": "parent", "call": 1}).call().finish()
    parent = Script(tmp_path, "parent").call().add("session.child", child="child", call=1).finish()
    policy = Policy(rules=[{"decision": "allow", "calls": ["fs.read"], "max_calls": 1}])
    rulings = redecide([LogFile(child), LogFile(parent)], policy, pytest.fail)
    assert [(each.session, each.now) for each in rulings] == [("parent", "allow"), ("child", "deny")]


def test_what_a_search_met_is_judged_too():
    policy = Policy(allow=["*"], deny=["fs.read:src/client.py"])
    rulings = redecide([LogFile(FIXTURES / "refunds.jsonl")], policy, pytest.fail)
    assert [(each.resources, each.now) for each in rulings if each.during == "fs.search"] == [
        (["src/client.py"], "deny")
    ]


def test_refusals_that_were_not_the_policys_stand(tmp_path):
    script = Script(tmp_path, narrowing=Policy(allow=["fs.*"]).to_data())
    script.call("mail.send", None, "denied", rule=None, reason="no rule allows mail.send.")
    script.call(status="denied", rule="hook office_hours")
    script.call(resource=None, status="denied", rule=None, reason="../a is outside the root.")
    assert verdicts([script.finish()], Policy(allow=["*"])) == []


def test_an_argument_that_was_not_stored_gives_unknown_not_a_guess():
    found = verdicts([FIXTURES / "digests" / "digests.jsonl"], Policy(allow=["fs.*"], rules=[SMALL]))
    assert found == [("shop.refund", "unknown")] * 2
