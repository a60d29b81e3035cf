"""Whatever held a session back still does after a resume."""

import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from sessions import kit, records, start_program

from coderuntime import Ask, Capability, Context, Deny, Hook, Policy, Redact, ReplayError

KILLED_IN_A_HANDLER = """
    import os, runpy, signal, sys
    from coderuntime import Runtime
    test = runpy.run_path(sys.argv[1])
    die = lambda: os.kill(os.getpid(), signal.SIGKILL)
    runtime = Runtime(test["office"](die), policy=test["lookups"](2), audit=sys.argv[2])
    runtime.session(id="killed").run(sys.argv[3])
"""


def office(at_last=lambda: None):
    """Each action draws on `crm.*`, by itself or on its way. For "last" it then calls `at_last`."""
    crm, mail = Capability("crm", "People."), Capability("mail", "Letters.")

    @crm.action(effect="read", resource="who")
    def lookup(who: str) -> str:
        if who == "last":
            at_last()
        return who

    def after_lookup(ctx: Context, who: str) -> str:
        ctx.require("crm.lookup", who)
        return lookup(who)

    mail.action(name="send", effect="external")(after_lookup)
    mail.action(name="draft", effect="read")(after_lookup)
    return [crm, mail]


def lookups_left(session):
    return sum(session.call("crm.lookup", {"who": "x"}).ok for _ in range(3))


def lookups(most):
    rule = {"decision": "allow", "calls": ["crm.*"], "effects": ["read"], "max_calls": most}
    return Policy(allow=["mail.*"], rules=[rule])


@pytest.mark.parametrize("action", ["crm.lookup", "mail.send", "mail.draft"])
def test_a_count_drawn_in_a_handler_survives_a_kill_and_is_not_drawn_twice(make_runtime, tmp_path, action):
    with start_program(KILLED_IN_A_HANDLER, __file__, tmp_path / "logs", f"caps.{action}('last')") as host:
        assert host.wait() == -signal.SIGKILL
    log = tmp_path / "logs" / "killed.jsonl"
    assert len(records(log, "call.check")) == (action != "crm.lookup")
    as_killed = log.read_bytes()
    for most in (1, 2):  # With one, the read that is made again has itself spent the last count.
        runtime = make_runtime(office(), policy=lookups(most))
        for variables in (True, False):
            log.write_bytes(as_killed)
            with runtime.resume("killed", variables=variables) as session:
                assert session.proceed().ok == (variables and action != "mail.send")
            with runtime.resume("killed", variables=variables) as session:
                assert lookups_left(session) == most - 1


def test_counts_come_back_the_same_however_often_a_session_resumes(make_runtime):
    def fail():
        raise RuntimeError

    runtime = make_runtime(office(fail), policy=lookups(2))
    with runtime.session() as session:
        assert session.run("caps.mail.send('last')").error.kind == "capability"
    for variables in (True, False, True):
        with runtime.resume(session.id, variables=variables) as session:
            session.reset()
    with runtime.resume(session.id) as session:
        assert lookups_left(session) == 1


def second_asks(call):
    return Ask("one is enough") if call.earlier else None


def mask(call, result):
    return Redact("masked")


def at_most(most, call):
    return Deny("too many") if len(call.earlier) >= most else None


HOOKS = [second_asks, Hook(after=mask), partial(at_most, 9), partial(at_most, 2)]
FEWER = {
    "before at_most, before second_asks": [HOOKS[1], HOOKS[2]],
    "after mask": [HOOKS[0], Hook(before=mask), *HOOKS[2:]],
    "before at_most": HOOKS[:3],
}


@pytest.fixture
def hooked(make_runtime):
    """Makes runtimes with these hooks. Their effects are in `hooked.effects`."""

    def make(hooks):
        return make_runtime([kit(make.effects)], policy=Policy(allow=["*"]), hooks=hooks, approver="pause")

    make.effects = []
    return make


@pytest.mark.parametrize("missing", FEWER)
def test_a_resume_without_a_hook_refuses_and_changes_nothing(hooked, missing):
    runtime, without = hooked(HOOKS), hooked(FEWER[missing])
    paused = runtime.run("[caps.kit.act(each) for each in 'abc']")
    without.decide(paused.session_id, paused.pending[0].id, True)
    log = runtime.audit / f"{paused.session_id}.jsonl"
    before = log.read_bytes()
    assert records(log)[0]["hooks"] == ["before second_asks", "after mask", *["before at_most"] * 2]
    for variables in (True, False):
        with pytest.raises(ReplayError, match=f"missing now: {missing}. Give them again"):
            without.resume(paused.session_id, variables=variables)
    assert (log.read_bytes(), hooked.effects) == (before, ["a"])
    with runtime.resume(paused.session_id) as session:
        assert (session.proceed().error.kind, hooked.effects) == ("denied", ["a", "b"])


def test_a_hook_that_a_resume_added_is_needed_from_then_on(hooked):
    one, two = hooked([second_asks]), hooked([Hook(after=mask), second_asks])
    with one.session() as session:
        assert session.run("caps.kit.act('a')").value == 1
        paused = session.run("caps.kit.act('b')")
    one.decide(session.id, paused.pending[0].id, True)
    with two.resume(session.id) as elsewhere:
        assert elsewhere.proceed().value == "masked"
    for go_on in (session.proceed, partial(one.resume, session.id)):
        with pytest.raises(ReplayError, match="missing now: after mask"):
            go_on()
    two.resume(session.id).close()


def test_a_hook_is_needed_although_it_never_spoke_and_after_a_resume_that_did_nothing(hooked):
    runtime = hooked([second_asks])
    id = runtime.run("1").session_id
    runtime.resume(id).close()
    with pytest.raises(ReplayError, match="missing now: before second_asks"):
        hooked([]).resume(id)


def test_a_log_of_the_first_release_needs_the_hook_that_decided_in_it(make_runtime, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "fixtures/v1/released/hooked/logs", tmp_path / "logs")
    log = tmp_path / "logs" / "hooked.jsonl"
    before = log.read_bytes()
    name = next(each["rule"][5:] for each in records(log) if str(each.get("rule")).startswith("hook "))
    with pytest.raises(ReplayError, match=f"missing now: .*before {name}"):
        make_runtime().resume("hooked", variables=False)
    assert log.read_bytes() == before


def test_what_a_write_had_read_before_a_crash_still_switches_on_a_rule(make_runtime, tmp_path):
    cap, copies = Capability("c"), tmp_path / "copies"

    @cap.action(effect="write")
    def publish(ctx: Context) -> None:
        ctx.require("fs.read", "secrets/key")
        shutil.copytree(runtime.audit, copies)  # The log as a crash here would leave it.

    no_leaks = {"decision": "deny", "calls": "kit.act", "after": "fs.read:secrets/**"}
    policy = Policy(allow=["*"], rules=[no_leaks])
    runtime = make_runtime([cap, kit()], policy=policy)
    id = runtime.run("caps.c.publish()").session_id
    with make_runtime([cap, kit()], policy=policy, audit=copies).resume(id) as session:
        session.proceed()
        assert session.run("caps.kit.act('a')").error.kind == "denied"


def test_a_read_whose_outcome_a_crash_lost_still_switches_a_restriction_on(make_runtime):
    rules = [
        {"decision": "allow", "calls": ["kit.*"]},
        {"decision": "deny", "calls": ["kit.act"], "after": ["kit.echo"]},
    ]
    runtime = make_runtime([kit(effects := [])], policy=Policy(rules=rules))
    with runtime.session() as session:
        session.run("print(caps.kit.echo('secret'))")
    lines = session.log.read_bytes().splitlines(keepends=True)
    session.log.write_bytes(b"".join(lines[: records(session.log, "call.start")[0]["seq"] + 1]))
    with runtime.resume(session.id, variables=False) as session:
        assert session.run("caps.kit.act('send')").error.kind == "denied"
    assert not effects
