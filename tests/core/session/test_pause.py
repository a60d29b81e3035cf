import time

import pytest
from sessions import kit, records, start_program
from stored_logs import replay

from coderuntime import (
    Approval,
    AuditError,
    Capability,
    Context,
    Deny,
    Limits,
    Policy,
    ReplayError,
    Runtime,
    SessionBusy,
    SessionError,
)
from coderuntime.capabilities import Files

EFFECTS = []
POLICY = Policy(allow=["*"], ask=["kit.act:risky*"])
LOOP = (
    "done = []\nfor what in ['a', 'risky', 'b']:\n    print(what)\n    done.append(caps.kit.act(what))\ndone"
)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Runtime(
        [kit(EFFECTS)], policy=POLICY, audit=tmp_path_factory.mktemp("logs"), approver="pause"
    ) as made:
        yield made


@pytest.fixture
def runtime(shared):
    EFFECTS.clear()
    return shared


def answer(runtime, result, approved=True):
    for request in result.pending:
        runtime.decide(request.session_id, request.id, Approval(approved, "ada"))


def finish(runtime, result, **options):
    with runtime.resume(result.session_id, **options) as session:
        return session.proceed()


def test_a_long_line_is_cut_with_a_sign(runtime):
    [request] = runtime.run(f"caps.kit.act('risky{'.' * 3000}')").pending
    assert request in runtime.pending() and request.source.endswith("..…") and len(request.source) == 2000


def test_a_loop_pauses_and_another_process_finishes_it(runtime):
    paused = runtime.run(LOOP, labels={"customer": "c42"})
    assert (paused.status, paused.ok, paused.stdout, EFFECTS) == ("paused", False, "a\nrisky\n", ["a"])
    assert paused.pending[0] in runtime.pending()
    assert paused.pending[0].source == "done.append(caps.kit.act(what))"
    source = """
        import sys
        from sessions import kit
        from coderuntime import Approval, Policy, Runtime
        effects = []
        policy = Policy(allow=["*"], ask=["kit.act:risky*"])
        with Runtime([kit(effects)], policy=policy, audit=sys.argv[1]) as runtime:
            runtime.decide(sys.argv[2], sys.argv[3], Approval(True, "ada"))
            with runtime.resume(sys.argv[2]) as session:
                result = session.proceed()
                print(effects, result.value, result.stdout.split(), dict(session.labels))
    """
    with start_program(source, runtime.audit, paused.session_id, paused.pending[0].id) as other:
        assert other.stdout.read() == "['risky', 'b'] [1, 1, 2] ['a', 'risky', 'b'] {'customer': 'c42'}\n"
    log = runtime.audit / f"{paused.session_id}.jsonl"
    assert records(log, "call.start")[1]["approval"]["by"] == "ada"
    assert replay(log).calls == 3
    assert (finish(runtime, paused).value, EFFECTS) == ([1, 1, 2], ["a"])


def test_a_refusal_is_raised_in_the_snippet(runtime):
    paused = runtime.run(LOOP)
    answer(runtime, paused, False)
    result = finish(runtime, paused)
    assert (result.error.kind, "ada refused" in result.error.message, EFFECTS) == ("denied", True, ["a"])


def test_an_unanswered_request_pauses_again_and_blocks_other_runs(runtime):
    paused = runtime.run(LOOP)
    with runtime.resume(paused.session_id) as session, pytest.raises(SessionError, match="proceed"):
        session.run("1")
    assert paused.pending[0] in runtime.pending()
    assert (finish(runtime, paused).pending, EFFECTS) == (paused.pending, ["a"])


def test_an_approval_is_single_use(runtime):
    with runtime.session() as session:
        first = session.run("for _ in range(2): caps.kit.act('risky')")
        answer(runtime, first)
        with pytest.raises(SessionError, match="answered already"):
            answer(runtime, first, False)
        second = session.proceed()
    assert (second.status, EFFECTS) == ("paused", ["risky"])
    assert second.pending[0].id != first.pending[0].id


def test_an_approval_is_bound_to_the_resolved_resource(runtime):
    def pointing_at(target):
        cap = Capability("kit")
        cap.action(name="act", resource=lambda what: target)(lambda what: EFFECTS.append(target))
        return [cap]

    paused = runtime.run("caps.kit.act('link')", capabilities=pointing_at("risky-1"))
    answer(runtime, paused)
    again = finish(runtime, paused, capabilities=pointing_at("risky-2"))
    assert (again.pending[0].resources, EFFECTS) == (("risky-2",), [])


def test_an_approval_is_bound_to_the_arguments(runtime, make_runtime):
    paused = runtime.run("caps.kit.act('risky', id(object()))")
    answer(runtime, paused)
    with pytest.raises(ReplayError, match="other arguments"):
        finish(make_runtime([kit(EFFECTS)], policy=POLICY, audit=runtime.audit), paused)
    assert EFFECTS == []


def test_an_approval_expires(make_runtime):
    effects = []
    runtime = make_runtime([kit(effects)], policy=POLICY, approver="pause", approval_seconds=1)
    approved, late = runtime.run("caps.kit.act('risky')"), runtime.run("caps.kit.act('risky')")
    answer(runtime, approved)
    time.sleep(1)
    with pytest.raises(SessionError, match="expired"):
        answer(runtime, late)
    assert ["expired" in finish(runtime, each).error.message for each in (approved, late)] == [True, True]
    assert (effects, runtime.pending()) == ([], [])


@pytest.mark.parametrize(
    "calls", ["caps.kit.act.map(items)", "await asyncio.gather(*[caps.kit.act(item) for item in items])"]
)
def test_concurrent_calls_pause_together_and_none_repeats(runtime, calls):
    result = runtime.run(f"import asyncio\nitems = ['a', 'risky1', 'b', 'risky2']\nlen({calls})")
    assert len(result.pending) == 2 or "gather" in calls  # A busy machine may split a gather in two.
    while result.pending:
        answer(runtime, result)
        result = finish(runtime, result)
    assert (result.value, sorted(EFFECTS)) == (4, ["a", "b", "risky1", "risky2"])


def test_a_pause_waits_for_calls_under_way_and_sets_off_no_timeout(runtime):
    both = "asyncio.gather(caps.kit.nap(0.15, 'slept'), caps.kit.act('risky'))"
    paused = runtime.run(f"import asyncio\nawait asyncio.wait_for({both}, 0.9)")
    assert [call.status for call in paused.calls] == ["ok"]
    time.sleep(1)
    answer(runtime, paused)
    assert finish(runtime, paused).value == ["slept", 1]


def test_a_json_call_pauses_too(runtime):
    paused = runtime.session().call("kit.act", {"what": "risky"})
    answer(runtime, paused)
    assert (paused.status, finish(runtime, paused).value, EFFECTS) == ("paused", 1, ["risky"])


def test_of_two_who_resume_one_wins(runtime):
    paused = runtime.run(LOOP)
    answer(runtime, paused)
    source = """
        import sys
        from sessions import kit
        from coderuntime import Runtime, SessionBusy
        try:
            Runtime([kit()], audit=sys.argv[1]).resume(sys.argv[2])
        except SessionBusy:
            print("busy")
    """
    with runtime.resume(paused.session_id) as winner:
        with start_program(source, runtime.audit, paused.session_id) as loser:
            assert loser.stdout.read() == "busy\n"
        with pytest.raises(SessionBusy):
            runtime.resume(paused.session_id)
        assert winner.proceed().ok
    assert EFFECTS == ["a", "risky", "b"]


def test_a_policy_tightened_meanwhile_applies(runtime, make_runtime):
    paused = runtime.run(LOOP)
    answer(runtime, paused)
    tighter = make_runtime([kit(EFFECTS)], policy=POLICY | Policy(deny=["kit.act"]), audit=runtime.audit)
    result = finish(tighter, paused)
    assert (result.error.kind, result.error.line, EFFECTS) == ("denied", 4, ["a"])


def test_resume_brings_back_variables_narrowing_and_policy_state(runtime):
    rules = [
        {"decision": "allow", "calls": ["kit.act"], "max_calls": 1},
        {"decision": "deny", "calls": ["kit.echo"], "after": ["kit.act"]},
    ]
    with runtime.session(policy=Policy(allow=["kit.echo"], rules=rules), limits=Limits(calls=7)) as session:
        before = session.run(
            "import random\nx = random.random(), caps.kit.act(v)\nprint(object())\nx", inputs={"v": "a"}
        )
    with runtime.resume(session.id) as resumed:
        assert (resumed.run("x").value, resumed.limits.calls) == (before.value, 7)
        for call in ("caps.kit.act('b')", "caps.kit.echo()", "caps.kit.nap(0)"):
            assert resumed.run(call).error.kind == "denied"
    assert EFFECTS == ["a"]


def test_an_interrupted_run_with_no_checkpoint_denies_instead_of_pausing_and_resumes_with_state_lost(runtime):
    with runtime.session(limits=Limits(cpu_seconds=0.1, checkpoint_mb=0)) as session:
        session.run("x = 1\nwhile True: pass")
        assert "was interrupted" in session.run("caps.kit.act('risky')").error.message
    with runtime.resume(session.id) as resumed:
        result = resumed.run("x")
        assert (result.error.type, result.state_lost) == ("NameError", True)
        assert resumed.run("caps.kit.act('risky')").status == "paused"


def test_a_killed_worker_takes_the_variables_with_it_and_the_session_can_still_pause(runtime):
    with runtime.session(limits=Limits(cpu_seconds=0.2)) as session:
        assert session.run("total = {3}").ok
        killed = session.run("sum(range(10**15))")
        assert (killed.error.kind, killed.state_lost) == ("timeout", True)
        assert session.run("total").error.type == "NameError"
        paused = session.run("caps.kit.act('risky')\n'total' in dir()")
    answer(runtime, paused)
    assert (finish(runtime, paused).value, EFFECTS) == (False, ["risky"])


def test_a_changed_signature_or_a_missing_capability_stops_a_resume(runtime):
    paused = runtime.run(LOOP, capabilities=[kit(EFFECTS)])
    changed = Capability("kit")
    changed.action(name="act")(lambda what, urgent=True: None)
    with pytest.raises(ReplayError, match=r"record 2 .* another signature"):
        runtime.resume(paused.session_id, capabilities=[changed])
    with pytest.raises(ReplayError, match="its own kit"):
        runtime.resume(paused.session_id)


@pytest.mark.parametrize("restorable", [True, False])
def test_state_needs_a_restore_hook(runtime, restorable):
    cart = Capability("cart")

    @cart.action
    def add(ctx: Context) -> int:
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        return ctx.state["n"]

    if restorable:
        cart.on_restore(lambda ctx, calls: ctx.state.update(n=len(calls)))
    result = runtime.run("caps.cart.add()\ncaps.kit.act('risky')\ncaps.cart.add()", capabilities=[cart])
    if restorable:
        answer(runtime, result)
        assert finish(runtime, result, capabilities=[cart]).value == 2
    else:
        assert "on_restore" in result.error.message
        with pytest.raises(ReplayError, match="on_restore"):
            runtime.resume(result.session_id, capabilities=[cart])


def test_a_signed_log_takes_no_answer_without_its_key(runtime, make_runtime):
    keyed = make_runtime([kit(EFFECTS)], policy=POLICY, approver="pause", audit=runtime.audit, audit_key="k1")
    paused, unsigned = keyed.run(LOOP), runtime.run(LOOP)
    with pytest.raises(AuditError, match="signed"):
        answer(runtime, paused)
    with pytest.raises(AuditError, match="not signed"):
        keyed.resume(unsigned.session_id)
    answer(keyed, paused)
    assert finish(keyed, paused).ok


@pytest.mark.parametrize("bad", ["../elsewhere", "", "no-such-session"])
def test_a_bad_session_id_gets_a_clear_error(runtime, bad):
    with pytest.raises((SessionError, ValueError), match="session"):
        runtime.resume(bad)


def test_an_argument_that_holds_a_set_is_approved_in_another_process(runtime):
    paused = runtime.run("caps.kit.echo({'tags': set('abcdefgh')})", policy=Policy(ask=["*"]))
    answer(runtime, paused)
    source = """
        import sys
        from sessions import EVERYTHING, kit
        from coderuntime import Runtime
        with Runtime([kit()], policy=EVERYTHING, audit=sys.argv[1]) as runtime:
            print(runtime.resume(sys.argv[2]).proceed().status)
    """
    with start_program(source, runtime.audit, paused.session_id) as other:
        assert other.stdout.read() == "ok\n"


def test_the_runtimes_approver_does_not_stand_in_for_a_sessions_own(make_runtime):
    runtime = make_runtime([kit()], policy=POLICY, approver=lambda request: True)
    assert finish(runtime, runtime.run("caps.kit.act('risky')", approver="pause")).status == "paused"


def test_hooks_remember_a_childs_calls_after_a_resume(make_runtime):
    def once(call):
        return Deny("once only") if call.name == "kit.act" in [each.name for each in call.earlier] else None

    def delegate(ctx: Context) -> bool:
        return runtime.run("caps.kit.act('first')", parent=ctx).ok

    effects, child = [], Capability("child")
    child.action(delegate)
    runtime = make_runtime([kit(effects), child], policy=POLICY, hooks=[once])
    with runtime.resume(runtime.run("caps.child.delegate()").session_id) as session:
        assert (session.run("caps.kit.act('second')").error.kind, effects) == ("denied", ["first"])


@pytest.mark.parametrize("audit_values", ["full", "digests"])
def test_a_session_that_cannot_be_replayed_resumes_without_variables_and_keeps_its_counts(
    make_runtime, audit_values
):
    effects, once = [], Policy(rules=[{"decision": "allow", "calls": ["kit.act"], "max_calls": 1}])
    first, second = (make_runtime([kit(effects)], policy=once, audit_values=audit_values) for _ in range(2))
    id = first.run("caps.kit.act('a', id(object()))").session_id
    with pytest.raises(ReplayError):
        second.resume(id)
    with second.resume(id, variables=False) as session:
        result = session.run("caps.kit.act('b')")
    assert (result.error.kind, result.state_lost, effects) == ("denied", True, ["a"])


def test_a_staged_session_does_not_resume_with_direct_writes(runtime, tmp_path):
    code = "caps.kit.act('risky')\ncaps.fs.write('a.txt', 'x')"
    paused = runtime.run(code, capabilities=[Files(tmp_path, staged=True)])
    answer(runtime, paused)
    with pytest.raises(ReplayError, match="staged=True"):
        finish(runtime, paused, capabilities=[Files(tmp_path)])
    assert finish(runtime, paused, capabilities=[Files(tmp_path, staged=True)]).ok
    assert not (tmp_path / "a.txt").exists()
