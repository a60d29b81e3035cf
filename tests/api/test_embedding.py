import asyncio
import contextvars
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from decimal import Decimal

import pytest
from sessions import EVERYTHING, eventually, kit, records

from coderuntime import Capability, ConfigError, Context, Limits, Policy, Runtime, SessionError
from coderuntime.api.runtime import default_audit_dir

REQUEST = contextvars.ContextVar("request", default=None)
who = Capability("who")


@who.action(effect="read")
def blocking(ctx: Context) -> list:
    return [REQUEST.get(), dict(ctx.labels), ctx.context and ctx.context["user"]]


@who.action(effect="read")
async def looped() -> list:
    return [REQUEST.get(), id(asyncio.get_running_loop())]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([kit(), who], policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def test_variables_and_what_came_before_an_error_last(runtime):
    with runtime.session() as session:
        failed = session.run("class A: n = 2\ndef f(): return A.n\nx = 3\nprint('so far')\n1 / 0\nx = 4")
        error = failed.error
        assert (error.kind, error.type, error.line, failed.stdout) == (
            "exception",
            "ZeroDivisionError",
            5,
            "so far\n",
        )
        assert "1 / 0" in error.traceback and "coderuntime" not in error.traceback
        assert session.run("f() + x").value == 5
        session.reset()
        assert session.run("x").error.type == "NameError"


def test_nothing_crosses_between_sessions(runtime):
    first = runtime.run(
        "import json, random, decimal\nx = json.mine = 1\ndecimal.getcontext().prec = 3\nrandom.random()"
    )
    code = "import json, random, decimal\n'x' in globals(), hasattr(json, 'mine'), decimal.getcontext().prec, random.random()"  # noqa: E501
    *seen, number = runtime.run(code).value
    assert seen == [False, False, 28] and first.ok and number != first.value


def test_values_keep_their_types_through_inputs_calls_and_results(runtime):
    value = [
        None,
        True,
        10**40,
        float("inf"),
        "é\ud800",
        b"\0",
        (1,),
        {1: {2}},
        date.max,
        datetime.min,
        Decimal("1.0"),
    ]
    assert repr(runtime.run("caps.kit.echo(v)", inputs={"v": value}).value) == repr(value)


def test_other_values_are_shown_or_refused_by_name(runtime):
    shown = runtime.run("range(3)")
    assert (shown.ok, shown.value, shown.observation) == (True, None, "range(0, 3)")
    refused = runtime.run("class Thing: pass\ncaps.kit.echo([Thing()])")
    assert refused.error.kind == "invalid_call" and "Thing" in refused.error.message
    assert [call.status for call in refused.calls] == ["invalid"]
    with pytest.raises(ConfigError, match="type lock"):
        runtime.run("1", inputs={"v": threading.Lock()})


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("1 +", "syntax"),
        ("'\ud800'", "syntax"),
        ("x = 1\0", "syntax"),
        ("import socket", "restricted"),
        ("raise KeyboardInterrupt", "exception"),
        ("import sys\nsys.exit(3)", "exception"),
        ("import sys\nsys.exit()", None),
        ("class E(Exception):\n def __str__(self): raise self\nraise E", "exception"),
        ("class A:\n def __repr__(self): raise ValueError\nA()", None),
        ("raise ValueError('\\ud800' * 10**6)", "exception"),
        ("import sys\nsys.stdout = None\nprint(1)", None),
        ("", None),
    ],
    ids=ascii,
)
def test_nothing_that_a_snippet_does_makes_run_raise(runtime, code, kind):
    with runtime.session() as session:
        result = session.run(code)
        assert (result.error and result.error.kind) == kind
        assert session.run("print(2)").stdout == "2\n"


def test_finish_ends_the_run_past_except_exception(runtime):
    result = runtime.run("try: __finish__(4)\nexcept Exception: pass\nprint('no')")
    assert (result.value, result.finished, result.stdout) == (4, True, "")


def test_a_long_observation_has_shape_ends_and_the_variable_with_the_rest(runtime):
    with runtime.session(limits=Limits(observation_chars=600)) as session:
        text = session.run(
            "for n in range(999): print('row', n)\n[{'id': n} for n in range(5000)]"
        ).observation
        assert len(text) <= 600
        for part in (
            "row 0",
            "row 998",
            "_output",
            "list of 5,000 items",
            "{'id': 0}",
            "{'id': 4999}",
            "_result",
        ):
            assert part in text
        assert session.run("len(_result), _output.count('row')").value == (5000, 999)


def test_help_shows_and_searches_what_the_policy_might_allow(runtime):
    with runtime.session(policy=Policy(allow=["kit.*"], deny=["kit.act"])) as session:
        assert "caps.kit.nap(seconds: float" in session.run("help(caps.kit)").stdout
        assert session.run("help(caps, 'naps')").stdout.count("caps.") == 1
        assert "kit.act" not in session.run("help(caps.kit); help(caps, 'act')").stdout + session.describe()


def test_events_stream_in_order_while_the_run_goes_on(runtime):
    events, gate, cap = [], threading.Event(), Capability("gate")
    cap.action(effect="read", name="wait")(lambda: gate.wait(20))

    def on_event(event):
        events.append((event.kind, event.text or event.call.status))
        gate.set()

    code = "import sys\nprint('a')\nopened = caps.gate.wait()\nprint('b', file=sys.stderr)\nopened"
    assert runtime.run(code, on_event=on_event, capabilities=[cap]).value is True
    assert events == [("stdout", "a\n"), ("call.start", "running"), ("call.end", "ok"), ("stderr", "b\n")]


def test_a_failing_listener_does_not_fail_the_run(runtime):
    assert runtime.run("print(1)\ncaps.kit.echo(2)", on_event=lambda _: 1 / 0).value == 2


def test_each_tenant_has_its_labels_and_context_and_the_context_is_not_logged(runtime):
    with runtime.session(labels={"customer": "c42"}, context={"user": "ada", "token": "hidden-1"}) as session:
        assert session.run("caps.who.blocking()").value == [None, {"customer": "c42"}, "ada"]
    assert records(session.log)[0]["labels"] == {"customer": "c42"}
    assert "hidden-1" not in session.log.read_text()


def test_a_session_narrows_the_policy_and_cannot_widen_it(make_runtime):
    effects = []
    runtime = make_runtime([kit(effects)], policy=Policy(allow=["kit.act:a", "kit.act:b"]))
    code = "[type(r).__name__ for r in caps.kit.act.map('abc', return_exceptions=True)]"
    result = runtime.run(code, policy=Policy(allow=["kit.act:b", "kit.act:c"]))
    assert (result.value, effects) == (["PermissionDenied", "int", "PermissionDenied"], ["b"])


def test_a_sessions_capability_replaces_the_runtimes_for_it_alone(runtime):
    own = []
    assert (
        runtime.run("caps.kit.act('x')", capabilities=[kit(own)]).ok and runtime.run("caps.kit.act('y')").ok
    )
    assert own == ["x"]


def test_no_policy_denies_everything_and_no_audit_logs_to_the_state_folder():
    effects = []
    with Runtime([kit(effects)]) as runtime:
        result = runtime.run("caps.kit.act('x')")
    assert (result.error.kind, effects) == ("denied", [])
    assert (default_audit_dir() / f"{result.session_id}.jsonl").stat().st_mode & 0o777 == 0o600


def test_many_sessions_from_many_threads(runtime):
    def work(n):
        with runtime.session() as session:
            session.run("x = n", inputs={"n": n})
            return session.run("caps.kit.echo(x)").value

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(work, range(64))) == list(range(64))


def test_runs_of_one_session_take_turns(runtime):
    with runtime.session() as session, ThreadPoolExecutor(8) as pool:
        session.run("n = 0")
        results = pool.map(session.run, ["n = caps.kit.echo(n) + 1\nn"] * 24)
        assert sorted(result.value for result in results) == list(range(1, 25))


def test_async_handlers_run_on_the_callers_loop_and_all_see_its_contextvars(runtime):
    async def main():
        REQUEST.set("r1")
        async with runtime.session() as session:
            code = "caps.who.looped(), caps.who.blocking()[0], caps.who.blocking.map([(), ()])[1][0]"
            assert (await session.arun(code)).value == (["r1", id(asyncio.get_running_loop())], "r1", "r1")
        results = await asyncio.gather(*(runtime.arun(f"caps.kit.doze(0.01, {n})") for n in range(10)))
        assert [result.value for result in results] == list(range(10))

    asyncio.run(main())


def test_blocking_run_works_inside_a_running_loop(runtime):
    async def notebook():
        return runtime.run("await caps.kit.doze(0, 5)").value

    assert asyncio.run(notebook()) == 5


def test_a_json_call_passes_the_same_gate(runtime):
    with runtime.session(policy=Policy(allow=["kit.echo"])) as session:
        assert session.call("kit.echo", {"value": (1, b"x")}).value == (1, b"x")
        assert session.call(session.tools()[0]["function"]["name"], {"value": 2}).value == 2
        assert session.call("kit.act", {"what": "x"}).error.kind == "denied"
        assert session.call("kit.echo", {"typo": 1}).error.kind == "invalid_call"
    assert [end["status"] for end in records(session.log, "call.end")] == ["ok", "ok", "denied", "invalid"]


def test_max_sessions_refuses_a_session_and_queues_a_run(make_runtime):
    runtime = make_runtime(max_sessions=1)
    with runtime.session(), pytest.raises(SessionError, match="max_sessions"):
        runtime.session()
    with ThreadPoolExecutor(4) as pool:
        assert [result.value for result in pool.map(runtime.run, "1234")] == [1, 2, 3, 4]


@pytest.mark.parametrize(("grace", "seconds", "kind"), [(30, 0.2, None), (0, 60, "cancelled")])
def test_close_lets_open_runs_end_within_the_grace(make_runtime, grace, seconds, kind):
    runtime, started = make_runtime(), threading.Event()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(
            runtime.run, f"import time\nprint()\ntime.sleep({seconds})", on_event=lambda _: started.set()
        )
        started.wait(20)
        runtime.close(grace=grace)
    assert (future.result().error and future.result().error.kind) == kind
    with pytest.raises(SessionError, match="closed"):
        runtime.session()


def test_start_and_close_hooks_run_once_and_a_reload_leaves_nothing_of_the_old(make_runtime):
    seen = []

    def version(number):
        cap = Capability("db")
        cap.on_start(lambda: seen.append(f"start {number}"))
        cap.on_close(lambda: seen.append(f"close {number}"))

        @cap.action(effect="read", name=f"count{number}")
        def count(ctx: Context) -> int:
            ctx.state["n"] = ctx.state.get("n", 0) + 1
            return ctx.state["n"]

        return cap

    with make_runtime([version(1)], policy=EVERYTHING) as runtime, runtime.session() as session:
        assert session.run("old = caps.db.count1\nold(), old()").value == (1, 2)
        runtime.reload(version(2))
        assert session.run("caps.db.count2(), dir(caps.db)").value == (1, ["count2"])
        assert session.run("old()").error.kind == "invalid_call"
    assert seen == ["start 1", "start 2", "close 1", "close 2"]


def test_audit_events_reach_the_applications_logging(runtime, caplog):
    with caplog.at_level(logging.INFO, "coderuntime.audit"):
        runtime.run("caps.kit.echo('private')")
    facts = [record.audit for record in caplog.records if record.getMessage() == "call.start"]
    assert [(each["name"], each["decision"]) for each in facts] == [("kit.echo", "allow")]
    assert "private" not in str([record.audit for record in caplog.records])


def test_importing_the_package_loads_no_cli_web_mcp_or_model_code():
    code = "import sys\nfrom coderuntime import Runtime\nprint(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "coderuntime.core.gate.gate" in loaded
    assert not loaded & {"typer", "rich", "httpx", "fastapi", "mcp", "coderuntime.agent", "coderuntime.cli"}


@pytest.mark.parametrize("first", ["", "caps.kit.echo()\n"])
def test_a_listener_may_close_its_session(runtime, first):
    session = runtime.session()
    result = session.run(f"{first}print(1)\nwhile True: pass", on_event=lambda e: e.text and session.close())
    assert result.error.kind == "cancelled"
    assert eventually(lambda: records(session.log)[-1]["event"] == "session.end")


def test_a_listener_that_exits_its_thread_ends_the_run(runtime):
    code = "caps.kit.echo()\nprint(1)\nwhile True: pass"
    assert runtime.run(code, on_event=lambda event: event.text and sys.exit()).error.kind == "crashed"


def test_cancelling_a_run_that_waits_its_turn_does_not_wait_for_the_one_ahead(make_runtime):
    async def main(runtime):
        async with runtime.session() as session:
            started = asyncio.Event()
            ahead = asyncio.create_task(
                session.arun("print()\nwhile True: pass", on_event=lambda _: started.set())
            )
            await started.wait()
            for waiting in (session.arun("1"), runtime.arun("1")):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(waiting, 0.05)
            assert not ahead.done()
        assert (await ahead).error.kind == "cancelled"

    asyncio.run(main(make_runtime(max_sessions=1)))


def test_one_tenants_start_hook_holds_up_no_other(runtime):
    slow, entered, leave = Capability("slow"), threading.Event(), threading.Event()
    slow.on_start(lambda: entered.set() or leave.wait(30))
    quick = Capability("quick")
    quick.on_start(lambda: None)
    with ThreadPoolExecutor() as pool:
        held_up = pool.submit(runtime.run, "1", capabilities=[slow])
        entered.wait(30)
        assert runtime.run("2", capabilities=[quick]).value == 2 and not held_up.done()
        leave.set()
