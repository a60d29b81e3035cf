"""A capability keeps the event loop that it started on, and a run keeps its context."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sessions import EVERYTHING, eventually

from coderuntime import Capability, Context, Policy, Runtime

PING = "caps.db.ping()"


def pooled(events, start="async"):
    """Like a connection pool, it works only on its own loop. `events` gets each hook, call and loop."""
    cap = Capability("db", "For tests.")

    async def note(what):
        events.append((what, asyncio.get_running_loop()))

    async def connect():
        await note("start")

    async def disconnect():
        await note("close")

    @cap.action(effect="read")
    async def ping(item: int = 0) -> None:
        await note("ping")

    cap.on_start(connect if start == "async" else lambda: None)
    cap.on_close(disconnect)
    return cap


def lives(events):
    """What happened on each loop, in order."""
    loops = dict.fromkeys(loop for _, loop in events)
    return [" ".join(what for what, loop in events if loop is each) for each in loops]


async def every_way(runtime, **options):
    with runtime.session(**options) as session:
        assert (await session.arun(PING)).ok
        assert (await asyncio.to_thread(session.run, "caps.db.ping.map([1, 2])")).ok
        assert (await session.acall("db.ping")).ok


ONE_LIFE = "start ping ping ping ping close"


async def under_with(runtime):
    with runtime:
        await every_way(runtime)


async def under_async_with(runtime):
    async with runtime:
        await every_way(runtime)


async def lazily(runtime):
    await every_way(runtime)
    await runtime.aclose()


@pytest.mark.parametrize("use", [under_with, under_async_with, lazily])
def test_handlers_and_the_close_hook_run_on_the_loop_of_an_async_start(make_runtime, use):
    asyncio.run(use(make_runtime([pooled(events := [])], policy=EVERYTHING)))
    assert lives(events) == [ONE_LIFE]


def test_one_that_started_under_with_serves_two_loops_in_turn(make_runtime):
    with make_runtime([pooled(events := [])], policy=EVERYTHING) as runtime:
        assert [asyncio.run(runtime.arun(PING)).ok, asyncio.run(runtime.arun(PING)).ok] == [True, True]
        assert runtime.run(PING).ok
    assert lives(events) == ["start ping ping ping close"]


def test_one_whose_loop_has_closed_starts_again(make_runtime):
    runtime = make_runtime([pooled(events := [])], policy=EVERYTHING)
    with runtime.session() as session:
        assert [asyncio.run(session.arun(PING)).ok, asyncio.run(session.arun(PING)).ok] == [True, True]
        assert session.run(PING).ok
    runtime.close()
    kept = [each for each in events if each[0] != "close"]
    assert (lives(kept), len(events) - len(kept)) == (["start ping"] * 3, 3)


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def test_a_reloaded_capability_keeps_its_loop_too(make_runtime):
    async def main():
        async with make_runtime([pooled(old)], policy=EVERYTHING) as runtime:
            await runtime.areload(pooled(new))
            await every_way(runtime)
            runtime.reload(pooled(newest))
            await every_way(runtime)

    old, new, newest = [], [], []
    asyncio.run(main())
    assert [lives(old), lives(newest)] == [["start close"], [ONE_LIFE]]
    assert lives(new[:-1]) == [ONE_LIFE.removesuffix(" close")]


def test_a_sessions_own_capability_keeps_its_loop(runtime):
    async def main():
        async with runtime.session(capabilities=[pooled(events)]) as session:
            assert (await session.arun(PING)).ok
            assert (await asyncio.to_thread(session.run, PING)).ok
            assert (await asyncio.to_thread(asyncio.run, session.arun(PING))).ok

    events = []
    asyncio.run(main())
    assert lives(events) == ["start ping ping ping close"]


def test_a_blocking_run_on_the_capabilitys_own_loop_does_not_hang(runtime):
    async def main():
        async with runtime.session(capabilities=[pooled([])]) as session:
            return (await session.arun(PING)).ok, session.run(PING).ok

    assert asyncio.run(main()) == (True, True)


def test_without_an_async_start_handlers_run_on_the_callers_loop(make_runtime):
    async def main():
        assert (await runtime.arun(PING)).ok
        return asyncio.get_running_loop()

    with make_runtime([pooled(events := [], "plain")], policy=EVERYTHING) as runtime:
        assert [asyncio.run(main()), asyncio.run(main())] == [loop for _, loop in events]


def who(runtime, inside=lambda: None):
    cap = Capability("who", "For tests.")

    def resolve(ctx: Context) -> str:
        return ctx.context

    @cap.action(effect="read", resource=resolve)
    def am_i(ctx: Context, item: int = 0) -> str:
        inside()
        return ctx.context

    @cap.action(effect="read")
    def child(ctx: Context, own: str | None = None) -> str:
        return runtime.run("caps.who.am_i()", parent=ctx, context=own).value

    return [cap]


def test_a_runs_context_is_for_that_run_and_its_children_alone(runtime):
    code = "[caps.who.am_i(), *caps.who.am_i.map([1, 2]), caps.who.child(), caps.who.child('own')]"
    with runtime.session(capabilities=who(runtime), context="default") as session:
        assert session.run(code, context="ada").value == ["ada"] * 4 + ["own"]
        assert session.run(code).value == ["default"] * 4 + ["own"]
        assert asyncio.run(session.arun(code, context="bob")).value == ["bob"] * 4 + ["own"]
        assert session.call("who.am_i", context="cy").calls[0].resources == ("cy",)
        assert asyncio.run(session.acall("who.am_i", context="di")).value == "di"


def test_a_run_that_waits_its_turn_does_not_change_the_context_of_the_one_under_way(runtime):
    async def main():
        first = asyncio.ensure_future(session.arun("caps.who.am_i(), caps.who.am_i()", context="ada"))
        await asyncio.to_thread(entered.wait, 20)
        second = asyncio.ensure_future(session.arun("caps.who.am_i()", context="bob"))
        await asyncio.sleep(0.02)
        queued.set()
        return (await first).value, (await second).value

    entered, queued = threading.Event(), threading.Event()
    with runtime.session(capabilities=who(runtime, lambda: (entered.set(), queued.wait(20)))) as session:
        assert asyncio.run(main()) == (("ada", "ada"), "bob")


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("bob", "bob"),
        (None, "ada"),
    ],
)
def test_a_paused_run_goes_on_with_its_context_unless_it_is_given_another(runtime, given, seen):
    options = {"policy": EVERYTHING | Policy(ask=["who.child"]), "approver": "pause", "context": "default"}
    with runtime.session(capabilities=who(runtime), **options) as session:
        paused = session.run("caps.who.child()", context="ada")
        runtime.decide(session.id, paused.pending[0].id, True)
        assert session.proceed(context=given).value == seen
        assert session.run("caps.who.am_i()").value == "default"


def test_a_run_that_queues_behind_one_that_proceeds_has_the_sessions_context(runtime):
    options = {"policy": EVERYTHING | Policy(ask=["who.child"]), "approver": "pause", "context": "default"}
    with runtime.session(capabilities=who(runtime), **options) as session, ThreadPoolExecutor() as pool:
        paused, queued = session.run("caps.who.child()", context="ada"), []
        runtime.decide(session.id, paused.pending[0].id, True)

        def queue_another(event):
            if not queued:
                queued.append(pool.submit(session.run, "caps.who.am_i()"))
                eventually(lambda: len(session._runs) == 2)

        assert session.proceed(on_event=queue_another).value == "ada"
        assert queued[0].result().value == "default"
