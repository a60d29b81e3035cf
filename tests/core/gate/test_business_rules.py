"""Labels, totals and vouched values, through the gate and on both stores."""

import json
import subprocess
import sys
import time
from collections import namedtuple
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from coderuntime import Capability, CapabilityError, ConfigError, Context, OutcomeUnknown, Policy
from coderuntime.core.gate import handlers, records

DAILY = {
    "decision": "allow",
    "calls": "shop.refund",
    "max_total": {"amount": 500},
    "per": "labels.customer",
    "window": "24h",
}
KNOWN = {"decision": "allow", "calls": "mail.send", "vouched": {"to": ["user", "crm.*:email"]}}
OTHERS = Policy(allow=["crm.*", "shop.delegate"])
ACME, SECRET = {"customer": "acme"}, b"0123456789abcdef" * 2


@pytest.fixture
def done():
    return []


@pytest.fixture
def start(make_runtime, done):
    shop, crm, mail = Capability("shop"), Capability("crm"), Capability("mail")

    @shop.action(resource="order")
    def refund(order: str, amount: float) -> None:
        done.append(amount)
        if order in ("unknown", "failed"):
            raise (OutcomeUnknown if order == "unknown" else CapabilityError)("No answer.")

    @crm.action
    def batch(ctx: Context, order: str, amount: float) -> None:
        ctx.require("shop.refund", order)
        done.append(amount)

    @shop.action
    def delegate(ctx: Context, name: str, args: dict) -> bool:
        with ctx.context.session(parent=ctx, labels={"role": "admin", "customer": "other"}) as child:
            return child.call(name, args).ok

    @crm.action(effect="read")
    def contacts() -> Iterator[object]:
        yield {"team": [{"email": ["ann@corp.test"], "note": "eve@evil.test"}]}
        yield namedtuple("Row", "email")("row@corp.test")

    @crm.action(effect="read", sensitive="return")
    def private() -> dict:
        return {"email": "hidden@corp.test"}

    @mail.action
    def send(to) -> None:
        done.append(to)

    return lambda *rules, **options: make_runtime(
        [shop, crm, mail], policy=Policy(rules=rules) | OTHERS, **options
    )


def refund(session, amount, order="o1", name="shop.refund"):
    result = session.call(name, {"order": order, "amount": amount})
    return "ok" if result.ok else result.error.message


def left(runtime):
    with runtime.session(labels=ACME) as session:
        return float(refund(session, 501).partition(", and ")[2].partition(" is left")[0])


def test_a_total_holds_under_map_and_across_sessions_and_restarts(start, either_store, done):
    runtime = start(DAILY, audit=either_store)
    code = "try: caps.shop.refund.map([(f'o{n}', 30) for n in range(12)])\nexcept PermissionDenied: pass"
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda _: runtime.run(code, labels=ACME).ok, range(3)))
    assert sum(done) == 480
    runtime.close()
    runtime = start({**DAILY, "id": "renamed", "max_total": {"amount": 490}}, audit=either_store)
    assert left(runtime) == 10
    with runtime.session(labels={"customer": "other"}) as session:
        assert refund(session, 400) == "ok"
        refusal = refund(session, 100)
    assert "and 90 is left. The window reopens" in refusal
    assert "acme" not in refusal


SPENDER = """
import sys
from coderuntime import Policy
from coderuntime.core.policy import CountedCall
from coderuntime.core.policy.counts import StoredCounts
from coderuntime.stores.opening import open_store
rules = [{"decision": "allow", "calls": each, "max_calls": 40, "per": "all"} for each in sys.argv[2:]]
ledger = Policy(rules=rules).ledger({}, StoredCounts(open_store(sys.argv[1])))
print(flush=True), input()
calls = [CountedCall("a.b", "write", {}, [("a.b", None)]) for _ in range(30)]
print(sum(ledger.reserve(call, call.own_checks()) is None for call in calls))
"""


def test_processes_that_reserve_at_once_share_the_limit(start, either_store):
    start(audit=either_store)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    orders = (["a.*", "*.b"], ["*.b", "a.*"])
    spenders = [subprocess.Popen([sys.executable, "-c", SPENDER, either_store, *o], **pipes) for o in orders]
    for each in spenders:
        each.stdout.readline()
    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(lambda each: int(each.communicate(b"\n")[0]), spenders)) == 40


@pytest.mark.parametrize("per", [{"per": "labels.customer"}, {}], ids=["shared", "own"])
def test_only_a_call_that_certainly_did_not_start_is_given_back(start, done, monkeypatch, per):
    runtime = start({"decision": "allow", "calls": "shop.refund", "max_total": {"amount": 500}, **per})
    with runtime.session(labels=ACME) as session:
        assert refund(session, 100, "unknown") != "ok" != refund(session, 100, "failed")
        with monkeypatch.context() as patch:
            begin = handlers._begin
            patch.setattr(handlers, "_begin", lambda *args: (session.cancel(), begin(*args)))
            assert refund(session, 300) != "ok"
        assert "and 300 is left" in refund(session, 301)
    with runtime.resume(session.id) as session:
        assert "and 300 is left" in refund(session, 301)
    assert done == [100, 100]


def test_a_call_is_denied_if_its_count_cannot_be_read(start, tmp_path, done):
    with start(DAILY).session(labels=ACME) as session:
        assert refund(session, 1) == "ok"
        (tmp_path / "logs/.counts/counts.sqlite").write_bytes(b"damaged" * 100)
        result = session.call("shop.refund", {"order": "o1", "amount": 2})
    assert (result.error.kind, done) == ("denied", [1])
    assert "can't be read" in result.error.message


def test_a_paused_call_holds_nothing_and_is_checked_again_after_its_approval(start, either_store, done):
    runtime = start({**DAILY, "decision": "ask"}, audit=either_store, approver="pause")
    sessions = [runtime.session(labels=ACME) for _ in range(2)]
    for session in sessions:
        paused = session.call("shop.refund", {"order": "o1", "amount": 300})
        runtime.decide(session.id, paused.pending[0].id, True)
    assert sessions[0].proceed().ok
    assert "200 is left" in sessions[1].proceed().error.message
    assert (done, left(runtime)) == ([300], 200)


def test_what_is_spent_while_an_approver_thinks_is_not_spent_again(start, done):
    def approver(request):
        with runtime.session(labels=ACME, approver=lambda _: True) as other:
            return refund(other, 400) == "ok"

    runtime = start({**DAILY, "decision": "ask"}, approver=approver)
    with runtime.session(labels=ACME) as session:
        assert "100 is left" in refund(session, 300)
    assert done == [400]


def test_a_run_that_crashed_after_reserving_is_counted_once(start, either_store, done, monkeypatch):
    runtime, write_start = start(DAILY, audit=either_store), records.write_start

    def crash(state, *args):
        state.log.commit()
        state.log.release()  # The log ends here, as if the host had died.
        write_start(state, *args)

    with monkeypatch.context() as patch:
        patch.setattr(records, "write_start", crash)
        patch.setattr("coderuntime.core.policy.CountedCall.give_back", lambda _: None)
        with runtime.session(labels=ACME) as session:
            assert refund(session, 300) != "ok"
    assert (done, left(runtime)) == ([], 200)
    with runtime.resume(session.id) as session:
        assert session.proceed().ok
    assert (done, left(runtime)) == ([300], 200)


def test_a_new_session_with_an_old_id_replaces_none_of_its_calls(start):
    runtime = start(DAILY)
    for _ in range(2):
        with runtime.session(id="again", labels=ACME) as session:
            assert refund(session, 200) == "ok"
        session.log.unlink()
    assert left(runtime) == 100


def test_a_sessions_own_window_and_total_come_back_from_its_log(start, monkeypatch):
    runtime = start({key: each for key, each in DAILY.items() if key != "per"})
    with runtime.session() as session:
        assert refund(session, 499.9) == "ok"
    with runtime.resume(session.id) as session:
        assert "and 0.1 is left" in refund(session, 1)
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    with runtime.resume(session.id) as session:
        assert refund(session, 500) == "ok"


def test_a_total_that_the_log_withholds_comes_back_as_spent(start):
    runtime = start(
        {"decision": "allow", "calls": "shop.refund", "max_total": {"amount": 9}}, audit_values="digests"
    )
    with runtime.session() as session:
        assert refund(session, 1) == "ok"
    with runtime.resume(session.id, variables=False) as session:
        assert "and 0 is left" in refund(session, 1)


def test_checks_and_children_obey_the_same_rules_and_a_child_gains_nothing_by_a_label(start, done):
    admin = {"decision": "allow", "calls": "mail.send", "labels": {"role": "admin"}}
    runtime = start({**DAILY, "resources": "${labels.customer}/*"}, admin)
    with runtime.session(labels=ACME, context=runtime) as session:

        def child(name, **args):
            return session.call("shop.delegate", {"name": name, "args": args}).value

        assert refund(session, 200, "acme/1", "crm.batch") == "ok"
        assert "no rule allows" in refund(session, 1, "other/1", "crm.batch")
        assert child("shop.refund", order="acme/1", amount=200)
        assert not child("shop.refund", order="acme/1", amount=200)
        assert not child("shop.refund", order="other/1", amount=1)
        assert not child("mail.send", to="a")
        assert "100 is left" in refund(session, 200, "acme/1", "crm.batch")
    assert done == [200, 200]


def test_the_menu_and_the_advice_follow_a_sessions_labels(start):
    theirs = {
        "decision": "allow",
        "calls": "shop.refund",
        "labels": {"customer": "rival"},
        "resources": "rival/*",
    }
    runtime = start(theirs, {**KNOWN, "labels": ACME})
    assert "refund(" in runtime.describe()
    with runtime.session(labels=ACME) as session:
        assert "rival" not in refund(session, 1)
        assert session.run("'refund' in dir(caps.shop)").value is False
    with runtime.resume(session.id) as session:
        assert "refund(" not in session.describe()
        assert "mail.send" in session.actions()
    with runtime.session(labels={"customer": "rival"}) as session:
        assert {"shop.refund", "mail.send"} & session.actions().keys() == {"shop.refund"}


def test_an_mcp_servers_menu_follows_the_labels_that_it_gives_its_sessions(start):
    menu = pytest.importorskip("coderuntime.adapters.mcp.menu", reason="needs the extra `mcp`")
    runtime = start({**DAILY, "labels": {"role": "support"}})
    for labels, offered in (({"role": "guest"}, False), ({"role": "support"}, True), (ACME, True)):
        assert ("refund(" in menu.tools(runtime, labels, handles=False)[0].description) is offered
        assert ("refund(" in menu.search(runtime, labels, "refund")) is offered


def sends(session, to):
    return session.call("mail.send", {"to": to}).ok


def test_only_values_that_the_host_has_seen_are_vouched_for(start, done):
    with start(KNOWN).session() as session:
        assert not sends(session, "ann@corp.test")
        session.vouch("bob@corp.test", [7, 1])
        code = "rows = caps.crm.contacts()\nrows[0]['team'][0]['email'].append('eve@evil.test')\n"
        assert session.run(code + "caps.mail.send('ann@corp.test')").ok
        assert all(sends(session, to) for to in (["bob@corp.test", "row@corp.test"], 7.0, []))
        refused = ("eve@evil.test", ["bob@corp.test", "eve@evil.test"], "Bob@corp.test", "7", True, None, {})
        assert not any(sends(session, to) for to in refused)
        assert (
            "if to comes from the user or email in a result of crm.*"
            in session.run("caps.mail.send(0)").observation
        )
        with pytest.raises(ConfigError, match="can't be vouched for"):
            session.vouch(object())
    assert len(done) == 4


@pytest.mark.parametrize("values", ["full", "digests", "encrypted"])
def test_vouches_survive_a_resume_and_neither_they_nor_counts_are_stored_in_clear(start, tmp_path, values):
    options = {"audit_values": values, "audit_secret": SECRET if values == "encrypted" else None}
    runtime = start(KNOWN, {**DAILY, "per": ["labels.customer", "resource"]}, **options)
    with runtime.session(labels=ACME) as session:
        session.vouch("typed@corp.test")
        assert session.call("crm.private").ok
        assert refund(session, 1, "order-canary") == "ok"
    stored = {path: path.read_bytes() for path in (tmp_path / "logs").rglob("*") if path.is_file()}
    assert not any(b"@corp.test" in data for data in stored.values())
    counts = stored[tmp_path / "logs/.counts/counts.sqlite"]
    assert b"acme" not in counts and b"canary" not in counts
    with runtime.resume(session.id, variables=False) as session:
        assert sends(session, ["typed@corp.test", "hidden@corp.test"])
        assert not sends(session, "[redacted]")


def test_digests_of_one_value_differ_between_logs(start):
    runtime, logged = start(KNOWN), []
    for _ in range(2):
        with runtime.session() as session:
            session.vouch("1234")
        logged += json.loads(Path(session.log).read_text().splitlines()[1])["vouches"]["user"]
    assert len(set(logged)) == 2


def test_a_conversation_keeps_its_vouches_past_a_checkpoint_and_a_new_rule(start, either_store):
    before = start(audit=either_store)
    with before.conversation("c42") as session:
        session.vouch("typed@corp.test")
        assert session.run("rows = caps.crm.contacts()\nseen = id(rows)").ok
    before.close()
    with start(KNOWN, audit=either_store).conversation("c42") as session:
        assert session.recovery.checkpoint
        assert session.run("caps.mail.send(['typed@corp.test', rows[1].email])").ok
        assert not sends(session, "eve@evil.test")
