"""Every way out of an async form frees the worker, the lock and the place."""

import asyncio
import threading
import time

import pytest
from sessions import kit, records

from coderuntime import Agent, Policy
from coderuntime.agent.model import Reply, ToolCall
from coderuntime.api.awaiting import offload


async def cancelled_after(turns, coroutine):
    """Cancel it after some turns of the loop, and again at every turn until it has ended."""
    task = asyncio.ensure_future(coroutine)
    for _ in range(turns):
        await asyncio.sleep(0.001)
    while not task.done():
        task.cancel()
        await asyncio.sleep(0)
    return task


@pytest.fixture
def no_threads(monkeypatch):
    """Call it, and no job finds a thread, as at pids.max."""

    def refuse(*_):
        raise RuntimeError("can't start new thread")

    def begin():
        monkeypatch.setattr(threading.Thread, "start", refuse)
        monkeypatch.setattr("coderuntime.core.threads.Threads.start", refuse)

    yield begin
    monkeypatch.undo()


def test_a_cancelled_aresume_leaves_the_session_paused_and_its_place_free(make_runtime):
    runtime = make_runtime([kit()], policy=Policy(ask=["kit.act"]), approver="pause", max_sessions=1)
    paused = runtime.run("sum(range(10**6)); caps.kit.act('a')")

    async def main():
        for turns in (1, 2, 5):
            task = await cancelled_after(turns, runtime.aresume(paused.session_id))
            if not task.cancelled():
                task.result().close()
            assert [each.id for each in runtime.pending()] == [paused.pending[0].id]
            runtime.session().close()

    asyncio.run(main())


def test_arun_cancelled_at_any_moment_ends_its_log(make_runtime):
    runtime = make_runtime(max_sessions=1)

    async def main():
        for turns in range(12):
            assert (await cancelled_after(turns, runtime.arun("import time; time.sleep(30)"))).cancelled()
            runtime.session().close()

    asyncio.run(main())
    assert {records(log)[-1]["event"] for log in runtime.audit.glob("*.jsonl")} == {"session.end"}


def test_without_threads_a_run_fails_and_everything_still_closes(make_runtime, no_threads):
    runtime = make_runtime(max_sessions=1)

    async def main():
        async with runtime:
            async with runtime.session() as session:
                await session.arun("1")
                no_threads()
                with pytest.raises(RuntimeError, match="can't start"):
                    await session.arun("2")
            assert records(session.log)[-1]["event"] == "session.end"
            last = runtime.session()
            with pytest.raises(RuntimeError, match="can't start"):
                await last.arun("3")
            began = time.monotonic()
            await runtime.aclose(grace=30)  # The run that never started is not waited for.
            assert time.monotonic() - began < 20
        assert records(last.log)[-1]["event"] == "session.end"

    asyncio.run(main())


def test_an_agent_that_is_cancelled_again_and_again_still_logs_its_end(make_runtime):
    class Sleeper:
        def complete(self, request):
            return Reply("", (ToolCall("run_python", '{"code": "import time; time.sleep(30)"}', "a"),))

    runtime = make_runtime(max_sessions=1)

    async def main():
        began = asyncio.Event()
        task = asyncio.create_task(
            Agent(runtime, Sleeper()).arun(
                "Sleep.", on_event=lambda event: event.kind == "code" and began.set()
            )
        )
        await began.wait()
        assert (await cancelled_after(5, task)).cancelled()

    asyncio.run(main())
    (log,) = runtime.audit.glob("*.jsonl")
    assert [each["event"] for each in records(log)[-2:]] == ["agent.end", "session.end"]


def test_a_job_that_raises_stop_iteration_does_not_hang_its_task():
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(offload(None, iter(()).__next__))
