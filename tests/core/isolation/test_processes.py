"""Workers and the fork server among other processes: kills, forks and Ctrl-C."""

import contextlib
import os
import signal
import socket
import threading

import psutil
import pytest
from sessions import EVERYTHING, eventually, is_gone, kit, records, server_pid, start_program, worker_pid

from coderuntime import ConfinementError, Limits
from coderuntime.core.isolation import pool
from coderuntime.core.isolation.process import WorkerProcess


def test_killing_the_host_leaves_no_worker(tmp_path):
    source = """
        import sys
        from coderuntime import Runtime
        runtime = Runtime(audit=sys.argv[1])
        runtime.session().run("1")
        runtime.session().run("print(1)\\nsum(range(10**15))", on_event=lambda _: print(flush=True))
    """
    with start_program(source, tmp_path) as host:
        host.stdout.readline()
        family = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    assert len(family) >= 3
    assert eventually(lambda: all(is_gone(each.pid) for each in family))


def test_a_killed_fork_server_takes_its_workers_and_is_replaced(make_runtime):
    runtime = make_runtime()
    session = runtime.session()
    pid = worker_pid(session)
    os.kill(server_pid(runtime), signal.SIGKILL)
    assert eventually(lambda: is_gone(pid))
    assert session.run("1").error.kind == "crashed"
    assert session.run("2").value == runtime.run("2").value == 2


def test_killed_spares_are_passed_over(make_runtime):
    runtime = make_runtime()
    assert runtime.run("1").ok and runtime.run("1").ok
    server = psutil.Process(server_pid(runtime))
    assert eventually(lambda: len([each for each in server.children() if not is_gone(each.pid)]) == 3)
    for spare in [each for each in server.children() if not is_gone(each.pid)]:
        spare.kill()
        assert eventually(lambda spare=spare: is_gone(spare.pid))
    assert runtime.run("3").value == 3


def test_workers_outlive_the_thread_that_made_the_runtime(make_runtime):
    made = []
    thread = threading.Thread(target=lambda: made.append(make_runtime().session()) or made[0].run("x = 5"))
    thread.start()
    thread.join()
    assert made[0].run("x").value == 5


def test_closing_leaves_no_process_thread_or_descriptor(tmp_path):
    source = """
        import sys, threading, psutil
        from sessions import EVERYTHING, eventually, kit
        from coderuntime import Runtime
        me = psutil.Process()
        count = lambda: (len(me.children(recursive=True)), threading.active_count(), me.num_fds())
        before = count()
        with Runtime([kit()], policy=EVERYTHING, audit=sys.argv[1]) as runtime:
            assert runtime.session().run("caps.kit.nap.map([0.01] * 20), caps.kit.doze(0)").ok
        print(eventually(lambda: count() == before))
    """
    with start_program(source, tmp_path) as host:
        assert host.stdout.read() == "True\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_works_under_multiprocessing(tmp_path, method):
    script = tmp_path / "program.py"
    script.write_text(f"""
import multiprocessing
from sessions import EVERYTHING, kit
from coderuntime import Runtime, SessionError

runtime = Runtime([kit()], policy=EVERYTHING, audit={str(tmp_path)!r})
session = None

def work(n):
    if session is not None:
        try:
            return session.run("x").value
        except SessionError:
            session.close()
    return runtime.run(f"caps.kit.doze(0, {{n}})").value

if __name__ == "__main__":
    session = runtime.session()
    session.run("x = caps.kit.doze(0, 'mine')")
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(pool.map(work, range(4)), session.run("x").value)
""")
    with start_program("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script) as host:
        assert host.stdout.read() == "[0, 1, 2, 3] mine\n"


def test_ctrl_c_stops_the_run_and_leaves_the_session_usable(tmp_path):
    source = """
        import signal, sys
        from coderuntime import Runtime
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Runtime(audit=sys.argv[1]) as runtime, runtime.session() as session:
            try:
                session.run("print(1)\\nwhile True: pass", on_event=lambda _: print(flush=True))
            except KeyboardInterrupt:
                result = session.run("2")
                print(result.value, result.state_lost)
    """
    with start_program(source, tmp_path) as host:
        host.stdout.readline()
        host.send_signal(signal.SIGINT)
        assert host.stdout.read() == "2 True\n"
    assert records(next(tmp_path.glob("*.jsonl")), "run.end")[0]["error"]["kind"] == "cancelled"


def test_a_worker_killed_while_a_handler_hangs_is_a_crash(make_runtime):
    session = make_runtime([kit()], policy=EVERYTHING).session()
    pid = worker_pid(session)
    result = session.run("caps.kit.doze(60)", on_event=lambda _: is_gone(pid) or os.kill(pid, signal.SIGKILL))
    assert (result.error.kind, result.state_lost) == ("crashed", True)


def test_a_signal_that_races_with_closing_goes_to_the_worker_before_its_pid_is_released(monkeypatch):
    happened = []

    class Server:
        def alive(self):
            if closer.ident is None:
                closer.start()
                closer.join(0.2)
            return True

        def release(self, pid):
            happened.append(("release", pid))

    ours, theirs = socket.socketpair()
    with theirs:
        worker = WorkerProcess(ours, Server())
        worker.pid, closer = 4242, threading.Thread(target=worker.close)
        monkeypatch.setattr(os, "kill", lambda pid, number: happened.append((number, pid)))
        worker.interrupt()
        closer.join()
    assert happened == [(signal.SIGUSR1, 4242), (signal.SIGKILL, 4242), ("release", 4242)]


@pytest.fixture
def stopped_server(make_runtime):
    """A runtime whose fork server is stopped and has no spares left, and a session from before that."""
    runtime = make_runtime()
    (earlier := runtime.session()).run("x = 5")
    server = psutil.Process(server_pid(runtime))
    server.suspend()
    spares = runtime._shared.pool._spares
    while spares:
        spares.pop().close()
    return runtime, earlier, server


def test_getting_a_worker_ends_at_the_deadline_or_a_cancel(stopped_server, monkeypatch):
    monkeypatch.setattr(pool, "_STUCK_SECONDS", 600)
    runtime, _, server = stopped_server
    assert runtime.run("1", limits=Limits(wall_seconds=0.2)).error.kind == "timeout"
    session = runtime.session()
    threading.Timer(0.5, session.cancel).start()
    assert session.run("1").error.kind == "cancelled"
    server.resume()
    assert session.run("2").value == 2 and server_pid(runtime) == server.pid


def test_a_stuck_fork_server_is_replaced_and_ends_after_its_last_session(stopped_server, monkeypatch):
    monkeypatch.setattr(pool, "_STUCK_SECONDS", 0.3)
    runtime, earlier, server = stopped_server
    family = [server, *server.children()]
    # No one run waits that long: the silence adds up.
    assert eventually(lambda: runtime.run("3", limits=Limits(wall_seconds=0.2)).value == 3)
    assert earlier.run("x").value == 5
    earlier.close()
    assert eventually(lambda: all(is_gone(each.pid) for each in family))


def test_a_stopped_fork_server_with_a_full_queue_holds_nobody_up(stopped_server, monkeypatch):
    monkeypatch.setattr(pool, "_STUCK_SECONDS", 0.3)
    runtime, earlier, _ = stopped_server
    for _ in range(2000):
        runtime._shared.pool._server.release(1)  # No worker's pid, so the server would pass it over.
    earlier.close()
    assert runtime.run("3").value == 3


def test_a_pool_that_cannot_start_its_thread_hands_out_no_worker_and_recovers(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with contextlib.closing(pool.Pool((), None)) as workers:
        descriptors = psutil.Process().num_fds()
        with monkeypatch.context() as patch, pytest.raises(ConfinementError, match="start new thread"):
            patch.setattr(threading.Thread, "start", refuse)
            workers.take(lambda: False, 64)
        assert psutil.Process().num_fds() <= descriptors and not workers._taken
        workers.discard(workers.take(lambda: False, 64))
