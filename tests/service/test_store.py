"""The task store and its queue, on SQLite and on PostgreSQL. Each `Turns` stands for a server."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from coderuntime import ConfigError
from coderuntime.core.errors import LeaseLost, StoreUnavailable
from coderuntime.core.journal.cipher import Secret
from coderuntime.service import turns as turns_module
from coderuntime.service.rows import SessionRow, TaskRow, now
from coderuntime.service.shares import Shares
from coderuntime.service.sqlite import SqliteDatabase
from coderuntime.service.store import TaskStore
from coderuntime.service.turns import Turn, Turns

CIPHER, OTHER = (Secret.read(letter * 32).cipher("tasks") for letter in (b"a", b"b"))
ODD = "nul \0, ? and %s, 'quotes', tasks, \xff, \U0001f600"


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        with closing(SqliteDatabase(tmp_path)) as database:
            yield database
        return
    url = request.getfixturevalue("postgres")
    from coderuntime.service.postgres import PostgresDatabase
    from coderuntime.stores.database import Database, DatabaseUrl

    with closing(Database(DatabaseUrl.parse(url))) as pool:
        yield PostgresDatabase(pool)


@pytest.fixture
def store(database):
    return TaskStore(database)


def add(store, id, session_id=None, **fields):
    if store.session(session_id := session_id or id) is None:
        store.add(SessionRow(id=session_id, lasting=True, terms="{}", created_at=now()))
    row = TaskRow(id=id, session_id=session_id, kind="code", **{"text": "1", "created_at": now(), **fields})
    store.add(row)
    return row


def finish(store, turns, turn):
    with turns.writing(turn, last=True):
        store.update_task(turn.task_id, status="done")


@pytest.mark.parametrize("cipher", [None, CIPHER], ids=["clear", "encrypted"])
def test_a_row_comes_back_as_it_was_whatever_its_text(database, cipher):
    store = TaskStore(database, cipher)
    row = add(store, "a", text=ODD, summary=ODD, preview=ODD, error=ODD, log_start=2**40)
    assert store.task("a") == row and store.page(5, None)[0]["summary"] == ODD
    for id in (ODD, "\ud800", "b"):
        assert store.task(id) is store.session(id) is store.status(id) is None
        assert store.page(5, None, session_id=id) == list(store.revisions([id])) == []


def test_a_transaction_that_fails_stores_nothing_and_an_ended_task_never_changes(store):
    add(store, "a")
    with pytest.raises(ZeroDivisionError), store.transaction("a"):
        store.update_task("a", status="failed")
        raise ZeroDivisionError
    assert store.update_task("a", status="done") and not store.update_task("a", status="queued")
    assert store.status("a") == "done"


def test_servers_that_race_take_each_task_once_and_those_of_a_session_in_order(store):
    ids = [add(store, f"s{n % 6}-{n:02}", f"s{n % 6}").id for n in range(60)]
    taken = []

    def work(server):
        turns = Turns(store.database, 60)
        while turn := turns.take_next(f"token-{server}"):
            if store.status(turn.task_id) == "queued":
                taken.append(turn.task_id)
            finish(store, turns, turn)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(taken, key=lambda id: id[:2]) == sorted(ids)


def backlog(store, **counts):
    with store.transaction():
        for client, count in counts.items():
            for n in range(count):
                add(store, f"{client}{n}", client=client)


def test_clients_take_turns_whatever_their_backlogs_and_an_unknown_one_waits(store):
    backlog(store, gone=1, a=5, b=2, c=1)
    turns, order = Turns(store.database, 60, Shares("abc", workers=1)), []
    while turn := turns.take_next("token"):
        order.append(turn.task_id)
        finish(store, turns, turn)
    assert " ".join(order) == "a0 b0 c0 a1 b1 a2 a3 a4" and turns.ready(5) == 0


def test_long_tasks_leave_workers_to_other_clients_and_a_freed_one_goes_to_who_has_fewest(store):
    turns, tokens = Turns(store.database, 60, Shares("abc", workers=8)), map(str, range(99))

    def fill():
        return list(iter(lambda: turns.take_next(next(tokens)), None))

    backlog(store, a=9)
    first = fill()
    assert (len(first), turns.ready(2)) == (6, 0)
    backlog(store, b=9)
    assert [each.task_id for each in fill()] == ["b0"]
    for each in first[:2]:
        finish(store, turns, each)
    assert [each.task_id for each in fill()] == ["b1", "b2"]
    backlog(store, c=1)
    assert [each.task_id for each in fill()] == ["c0"]
    assert Turns(store.database, 60, Shares("abc", workers=8)).take_next("elsewhere").task_id == "b3"


def test_a_lock_lets_one_of_the_requests_with_a_key_store_its_task(store):
    add(store, "first", "s")
    start = threading.Barrier(4)

    def submit(n):
        row = replace(store.task("first"), id=f"t{n}", key="k", fingerprint="f")
        start.wait()
        with store.transaction("k"):
            return store.with_key(row) or store.add(row)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(submit, range(4)))
    assert answers.count(None) == 1 and set(answers) == {None, (f"t{answers.index(None)}", True)}


def test_a_server_that_let_its_turn_lapse_stores_nothing_more(store):
    add(store, "a")
    sleepy, other = Turns(store.database, -1), Turns(store.database, 60)
    turn = sleepy.take_next("old")
    with sleepy.writing(turn):
        store.update_task("a", status="running")
    sleepy.recover()
    assert other.take_next("new") is None and sleepy.renew() == {"old"}
    other.recover()
    assert other.take_next("new") == Turn("a", "a", "new") and store.task("a").crashes == 1
    with pytest.raises(LeaseLost):
        finish(store, sleepy, turn)
    sleepy.end("old")
    sleepy.recover()
    assert (store.status("a"), sleepy.renew(), other.renew()) == ("queued", set(), {"new"})


def test_after_a_long_outage_the_other_servers_get_time_to_renew(store, monkeypatch):
    add(store, "a")
    slower, first_back = Turns(store.database, -1), Turns(store.database, 60)
    slower.take_next("kept")
    began = time.monotonic()
    for later, left in [(100, {"kept"}), (120, {"kept"}), (140, set())]:
        monkeypatch.setattr(turns_module, "time", SimpleNamespace(monotonic=lambda at=began + later: at))
        first_back.renew()
        first_back.recover()
        assert slower.renew() == left


def test_a_request_that_has_a_sessions_turn_holds_up_its_tasks_on_every_server(store):
    add(store, "a")
    one, two = (Turns(store.database, 60) for _ in range(2))
    assert one.take(Turn("a", None, "one")) and not two.take(Turn("a", None, "two"))
    assert two.ready(5) == 0
    one.end("one")
    assert two.ready(5) == 1
    two.take_next("two")
    assert not store.cancel_if_waiting("a", "alice")


def test_a_task_is_left_for_a_while_to_the_server_that_has_its_session_warm(store):
    home, away = (Turns(store.database, 60) for _ in range(2))
    add(store, "a", created_at=now(-100))
    store.update_session("a", warm_on=home.server, idle_since=now(100))
    assert (home.ready(5), away.ready(5)) == (1, 0)
    store.update_session("a", idle_since=now(-100))
    assert away.ready(5) == 1


def test_a_store_that_is_encrypted_later_keeps_its_rows_and_keys(store):
    old = add(store, "old", key="k", fingerprint="f")
    encrypting = TaskStore(store.database, CIPHER)
    new = add(encrypting, "new", key="l", fingerprint="g")
    assert encrypting.task("old") == old and encrypting.task("new").key != "l"
    assert [encrypting.with_key(each) for each in (old, new)] == [("old", True), ("new", True)]
    assert encrypting.with_key(replace(new, fingerprint="f")) == ("new", False)
    with pytest.raises(StoreUnavailable, match="--secret-file"):
        store.task("new")


@pytest.mark.parametrize(("cipher", "error"), [(OTHER, "another secret"), (None, "are encrypted")])
def test_an_encrypted_task_store_opens_only_with_its_secret(database, monkeypatch, cipher, error):
    row = add(TaskStore(database, CIPHER), "a")
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=error):
        patch.setattr(database, "close", lambda: None)
        TaskStore(database, cipher)
    assert TaskStore(database, CIPHER).task("a") == row


def test_what_is_encrypted_is_good_for_its_own_row_only(database):
    store = TaskStore(database, CIPHER)
    add(store, "a"), add(store, "b")
    database.execute("UPDATE tasks SET text = (SELECT text FROM tasks WHERE id = 'a')")
    with pytest.raises(StoreUnavailable, match="text of b has been altered"):
        store.task("b")
