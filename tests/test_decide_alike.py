"""For any policy and any calls, a live session, a resumed one and `audit replay --policy` decide alike.

A case is played twice: in one session that stays open, and in one that is closed and resumed between steps,
or while a call waits for approval. A failing case is shrunk only under `make stress`, since that is slow.
"""

import json
import os
import tempfile
import threading
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from inline_command import command

from coderuntime import (
    Approval,
    Capability,
    CapabilityError,
    Context,
    Limits,
    OutcomeUnknown,
    Policy,
    Resource,
    Runtime,
)
from coderuntime.capabilities import Files
from coderuntime.core.isolation.pool import Pool

pytestmark = [pytest.mark.stress, pytest.mark.filterwarnings("ignore:The rule .* protects less")]

EFFECTS = {"crm.lookup": "read", "crm.update": "write", "crm.merge": "write", "mail.send": "external"}
# crm.merge performs an operation of its own capability, and mail.send one of another's.
OPERATIONS = {"crm.merge": "crm.update", "mail.send": "crm.lookup"}
NAMES = ["a/x", "a/y", "b/x"]
REFUSED_NAME = "a/y"


@dataclass
class Step:
    """`how` the calls are made, and what the second session does `before` that."""

    calls: list[tuple[str, dict]] = field(default_factory=list)
    how: str = "run"
    before: str = "resume"


@dataclass
class Case:
    """Each rule is a policy file's table. With `open`, a last rule allows whatever is left."""

    rules: list[dict]
    steps: list[Step]
    narrowing: list[dict] = field(default_factory=list)
    open: bool = True
    labels: dict = field(default_factory=dict)


@pytest.fixture(scope="module", autouse=True)
def one_pool_and_no_waiting_for_the_disk():
    """Each case needs its own runtime, but not its own fork server, and none of them cuts the power."""
    make, close = cache(Pool), Pool.close
    made = set()

    def shared(*settings):
        made.add(pool := make(*settings))
        return pool

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("coderuntime.api.runtime.Pool", shared)
        patch.setattr(Pool, "close", lambda pool: None)
        for name in ("fsync", "fdatasync"):
            patch.setattr(os, name, lambda descriptor: None, raising=False)
        yield
    for pool in made:
        close(pool)


def capabilities():
    """A session's context is its runtime, and a list for its effects."""
    made = {name: Capability(name) for name in ("crm", "mail", "team")}

    def add(name):
        def act(ctx: Context, who: str, amount: int | None = 1, checks: tuple = (), end="ok", also=None):
            passed = [getattr(ctx, method)(other, resource) for method, other, resource in checks]
            ctx.context[1].append((name, who, passed))
            if end != "ok":
                raise {"error": CapabilityError, "unknown": OutcomeUnknown, "bug": KeyError}[end](
                    "It failed."
                )
            return {"passed": passed, "who": [also]}

        def touched(who: str, also):
            if who == "nobody":
                raise CapabilityError("There is no such name.")
            return [Resource(who), *([Resource(also, OPERATIONS.get(name))] if also else [])]

        owner, _, action = name.partition(".")
        made[owner].action(act, name=action, effect=EFFECTS[name], resource=touched)

    for name in EFFECTS:
        add(name)

    @made["team"].action
    def delegate(ctx: Context, code: str) -> list:
        with ctx.context[0].session(parent=ctx, context=ctx.context) as child:
            return child.run(code).value

    return list(made.values())


def snippet(step):
    def attempt(call):
        return f"try: got.append({call})\nexcept Exception as error: got.append(type(error).__name__)\n"

    if step.how == "map":
        name = step.calls[0][0]
        items = [args for other, args in step.calls if other == name]
        return f"got = []\n{attempt(f'caps.{name}.map({items!r})')}got"
    code = "".join(["got = []\n", *(attempt(f"caps.{name}(**{args!r})") for name, args in step.calls), "got"])
    return f"caps.team.delegate({code!r})" if step.how == "child" else code


def approver(request):
    return Approval(REFUSED_NAME not in map(str, request.args.values()), "alice")


def take(session, step):
    if step.how == "vouch":
        return session.vouch(step.calls[0][1].get("who"))
    if step.how in ("commit", "discard", "reset"):
        getattr(session, step.how)()
        return None
    return session.call(*step.calls[0]) if step.how == "call" else session.run(snippet(step))


def write_policy(path, rules, open):
    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
        return json.dumps(value)

    rules = [*rules, *[{"decision": "allow", "calls": ["*"]}] * open]
    tables = (toml({"id": f"{path.stem} {number}", **rule}) for number, rule in enumerate(rules))
    path.write_text(f"rule = [{', '.join(tables)}]\n")
    return Policy.load(path)


def decisions(log):
    """What was decided of each call and of each check that it made, with a child's calls in their place."""
    for record in map(json.loads, log.read_bytes().splitlines()):
        if record["event"] == "call.start":
            yield record["name"], record["resources"], record["decision"], record.get("rule")
        elif record["event"] == "call.end":
            checks = record.get("checks", ())
            yield record["status"], [(each["name"], each["resource"], each["decision"]) for each in checks]
        elif record["event"] == "session.child":
            yield from decisions(log.with_name(f"{record['child']}.jsonl"))


def play(case, runtime, folder, *, resuming):
    """Take the steps twice over, so that whatever the first round has counted is put to the test."""
    id, effects, results = "resumed" if resuming else "live", [], []
    (folder / id / "a").mkdir(parents=True)
    (folder / id / "a/x").write_text("text\n")
    own = {"capabilities": [Files(folder / id, staged=True)], "context": (runtime, effects)}

    def resumed(session, approver=approver, **options):
        session.close()
        return runtime.resume(id, approver=approver, **own, **options)

    narrowing = write_policy(folder / "narrowing.toml", case.narrowing, True) if case.narrowing else None
    session = runtime.session(id=id, policy=narrowing, labels=case.labels, **own)
    for step in case.steps * 2:
        # A child can't pause, and a map that pauses lets its later calls go first.
        pauses = resuming and step.before == "pause" and step.how not in ("map", "child")
        if pauses:
            session = resumed(session, "pause", variables=False)
        elif resuming and step.before != "stay":
            session = resumed(session, variables=step.before != "forget")
        result = take(session, step)
        while result and result.status == "paused":
            for request in result.pending:
                runtime.decide(id, request.id, approver(request))
            session = resumed(session, "pause")
            result = session.proceed()
        if pauses:
            session = resumed(session)
        results.append(result and (result.value, result.error and result.error.kind))
    with session:
        staged = str(session.changes())
    return {
        "decisions": list(decisions(session.log)),
        "results": results,
        "effects": effects,
        "staged": staged,
    }


def make_runtime(case, folder, **options):
    policy = write_policy(folder / "policy.toml", case.rules, case.open)
    return Runtime(capabilities(), policy=policy, audit=folder / "logs", approver=approver, **options)


def changes_on_replay(folder):
    ran = command("audit", "replay", folder / "logs", "--policy", folder / "policy.toml", "--json")
    assert ran.status == bool(ran.json["changes"]), ran.err
    return ran.json["changes"]


def assert_decided_alike(case):
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top)
        # With one call at a time, those of a map come in the same order in both sessions.
        with make_runtime(case, folder, limits=Limits(concurrency=1)) as runtime:
            live = play(case, runtime, folder, resuming=False)
            assert changes_on_replay(folder) == [], "a replay decides otherwise"
            (folder / "logs").rename(folder / "live logs")  # With the counts, or the two would share them.
            resumed = play(case, runtime, folder, resuming=True)
        for aspect in live:
            assert resumed[aspect] == live[aspect], f"a resumed session has other {aspect}"
        assert changes_on_replay(folder) == [], "a replay decides otherwise"


def some(*choices):
    return st.sampled_from(choices)


def mostly(usual, *others):
    return some(*[usual] * len(others), *others)


@st.composite
def any_rule(draw, effects):
    decision = draw(some("allow", "allow", "ask", "deny"))
    calls = draw(some("crm.*", "crm.lookup", "crm.update", "mail.send", "fs.read", "fs.write", "*"))
    triggers = some("crm.lookup", "crm.update:a/*", "mail.*", "fs.read:a/**", "fs.write", "*.*:b/x")
    keys = {
        "resources": draw(mostly(None, ["a/**"], ["*/x"], ["${labels.team}/*"])),
        "labels": draw(some(*[None] * 4, {"team": "a"}, {"team": ["b"]})),
        "except_resources": draw(some(*[None] * 4, ["*/y"], ["${labels.team}/x"])),
        "effects": draw(mostly(None, ["read"], ["write"], ["read", "external"])) if effects else None,
        "after": [draw(triggers)] if draw(some(decision == "deny", False, True)) else None,
        "max_calls": None if decision == "deny" else draw(some(2, 3, 5, 8, 1, None, 0)),
        "args": None if calls.startswith("fs") else draw(some(None, None, None, {"amount": {"maximum": 5}})),
    }
    if calls.startswith(("crm", "mail")):
        keys["vouched"] = draw(some(None, None, {"who": ["user", "crm.*:who"]}))
        keys["max_total"] = None if decision == "deny" else draw(some(None, {"amount": 4}, {"amount": 20}))
    if keys["max_calls"] is not None or keys.get("max_total"):
        keys["per"], keys["window"] = (
            draw(mostly(None, "all", "resource", "labels.team")),
            draw(some(None, "1h")),
        )
    return {"decision": decision, "calls": [calls], **{k: v for k, v in keys.items() if v is not None}}


def own_calls():
    check = st.tuples(
        some("check", "require"), some(*EFFECTS, "fs.read", "fs.write", "no.such"), some(*NAMES)
    )
    unusual = {
        "amount": some(9, 9, "3", "3", None, "invalid"),
        "end": some("error", "unknown", "bug"),
        "also": some(*NAMES),
    }
    usual = {"who": some(*NAMES * 4, "nobody"), "checks": st.lists(check, max_size=3)}
    return st.tuples(some(*EFFECTS), st.fixed_dictionaries(usual, optional=unusual))


def file_calls():
    def call(name, **args):
        return st.tuples(st.just(f"fs.{name}"), st.fixed_dictionaries(args))

    path = some(*NAMES)
    return st.one_of(
        call("read", path=path),
        call("write", path=path, content=some("text\n", "more text\n"), append=st.booleans()),
        call("edit", path=path, old=st.just("text"), new=st.just("new text")),
        call("list", path=some(".", "a")),
        call("glob", pattern=st.just("**/x")),
        call("move", source=path, target=path),
        call("delete", path=path),
    )


def cases(*, effects, children):
    own, files = own_calls(), file_calls()
    call = some(own, own, files).flatmap(lambda chosen: chosen)
    how = some(
        "run",
        "run",
        "run",
        "map",
        "map",
        "call",
        "call",
        "commit",
        "discard",
        "reset",
        "vouch",
        *["child"] * children,
    )
    steps = st.builds(
        Step, st.lists(call, min_size=2, max_size=4), how, some("resume", "stay", "pause", "forget")
    )
    return st.builds(
        Case,
        st.lists(any_rule(effects), min_size=3, max_size=5),
        st.lists(steps, min_size=5, max_size=8),
        st.lists(any_rule(effects), max_size=3),
        some(*[True] * 7, False),
        some({"team": "a"}, {"team": "a"}, {"team": "b"}, {}),
    )


PHASES = tuple(Phase) if os.environ.get("CODERUNTIME_STRESS") else (Phase.generate,)
# A case makes about 50 calls in each session, so a small part of the usual number will do.
FEWER = settings(max_examples=settings().max_examples // (3 if os.environ.get("CI") else 8), phases=PHASES)


@pytest.mark.slow
@FEWER
@given(cases(effects=False, children=False))
def test_one_session_is_decided_alike_under_rules_that_name_no_effects(case):
    assert_decided_alike(case)


@FEWER
@given(cases(effects=True, children=True))
def test_any_calls_are_decided_alike_under_any_policy(case):
    assert_decided_alike(case)


def rule(decision, call, **keys):
    return {"decision": decision, "calls": [call], **keys}


def step(name, *checked, how="run"):
    return Step([(name, {"who": "a/x", "checks": [("require", each, "a/x") for each in checked]})], how)


SMALLEST = {
    "a check draws on a rule for its own effect": Case(
        [rule("allow", "crm.*", effects=["read"], max_calls=1)], [step("mail.send", "crm.lookup")]
    ),
    "a check names an action that is never called": Case(
        [rule("deny", "crm.update", effects=["read"])], [step("crm.lookup", "crm.update")]
    ),
    "a child switches on a rule that its parent then spends": Case(
        [rule("allow", "crm.update", after=["crm.lookup"], max_calls=1)],
        [step("crm.lookup", how="child"), step("crm.update")],
    ),
}


@pytest.mark.parametrize("case", SMALLEST.values(), ids=SMALLEST)
def test_the_smallest_hard_cases_are_decided_alike(case):
    assert_decided_alike(case)


def test_a_check_counts_from_when_it_is_made_though_its_call_ends_later(tmp_path):
    slow, checked, finish = Capability("slow"), threading.Event(), threading.Event()

    @slow.action
    def work(ctx: Context) -> None:
        ctx.require("crm.lookup", "a/x")
        checked.set()
        assert finish.wait(60)

    @slow.action
    def wait() -> None:
        assert checked.wait(60)

    slow.action(lambda: finish.set(), name="release")
    code = """\
import asyncio
async def meanwhile():
    await caps.slow.wait.aio()
    try: await caps.crm.lookup.aio("a/x")
    except PermissionDenied: return "denied"
    finally: await caps.slow.release.aio()
await asyncio.gather(caps.slow.work.aio(), meanwhile())
"""
    with make_runtime(Case([rule("allow", "crm.lookup", max_calls=1)], []), tmp_path) as runtime:
        assert runtime.run(code, capabilities=[slow]).value == [None, "denied"]
    assert changes_on_replay(tmp_path) == []


def test_a_sessions_own_policy_is_decided_alike():
    narrowing = [rule("allow", "crm.lookup", max_calls=1), rule("deny", "mail.send", after=["crm.lookup"])]
    assert_decided_alike(Case([], [step("mail.send", "crm.lookup"), step("crm.lookup")], narrowing))


def test_a_case_has_the_decisions_that_its_rules_call_for_and_another_policy_changes_them(tmp_path):
    """So the sessions above do not agree merely because nothing in them is decided or seen."""
    rules = [rule("ask", "crm.update", max_calls=1), rule("deny", "mail.send", after=["crm.update"])]
    case = Case(rules, [step("mail.send", "crm.lookup"), Step(step("crm.update").calls, before="pause")])
    with make_runtime(case, tmp_path) as runtime:
        seen = play(case, runtime, tmp_path, resuming=True)
    assert [each[2] for each in seen["decisions"][::2]] == ["allow", "ask", "deny", "deny"]
    assert seen["effects"] == [("mail.send", "a/x", [None]), ("crm.update", "a/x", [])]
    write_policy(tmp_path / "policy.toml", rules[:1], True)
    assert [(each["name"], each["now"]) for each in changes_on_replay(tmp_path)] == [("mail.send", "allow")]
