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

pytestmark = pytest.mark.own_servers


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
        with contextlib.suppress(psutil.NoSuchProcess):  # The last run's worker may have been among them.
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
            workers.take(lambda: False, Limits())
        assert psutil.Process().num_fds() <= descriptors and not workers._taken
        workers.discard(workers.take(lambda: False, Limits()))


def test_a_stream_of_signals_to_the_host_does_not_put_off_the_deadline(tmp_path):
    source = """
        import itertools, os, signal, sys
        from coderuntime import Limits, Runtime
        with Runtime(audit=sys.argv[1]) as runtime:
            ticks = itertools.count()
            signal.signal(signal.SIGALRM, lambda *_: next(ticks) < 2000 or os._exit(1))
            signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)  # As a sampling profiler does.
            print(runtime.run("import time; time.sleep(60)", limits=Limits(wall_seconds=0.3)).error.kind)
            signal.setitimer(signal.ITIMER_REAL, 0)
    """
    with start_program(source, tmp_path) as host:
        assert host.stdout.read() == "timeout\n"


@pytest.mark.parametrize("victim", ["worker_pid(session)", "server_pid(runtime)"])
def test_a_host_that_has_restored_sigpipe_outlives_its_processes(tmp_path, victim):
    source = f"""
        import os, signal, sys
        from sessions import eventually, is_gone, server_pid, worker_pid
        from coderuntime import Runtime
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        with Runtime(audit=sys.argv[1]) as runtime, runtime.session() as session:
            worker = worker_pid(session)
            os.kill({victim}, signal.SIGKILL)
            assert eventually(lambda: is_gone(worker))
            print(session.run("1").error.kind, session.run("2").value)
    """
    with start_program(source, tmp_path) as host:
        assert host.stdout.read() == "crashed 2\n"


@pytest.mark.parametrize("before", ["[os.dup(1) for _ in range(1100)]", "os.close(0), os.close(2)"])
def test_a_worker_has_only_its_channel_whatever_descriptors_the_host_has(before):
    source = f"""
        import os, resource, sys
        from coderuntime import Limits
        from coderuntime.core.isolation.pool import Pool
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        {before}
        folder = f"/proc/{{(workers := Pool((), None)).take(lambda: False, Limits()).pid}}/fd"
        print([os.readlink(f"{{folder}}/{{fd}}")[:6] for fd in sorted(os.listdir(folder))])
        workers.close()
    """
    with start_program(source) as host:
        assert host.stdout.read() == "['/dev/n', '/dev/n', '/dev/n', 'socket']\n"


def test_a_fork_server_ends_by_itself_though_a_fork_of_the_host_holds_its_socket():
    server = pool.Server((), None, True)
    server.facts(60)
    with server._control.dup():
        server.close()
    assert server._process.returncode == 0
