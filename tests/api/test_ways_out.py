"""However a run or a resume ends, the worker, the lock on the log and the session's place come back."""

import asyncio
import contextlib
import gc
import os
import signal
import threading

import psutil
import pytest
from sessions import EVERYTHING, eventually, is_gone, kit, records, server_pid, start_program, worker_pid

from coderuntime import Capability, ConfigError, Limits, Policy, ReplayError, Runtime, SessionError
from coderuntime.core.threads import Threads

pytestmark = pytest.mark.own_servers
SPARES = 4
ASKING = EVERYTHING | Policy(ask=["kit.act:ask"])


def workers(runtime):
    return {each.pid for each in psutil.Process(server_pid(runtime)).children() if not is_gone(each.pid)}


def assert_all_is_free(runtime):
    """The runtime has one place, and every session of it has been closed."""
    assert runtime.run("1").value == 1
    assert eventually(lambda: len(workers(runtime)) <= SPARES)
    open_files = [each.path for each in psutil.Process().open_files()]
    assert [path for path in open_files if path.startswith(str(runtime.audit))] == []


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    audit = tmp_path_factory.mktemp("logs")
    with Runtime([kit()], policy=ASKING, audit=audit, approver="pause", max_sessions=1) as made:
        yield made


@contextlib.contextmanager
def threads_run_out(after):
    """Let so many jobs find a thread, and then none, as at pids.max. Gives the list of those refused."""
    left, refused = iter(range(after)), []

    def limited(start):
        def maybe(self, *job):
            if getattr(self, "name", "") != "coderuntime" and next(left, None) is None:
                refused.append(self)
                raise RuntimeError("can't start new thread")
            return start(self, *job)

        return maybe

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Threads, "start", limited(Threads.start))
        patch.setattr(threading.Thread, "start", limited(threading.Thread.start))
        yield refused


def busy(effects):
    """Needs a thread for each thing that can need one."""
    cap = kit(effects)
    cap.action(name="timed", timeout=20)(lambda: effects.append("timed"))
    return cap


EVERY_THREAD = "caps.kit.timed(), caps.kit.act('ask'), caps.kit.act.map('ab'), caps.kit.doze(0)"
FORMS = {
    "run": lambda runtime, options: runtime.run(EVERY_THREAD, **options),
    "arun": lambda runtime, options: asyncio.run(runtime.arun(EVERY_THREAD, **options)),
}


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("form", FORMS)
def test_a_thread_that_cannot_start_leaks_nothing_wherever_it_was_needed(make_runtime, form):
    runtime = make_runtime(policy=ASKING, max_sessions=1, approver=lambda _: True)
    for after in range(30):
        effects, result = [], None
        with threads_run_out(after) as refused, contextlib.suppress(RuntimeError):
            result = FORMS[form](runtime, {"capabilities": [busy(effects)]})
        assert result is not None or form == "arun"
        assert result is None or len(effects) == sum(
            c.status == "ok" and c.effect != "read" for c in result.calls
        )
        assert_all_is_free(runtime)
        if not refused:
            break
    gc.collect()  # While the warning is ignored.
    assert (after > 3, result.ok) == (True, True)
    assert {records(log)[-1]["event"] for log in runtime.audit.glob("*.jsonl")} == {"session.end"}


def test_a_runtime_whose_first_thread_cannot_start_leaves_no_process(tmp_path):
    before = set(psutil.Process().children())
    with threads_run_out(0) as refused, contextlib.suppress(RuntimeError), Runtime(audit=tmp_path) as runtime:
        runtime.run("1")
    assert refused
    assert eventually(lambda: all(is_gone(each.pid) for each in set(psutil.Process().children()) - before))


def test_a_paused_run_that_finds_no_thread_repeats_nothing_and_leaks_nothing(runtime):
    for after in range(3):
        caps = [kit(effects := [])]
        with runtime.session(capabilities=caps) as session:
            session.run("caps.kit.act('a')")
            paused = session.run("caps.kit.act('b'); caps.kit.act('ask')")
            runtime.decide(session.id, paused.pending[0].id, True)
            with threads_run_out(after), contextlib.suppress(ReplayError):
                session.proceed()
        with runtime.resume(session.id, capabilities=caps) as session:
            assert effects == ["a", "b", "ask"][: 2 + session.proceed().ok]
        assert_all_is_free(runtime)


@pytest.fixture
def ctrl_c():
    """Call it from any thread. The caller then waits until the test's thread has been interrupted."""
    taken = threading.Event()

    def interrupted(*_):
        taken.set()
        raise KeyboardInterrupt

    def press(*_) -> None:
        if not taken.is_set():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            taken.wait(10)

    before = signal.signal(signal.SIGINT, interrupted)
    yield press
    signal.signal(signal.SIGINT, before)


def keys(press):
    cap = Capability("keys", "For tests.")
    cap.action(name="press")(lambda item=0: press())
    return cap


@pytest.mark.parametrize(
    "start",
    [
        lambda session, press: session.run("print(1, flush=True)\nwhile True: pass", on_event=press),
        lambda session, press: session.run("caps.keys.press()\nwhile True: pass"),
        lambda session, press: session.run("caps.keys.press.map(range(99))\nwhile True: pass"),
        lambda session, press: session.run("caps.kit.act('ask')\nwhile True: pass"),
    ],
    ids=["a listener", "a handler", "a map", "an approver"],
)
def test_ctrl_c_ends_the_run_and_its_worker_and_the_session_goes_on(runtime, ctrl_c, start):
    with runtime.session(capabilities=[keys(ctrl_c)], approver=ctrl_c) as session:
        pid = worker_pid(session)
        with pytest.raises(KeyboardInterrupt):
            start(session, ctrl_c)
        assert eventually(lambda: is_gone(pid))
        assert ((after := session.run("7")).value, after.state_lost) == (7, True)
    assert len(records(session.log, "run.start")) == len(records(session.log, "run.end")) == 3
    assert len(records(session.log, "call.start")) == len(records(session.log, "call.end"))
    assert_all_is_free(runtime)


def test_ctrl_c_in_a_start_hook_frees_the_place(runtime, ctrl_c):
    (cap := keys(ctrl_c)).on_start(lambda: ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        runtime.run("1", capabilities=[cap])
    assert_all_is_free(runtime)


def test_ctrl_c_while_a_paused_run_goes_on_frees_the_session(runtime, ctrl_c):
    caps = [keys(ctrl_c), kit(effects := [])]
    with runtime.session(capabilities=caps) as session:
        paused = session.run("caps.kit.act('ask'); caps.keys.press()\nwhile True: pass")
        runtime.decide(session.id, paused.pending[0].id, True)
        with pytest.raises(KeyboardInterrupt):
            session.proceed()
    assert_all_is_free(runtime)
    with runtime.resume(session.id, capabilities=caps) as session:
        assert (session.proceed().error.kind, effects) == ("cancelled", ["ask"])


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_resume_whose_restore_hook_fails_frees_everything(runtime, error):
    def restore(ctx, calls):
        raise error

    with runtime.session(capabilities=[kit()]) as session:
        session.run("x = caps.kit.echo(7)")
    (broken := kit()).on_restore(restore)
    before = session.log.read_bytes()
    with pytest.raises(error):
        runtime.resume(session.id, capabilities=[broken])
    assert session.log.read_bytes() == before
    assert_all_is_free(runtime)


def test_a_resume_that_fails_in_its_replay_frees_everything(runtime):
    with runtime.session() as session:
        session.run("x = 1")
        session.run("caps.kit.echo('x' * 20_000)")
    for value in session.log.with_suffix("").iterdir():
        value.unlink()
    for _ in range(SPARES + 1):
        with pytest.raises(Exception, match=session.id):
            runtime.resume(session.id)
    for id, error in (("absent", SessionError), ("no/id", ConfigError)):
        with pytest.raises(error):
            runtime.resume(id)
    assert_all_is_free(runtime)


def test_a_forked_child_keeps_neither_the_lock_nor_the_worker_nor_the_place(tmp_path):
    source = """
        import os, sys, threading, warnings
        from sessions import EVERYTHING, eventually, is_gone, kit, worker_pid
        from coderuntime import Runtime, SessionError
        warnings.simplefilter("ignore")
        inside, forked, (wait, go_on), cap = threading.Event(), threading.Event(), os.pipe(), kit()
        cap.action(name="hold")(lambda: inside.set() or forked.wait(20))
        with Runtime([cap], policy=EVERYTHING, audit=sys.argv[1], max_sessions=1) as runtime:
            session = runtime.session()
            worker = worker_pid(session)
            thread = threading.Thread(target=session.run, args=("x = caps.kit.hold()",))
            thread.start(), inside.wait(20)
            if (child := os.fork()) == 0:
                os.close(go_on), os.read(wait, 1)
                try:
                    session.run("1")
                except SessionError:
                    print("child", runtime.run("caps.kit.doze(0, 7)").value, flush=True)
                session.close(), runtime.close(), os._exit(0)
            forked.set(), thread.join(), session.close()
            with runtime.resume(session.id) as again:
                print("parent", eventually(lambda: is_gone(worker)), flush=True)
                os.close(go_on), os.waitpid(child, 0)
                print("parent", again.run("x").value)
    """
    with start_program(source, tmp_path) as host:
        assert host.stdout.read().splitlines() == ["parent True", "child 7", "parent True"]


def test_a_busy_worker_ends_although_its_host_and_its_fork_server_were_killed_together(tmp_path):
    source = """
        import sys
        from sessions import server_pid, worker_pid
        from coderuntime import Runtime
        runtime = Runtime(audit=sys.argv[1])
        pid = worker_pid(session := runtime.session())
        started = lambda _: print(server_pid(runtime), pid, flush=True)
        session.run("print(1, flush=True)\\nsum(range(10**15))", on_event=started)
    """
    with start_program(source, tmp_path) as host:
        server, worker = (psutil.Process(int(pid)) for pid in host.stdout.readline().split())
        host.send_signal(signal.SIGSTOP)  # So that neither can tidy up after the other.
        server.kill()
        host.kill()
    try:
        assert eventually(lambda: is_gone(worker.pid))
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


@contextlib.contextmanager
def stopped_fork_server(runtime):
    """Its spare workers are gone too, so the next one has to come from it."""
    os.kill(server := server_pid(runtime), signal.SIGSTOP)
    try:
        spares = workers(runtime)
        for pid in spares:
            os.kill(pid, signal.SIGKILL)
        assert eventually(lambda: all(map(is_gone, spares)))
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(server, signal.SIGCONT)


def test_the_deadline_and_a_cancel_cover_the_wait_for_a_worker(make_runtime):
    runtime = make_runtime(max_sessions=1)
    runtime.run("1")
    with stopped_fork_server(runtime):
        assert runtime.run("1", limits=Limits(wall_seconds=0.05)).error.kind == "timeout"
        with runtime.session() as session:
            threading.Timer(0.1, session.cancel).start()
            assert session.run("1").error.kind == "cancelled"
    assert_all_is_free(runtime)


def paused_and_approved(runtime, *earlier):
    with runtime.session() as session:
        for code in (*earlier, "caps.kit.act('ask')"):
            paused = session.run(code)
    runtime.decide(session.id, paused.pending[0].id, True)
    return session.id


def test_a_cancel_covers_a_paused_runs_wait_for_a_worker(make_runtime):
    runtime = make_runtime([kit(effects := [])], policy=ASKING, approver="pause", max_sessions=1)
    id = paused_and_approved(runtime)
    with stopped_fork_server(runtime), runtime.resume(id) as session:
        server = server_pid(runtime)
        threading.Timer(0.1, session.cancel).start()
        assert (session.proceed().error.kind, effects) == ("cancelled", [])
        assert server_pid(runtime) == server  # It did not wait for another to take that one's place.
    assert_all_is_free(runtime)


def test_a_resume_outlasts_a_stopped_fork_server(make_runtime):
    runtime = make_runtime([kit(effects := [])], policy=ASKING, approver="pause", max_sessions=1)
    id = paused_and_approved(runtime, "x = 1")
    with stopped_fork_server(runtime), runtime.resume(id) as session:
        assert (session.proceed().ok, session.run("x").value, effects) == (True, 1, ["ask"])
    assert_all_is_free(runtime)
