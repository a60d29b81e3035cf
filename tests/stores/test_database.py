"""The pool and the migrations, against a real server."""

import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from postgres_server import PASSWORD

from coderuntime import AuditError, ConfigError
from coderuntime.core.errors import StoreUnavailable
from coderuntime.stores.url import DatabaseUrl

STEPS = ["CREATE TABLE t (a int); INSERT INTO t VALUES (1)", "ALTER TABLE t ADD b int DEFAULT 2"]


def connect(url):
    from coderuntime.stores.database import Database

    return closing(Database(DatabaseUrl.parse(url)))


def test_replicas_that_start_at_once_migrate_once(postgres):
    def start(steps):
        with connect(postgres) as database:
            database.migrate("test", steps)
            return database.execute("SELECT * FROM t")

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(start, [STEPS[:1]] * 6)) == [[(1,)]] * 6
        assert list(threads.map(start, [STEPS] * 6)) == [[(1, 2)]] * 6
    with pytest.raises(AuditError, match=r"at version 2.*Upgrade"):
        start(STEPS[:1])


def test_a_migration_that_fails_leaves_nothing(postgres):
    with connect(postgres) as database:
        with pytest.raises(AuditError, match="syntax error"):
            database.migrate("test", [STEPS[0], "NONSENSE"])
        database.migrate("test", STEPS)
        assert database.execute("SELECT * FROM t") == [(1, 2)]


def test_it_says_why_the_server_is_away_and_works_when_it_is_back(postgres, postgres_server):
    with connect(postgres + "?timeout_seconds=60") as database:
        database.execute("SELECT 1")
        postgres_server.stop()
        began = time.monotonic()
        with pytest.raises(StoreUnavailable, match="Connection refused"):
            database.execute("SELECT 1")
        assert time.monotonic() - began < 30
        postgres_server.start()
        assert database.execute("SELECT 1") == [(1,)]


def test_a_server_that_hangs_is_given_up_on(postgres_proxy):
    with connect(postgres_proxy.url + "?timeout_seconds=2") as database:
        database.execute("SELECT 1")
        postgres_proxy.hung = True
        with pytest.raises(StoreUnavailable, match="no answer"):
            database.execute("SELECT 1")
        postgres_proxy.hung = False
        assert database.execute("SELECT 1") == [(1,)]


def test_a_forked_child_has_connections_of_its_own(postgres):
    with connect(postgres + "?pool_size=1") as database:
        ours = database.execute("SELECT pg_backend_pid()")
        if not (child := os.fork()):
            try:
                differs = database.execute("SELECT pg_backend_pid()") != ours
                database.close()
                os._exit(0 if differs else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert database.execute("SELECT pg_backend_pid()") == ours


def test_a_wrong_password_is_named_and_not_shown(postgres):
    url = postgres.replace("w0rd", "w0rdy")
    with connect(url) as database, pytest.raises(AuditError, match="password authentication") as caught:
        database.execute("SELECT 1")
    del url
    shown = "".join(traceback.TracebackException.from_exception(caught.value).format())
    assert PASSWORD[:6] not in shown


def test_an_unknown_parameter_is_named(postgres):
    with pytest.raises(ConfigError, match="sslmod"):
        connect(postgres + "?sslmod=require")
