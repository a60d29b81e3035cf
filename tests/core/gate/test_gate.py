import hashlib
import json
import threading
import time

import pytest
from sessions import EVERYTHING, kit, records

from coderuntime import (
    Capability,
    CapabilityError,
    Context,
    Limits,
    OutcomeUnknown,
    Policy,
    Runtime,
)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([kit()], policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def one_action(function, **options):
    cap = Capability("x")
    cap.action(name="f", **options)(function)
    return [cap]


def log_of(runtime, result):
    return runtime.audit / f"{result.session_id}.jsonl"


def test_the_log_is_a_chain_of_the_documented_events(runtime):
    result = runtime.run("\ncaps.kit.act('a', '10')")
    lines = log_of(runtime, result).read_bytes().splitlines()
    found = [json.loads(line) for line in lines]
    events = ["session.start", "run.start", "call.start", "call.end", "run.end", "session.end"]
    assert [(each["v"], each["seq"], each["event"]) for each in found] == [(1, *e) for e in enumerate(events)]
    assert [each["prev"] for each in found] == [
        "0" * 64,
        *(hashlib.sha256(x).hexdigest() for x in lines[:-1]),
    ]
    start = {
        key: found[2][key] for key in ("name", "args", "resources", "effect", "line", "decision", "rule")
    }
    assert start == {
        "name": "kit.act",
        "args": {"what": "a", "amount": 10},
        "resources": ["a"],
        "effect": "external",
        "line": 2,
        "decision": "allow",
        "rule": "allow *",
    }


def test_a_call_in_an_older_function_is_logged_with_this_runs_line(runtime):
    with runtime.session() as session:
        session.run("\n\n\ndef f(): caps.kit.echo()")
        assert session.run("\nf()").calls[0].line == 2


def test_the_intent_is_in_the_log_before_the_handler_runs(runtime):
    def peek(ctx: Context) -> list:
        starts = records(runtime.audit / f"{ctx.session_id}.jsonl", "call.start")
        return ctx.call_id in [f"{ctx.session_id}:{each['call']}" for each in starts]

    for effect in ("read", "write"):
        code = "[caps.x.f(), await caps.x.f(), *caps.x.f.map([(), ()])]"
        assert runtime.run(code, capabilities=one_action(peek, effect=effect)).value == [True] * 4


def test_a_large_value_goes_to_a_file_named_by_its_digest(runtime):
    log = log_of(runtime, runtime.run("len(caps.kit.echo('x' * 50_000))"))
    digest = records(log, "call.end")[0]["result"]["$sha256"]
    data = (log.with_suffix("") / digest).read_bytes()
    assert (hashlib.sha256(data).hexdigest(), json.loads(data)) == (digest, "x" * 50_000)


@pytest.mark.parametrize(
    ("call", "kind", "status", "says"),
    [
        ("caps.kit.act('shut')", "denied", "denied", "Allowed: kit.act on open"),
        ("caps.kit.act('open', '101')", "denied", "denied", "kit.act"),
        ("caps.kit.act('open', 'ten')", "invalid_call", "invalid", "caps.kit.act(what: str"),
        ("caps.kit.act()", "invalid_call", "invalid", "what"),
        ("caps.kit.acts('open')", "invalid_call", "invalid", "Try caps.kit.act"),
        ("caps.act('open')", "invalid_call", "invalid", "Try caps.kit.act"),
    ],
)
def test_a_refused_call_has_no_effect_and_gets_its_pair(runtime, call, kind, status, says):
    effects = []
    rule = {
        "decision": "allow",
        "calls": ["kit.act"],
        "resources": ["open"],
        "args": {"amount": {"maximum": 100}},
    }
    with runtime.session(capabilities=[kit(effects)], policy=Policy(rules=[rule])) as session:
        result = session.run(call)
        assert (result.error.kind, effects, says in result.error.message) == (kind, [], True), (
            result.observation
        )
        assert (
            session.run(f"try: {call}\nexcept (PermissionError, InvalidCall): caught = 1\ncaught").value == 1
        )
    assert [each["status"] for each in records(session.log, "call.end")] == [status] * 2
    assert len(records(session.log, "call.start")) == 2


def test_rules_see_the_resolved_resource_and_a_failing_resolver_denies(runtime):
    ran = []
    caps = one_action(lambda name: ran.append(name), resource=lambda name: name.lower())
    with runtime.session(capabilities=caps, policy=Policy(allow=["x.f"], deny=["x.f:root"])) as session:
        assert [session.run(f"caps.x.f({name})").error.kind for name in ("'ROOT'", "7")] == ["denied"] * 2
        assert session.run("caps.x.f('Ada')").ok
    assert ran == ["Ada"]


def test_max_calls_and_after_hold_through_map_and_across_runs(runtime):
    effects = []
    rules = [
        {"decision": "allow", "calls": ["kit.act"], "max_calls": 3},
        {"decision": "allow", "calls": ["kit.echo", "kit.nap"]},
        {"decision": "deny", "calls": ["kit.echo"], "after": ["kit.nap"]},
    ]
    with runtime.session(capabilities=[kit(effects)], policy=Policy(rules=rules)) as session:
        assert session.run("caps.kit.act.map('abcde')").error.kind == "denied"
        assert session.run("caps.kit.echo()\ncaps.kit.nap(0)").ok
        assert [session.run(c).error.kind for c in ("caps.kit.act('f')", "caps.kit.echo()")] == ["denied"] * 2
    assert sorted(effects) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("error", "seen", "status"),
    [
        (CapabilityError("no such city"), "CapabilityError: no such city", "error"),
        (OutcomeUnknown("maybe sent"), "OutcomeUnknown: maybe sent", "unknown"),
        (FileNotFoundError(2, "Missing", "a"), "FileNotFoundError: [Errno 2] Missing: 'a'", "error"),
        (KeyError("k"), "KeyError: 'k'", "error"),
        (RuntimeError("password=hunter2"), "CapabilityError: x.f failed with RuntimeError.", "error"),
        (SystemExit("password=hunter2"), "CapabilityError: x.f failed with ", "error"),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_what_a_snippet_sees_of_a_handlers_error(runtime, error, seen, status, is_async):
    def fail() -> None:
        raise error

    async def afail() -> None:
        fail()

    caps = one_action(afail if is_async else fail, errors=(FileNotFoundError, KeyError))
    result = runtime.run("caps.x.f()", capabilities=caps)
    assert result.error.kind == "capability" and f"{result.error.type}: {result.error.message}".startswith(
        seen
    )
    (end,) = records(log_of(runtime, result), "call.end")
    assert end["status"] == status and "hunter2" not in repr(result)
    assert ("hunter2" in str(error)) == ("hunter2" in end.get("traceback", ""))


def test_map_takes_keywords_positionals_or_one_argument_and_keeps_order(runtime):
    code = "caps.kit.nap.map([(0.05, 'a'), {'seconds': 0, 'value': 'b'}, 0]), caps.kit.echo.map([[1]]), caps.kit.echo.map([])"  # noqa: E501
    assert runtime.run(code).value == (["a", "b", None], [[1]], [])
    assert runtime.run("caps.kit.echo.map(range(3000))").value == list(range(3000))


def test_map_finishes_every_call_and_then_raises_the_first_error(runtime):
    done = []
    caps = one_action(lambda n: done.append(n) or {0: 0, 3: 3}[n], errors=KeyError)
    result = runtime.run("caps.x.f.map(range(4))", capabilities=caps)
    assert (result.error.message, sorted(done)) == ("'1'", [0, 1, 2, 3])
    code = "[repr(r) for r in caps.x.f.map(range(2), return_exceptions=True)]"
    assert runtime.run(code, capabilities=caps).value == ["0", "KeyError('1')"]


@pytest.mark.parametrize("effect", ["read", "external"])
@pytest.mark.parametrize(
    "code",
    [
        "caps.x.f.map(range(50))",
        "import asyncio\nawait asyncio.gather(*[caps.x.f(n) for n in range(50)])",
        "import asyncio\nasync def main(): return await asyncio.gather(*map(caps.x.f.aio, range(50)))\nasyncio.run(main())",  # noqa: E501
    ],
)
def test_fifty_blocking_calls_run_at_once(runtime, code, effect):
    everyone = threading.Barrier(50, timeout=20)
    caps = one_action(lambda n: (everyone.wait(), n)[1], effect=effect)
    assert runtime.run(code, capabilities=caps).value == list(range(50))


@pytest.mark.parametrize(
    "code", ["caps.x.f.map(range(30))", "import asyncio\nawait asyncio.gather(*map(caps.x.f.aio, range(30)))"]
)
def test_concurrency_is_bounded(runtime, code):
    running, most = [], []

    def work(n: int) -> None:
        running.append(n)
        most.append(len(running))
        time.sleep(0.005)
        running.remove(n)

    assert runtime.run(code, capabilities=one_action(work, effect="read"), limits=Limits(concurrency=3)).ok
    assert len(most) == 30 and max(most) <= 3


def test_a_call_that_the_snippet_abandons_still_ends_in_its_run(runtime):
    code = "import asyncio\ntask = asyncio.create_task(caps.kit.nap(0.1))\nawait asyncio.sleep(0.01)"
    with runtime.session() as session:
        assert [call.status for call in session.run(code).calls] == ["ok"]
        assert session.run("caps.kit.echo('mine')").value == "mine"


@pytest.mark.parametrize(
    ("options", "error", "attempts"),
    [
        ({"effect": "read"}, ConnectionError(), 3),
        ({"idempotent": True}, CapabilityError("busy", retryable=True), 3),
        ({"effect": "read"}, CapabilityError("no such city"), 1),
        ({"idempotent": True}, OutcomeUnknown("maybe"), 1),
    ],
)
def test_only_what_might_pass_is_retried(runtime, options, error, attempts):
    tried = []

    def flaky() -> str:
        tried.append(1)
        if len(tried) < 3:
            raise error
        return "done"

    result = runtime.run("caps.x.f()", capabilities=one_action(flaky, retries=2, **options))
    assert (len(tried), result.ok, len(result.calls)) == (attempts, attempts == 3, 1)


@pytest.mark.parametrize(
    ("options", "seen", "status", "attempts"),
    [
        ({"effect": "read"}, "CapabilityError", "error", 2),
        ({"idempotent": True}, "OutcomeUnknown", "unknown", 1),
    ],
)
def test_an_actions_timeout_is_catchable_and_repeats_no_effect(runtime, options, seen, status, attempts):
    tried = []

    def hang(ctx: Context) -> None:
        tried.append(1)
        ctx.cancelled.wait(20)

    code = "try: caps.x.f()\nexcept CapabilityError as error: seen = type(error).__name__\nseen"
    result = runtime.run(code, capabilities=one_action(hang, timeout=0.1, retries=1, **options))
    assert (result.value, result.calls[0].status, len(tried)) == (seen, status, attempts)


def test_checks_on_the_way_are_decided_and_logged(runtime):
    def sweep(ctx: Context) -> list:
        return [name for name in ("a", "b") if ctx.check("kit.act", name)]

    result = runtime.run(
        "caps.x.f()", capabilities=one_action(sweep), policy=Policy(allow=["x.f", "kit.act:a"])
    )
    checks = records(log_of(runtime, result), "call.end")[0]["checks"]
    assert (result.value, [(c["resource"], c["decision"]) for c in checks]) == (
        ["a"],
        [("a", "allow"), ("b", "deny")],
    )


def test_a_child_session_shares_the_parents_rights_and_counts(runtime):
    def delegate(code: str, ctx: Context) -> list:
        result = runtime.run(code, parent=ctx)
        return [result.error and result.error.kind, result.session_id]

    effects = []
    policy = Policy(allow=["x.f"], rules=[{"decision": "allow", "calls": ["kit.act"], "max_calls": 1}])
    caps = [kit(effects), *one_action(delegate)]
    with runtime.session(capabilities=caps, policy=policy, labels={"a": "b"}) as session:
        outcomes = [
            session.run(f"caps.x.f({code!r})").value for code in ("caps.kit.act('1')", "caps.kit.echo()")
        ]
        assert [kind for kind, _ in outcomes] == [None, "denied"]
    with runtime.resume(session.id, capabilities=caps) as resumed:
        assert (resumed.run("caps.kit.act('2')").error.kind, effects) == ("denied", ["1"])
    start = records(runtime.audit / f"{outcomes[0][1]}.jsonl")[0]
    assert (start["parent"]["session"], start["labels"]) == (session.id, {"a": "b"})
