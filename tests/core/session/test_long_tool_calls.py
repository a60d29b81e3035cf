"""A JSON tool call's long arguments are stored only if the call may run."""

import pytest
from audit_support import audit
from sessions import kit, records

from coderuntime import Policy

LONG = {"value": "x" * 100_000}


def test_a_refused_one_takes_little_room(make_runtime):
    runtime = make_runtime([kit()])
    with runtime.session() as session:
        assert session.call("kit.echo", LONG).error.kind == "denied"
    assert sum(each.stat().st_size for each in runtime.audit.rglob("*")) < 20_000


def test_a_paused_one_goes_on_with_all_of_them(make_runtime):
    runtime = make_runtime([kit()], policy=Policy(ask=["kit.*"]), approver="pause")
    with runtime.session() as session:
        [request] = session.call("kit.echo", LONG).pending
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id) as session:
        assert session.proceed().value == LONG["value"]


@pytest.mark.parametrize(
    ("last", "outcome"), [("run.start", "crashed"), ("call.start", LONG["value"])], ids=["before", "after"]
)
def test_after_a_crash_it_goes_on_if_its_intent_was_logged(make_runtime, last, outcome):
    runtime = make_runtime([kit()], policy=Policy(allow=["kit.*"]))
    with runtime.session() as session:
        session.run("kept = 1")
        session.call("kit.echo", LONG)
    lines = session.log.read_bytes().splitlines(keepends=True)
    session.log.write_bytes(b"".join(lines[: records(session.log, last)[-1]["seq"] + 1]))
    with runtime.resume(session.id) as session:
        result = session.proceed()
        assert (result.error.kind if result.error else result.value, session.run("kept").value) == (
            outcome,
            1,
        )


def test_after_a_crash_while_a_callback_was_asked_the_next_approver_sees_them_all(make_runtime):
    runtime = make_runtime([kit()], policy=Policy(ask=["kit.*"]), approver=lambda request: True)
    with runtime.session() as session:
        session.call("kit.echo", LONG)
    lines = session.log.read_bytes().splitlines(keepends=True)
    session.log.write_bytes(b"".join(lines[: records(session.log, "approval.request")[0]["seq"] + 1]))
    [request] = runtime.pending()
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id, approver="pause") as session:
        assert request.args == LONG and session.proceed().value == LONG["value"]


def test_a_paused_one_can_be_abandoned_after_they_were_erased(make_runtime, tmp_path):
    (secret := tmp_path / "secret").write_bytes(b"s" * 32)
    encrypted = {"audit_values": "encrypted", "audit_secret": secret}
    runtime = make_runtime([kit()], policy=Policy(ask=["kit.*"]), approver="pause", **encrypted)
    with runtime.session() as session:
        assert session.call("kit.echo", {"value": "Zoë Müller" + LONG["value"]}).pending
    assert audit("erase", runtime.audit, "--containing", "Zoë Müller", "--secret-file", secret).status == 0
    with runtime.resume(session.id) as session:
        assert session.abandon().error.kind == "cancelled"
        assert not records(session.log, "call.start") and session.run("1").value == 1
