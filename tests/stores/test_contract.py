"""What every store promises. Each test runs on a folder and on PostgreSQL."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import pytest

from coderuntime import AuditError, ConfigError, SessionBusy
from coderuntime.core.errors import NoSuchSession
from coderuntime.stores.opening import log_at, open_store


@pytest.fixture
def store(either_store):
    with closing(open_store(either_store)) as store:
        store.make()
        yield store


@pytest.fixture
def lease(store):
    lease = store.log("s").lease(create=True)
    yield lease
    lease.release()


def test_lines_come_back_from_any_cursor_however_they_were_appended(store, lease):
    chance, log = random.Random(1), store.log("s")
    sizes = [*chance.choices([0, 5, 300, 40_000], k=60), 2_500_000, 7]
    lines = [chance.randbytes(size).replace(b"\n", b"\0") + b"\n" for size in sizes] + [b"torn"]
    rest = whole = b"".join(lines)
    while rest:
        count = chance.choice([1, 100, 70_000, 1_500_000] if len(rest) < 2_600_000 else [1, 100, 70_000])
        lease.append(queue := bytearray(rest[:count]), chance.random() < 0.2)
        assert not queue
        rest = rest[count:]
    assert (log.size(), lease.size, list(log.lines())) == (len(whole), len(whole), lines)
    for first, last in [(0, 1), (3, 40), (59, 62), (62, 63), (63, 63)]:
        start, end = (sum(map(len, lines[:index])) for index in (first, last))
        assert list(log.lines(start, end)) == lines[first:last]
    assert list(log.lines(len(whole) - 2)) == [b"rn"]
    assert list(log.lines(len(whole) + 9)) == []


def test_a_cursor_may_be_at_the_edge_of_any_size_of_integer(store, lease):
    lease.append(bytearray(whole := b"1234567\n" * 9000))
    for start in (each + step for each in (2**14, 2**15, 2**16, 2**31, 2**32) for step in (-8, 0, 8)):
        assert b"".join(store.log("s").lines(start)) == whole[start:]


def test_a_cut_takes_the_tail_and_appending_goes_on_from_there(store, lease):
    for each in (b"one\n", b"two\nthr", b"ee"):
        lease.append(bytearray(each))
    lease.cut(8)
    lease.append(bytearray(b"four\n"))
    assert list(store.log("s").lines()) == [b"one\n", b"two\n", b"four\n"]


@pytest.mark.parametrize("size", [0, 3, 1 << 20, 2_500_000])
def test_a_value_is_stored_once_and_can_be_read_sought_and_dropped(store, lease, size):
    log, data = store.log("s"), random.Random(size).randbytes(size)
    digest = sha256(data).hexdigest()
    assert [lease.put_value(digest, data), lease.put_value(digest, memoryview(data))] == [True, False]
    assert (log.values(), lease.value_bytes(), store.log("other").values()) == ([digest], size, [])
    with log.open_value(digest) as file:
        assert (file.seek(0, os.SEEK_END), file.seek(size // 2)) == (size, size // 2)
        assert file.read(2) + file.read() == data[size // 2 :]
        assert (file.tell(), file.seek(0), file.read()) == (size, 0, data)
    assert [lease.drop_value(each) for each in (digest, digest, "../s.jsonl")] == [size, 0, 0]
    lease.append(bytearray(b"line\n"))
    lease.sync()
    assert (log.values(), lease.value_bytes()) == ([], 0)
    with pytest.raises(FileNotFoundError):
        log.open_value(digest)


def test_a_packed_value_is_there_as_soon_as_the_next_line_is(store, lease):
    lease.put_value("a" * 64, b"small", packed=True)
    lease.append(bytearray(b"line\n"))
    with store.log("s").open_value("a" * 64) as file:
        assert file.read() == b"small"


def test_of_many_who_ask_at_once_one_gets_the_lease(store):
    def ask(_):
        try:
            return log.lease(create=True)
        except SessionBusy:
            return None

    log = store.log("s")
    with ThreadPoolExecutor(6) as threads:
        for _ in range(2):  # A new log, and then one that was released.
            (lease,) = filter(None, list(threads.map(ask, range(6))))
            assert log.is_leased()
            lease.release()
            assert not log.is_leased()


def test_a_released_lease_writes_nothing(store, lease):
    lease.release()
    with pytest.raises(AuditError):
        lease.append(bytearray(b"late\n"))
    assert store.log("s").size() == 0


def test_a_forked_child_cannot_use_or_free_its_parents_lease(store, lease):
    if not (child := os.fork()):
        try:
            with pytest.raises(AuditError):
                lease.append(bytearray(b"child\n"))
            lease.release()
            with pytest.raises(SessionBusy):
                store.log("s").lease()
            store.log("own").lease(create=True).append(bytearray(b"own\n"))
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    lease.append(bytearray(b"parent\n"))
    assert [list(store.log(each).lines()) for each in ("s", "own")] == [[b"parent\n"], [b"own\n"]]


def test_a_log_that_is_not_there(store):
    log = store.log("none")
    assert (log.size(), log.is_leased(), log.values(), store.logs()) == (0, False, [], [])
    with pytest.raises(FileNotFoundError):
        next(log.lines())
    with pytest.raises(NoSuchSession):
        log.lease()
    with pytest.raises(ConfigError):
        store.log("../x")


def test_a_removed_log_takes_its_values_along_and_its_lease_fails(store, lease):
    lease.put_value("a" * 64, b"value")
    lease.append(bytearray(b"line\n"))
    store.prune_log().lease(create=True).release()
    log = store.log("s")
    assert store.logs() == [log]
    assert (log.name, log_at(str(log))) == ("s.jsonl", log)
    log.remove()
    with pytest.raises(AuditError):
        lease.check()
        lease.append(bytearray(b"more\n"))
    log.lease(create=True).release()
    assert (list(log.lines()), log.values()) == ([], [])


def test_a_mark_lasts_until_it_is_taken_off_or_runs_out(store, lease):
    lease.mark_waiting(int(time.time()) - 1)
    assert store.waiting() == []
    lease.mark_waiting(later := int(time.time()) + 3600)
    assert store.waiting() == [store.log("s")]
    lease.unmark_waiting([later])
    assert store.waiting() == []
