import asyncio
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context as Variables
from pathlib import Path

import pytest
from sessions import EVERYTHING, eventually, is_gone, kit, records, worker_pid

from coderuntime import (
    Capability,
    ConfigError,
    Context,
    Limits,
    Policy,
    ReplayError,
    SessionBusy,
    SessionError,
)
from coderuntime.api.conversations import Conversations
from coderuntime.audit.verify import verify_log
from coderuntime.core.journal.folder import LogFile

ONCE = Policy(rules=[{"decision": "allow", "calls": ["kit.act"], "max_calls": 1}])


def say(runtime, key, code, **options):
    with runtime.conversation(key, **options) as session:
        return session.run(code)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual, names = Path(__file__).parents[2] / "docs/conversations.md", {}
    for block in re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL):
        exec(block, names)
    assert names["result"].value == 43


def test_the_worker_stays_warm_and_nothing_is_replayed(make_runtime):
    runtime = make_runtime()
    with runtime.conversation("a") as session:
        pid = worker_pid(session)
    with runtime.conversation("a") as session:
        assert worker_pid(session) == pid
    runtime.close()
    assert not records(session.log, "session.resume") and records(session.log)[-1]["event"] == "session.end"
    assert eventually(lambda: is_gone(pid))
    with pytest.raises(SessionError, match="closed"):
        say(runtime, "a", "1")


def test_any_text_is_a_key_of_its_own(make_runtime):
    runtime = make_runtime(max_sessions=3)
    keys = ["", "a", "A", "a/b", "a_b", "../a", "é", "e\u0301", "\0", "\ud83d\ude00", "😀", "x" * 9999]
    for number, key in enumerate(keys):
        say(runtime, key, f"n = {number}")
    assert [say(runtime, key, "n").value for key in keys] == list(range(len(keys)))


@pytest.mark.parametrize("options", [{"key": 42}, {"id": "x"}, {"parent": 1}, {"labels": {"a": None}}])
def test_wrong_arguments_are_refused_before_anything_is_opened(make_runtime, options):
    runtime = make_runtime()
    with pytest.raises((ConfigError, TypeError), match=r"key|id|parent|label"):
        runtime.conversation(**{"key": "a", **options})


def test_two_runtimes_alternate_without_repeating_an_effect_or_forgetting_a_count(make_runtime):
    effects = []
    first, second = (make_runtime([kit(effects)], policy=ONCE) for _ in range(2))
    say(first, "a", "n = caps.kit.act('once')")
    for number, runtime in enumerate([second, first, second, first], 2):
        assert say(runtime, "a", "n += 1; n").value == number
        assert (last := say(runtime, "a", "caps.kit.act('again')")).error.kind == "denied"
    first.close(), second.close()
    assert effects == ["once"] and verify_log(LogFile(first.audit / f"{last.session_id}.jsonl"), None).ok


def test_threads_and_processes_take_turns(make_runtime):
    program = (
        "import sys, coderuntime\n"
        "with coderuntime.Runtime(audit=sys.argv[1]) as runtime:\n"
        "    print(flush=True); sys.stdin.readline()\n"
        "    for _ in range(5):\n"
        "        with runtime.conversation('a') as session:\n"
        "            n = session.run('globals().get(\"n\", 0)').value\n"
        "            session.run(f'n = {n + 1}')\n"
    )
    runtime = make_runtime()

    def count(_):
        with runtime.conversation("a") as session:
            n = session.run("globals().get('n', 0)").value
            session.run(f"n = {n + 1}")

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, runtime.audit], **pipes) as other:
        other.stdout.readline()
        other.stdin.close()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(count, range(20)))
    assert (other.returncode, say(runtime, "a", "n").value) == (0, 25)


def test_each_block_has_its_own_context_capabilities_and_approver(make_runtime):
    def me(word):
        capability = Capability("me")

        @capability.action
        def who(ctx: Context) -> list:
            return [word, ctx.context]

        return capability

    runtime = make_runtime(policy=Policy(ask=["me.*"]))
    for word in ("ada", "bob", None):
        lent = {"capabilities": [me(str(word))], "approver": lambda _: True, "context": word}
        assert say(runtime, "a", "caps.me.who()", **lent).value == [str(word), word]
    assert say(runtime, "a", "caps.me.who()", capabilities=[me("eve")]).error.kind == "denied"


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize(
    "other",
    [
        {"labels": {"user": "bob"}},
        {"labels": {}},
        {"policy": Policy(allow=["kit.echo"])},
        {"limits": Limits(wall_seconds=1)},
    ],
)
def test_a_block_on_other_terms_does_not_get_the_session(make_runtime, warm, other):
    terms = {"labels": {"user": "ada", "n": 1}, "policy": EVERYTHING, "limits": Limits(wall_seconds=20)}
    runtime = make_runtime([kit()], policy=EVERYTHING)
    say(runtime, "a", "secret = 1", **terms)
    runtime = runtime if warm else make_runtime([kit()], policy=EVERYTHING)
    with pytest.raises(SessionError, match=next(iter(other))) as refusal:
        say(runtime, "a", "secret", **other)
    assert "ada" not in str(refusal.value)
    assert say(runtime, "a", "secret", **terms).value == say(runtime, "a", "secret").value == 1


def test_idle_conversations_give_up_their_place_to_any_session(make_runtime):
    effects = []
    runtime = make_runtime([kit(effects)], policy=ONCE, max_sessions=1)
    for take_the_place in (
        lambda: runtime.run("1"),
        lambda: runtime.session().close(),
        lambda: say(runtime, "b", "1"),
    ):
        say(runtime, "a", "caps.kit.act('once')")
        take_the_place()
    assert effects == ["once"]


def test_a_block_waits_for_a_place_and_then_gives_up(make_runtime):
    runtime = make_runtime(max_sessions=1, limits=Limits(wall_seconds=0.5))
    with runtime.conversation("a"), pytest.raises(SessionError, match="max_sessions"):
        say(runtime, "b", "1")
    threading.Timer(0.1, runtime.session().close).start()
    with runtime.conversation("b") as session:
        assert session.runs == 0


@pytest.mark.parametrize("bound", [{"idle_seconds": 0.05}, {"most_idle": 0}])
def test_a_conversation_idle_past_a_bound_gives_up_its_worker(make_runtime, bound):
    cache = Conversations(shared=True, **bound)
    with cache.block(make_runtime(), "a", id="a") as session:
        pid = worker_pid(session)
    assert eventually(lambda: is_gone(pid) and records(session.log)[-1]["event"] == "session.end")
    cache.close()


def test_variables_that_cannot_be_replayed_are_reported_and_counts_remain(make_runtime):
    runtime = make_runtime([kit()], policy=ONCE, audit_values="digests", max_sessions=1)
    say(runtime, "a", "n = caps.kit.act('once')")
    runtime.run("1")
    with pytest.raises(ReplayError):
        say(runtime, "a", "n", variables=True)
    back = say(runtime, "a", "caps.kit.act('again')")
    assert back.state_lost and back.error.kind == "denied"


def test_a_paused_run_waits_for_its_approval_and_ends_in_another_runtime(make_runtime):
    effects = []
    first, second = (
        make_runtime([kit(effects)], policy=Policy(ask=["kit.act"]), approver="pause") for _ in "12"
    )
    paused = say(first, "a", "n = caps.kit.act('refund')")
    with first.conversation("a") as session:
        assert session.open_run
    with pytest.raises(SessionError, match="closed"):
        session.proceed()
    (request,) = second.pending()
    second.decide(paused.session_id, request.id, True)
    with second.conversation("a") as session:
        assert session.proceed().ok
    assert (say(first, "a", "n").value, effects) == (1, ["refund"])


def test_a_block_that_raises_or_closes_its_session_frees_the_conversation(make_runtime):
    runtime = make_runtime(max_sessions=1)
    with pytest.raises(KeyboardInterrupt), runtime.conversation("a") as session:
        session.run("n = 1")
        raise KeyboardInterrupt
    with pytest.raises(SessionError):
        session.run("n = 2")
    with make_runtime().conversation("a") as session, session:
        session.run("n += 10")
    with runtime.conversation("a") as session, session:
        session.run("n += 10")
    assert say(runtime, "a", "n").value == 21


@pytest.mark.parametrize("damage", [Path.unlink, lambda log: log.write_bytes(b"")])
def test_a_key_whose_log_is_gone_or_never_began_starts_anew(make_runtime, damage):
    runtime = make_runtime()
    with runtime.conversation("a") as session:
        session.run("n = 1")
    damage(session.log)
    assert say(runtime, "a", "'n' in globals()").value is False


def test_a_conversation_starts_when_another_host_lets_go_of_its_empty_log(make_runtime, monkeypatch):
    runtime = make_runtime()
    resume, log = runtime.resume, runtime._store.log(runtime.conversation("a").key)
    runtime._store.make()
    lease = log.lease(create=True)
    monkeypatch.setattr(runtime, "resume", lambda *a, **k: lease.release() or resume(*a, **k))
    with runtime.conversation("a") as session:
        assert session.run("1 + 1").value == 2


def test_a_block_that_would_wait_for_itself_is_refused(make_runtime):
    runtime = make_runtime()
    with runtime.conversation("a"), pytest.raises(SessionBusy, match="for ever"):
        say(runtime, "a", "1")

    async def blocking():
        say(runtime, "a", "1")

    async def main():
        async with runtime.conversation("a"):
            with pytest.raises(SessionBusy):
                async with runtime.conversation("a"):
                    pass
            with pytest.raises(SessionBusy):
                await asyncio.create_task(blocking())

    asyncio.run(main())
    assert say(runtime, "a", "1").ok


def test_a_block_may_end_on_another_thread_while_its_first_waits_for_the_next(make_runtime):
    """As a web framework's dependencies do."""
    runtime = make_runtime()
    block = runtime.conversation("a")
    Variables().run(block.__enter__).run("n = 1")
    threading.Timer(0.1, block.__exit__).start()
    assert say(runtime, "a", "n").value == 1


@pytest.mark.parametrize("holder", ["nobody", "a task", "another runtime"])
def test_a_cancellation_at_any_moment_frees_the_lease_and_the_place(make_runtime, holder):
    runtime, other = make_runtime(max_sessions=1), make_runtime()

    async def use():
        async with runtime.conversation("a") as session:
            await session.arun("import time; time.sleep(30)")

    async def cancel_after(seconds):
        task = asyncio.create_task(use())
        await asyncio.sleep(seconds)
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled()

    async def main():
        for seconds in (0, 0.0002, 0.001, 0.003, 0.02):
            if holder == "nobody":
                await cancel_after(seconds)
            else:
                async with (runtime if holder == "a task" else other).conversation("a"):
                    await cancel_after(seconds)
            async with asyncio.timeout(20), other.conversation("a") as session:
                assert (await session.arun("1")).ok
            runtime.session().close()

    asyncio.run(main())


def test_waiting_tasks_take_no_threads_and_go_in_order(make_runtime):
    runtime, order = make_runtime(), []

    async def use(number):
        async with runtime.conversation("a"):
            order.append((number, threading.active_count()))

    async def main():
        await asyncio.gather(*map(use, range(200)))

    before = threading.active_count()
    asyncio.run(main())
    assert [number for number, _ in order] == list(range(200))
    assert max(threads for _, threads in order) < before + 20


def test_a_block_with_other_labels_leaves_no_trace_in_the_log(make_runtime):
    with make_runtime().conversation("a", labels={"user": "ada"}) as session:
        session.run("n = 1")
    before = session.log.read_bytes()
    with pytest.raises(SessionError, match="labels"):
        say(make_runtime(), "a", "n", labels={"user": "bob"}, variables=False)
    assert session.log.read_bytes() == before


def test_a_cause_that_can_be_mended_does_not_cost_the_variables(make_runtime):
    say(make_runtime([kit()], policy=EVERYTHING), "a", "n = caps.kit.echo(1)")
    with pytest.raises(ReplayError, match="kit"):
        say(make_runtime(policy=EVERYTHING), "a", "n")
    assert say(make_runtime([kit()], policy=EVERYTHING), "a", "n").value == 1


def test_more_conversations_than_places_lose_no_turn(make_runtime):
    runtime = make_runtime(max_sessions=2)

    def count(number):
        assert say(runtime, str(number % 3), "n = globals().get('n', 0) + 1").ok

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(count, [*range(30), *sorted(range(15), key=lambda number: number % 3)]))
    assert [say(runtime, key, "n").value for key in "012"] == [15] * 3


def test_a_block_that_arrives_while_its_session_is_closing_waits_for_that(make_runtime):
    closing, arrived, slow = threading.Event(), threading.Event(), Capability("slow")

    @slow.on_close
    def linger():
        closing.set()
        arrived.wait(30)

    runtime = make_runtime(max_sessions=1)
    say(runtime, "a", "n = 1", capabilities=[slow])
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(runtime.run, "2")
        assert closing.wait(30)
        threading.Timer(0.1, arrived.set).start()
        assert say(runtime, "a", "n", capabilities=[slow]).value == 1
        assert other.result().ok


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_that_leaves_the_block_does_not_disturb_its_parent(make_runtime):
    runtime, child = make_runtime(), None
    try:
        with runtime.conversation("a") as session:
            worker = worker_pid(session)
            if child := os.fork():
                os.waitpid(child, 0)
                assert worker_pid(session) == worker
    finally:
        if child == 0:
            os._exit(0)
    assert not say(runtime, "a", "1").state_lost


@pytest.mark.parametrize("warm", [True, False])
def test_the_runtimes_approver_and_capabilities_never_stand_in_for_a_conversations_own(make_runtime, warm):
    effects = []
    runtime = make_runtime([kit(effects)], policy=Policy(ask=["kit.*"]), approver=lambda _: True)
    for key, own in {"approver": lambda _: False, "capabilities": [kit()]}.items():
        with runtime.conversation(key, **{key: own}) as session:
            if not warm:
                session.close()
    with runtime.conversation("approver") as session:
        assert session.run("caps.kit.act('a')").error.kind == "denied"
    with pytest.raises(ReplayError, match="its own kit"), runtime.conversation("capabilities"):
        pass
    assert effects == []
