"""One session's calls must not hold up another's. Each test parks a call, so none depends on a timing."""

import os
import subprocess
import threading
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
from sessions import until
from workspaces import Caller, fill

from coderuntime import Limits, Policy
from coderuntime.capabilities import Database, Files, Git
from coderuntime.capabilities.fs import commit, disk
from coderuntime.capabilities.git.repository import Repository

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "root", {"a.txt": "hello\n" + "a" * 60 + "!\n", "dir/b.txt": "b\n", "shop.db": ""})


@pytest.fixture
def runtime(make_runtime, root):
    capabilities = [Files(root), Database(root / "shop.db", timeout=100)]
    return make_runtime(capabilities, policy=Policy(allow=["fs.*", "db.*", "git.*"]))


def demoted():
    return [child for child in psutil.Process().children() if child.nice() > os.nice(0)]


@contextmanager
def running(session, code):
    thread = threading.Thread(target=session.run, args=(code,))
    thread.start()
    try:
        yield thread
    finally:
        session.cancel()
        thread.join()


@contextmanager
def parked(monkeypatch, owner, name, session, code):
    """Run `code` until its first call of `owner.name`, and keep it there."""
    arrived, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def wait(*args, **options):
        if not arrived.is_set():
            arrived.set()
            released.wait(60)
        return original(*args, **options)

    monkeypatch.setattr(owner, name, wait)
    thread = threading.Thread(target=session.run, args=(code,))
    thread.start()
    try:
        assert arrived.wait(30)
        yield
    finally:
        released.set()
        thread.join()


def prompt(runtime, code):
    return runtime.run(code, limits=Limits(wall_seconds=5))


@pytest.mark.parametrize(
    ("flood", "quiet"),
    [
        ("caps.fs.search.map([r'(a+)+$'] * 64)", "len(caps.fs.search('hello'))"),
        (f"caps.db.query.map([{ENDLESS!r}] * 64)", "len(caps.db.query('select 1'))"),
    ],
    ids=["search", "query"],
)
def test_a_flood_takes_few_processes_which_give_way(runtime, flood, quiet):
    with runtime.session() as one, runtime.session() as two:
        with running(one, flood), running(two, flood):
            until(lambda: len(demoted()) >= 2)
            assert prompt(runtime, quiet).value == 1
            assert len(demoted()) <= 9
        until(lambda: not demoted())


def test_a_slow_write_holds_up_only_its_own_file(runtime, root, monkeypatch):
    with runtime.session() as slow:
        with parked(monkeypatch, disk, "create", slow, "caps.fs.write('dir/b.txt', 'slow')"):
            assert prompt(runtime, "caps.fs.mkdir('dir'); caps.fs.write('dir/c.txt', 'c')").ok
            for code in ("caps.fs.write('dir/b.txt', 'x')", "caps.fs.move('dir', 'moved')"):
                assert not runtime.run(code, limits=Limits(wall_seconds=0.3)).ok
                assert (root / "dir/b.txt").read_text() == "b\n"
        assert (root / "dir/b.txt").read_text() == "slow"


def test_a_staged_edit_keeps_off_writes_to_its_file_but_not_other_staged_ones(
    make_runtime, root, monkeypatch
):
    runtime = make_runtime([Files(root, staged=True)], policy=Policy(allow=["fs.*"]))
    with (
        runtime.session() as slow,
        runtime.session(capabilities=[Files(root)], limits=Limits(wall_seconds=0.5)) as direct,
    ):
        with parked(
            monkeypatch, disk.Disk, "require_writable", slow, "caps.fs.edit('a.txt', 'hello', 'bye')"
        ):
            assert prompt(runtime, "caps.fs.write('a.txt', 'staged too')").ok
            assert not direct.run("caps.fs.write('a.txt', 'x')").ok
        slow.commit()
    assert (root / "a.txt").read_text().startswith("bye")


def test_git_holds_up_changes_to_links_and_no_others(runtime, root, monkeypatch):
    subprocess.run(["git", "init", "-q", root], check=True)
    (root / "link").symlink_to("dir")
    os.link(root / "a.txt", root / "twin")
    with runtime.session(capabilities=[Git(root)]) as slow:
        with parked(monkeypatch, Repository, "run", slow, "caps.git.diff()"):
            assert prompt(runtime, "caps.fs.write('dir/b.txt', 'x'); caps.fs.move('dir/b.txt', 'c')").ok
            for code in ("caps.fs.move('link', 'other')", "caps.fs.delete('twin')"):
                assert not runtime.run(code, limits=Limits(wall_seconds=0.3)).ok
            assert (root / "link").is_symlink() and (root / "twin").exists()
        assert prompt(runtime, "caps.fs.move('link', 'other')").ok


def test_git_sees_neither_half_a_staged_commit_nor_half_a_write(make_runtime, root, monkeypatch):
    runtime = make_runtime([Files(root)], policy=Policy(allow=["fs.*", "git.*"]))
    subprocess.run(["git", "init", "-q", root], check=True)
    with (
        runtime.session(capabilities=[Git(root)], limits=Limits(wall_seconds=30)) as git,
        runtime.session(capabilities=[Files(root, staged=True)]) as staged,
    ):
        with (
            runtime.session() as slow,
            parked(monkeypatch, disk, "add_synced", slow, "caps.fs.write('n', '')"),
        ):
            assert Caller(git, "git")("commit", message="First")["left_out"] == 0
        assert staged.run("caps.fs.write('a.txt', 'staged')").ok
        with parked(monkeypatch, commit, "_put", SimpleNamespace(run=lambda code: staged.commit()), ""):
            assert not (root / "a.txt").exists()
            for code in ("caps.git.diff()", "caps.git.commit('Second')"):
                with runtime.session(capabilities=[Git(root)], limits=Limits(wall_seconds=1)) as hasty:
                    assert not hasty.run(code).ok
        assert "+staged" in Caller(git, "git")("diff")


def test_git_holds_up_changes_to_links_through_an_inner_root(runtime, root, monkeypatch):
    subprocess.run(["git", "init", "-q", root], check=True)
    os.link(root / "a.txt", root / "dir/twin")
    with (
        runtime.session(capabilities=[Git(root)]) as slow,
        runtime.session(capabilities=[Files(root / "dir")], limits=Limits(wall_seconds=0.5)) as inner,
        parked(monkeypatch, Repository, "run", slow, "caps.git.diff()"),
    ):
        assert not inner.run("caps.fs.delete('twin')").ok
        assert (root / "dir/twin").exists()


def test_a_slow_start_of_a_helper_holds_up_no_other(runtime, monkeypatch):
    with runtime.session() as slow, parked(monkeypatch, subprocess, "Popen", slow, "caps.fs.search('b')"):
        assert prompt(runtime, "len(caps.fs.search('hello'))").value == 1


def test_a_fork_waits_for_a_helper_that_is_starting(runtime, monkeypatch):
    def fork():
        if (pid := os.fork()) == 0:
            os._exit(0)
        os.waitpid(pid, 0)

    forking = threading.Thread(target=fork)
    with runtime.session() as slow, warnings.catch_warnings(action="ignore"):
        with parked(monkeypatch, subprocess, "Popen", slow, "caps.fs.search('b')"):
            forking.start()
            forking.join(0.2)
            assert forking.is_alive()
        forking.join()


def test_a_flood_leaves_a_quiet_session_its_helper(runtime, monkeypatch):
    with runtime.session() as quiet, runtime.session() as noisy:
        assert quiet.run("caps.db.query('select 1')").ok
        with running(noisy, f"caps.db.query({ENDLESS!r})"):
            until(demoted)
            monkeypatch.setattr(subprocess, "Popen", None)
            assert quiet.run("caps.db.query('select 1')").ok


def test_one_long_operation_of_sqlite_gives_way_too(runtime):
    stuck = "SELECT instr(printf('%.*c', 2000000, 'a'), printf('%.*c', 1000000, 'a') || 'b')"
    with runtime.session() as noisy, running(noisy, f"caps.db.query({stuck!r})") as thread:
        until(demoted)
        assert thread.is_alive()


def test_sessions_that_append_to_one_file_lose_nothing(runtime, root):
    code = "caps.fs.write.map([{'path': 'log', 'content': 'x' * 500, 'append': True}] * 20)"
    threads = [threading.Thread(target=runtime.run, args=(code,)) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert (root / "log").stat().st_size == 30_000


def test_a_fork_during_a_write_and_a_search_leaves_both_sides_working(runtime, root, monkeypatch):
    with runtime.session() as writer, runtime.session() as searcher:
        assert runtime.run("caps.db.query('select 1')").ok
        with (
            running(searcher, "caps.fs.search.map([r'(a+)+$'] * 8)"),
            parked(monkeypatch, disk, "create", writer, "caps.fs.write('c', 'parent')"),
            warnings.catch_warnings(action="ignore"),
        ):
            until(demoted)
            if (pid := os.fork()) == 0:
                code = "caps.fs.write('c', 'child'); caps.fs.search('child'); caps.db.query('select 1')"
                try:
                    os._exit(not runtime.run(code, limits=Limits(wall_seconds=20)).ok)
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0
            assert (root / "c").read_text() == "child"
        assert runtime.run("caps.db.query('select 1 as n')").value == [{"n": 1}]


def test_a_helper_that_cannot_start_costs_only_that_call(runtime, root, monkeypatch):
    def refuse(*args, **options):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    with runtime.session() as session:
        fs = Caller(session, "fs")
        with monkeypatch.context() as patch:
            patch.setattr(subprocess, "Popen", refuse)
            assert all(fs.fails("search", pattern="hello").retryable for _ in range(10))
            fs("write", path="long", content="line\n" * 5000)
            assert "not shown" in fs.noted()[0]["diff"]
        assert len(fs("search", pattern="hello")) == 1


def test_one_statement_cannot_fill_the_disk(runtime, root):
    rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 400)"
    with runtime.session() as session:
        error = Caller(session, "db").fails(
            "execute", sql=f"CREATE TABLE t AS {rows} SELECT zeroblob(1e6) FROM n"
        )
        assert "may grow a file to" in error.message
        assert Caller(session, "db")("schema") == []
    assert (root / "shop.db").stat().st_size < 10_000


def test_what_could_never_be_a_result_is_not_loaded(runtime, root):
    fill(root, {"big": "some line\n" * 200_000})
    for code, cause in [
        ("caps.fs.read('big')", "over the limit of 1,048,576"),
        ("caps.fs.search('line', 'big')", "More than 100,000 characters"),
        ("caps.db.query('select zeroblob(2e6)')", "over the limit of 1,048,576"),
    ]:
        assert cause in runtime.run(code, limits=Limits(value_bytes=100_000)).error.message
