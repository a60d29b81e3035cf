"""Sessions, conversations and `pending()`, on a folder and on PostgreSQL."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pytest
from paying_host import make_runtime, paid
from sessions import eventually

from coderuntime import Policy, Runtime
from coderuntime.api import pending as pending_module
from coderuntime.audit.verify import verify_log
from coderuntime.capabilities.fs import Files
from coderuntime.core.journal.folder import FolderStore
from coderuntime.stores.opening import log_at, open_store

RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "released"
ASKING = {"policy": Policy(ask=["shop.pay"]), "approver": "pause"}


@pytest.fixture
def book(tmp_path):
    return tmp_path / "book"


def program(code, audit, book, **pipes):
    """Another process. On PostgreSQL its leases lapse soon after it dies."""
    audit = f"{audit}?lease_seconds=5" if isinstance(audit, str) else audit
    header = "import os, sys\nfrom coderuntime import Policy\nfrom paying_host import make_runtime\n"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    return subprocess.Popen([sys.executable, "-c", header + code, audit, book], env=environment, **pipes)


def test_a_run_pauses_in_one_runtime_and_ends_in_another(either_store, book):
    with make_runtime(either_store, book, **ASKING) as first:
        paused = first.run(
            "big = 'x' * 3_000_000\ncaps.shop.pay(n)\nlen(big + text)",
            inputs={"n": 1, "text": "y" * 2_000_000},
        )
    with make_runtime(first.audit, book, **ASKING) as second:
        assert second.pending() == paused.pending
        second.decide(paused.session_id, paused.pending[0].id, True)
        assert (second.pending(), open_store(either_store).waiting()) == ([], [])
        with second.resume(paused.session_id) as session:
            assert session.proceed().value == 5_000_000
    assert (paid(book), verify_log(log_at(session.log)).status) == ([1], "intact")
    assert (session.log.name, session.log.stem, session.log.exists()) == (
        f"{session.id}.jsonl",
        session.id,
        True,
    )
    assert session.log.read_text().count('"call.start"') == 1


def test_processes_take_turns_in_a_conversation(either_store, book):
    turn = "n = globals().get('n', 0) + 1\ncaps.shop.pay(n)"
    code = f"""
with make_runtime(*sys.argv[1:]) as runtime:
    print(flush=True); sys.stdin.readline()
    for _ in range(4):
        with runtime.conversation('a') as session:
            assert session.run({turn!r}).ok
"""

    def take_turn(_):
        with runtime.conversation("a") as session:
            assert session.run(turn).ok

    async def last_turn():
        async with runtime.conversation("a") as session:
            return (await session.arun(turn)).value

    with make_runtime(either_store, book) as runtime:
        with program(code, either_store, book, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            other.stdin.close()
            with ThreadPoolExecutor(3) as threads:
                list(threads.map(take_turn, range(6)))
        assert (other.returncode, asyncio.run(last_turn())) == (0, 11)
    assert paid(book) == list(range(1, 12))


def test_a_conversation_stays_warm_unless_another_runtime_has_gone_on(either_store, book, caplog):
    def block(runtime, code):
        with runtime.conversation("a") as session:
            assert log_at(session.log).is_leased()
            value = session.run(code).value
        assert not log_at(session.log).is_leased()
        return session, value

    with make_runtime(either_store, book) as one, make_runtime(either_store, book) as other:
        warm, _ = block(one, "x = 1")
        assert block(one, "x") == (warm, 1)
        block(other, "x += 1")
        resumed, value = block(one, "x")
        with one.conversation("a"):
            other.close()  # Its own copy is idle, and it has nothing to write.
    assert resumed is not warm and value == 2
    assert not caplog.records


def test_a_block_waits_for_a_process_that_has_the_conversation_and_goes_on_when_that_dies(either_store, book):
    code = """
with make_runtime(*sys.argv[1:]).conversation('a') as session:
    session.run('x = caps.shop.pay(7)')
    print(flush=True); sys.stdin.readline()
"""

    def turn():
        with runtime.conversation("a") as session:
            return session.run("x").value

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with make_runtime(either_store, book) as runtime, ThreadPoolExecutor() as threads:
        with program(code, either_store, book, **pipes) as other:
            other.stdout.readline()
            waiting = threads.submit(turn)
            time.sleep(0.5)
            assert not waiting.done()
            other.kill()
        assert (waiting.result(), paid(book)) == (7, [7])


def test_pending_reads_only_the_logs_that_wait(either_store, book, monkeypatch):
    with make_runtime(either_store, book, **ASKING) as runtime:
        for _ in range(3):
            runtime.run("1")
        with runtime.conversation("idle") as session:
            session.run("1")
        with runtime.session(approver=lambda request: True) as session:
            assert session.call("shop.pay", {"item": 0}).ok
        abandoned, answered, waiting = (runtime.run(f"caps.shop.pay({n})") for n in range(3))
        runtime.resume(abandoned.session_id, variables=False).close()
        runtime.decide(answered.session_id, answered.pending[0].id, False)

        read, seen = pending_module.read, []
        monkeypatch.setattr(
            pending_module, "read", lambda log, **how: seen.append(log.session) or read(log, **how)
        )
        assert (runtime.pending(), seen) == (waiting.pending, [waiting.session_id])


def test_one_answer_does_not_hide_the_other_requests_of_a_run(either_store, book):
    with make_runtime(either_store, book, **ASKING) as runtime:
        paused = runtime.run("caps.shop.pay.map([1, 2])")
        first, second = paused.pending
        runtime.decide(paused.session_id, first.id, True)
        runtime.resume(paused.session_id).close()
        assert [log.session for log in open_store(either_store).waiting()] == [paused.session_id]
        assert runtime.pending() == [second]


def test_a_request_whose_host_died_while_it_asked_is_listed(either_store, book):
    code = """
die = lambda request: os.kill(os.getpid(), 9)
make_runtime(*sys.argv[1:], policy=Policy(ask=['*']), approver=die).session(id='s').run('caps.shop.pay(5)')
"""
    assert program(code, either_store, book).wait() == -signal.SIGKILL
    assert [log.session for log in open_store(either_store).waiting()] == ["s"]
    with make_runtime(either_store, book) as runtime:
        eventually(runtime.pending)
        assert [request.args for request in runtime.pending()] == [{"item": 5}]


def test_a_request_that_cannot_be_marked_is_not_made(tmp_path, book):
    with make_runtime(tmp_path / "logs", book, **ASKING) as runtime, runtime.session() as session:
        (tmp_path / "logs" / ".waiting").touch()
        assert session.run("caps.shop.pay(1)").error.kind == "audit"
    assert "approval.request" not in session.log.read_text()


def test_what_the_released_version_paused_is_found_whenever_it_arrives(tmp_path):
    with Runtime(audit=tmp_path) as runtime:
        runtime.run("1")
        assert runtime.pending() == []
        for scene in ("paused", "answered", "finished"):
            shutil.copytree(RELEASED / scene / "logs", tmp_path, dirs_exist_ok=True)  # With their old times.
        assert {request.session_id for request in runtime.pending()} == {"paused", "answered"}


def test_a_large_folder_is_looked_through_once_and_then_not_even_listed(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "paused" / "logs", tmp_path, dirs_exist_ok=True)
    for number in range(10_000):
        (tmp_path / f"s{number}.jsonl").touch()
    with Runtime(audit=tmp_path) as runtime:
        found = runtime.pending()
        monkeypatch.delattr(FolderStore, "logs")
        assert runtime.pending() == found != []


@pytest.mark.parametrize("named_by", ["passfile", "sslkey", "PGPASSFILE", "PGSSLKEY"])
def test_no_capability_reads_a_file_with_which_the_store_logs_in(tmp_path, postgres, monkeypatch, named_by):
    (login := tmp_path / "my login").touch(0o600)
    (tmp_path / "other").touch()
    if named_by.isupper():
        monkeypatch.setenv(named_by, str(login))
    else:
        postgres += f"?{named_by}={quote(str(login))}"
    with Runtime([Files(tmp_path)], policy=Policy(allow=["fs.*"]), audit=postgres) as runtime:
        assert runtime.run("caps.fs.read('other')").ok
        assert runtime.run("caps.fs.read('my login')").error.kind == "denied"
