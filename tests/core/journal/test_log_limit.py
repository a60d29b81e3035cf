"""No session can fill the disk: `log_mb` bounds its log, and a refused call takes little of that."""

import hashlib
import json

import pytest
from sessions import EVERYTHING, kit, records
from stored_logs import read_records

from coderuntime import AuditError, Capability, Context, Limits, Policy, Resource, Runtime

MB, ONE_MB = 1 << 20, Limits(log_mb=1)
ENDINGS = 8 << 10
"""The records that close a call, a run and a session are written even past the limit."""
EFFECTS = []


def bulk():
    cap = Capability("bulk", "Much of everything.")

    @cap.action
    def get(size: int, tag: int) -> str:
        EFFECTS.append(tag)
        return f"{tag}".ljust(size)

    @cap.action
    def note(ctx: Context, tag: int) -> None:
        EFFECTS.append(tag)
        ctx.note(text=f"{tag}".ljust(100_000))

    @cap.action
    def check(ctx: Context, tag: int) -> None:
        EFFECTS.append(tag)
        for each in range(100):
            ctx.check("kit.act", f"{tag}/{each}".ljust(1000))

    @cap.action(resource=lambda names: [Resource(name) for name in names])
    def refused(names: list[str]) -> None:
        EFFECTS.append(names)

    return cap


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    policy = EVERYTHING | Policy(deny=["bulk.refused", "kit.act:no*"], ask=["kit.act:ask*"])
    with Runtime([kit(EFFECTS), bulk()], policy=policy, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


@pytest.fixture
def runtime(shared):
    EFFECTS.clear()
    return shared


def size_of(session):
    return sum(each.stat().st_size for each in [session.log, *session.log.with_suffix("").glob("*")])


FLOODS = {
    "lines": "for i in range(300): caps.kit.act(str(i).ljust(4000))",
    "arguments": "for i in range(30): caps.kit.act(str(i).ljust(5000), i); caps.kit.echo(str(i) * 99_000)",
    "small results": "for i in range(300): caps.bulk.get(9000, i)",
    "large results": "for i in range(30): caps.bulk.get(100_000, i)",
    "notes": "for i in range(30): caps.bulk.note(i)",
    "checks": "for i in range(30): caps.bulk.check(i)",
    "a map": "caps.bulk.get.map([(100_000, i) for i in range(200)])",
    "refusals": "caps.kit.act.map(['no' * 2000] * 300)",
    "requests for approval": "caps.kit.act.map([('ask', 'x') for i in range(3000)] + ['ask' * 1000] * 300)",
    "output": "print('é' * 900_000)",
    "the last value": "'x' * 2_000_000",
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_full_log_ends_the_run_with_every_effect_in_it(runtime, flood):
    with runtime.session(limits=ONE_MB) as session:
        error = session.run(FLOODS[flood]).error
        assert (error.kind, "log_mb" in error.message) == ("budget", True)
        assert runtime.run("caps.kit.echo('x' * 2_000_000) and 1").value == 1
    assert size_of(session) < MB + 4 * ENDINGS
    logged = list(read_records(session.log))
    starts = [each for each in logged if each["event"] == "call.start"]
    assert [each["event"] for each in logged[-2:]] == ["run.end", "session.end"]
    assert len(EFFECTS) <= sum(each["decision"] == "allow" for each in starts)
    assert len(starts) == sum(each["event"] == "call.end" for each in logged)


def test_a_snippet_cannot_catch_it_and_go_on(runtime):
    code = "try: caps.kit.echo('x' * 2_000_000)\nexcept BaseException: pass\ncaps.kit.act('a')"
    assert (runtime.run(code, limits=ONE_MB).error.kind, EFFECTS) == ("budget", [])


def test_a_call_whose_intent_does_not_fit_has_no_effect(runtime):
    with runtime.session(limits=ONE_MB) as session:
        session.call("kit.echo", {"value": "x" * (MB - 20_000)})
        assert (session.run("caps.kit.act('a' * 30_000)").error.kind, EFFECTS) == ("budget", [])
        with pytest.raises(AuditError, match="log_mb"):
            session.record("agent.step", text="y" * 30_000)
    assert size_of(session) < MB


@pytest.mark.parametrize("size", [9000, 100_000], ids=["lines", "files"])
def test_what_a_session_has_used_still_counts_after_a_resume(runtime, size):
    def fill(first):
        return f"for i in range({first}, {first + 600_000 // size}): caps.bulk.get({size}, i)"

    with runtime.session(limits=ONE_MB) as session:
        assert session.run(fill(0)).ok
    with runtime.resume(session.id) as session:
        assert session.run(fill(1000)).error.kind == "budget"
    with runtime.resume(session.id) as session:
        assert (session.state_lost, session.run(fill(2000)).error.kind) == (True, "budget")
    assert size_of(session) < MB + ENDINGS


def test_runs_after_the_limit_add_nothing(runtime):
    with runtime.session(limits=ONE_MB) as session:
        session.run("for i in range(9000): caps.kit.echo(i)")
        sizes = [(session.run("caps.kit.act('a')").error.kind, size_of(session)) for _ in range(6)]
    assert (sizes[-1], sizes[-1][0], EFFECTS) == (sizes[2], "budget", [])


def test_the_limit_is_4096_mb_unless_it_is_set():
    assert Limits().log_mb == 4096


@pytest.mark.parametrize(
    "code",
    [
        "caps.kit.act('no' * 1_000_000)",
        "caps.kit.act('a', 'x' * 2_000_000)",
        "caps.kit.act('a', **{'x' * 2_000_000: 1})",
        "caps.kit.act(*range(200_000))",
        "caps.kit.absent('x' * 2_000_000)",
        "caps.bulk.refused([str(i) for i in range(50_000)])",
        "caps.bulk.refused([''] * 50_000)",
    ],
)
def test_a_huge_call_that_is_refused_takes_little_room(runtime, code):
    with runtime.session() as session:
        assert session.run(code).error.kind in ("denied", "invalid_call")
    assert (size_of(session) < 64 << 10, EFFECTS) == (True, [])


def test_a_huge_call_that_nobody_can_approve_takes_little_room(runtime):
    with runtime.session(policy=EVERYTHING | Policy(ask=["kit.echo"])) as session:
        assert "no approver" in session.run("caps.kit.echo('x' * 2_000_000)").error.message
    assert size_of(session) < 64 << 10


def test_a_refused_calls_long_arguments_are_logged_by_start_size_and_digest(runtime):
    with runtime.session() as session:
        for size in (16_000, 17_000):
            session.run(f"caps.kit.absent(text='x' * {size})")
        assert session.run("kept = 7").ok
    short, long = records(session.log, "call.start")
    whole = json.dumps({"text": "x" * 17_000}, separators=(",", ":"))
    assert short["args"] == {"text": "x" * 16_000}
    assert long["args_cut"] == {"start": whole[:1000], "size": len(whole)}
    assert long["args"]["value"] == hashlib.sha256(whole.encode()).hexdigest()
    with runtime.resume(session.id) as session:
        assert session.run("kept").value == 7
