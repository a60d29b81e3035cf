import asyncio
import time

import pytest
from sessions import kit, records

from coderuntime import Approval, Ask, ConfigError, Deny, Hook, Limits, Policy, Redact, Runtime

EFFECTS = []
POLICY = Policy(allow=["kit.*"], ask=["kit.act:risky*"], deny=["kit.act:never"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Runtime(
        [kit(EFFECTS)], policy=POLICY, audit=tmp_path_factory.mktemp("logs"), approval_seconds=1
    ) as made:
        yield made


@pytest.fixture
def runtime(shared):
    EFFECTS.clear()
    return shared


def test_the_approver_sees_the_call_and_the_log_names_who_agreed(runtime):
    seen = []
    with runtime.session(
        labels={"a": "b"}, approver=lambda r: seen.append(r) or Approval(True, "ada", "fine")
    ) as s:
        assert s.run("caps.kit.act('safe')\ncaps.kit.act('risky', '3')").ok
    (request,) = seen
    assert (request.session_id, request.labels, request.name, request.line) == (
        s.id,
        {"a": "b"},
        "kit.act",
        2,
    )
    assert (request.args, request.resources) == ({"what": "risky", "amount": 3}, ("risky",))
    (decision,) = records(s.log, "approval.decision")
    assert (decision["by"], decision["approved"], decision["channel"]) == ("ada", True, "callback")
    assert EFFECTS == ["safe", "risky"]


async def agree_later(request):
    await asyncio.sleep(0)
    return True


@pytest.mark.parametrize(
    ("approver", "happens"),
    [
        (lambda r: True, True),
        (agree_later, True),
        (lambda r: False, False),
        (lambda r: Approval(False, "ada", "too much"), False),
        (lambda r: "no", False),
        (lambda r: Approval("no"), False),
        (lambda r: 1 / 0, False),
        (lambda r: time.sleep(2) or True, False),
        (None, False),
    ],
)
def test_only_a_clear_and_timely_yes_lets_the_call_through(runtime, approver, happens):
    result = runtime.run("caps.kit.act('risky')", approver=approver)
    assert (result.error and result.error.kind, EFFECTS) == ((None, ["risky"]) if happens else ("denied", []))


def test_an_approver_cannot_change_the_call_or_overrule_a_deny(runtime):
    result = runtime.run(
        "caps.kit.act('risky')\ncaps.kit.act('never')", approver=lambda r: r.args.update(what="never") or True
    )
    assert (result.error.kind, EFFECTS) == ("denied", ["risky"])


def test_the_wall_clock_stops_while_the_approver_thinks(runtime):
    slow = lambda request: time.sleep(0.6) or True  # noqa: E731
    assert runtime.run("caps.kit.act.map(['risky'] * 2)", approver=slow, limits=Limits(wall_seconds=0.8)).ok


def test_a_yes_that_comes_after_a_cancel_starts_nothing(runtime):
    with runtime.session(approver=lambda request: session.cancel() or True) as session:
        assert (session.run("caps.kit.act('risky')").error.kind, EFFECTS) == ("cancelled", [])
    assert [each["approved"] for each in records(session.log, "approval.decision")] == [False]
    assert [each["status"] for each in records(session.log, "call.end")] == ["denied"]


def test_a_hook_may_deny_or_ask_and_never_grant(make_runtime):
    def before(call):
        answers = {"stop": Deny("not today"), "ask": Ask("sure?"), "never": None, "risky": None, "odd": True}
        return answers[call.args["what"]]

    effects = []
    runtime = make_runtime(
        [kit(effects)], policy=POLICY, hooks=[before], approver=lambda r: r.reason == "sure?"
    )
    code = "caps.kit.act.map(['stop', 'ask', 'never', 'risky', 'odd', 'raises'], return_exceptions=True)"
    calls = runtime.run(code).calls
    assert ([call.status for call in calls], effects) == (["denied", "ok", *["denied"] * 4], ["ask"])
    assert calls[0].rule == "hook before" and "not today" in calls[0].error


def test_a_hook_sees_calls_that_are_still_running(make_runtime):
    def cap_total(call):
        total = call.args["amount"] + sum(c.args["amount"] for c in call.earlier if c.status != "denied")
        return Deny("over 100") if total > 100 else None

    effects = []
    make_runtime([kit(effects)], policy=POLICY, hooks=[cap_total]).run("caps.kit.act.map([('x', 40)] * 9)")
    assert effects == ["x", "x"]


def test_an_after_hook_redacts_or_withholds_for_the_snippet_and_the_log(make_runtime):
    def after(call, result):
        return {"one": Redact("***"), "two": Deny("private")}[result[:3]]

    with make_runtime([kit()], policy=POLICY, hooks=[Hook(after=after)]).session() as session:
        results = [session.run(f"caps.kit.echo('{word}-' + 'secret')") for word in ("one", "two", "boom")]
    assert [result.value or result.error.kind for result in results] == ["***", "denied", "denied"]
    assert "secret" not in str(records(session.log, "call.end"))


def test_an_async_hook_is_refused_at_start(make_runtime):
    with pytest.raises(ConfigError, match="plain function"):
        make_runtime(hooks=[agree_later])
