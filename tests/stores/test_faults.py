"""Whatever befalls a host or its database, no effect is repeated, and none is missing from the log."""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import paying_host
import pytest
from paying_host import ITEMS, PAY_ALL, make_runtime, paid

from coderuntime import AuditError, Policy, SessionBusy, StoreUnavailable
from coderuntime.audit.verify import verify_log
from coderuntime.stores.opening import log_at

# Around the commit of run.start, then six for each call: around its two commits, and around its effect.
BEFORE_INTENT, AFTER_INTENT, AFTER_EFFECT = 8, 9, 11
POINTS = 2 + 6 * len(ITEMS) + 2


@pytest.fixture
def book(tmp_path):
    return tmp_path / "book"


@pytest.fixture
def start_host():
    started = []

    def start(*arguments):
        command = [sys.executable, paying_host.__file__, *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
        return started[-1]

    yield start
    for host in started:
        with host:
            host.kill()


def account_for(session, book):
    """Check the log against the effects, and give each item's status."""
    assert verify_log(log_at(session.log)).status == "intact"
    records = list(map(json.loads, session.log.read_text().splitlines()))
    starts = [each for each in records if each["event"] == "call.start"]
    ends = {each["call"]: each["status"] for each in records if each["event"] == "call.end"}
    statuses = {each["args"]["item"]: ends[each["call"]] for each in starts}
    assert len(statuses) == len(starts)
    assert len(set(paid(book))) == len(paid(book))
    certain, possible = (
        {item for item in statuses if statuses[item] in s} for s in (["ok"], ["ok", "unknown"])
    )
    assert certain <= set(paid(book)) <= possible
    return statuses


def take_over(runtime, id):
    while True:
        try:
            with runtime.resume(id) as session:
                assert (session.proceed() if session.runs else session.run(PAY_ALL)).ok
                return session
        except SessionBusy:
            time.sleep(0.05)


def test_a_host_killed_at_any_point_repeats_nothing_and_hides_nothing(postgres, tmp_path, start_host):
    points = {BEFORE_INTENT, AFTER_INTENT, AFTER_EFFECT, *random.Random(14).sample(range(POINTS), 5)}
    for point in range(POINTS) if os.environ.get("CODERUNTIME_STRESS") else points:
        book = tmp_path / f"book{point}"
        host = start_host(postgres + "?lease_seconds=1", book, f"s{point}", "SIGKILL", point)
        assert host.wait() == -signal.SIGKILL
        with make_runtime(postgres, book) as runtime:
            statuses = account_for(take_over(runtime, f"s{point}"), book)
        assert list(statuses) == ITEMS
        expected = {
            BEFORE_INTENT: ("ok", True),
            AFTER_INTENT: ("unknown", False),
            AFTER_EFFECT: ("unknown", True),
        }
        if point in expected:
            assert (statuses[1], 1 in paid(book)) == expected[point]


def test_a_dead_hosts_session_resumes_well_before_its_lease_is_over(postgres, book, start_host):
    assert start_host(postgres, book, "s", "SIGKILL", AFTER_EFFECT).wait() == -signal.SIGKILL
    with make_runtime(postgres, book) as runtime, runtime.resume("s") as session:
        assert session.proceed().ok


@pytest.mark.parametrize("point", [BEFORE_INTENT, AFTER_INTENT, AFTER_EFFECT])
def test_a_host_that_wakes_after_a_takeover_can_log_and_start_nothing(postgres, book, start_host, point):
    host = start_host(postgres + "?lease_seconds=1", book, "s", "SIGSTOP", point)
    os.waitid(os.P_PID, host.pid, os.WSTOPPED)
    with make_runtime(postgres, book) as runtime:
        session = take_over(runtime, "s")
    finished = session.log.read_bytes()
    host.send_signal(signal.SIGCONT)
    kind, message = json.loads(host.communicate()[0])
    assert kind == "audit" and "another has taken it over" in message
    assert session.log.read_bytes() == finished
    account_for(session, book)
    assert sorted(paid(book)) == ITEMS


def test_a_lease_that_was_taken_over_changes_nothing_even_where_the_size_is_the_same(
    postgres, postgres_server
):
    log = log_at(postgres + "/s.jsonl")
    log.store.make()
    writes = [
        lambda lease: lease.append(bytearray(b"late\n")),
        lambda lease: lease.put_value("b" * 64, b"small"),
        lambda lease: lease.put_value("b" * 64, bytes(3 << 20)),
        lambda lease: lease.drop_value("a" * 64),
        lambda lease: lease.cut(0),
        lambda lease: lease.unmark_waiting([2**40]),
    ]
    first = log.lease(create=True)
    first.put_value("a" * 64, b"kept")
    first.append(bytearray(b"kept\n"))
    first.mark_waiting(2**40)
    first.release()
    for write in writes:
        lease = log.lease()
        postgres_server.sql("UPDATE coderuntime_logs SET host = 1, token = 1", postgres)
        with pytest.raises(AuditError, match="taken it over"):
            write(lease)
        lease.release()
        assert (log.read_bytes(), log.values(), log.store.waiting()) == (b"kept\n", ["a" * 64], [log])


def test_a_write_that_turns_up_again_after_later_ones_changes_nothing(postgres, monkeypatch):
    log = log_at(postgres + "/s.jsonl")
    log.store.make()
    lease, sent = log.lease(create=True), []
    twice = log.store.database._twice
    monkeypatch.setattr(log.store.database, "_twice", lambda *what: sent.append(what) or twice(*what))
    lease.append(bytearray(b"one\ntorn"))
    lease.cut(4)
    lease.append(bytearray(b"two, and more\n"))
    lease.drop_value("a" * 64)
    lease.put_value("a" * 64, b"value")
    files = log.state_files(lease)
    files.write("fs/a", [b"first", b"second"])
    for late in reversed(sent):
        twice(*late)
    with files.open("fs/a") as file:
        assert (log.read_bytes(), log.values(), file.read()) == (
            b"one\ntwo, and more\n",
            ["a" * 64],
            b"firstsecond",
        )
    lease.release()


def test_a_live_host_keeps_an_idle_session_past_its_lease(postgres, book):
    with make_runtime(postgres + "?lease_seconds=3", book) as one, make_runtime(postgres, book) as other:
        with one.session() as session:
            time.sleep(3.5)
            with pytest.raises(SessionBusy):
                other.resume(session.id)
            assert session.run(PAY_ALL).ok
        other.resume(session.id).close()


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("event", [b"session.start", b"call.start", b"call.end", b"run.end", b"s.jsonl"])
def test_a_connection_that_drops_around_a_commit_goes_unnoticed(postgres_proxy, book, event, when):
    def cut(data):
        return when if event in data and next(seen) % 3 == 0 else None

    seen = itertools.count()
    with make_runtime(postgres_proxy.url, book) as runtime:
        postgres_proxy.cut = cut
        with runtime.session(id="s") as session:
            assert session.run(PAY_ALL).ok
    assert next(seen) > 0
    assert (account_for(session, book), paid(book)) == (dict.fromkeys(ITEMS, "ok"), ITEMS)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("event", [b"call.start", b"call.end"])
def test_a_commit_whose_fate_stays_unknown_stops_the_run(postgres_proxy, book, event, when):
    def cut(data):
        if event in data or postgres_proxy.away:
            was_away, postgres_proxy.away = postgres_proxy.away, True
            return "before" if was_away else when
        return None

    with make_runtime(postgres_proxy.url, book) as runtime, runtime.session() as session:
        postgres_proxy.cut = cut
        result = session.run(PAY_ALL)
        assert (result.error.kind, paid(book)) == ("audit", [] if event == b"call.start" else [0])
        postgres_proxy.cut, postgres_proxy.away = lambda data: None, False
        assert session.run("caps.shop.pay(9)").ok
    assert account_for(session, book) == {0: "error" if event == b"call.start" else "ok", 9: "ok"}


@pytest.mark.parametrize("crash", [False, True])
def test_nothing_runs_while_the_server_is_down_and_all_goes_on_afterwards(
    postgres, postgres_server, book, crash
):
    with make_runtime(postgres, book) as runtime, runtime.session() as session:
        with runtime.conversation("chat") as chat:
            chat.run("kept = 1")
        closed_meanwhile = runtime.session()
        assert session.run("x = caps.shop.pay(1)").ok
        postgres_server.stop(crash)

        result = session.run("caps.shop.pay(2)")
        assert (result.error.kind, result.error.retryable) == ("audit", True)
        assert "unavailable" in result.observation and "refused" in result.observation
        for attempt in (runtime.session, runtime.pending, runtime.conversation("chat").__enter__):
            with pytest.raises(StoreUnavailable, match="refused"):
                attempt()
        closed_meanwhile.close()
        assert paid(book) == [1]

        postgres_server.start()
        assert session.run("caps.shop.pay(x + 2)").ok
        with runtime.conversation("chat") as again:
            assert again is chat and again.run("kept").value == 1
        runtime.resume(closed_meanwhile.id).close()
    assert account_for(session, book) == {1: "ok", 3: "ok"}


def test_lines_and_values_that_a_crash_of_the_server_lost_are_sent_again(postgres, postgres_server):
    log = log_at(postgres + "/s.jsonl")
    log.store.make()
    lease = log.lease(create=True)
    lease.append(bytearray(b"synced\n"), True)
    lease.put_value("a" * 64, b"small", packed=True)
    lease.append(bytearray(b"unsynced\n"))
    lose = "DELETE FROM coderuntime_lines WHERE start >= {0}; UPDATE coderuntime_logs SET size = {0}"
    postgres_server.sql(lose.format(7) + "; DELETE FROM coderuntime_values", postgres)
    lease.append(bytearray(b"next\n"), True)
    assert (log.read_bytes(), log.values()) == (b"synced\nunsynced\nnext\n", ["a" * 64])

    postgres_server.sql(lose.format(7), postgres)
    with pytest.raises(AuditError, match="lost commits"):
        lease.append(bytearray(b"after a gap\n"))
    lease.release()
    assert log.read_bytes() == b"synced\n"


def test_an_intent_is_on_the_servers_disk_before_its_effect(postgres, postgres_server, book):
    database = postgres.rpartition("/")[2]
    postgres_server.sql(f"ALTER DATABASE {database} SET synchronous_commit = off")
    points = itertools.count()

    def crash_at_the_third_effect():
        if next(points) == 5:
            postgres_server.stop(crash=True)
            postgres_server.start()
            survived.append(session.log.read_text())

    survived = []
    with make_runtime(postgres, book, crash_at_the_third_effect) as runtime, runtime.session() as session:
        assert session.run(PAY_ALL).ok
    assert survived[0].count('"call.start"') == 3
    assert (account_for(session, book), paid(book)) == (dict.fromkeys(ITEMS, "ok"), ITEMS)


def test_nothing_runs_while_the_server_hangs_and_all_goes_on_afterwards(postgres_proxy, book):
    with (
        make_runtime(postgres_proxy.url + "?timeout_seconds=2", book) as runtime,
        runtime.session() as session,
    ):
        assert session.run("caps.shop.pay(1)").ok
        postgres_proxy.hung = True
        result = session.run("caps.shop.pay(2)")
        assert result.error.kind == "audit" and "no answer" in result.error.message
        postgres_proxy.hung = False
        while not session.run("1").ok:  # On a busy machine, connecting can take longer than it now waits.
            pass
        assert session.run("caps.shop.pay(3)").ok
    assert (account_for(session, book), paid(book)) == ({1: "ok", 3: "ok"}, [1, 3])


def test_a_thousand_open_sessions_share_a_small_pool(postgres, postgres_server, book):
    ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'coderuntime' AND datname = '{}'"
    url = postgres + "?pool_size=3&timeout_seconds=60"
    with make_runtime(url, book, policy=Policy(allow=["*"])) as runtime, ThreadPoolExecutor(20) as threads:
        sessions = list(threads.map(lambda _: runtime.session(), range(1000)))
        results = threads.map(lambda item: sessions[item].call("shop.pay", {"item": item}), range(1000))
        assert all(result.ok for result in results)
        assert postgres_server.sql(ours.format(postgres.rpartition("/")[2]))[0][0] <= 3 + 1
    assert sorted(paid(book)) == list(range(1000))


def test_a_host_that_is_cut_off_part_way_through_a_large_value_does_not_keep_the_log_locked(
    postgres, postgres_proxy
):
    quick = "/s.jsonl?lease_seconds=0.5&timeout_seconds=0.5"
    (log := log_at(postgres_proxy.url + quick)).store.make()
    lease, rows_begun = log.lease(create=True), []

    def cut(data):
        """The server gets all of the first row, and only the start of the second."""
        while len(rows_begun) > 1 and postgres_proxy.hung:
            time.sleep(0.01)
        if b"a" * 64 in data:
            rows_begun.append(data)
            postgres_proxy.hung = len(rows_begun) > 1

    postgres_proxy.cut = cut
    with pytest.raises(StoreUnavailable):
        lease.put_value("a" * 64, bytes(3 << 20))
    assert len(rows_begun) == 2
    other = log_at(postgres + "/s.jsonl").lease()
    other.append(bytearray(b"mine\n"))
    other.release(), lease.release()
    assert log_at(postgres + "/s.jsonl").values() == []
