"""Each limit ends the run with its kind, keeps what was printed, and leaves the session usable.

How soon is measured in benchmarks/limits.py.
"""

import asyncio
import os
import resource
import signal
import threading
import time
import tracemalloc

import pytest
from sessions import EVERYTHING, eventually, kit, records, worker_pid
from stored_logs import read_records

from coderuntime import Capability, ConfigError, Context, Limits, Policy, Runtime

EFFECTS = []
RELEASE = threading.Event()
BRIEF = {"wall_seconds": 0.3}
slow = Capability("slow")


@slow.action
def hang(ctx: Context) -> None:
    RELEASE.wait(60)
    EFFECTS.append(ctx.cancelled.is_set())


@slow.action(effect="read")
def big(size: int) -> str:
    return "x" * size


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([kit(EFFECTS), slow], policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made
        RELEASE.set()


def assert_ended(session, result, kind, lost):
    assert (result.status, result.error.kind, result.stdout) == ("error", kind, "before\n"), (
        result.observation
    )
    assert lost is None or result.state_lost == lost
    after = session.run("kept")
    assert after.error.type == "NameError" if result.state_lost else after.value == 7
    assert records(session.log, "run.end")[-2]["error"]["kind"] == kind


CATCH_ALL = "while True:\n try:\n  {}\n except BaseException:\n  pass"
NESTED = "deep = []\nfor _ in range(150): deep = [deep]\n"


@pytest.mark.parametrize(
    ("code", "limits", "kind", "lost"),
    [
        ("while True: pass", BRIEF, "timeout", False),
        ("while True: pass", {"cpu_seconds": 0.2}, "timeout", False),
        (CATCH_ALL.format("while True: pass"), BRIEF, "timeout", None),
        ("import time\n" + CATCH_ALL.format("time.sleep(9)"), BRIEF, "timeout", True),
        ("caps.kit.echo(['x' * 10**6] * 10**5)", {}, "budget", False),
        ("try:\n while True: pass\nexcept BaseException:\n 'caught'", BRIEF, "timeout", False),
        ("10**10**9", BRIEF, "timeout", None),
        ("sum(range(10**15))", BRIEF, "timeout", True),
        ("import re\nre.match('(a+)+$', 'a' * 60 + 'b')", BRIEF, "timeout", False),
        ("import time\ntime.sleep(600)", BRIEF, "timeout", False),
        ("import asyncio\nawait asyncio.sleep(600)", BRIEF, "timeout", False),
        ("caps.kit.nap(5)", BRIEF, "timeout", False),
        ("caps.kit.doze(600)", BRIEF, "timeout", False),
        ("caps.kit.doze.map([600] * 3)", BRIEF, "timeout", False),
        (
            "import asyncio\nawait asyncio.gather(caps.kit.doze(600), caps.kit.doze(600))",
            BRIEF,
            "timeout",
            False,
        ),
        ("b'x' * 10**11", {}, "memory", False),
        ("held = []\nwhile True: held.append(b'x' * 10**5)", {"memory_mb": 32}, "memory", True),
        ("held = []\nwhile True: held.append([str(len(held))])", {"memory_mb": 16}, "memory", True),
        ("def f(): f()\nf()", {}, "exception", False),
        ("for n in range(9): caps.kit.echo(n)", {"calls": 5}, "budget", False),
        (CATCH_ALL.format("caps.kit.echo()"), {"calls": 5}, "budget", True),
        ("caps.kit.echo.map(range(9))", {"calls": 5}, "budget", False),
        ("try: caps.kit.echo('x' * 2000)\nexcept Exception: pass", {"value_bytes": 1000}, "budget", False),
        ("try: caps.slow.big(2000)\nexcept Exception: pass", {"value_bytes": 1000}, "budget", False),
        ("'x' * 2000", {"value_bytes": 1000}, "budget", False),
        (NESTED + "caps.kit.echo(deep)", {}, "budget", False),
        (NESTED + "deep", {}, "budget", False),
        ("loop = []\nloop.append(loop)\ncaps.kit.echo(loop)", {}, "budget", False),
        ("loop = {}\nloop[1] = loop\nloop", {}, "budget", False),
    ],
)
def test_a_limit_ends_the_run(runtime, code, limits, kind, lost):
    with runtime.session(limits=Limits(**limits)) as session:
        assert_ended(session, session.run(f"kept = 7\nprint('before')\n{code}"), kind, lost)


def test_a_handled_memory_error_does_not_end_the_run(runtime):
    assert runtime.run("try: b'x' * 10**11\nexcept MemoryError: done = 1\ndone").value == 1


def test_oversized_code_is_not_run_or_stored(runtime):
    with runtime.session(limits=Limits(code_bytes=100)) as session:
        session.run("kept = 7")
        result = session.run("caps.kit.act('no')  # " + "é" * 60)
        assert (result.error.kind, result.calls, session.run("kept").value) == ("budget", [], 7)
    assert "éé" not in session.log.read_text()


def test_time_and_calls_count_per_run(runtime):
    with runtime.session(limits=Limits(calls=2, cpu_seconds=0.3)) as session:
        spin = "import time\nend = time.process_time() + 0.12\nwhile time.process_time() < end: pass\n"
        assert all(session.run(spin + "caps.kit.echo.map([1, 2])").ok for _ in range(4))


def test_a_session_can_only_narrow_the_limits(runtime):
    assert runtime.session(limits=Limits(calls=10**9, memory_mb=9)).limits == Limits(memory_mb=9)


@pytest.mark.parametrize(
    "bad", [{"calls": -1}, {"wall_seconds": float("nan")}, {"memory_mb": "1"}, {"depth": 999}]
)
def test_a_senseless_limit_is_refused(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Limits(**bad)


def test_cancel_from_another_thread(runtime):
    with runtime.session() as session:
        code = "kept = 7\nprint('before')\nwhile True: pass"
        result = session.run(code, on_event=lambda _: threading.Thread(target=session.cancel).start())
        assert_ended(session, result, "cancelled", False)


def test_cancelling_the_awaiting_task_cancels_the_run(runtime):
    async def main(session):
        printed = asyncio.Event()
        code = "kept = 7\nprint(1)\nwhile True: pass"
        task = asyncio.create_task(session.arun(code, on_event=lambda _: printed.set()))
        await printed.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        end = records(session.log, "run.end")[0]
        assert (end["error"]["kind"], end["stdout"], (await session.arun("kept")).value) == (
            "cancelled",
            "1\n",
            7,
        )

    with runtime.session() as session:
        asyncio.run(main(session))


def test_a_killed_worker_is_a_crash(runtime):
    with runtime.session() as session:
        pid = worker_pid(session)
        code = "kept = 7\nprint('before')\nwhile True: pass"
        assert_ended(
            session, session.run(code, on_event=lambda _: os.kill(pid, signal.SIGKILL)), "crashed", True
        )


def test_a_hung_call_with_effects_is_unknown_and_told_to_stop(runtime):
    EFFECTS.clear()
    with runtime.session(limits=Limits(**BRIEF)) as session:
        result = session.run("caps.slow.hang()\ncaps.kit.act('late')")
        RELEASE.set()
        assert eventually(lambda: EFFECTS == [True])
        RELEASE.clear()
    assert [call.status for call in result.calls] == ["unknown"]
    assert [end["status"] for end in records(session.log, "call.end")] == ["unknown"]


@pytest.mark.parametrize(
    "code",
    [
        "caps.tick.tock.map(range(5000))",
        "import asyncio\nawait asyncio.gather(*[caps.tick.tock(n) for n in range(500)])",
        CATCH_ALL.format("caps.tick.tock(1)"),
    ],
)
def test_no_effect_starts_after_the_run_has_returned(runtime, code):
    tick, started = Capability("tick"), []

    @tick.action
    def tock(n: int) -> None:
        started.append(n)
        time.sleep(0.02)

    with runtime.session(capabilities=[tick], limits=Limits(concurrency=4, **BRIEF)) as session:
        result = session.run(code)
        count = len(started)
        time.sleep(0.15)
    assert result.error.kind == "timeout"
    assert 0 < count == len(started) == sum(call.status in ("ok", "unknown") for call in result.calls)


def test_a_flood_of_prints_loses_its_middle_and_does_not_grow_the_host(runtime):
    tracemalloc.start()
    try:
        code = "print('first')\nfor n in range(4000): print('x' * 10_000)\nprint('last')"
        result = runtime.run(code, limits=Limits(output_chars=10_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.ok and peak < 4_000_000
    assert result.stdout.startswith("first\n") and result.stdout.endswith("last\n")
    assert len(result.stdout) <= 10_000 and "characters omitted" in result.stdout


@pytest.fixture
def file_size_limit():
    """The nearest thing to a full disk that needs no privilege."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(
        resource.RLIMIT_FSIZE, (before[0] if size is None else size, before[1])
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "call", ["caps.watch.it('a')", "caps.watch.it.map('ab')", "await caps.watch.it('a')"]
)
@pytest.mark.parametrize("effect", ["read", "external"])
def test_no_record_no_effect(runtime, file_size_limit, call, effect):
    watch, ran = Capability("watch"), []
    watch.action(effect=effect, name="it")(lambda what: ran.append(what))
    with runtime.session(capabilities=[watch]) as session:
        code = f"kept = 7\nprint('before')\ntry: {call}\nexcept Exception: pass"
        result = session.run(
            code, on_event=lambda e: e.text and file_size_limit(session.log.stat().st_size + 20)
        )
        still = session.run("kept = 8")
        file_size_limit(None)
        assert (still.error.kind, ran) == ("audit", [])
        assert_ended(session, result, "audit", False)
    assert list(read_records(session.log))[-1]["event"] == "session.end"


def test_a_removed_log_stops_effects(runtime):
    EFFECTS.clear()
    with runtime.session() as session:
        result = session.run(
            "print()\ncaps.kit.act('x')", on_event=lambda _: session.log.unlink(missing_ok=True)
        )
    assert (result.error.kind, EFFECTS) == ("audit", [])


def test_a_failed_sync_stops_the_effect(runtime, monkeypatch):
    def fail(fd):
        raise OSError(5, "Input/output error")

    EFFECTS.clear()
    monkeypatch.setattr("coderuntime.core.journal.folder._sync", fail)
    for call in ("caps.kit.act('x')", "caps.kit.act.map('xy')", "await caps.kit.act('x')"):
        assert (runtime.run(call).error.kind, EFFECTS) == ("audit", [])
    assert runtime.run("caps.kit.echo(1)").ok


def test_an_awaitable_that_a_busy_loop_reaches_late_does_not_start(runtime):
    async def send():
        EFFECTS.append("sent")

    async def main():
        def block_the_loop():
            blocked.set()
            eventually(lambda: records(session.log, "run.end"))

        def hand_back():
            loop.call_soon_threadsafe(block_the_loop)
            blocked.wait(20)
            return send()

        loop, late, blocked = asyncio.get_running_loop(), Capability("late"), threading.Event()
        late.action(name="send")(hand_back)
        async with runtime.session(capabilities=[late], limits=Limits(**BRIEF)) as session:
            return await session.arun("caps.late.send()")

    EFFECTS.clear()
    assert (asyncio.run(main()).error.kind, EFFECTS) == ("timeout", [])


def test_what_results_keep_of_arguments_is_bounded(runtime):
    code = "caps.kit.act.map(['x' * 100_000] * 3, return_exceptions=True)\n"
    code += "caps.kit.echo.map(['x' * 10_000] * 600, return_exceptions=True)\nNone"
    calls = runtime.run(code, policy=Policy()).calls
    assert (
        len(calls) == 603
        and sum(len(str(call.args)) + len(str(call.resources)) for call in calls) < 4_400_000
    )


def test_large_concurrent_arguments_and_results_do_not_block_each_other(runtime):
    code = "import asyncio\nsum(map(len, await asyncio.gather(*map(caps.kit.echo.aio, ['x' * 900_000] * 8))))"
    assert runtime.run(code, limits=Limits(value_bytes=2 << 20)).value == 7_200_000


def test_a_slow_first_item_does_not_make_a_map_hold_the_other_results(runtime):
    cap, done = Capability("pages"), []

    @cap.action(effect="read")
    def get(n: int) -> str:
        eventually(lambda: n or len(done) == 99, 60)
        done.append(n)
        return "x" * 500_000

    tracemalloc.start()
    try:
        result = runtime.run(
            "len(caps.pages.get.map(range(100)))", capabilities=[cap], limits=Limits(concurrency=3)
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.value == 100 and peak < 20_000_000


def test_results_that_fill_the_workers_memory_are_kind_memory(runtime):
    assert runtime.run("caps.slow.big.map([10**6] * 99)", limits=Limits(memory_mb=24)).error.kind == "memory"
