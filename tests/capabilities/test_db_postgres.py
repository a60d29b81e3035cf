"""`caps.db` on a real PostgreSQL server."""

import itertools
import subprocess
import sys
import threading
import time
import traceback
import warnings
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from postgres_server import PASSWORD, Proxy
from workspaces import Caller

from coderuntime import ConfigError, Limits, Policy, Runtime
from coderuntime.capabilities import Database
from coderuntime.capabilities.db import postgres as host_side
from coderuntime.capabilities.db.placeholders import numbered

ALL = Policy(allow=["db.*"])
SECRET = "hunter2-canary"
NUMBERS = itertools.count()
STUBBORN = """DO $$ BEGIN FOR i IN 1..9 LOOP
    BEGIN PERFORM pg_sleep(200); EXCEPTION WHEN query_canceled THEN NULL; END; END LOOP; END $$"""


class Shop:
    """A database with a table, and logins made on request."""

    def __init__(self, server):
        server.start()
        self.server, self.admin = server, server.new_database()
        self.user, self.url = self.login()
        self.sql(f"GRANT CREATE ON SCHEMA public TO {self.user}")
        self.sql("CREATE TABLE item (id serial PRIMARY KEY, name text NOT NULL UNIQUE)", self.url)
        self.sql("INSERT INTO item (name) VALUES ('tea'), ('café')", self.url)

    def sql(self, statement, url=None):
        return self.server.sql(statement, url or self.admin)

    def login(self, options=""):
        self.sql(f"CREATE ROLE {(user := f'user{next(NUMBERS)}')} LOGIN PASSWORD '{SECRET}' {options}")
        return user, f"postgresql://{user}:{SECRET}@{self.admin.partition('@')[2]}"

    def falls_idle(self):
        busy = f"SELECT 1 FROM pg_stat_activity WHERE usename = '{self.user}' AND state <> 'idle'"
        return any(not self.sql(busy) or time.sleep(0.05) for _ in range(200))


@pytest.fixture(scope="module")
def shop(postgres_server):
    return Shop(postgres_server)


@pytest.fixture(scope="module")
def runtime(shop, tmp_path_factory):
    with Runtime([Database(shop.url)], policy=ALL, audit=tmp_path_factory.mktemp("logs")) as shared:
        yield shared


@pytest.fixture
def proxy(shop):
    with closing(Proxy(shop.server, shop.url)) as made:
        yield made


def one(db, sql, params=None):
    [row] = db("query", sql=sql, params=params)
    return list(row.values())


def test_it_has_the_actions_of_sqlite(open_db, shop):
    db = open_db()
    shop.sql("CREATE TABLE unseen (a int)")
    db("execute", sql="CREATE VIEW names AS SELECT name FROM item")
    found = {table["name"]: table for table in db("schema")}
    assert "unseen" not in found and found["names"]["type"] == "view"
    assert found["item"]["columns"] == {"id": "integer", "name": "text"}
    assert "name text NOT NULL, PRIMARY KEY (id), UNIQUE (name))" in found["item"]["sql"]
    hostile = "x'); DROP TABLE item; -- ? $1"
    added = db("execute", sql="INSERT INTO item (name) VALUES (?) RETURNING name", params=[hostile])
    assert added == {"rowcount": 1, "lastrowid": None, "rows": [{"name": hostile}]}
    assert db("execute", sql="DELETE FROM item WHERE name = :it", params={"it": hostile})["rowcount"] == 1
    assert db.session.run("caps.db.query('SELECT 1 a, ? * ? a', (200, 200))").value == [
        {"a": 1, "a:1": 40000}
    ]
    assert (
        'meant to reference the column "item.name"' in db.fails("query", sql="SELECT nme FROM item").message
    )
    assert "(tea) already exists" in db.fails("execute", sql="UPDATE item SET name = 'tea'").message
    assert "COPY is not available" in db.fails("execute", sql="COPY item FROM STDIN").message
    assert "NUL" in db.fails("query", sql="SELECT ?::text", params=["a\0b"]).message
    assert "can't take a set" in db.session.run("caps.db.query('SELECT ?', [{1}])").error.message
    for odd in ({"on": date(2026, 1, 2)}, [{"price": Decimal(1)}], {"raw": b""}):
        assert "sent as JSON" in db.fails("execute", sql="SELECT ?", params=[odd]).message
    assert "2 values" in db.fails("query", sql="SELECT ?", params=[1, 2]).message
    assert db("query", sql="-- nothing") == []
    assert one(db, "SELECT count(*) FROM item") == [2]


@pytest.mark.parametrize(
    ("sql", "params", "expected", "values"),
    [
        ("?,'?',\"?\",E'\\'?',$a$?$a$/*?*/,? --?", [1, 2], "$1,'?',\"?\",E'\\'?',$a$?$a$/*?*/,$2--?", [1, 2]),
        ("/* a /* b */ it's ? */ ?, /*/**/*/? /* ?", [1, 2], "/*a/*b*/it's?*/$1,/*/**/*/$2/*?", [1, 2]),
        ("-- it's\r?", [1], "--it's\r$1", [1]),
        ("j ? $1", ["k"], "j?$1", ["k"]),
        ("j ? %s AND n %% 2 = '5%%'", ["k"], "j?$1ANDn%2='5%'", ["k"]),
        (":b::a, :a, :b, x[1:n]", {"a": 1, "b": 2, "c": 3}, "$1::a,$2,$1,x[1:n]", [2, 1]),
        ("%(a)s", {"a": 1}, "$1", [1]),
        ("j ? 'k' LIKE '%%'", None, "j?'k'LIKE'%%'", []),
    ],
)
def test_placeholders_are_numbered_outside_of_text_and_comments(sql, params, expected, values):
    got, bound = numbered(sql, params)
    assert (got.replace(" ", ""), bound) == (expected, values)


def test_types_arrive_as_data(open_db):
    db, uuid = open_db(), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    db("execute", sql="CREATE TYPE mood AS ENUM ('ok', 'so, so')")
    sent = [None, True, 2**62, 0.1, Decimal("1.10"), b"\0\xff", "é", date(2026, 1, 2), timedelta(1, 2)]
    sent += [datetime(2026, 1, 2, 3), datetime(2026, 1, 2, tzinfo=UTC), [[1, None]], {"a": [1]}, [{"a": 1}]]
    assert one(db, f"SELECT {', '.join('?' * len(sent))}", sent) == sent
    others = {
        f"'{uuid}'::uuid": uuid,
        f"ARRAY['{uuid}'::uuid]": [uuid],
        "enum_range(NULL::mood)": ["ok", "so, so"],
        "ARRAY[now() - now()]": [timedelta(0)],
        "ARRAY['2026-01-02 00:00Z'::timestamptz]": [datetime(2026, 1, 2, tzinfo=UTC)],
        "'infinity'::date": "infinity",
        "'0044-03-15 BC'::date": "0044-03-15 BC",
        "'24:00'::time": "24:00:00",
        "int4range(1, 3)": "[1,3)",
        "'10.0.0.1'::inet": "10.0.0.1",
        "(1, 'a')": "(1,a)",
    }
    assert one(db, f"SELECT {', '.join(others)}") == list(others.values())


def test_the_server_keeps_a_query_from_writing(open_db, shop):
    db, state = open_db(), "SELECT (SELECT last_value FROM item_id_seq), array_agg(name) FROM item"
    db("execute", sql="CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM item'")
    before = shop.sql(state)
    for sql in (
        "DELETE FROM item",
        "WITH gone AS (DELETE FROM item RETURNING 1) SELECT * FROM gone",
        "SELECT wipe()",
        "SELECT * INTO copied FROM item",
        "SELECT setval('item_id_seq', 99)",  # A rollback would not undo this.
        "SELECT set_config('transaction_read_only', 'off', true), setval('item_id_seq', 99)",
        "DO $$ BEGIN COMMIT; DELETE FROM item; END $$",
        "COMMIT; DELETE FROM item",
        "DO $$ BEGIN RESET transaction_read_only; DELETE FROM item; END $$",  # Before version 16 these run.
        "SELECT set_config('transaction_read_only', NULL, true)",
    ):
        assert db.fails("query", sql=sql).kind in ("denied", "capability"), sql
        assert shop.sql(state) == before, sql
    assert "Use execute" in db.refused("query", sql="DROP TABLE item")


def test_a_call_is_one_statement_and_one_transaction(open_db):
    db = open_db()
    assert "one statement" in db.fails("execute", sql="DELETE FROM item; SELECT 1").message
    assert "NUL" in db.fails("execute", sql="DELETE FROM item\0 WHERE false").message
    for sql in ("BEGIN", "COMMIT AND CHAIN", "ABORT", "SAVEPOINT a"):
        assert "own transaction" in db.refused("execute", sql=sql)
    db("execute", sql="CREATE TABLE sale (item int REFERENCES item INITIALLY DEFERRED)")
    late = db.fails("execute", sql="INSERT INTO sale VALUES (99)")
    assert late.kind == "capability" and "foreign key" in late.message
    db("execute", sql="DROP TABLE sale")
    assert one(db, "SELECT count(*) FROM item") == [2]


def test_rows_are_bounded_as_they_arrive(open_db, shop, proxy):
    db = open_db(Database(proxy.url, max_rows=2, max_bytes=1000, timeout=60))
    assert "limit of 2 rows" in db.fails("query", sql="SELECT generate_series(1, 1e15::int8)").message
    assert "limit of 1,000 bytes" in db.fails("query", sql="SELECT repeat('x', 2000)").message
    assert one(db, "SELECT ?::bytea", [bytes(900)]) == [bytes(900)]
    many = "INSERT INTO item (name) SELECT generate_series(1, 3) RETURNING id"
    assert "limit of 2 rows" in db.fails("execute", sql=many).message
    huge = "SELECT repeat(repeat('x', 1000), 100000)"
    assert "limit of 1,000 bytes" in db.fails("query", sql=huge).message
    assert proxy.answered < 60_000_000
    assert one(db, "SELECT count(*) FROM item") == [2] and shop.falls_idle()


def test_a_timeout_a_deadline_and_a_cancel_end_the_statement_on_the_server(open_db, shop):
    quick = open_db(Database(shop.url, timeout=0.3))
    for sql in ("INSERT INTO item (name) SELECT pg_sleep(60)::text", STUBBORN):
        assert "changed nothing" in quick.fails("execute", sql=sql).message and shop.falls_idle()
    patient = Database(shop.url, timeout=100)
    db = open_db(patient, limits=Limits(wall_seconds=1))
    assert db.fails("query", sql=STUBBORN).kind in ("timeout", "capability") and shop.falls_idle()
    db = open_db(patient)
    assert one(db, "SELECT count(*) FROM item") == [2]
    threading.Timer(0.5, db.session.cancel).start()
    assert db.fails("query", sql=STUBBORN).kind == "cancelled" and shop.falls_idle()


def test_nothing_that_a_session_set_stays_on_a_connection(open_db, shop):
    role, _ = shop.login(f"ROLE {shop.user}")
    first, second = open_db(), open_db()
    left = """SELECT current_user, current_setting('work_mem'), to_regclass('scratch'),
        (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_cursors WHERE name = 'c'),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), ARRAY(SELECT pg_listening_channels())"""
    clean, [backend] = one(first, left), one(first, "SELECT pg_backend_pid()")
    for sql in (
        f"SET ROLE {role}",
        "SET work_mem = 77",
        "SET app.tenant = 'acme'",
        "CREATE TEMP TABLE scratch (a int)",
        "PREPARE p AS SELECT 1",
        "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
        "SELECT pg_advisory_lock(1)",
        "LISTEN news",
    ):
        first("execute", sql=sql)
        assert one(first, left) == clean, sql
    assert "only for that call" in first.session.run("caps.db.execute('SET work_mem = 77')").observation
    first.refused("execute", sql="BEGIN")
    assert shop.falls_idle() and one(first, "SELECT pg_backend_pid()") == [backend]
    # A reset leaves the name of a custom setting behind, so these see whether the connection is new.
    for _ in range(3):
        assert one(open_db(), "SELECT current_setting('app.tenant', true)") == [None]
    assert one(second, left) == clean


def test_a_lost_connection_is_made_again_and_a_lost_commit_is_unknown(open_db, shop, proxy):
    db = open_db(Database(proxy.url))
    shop.sql(f"SELECT pg_terminate_backend({one(db, 'SELECT pg_backend_pid()')[0]}, 5000)")
    assert one(db, "SELECT 1") == [1]
    proxy.cut = lambda data: "after" if b"COMMIT" in data else None
    assert db.fails("execute", sql="CREATE TABLE maybe ()").type == "OutcomeUnknown"


def test_the_context_chooses_the_login_and_no_other_is_tried(open_db, shop, monkeypatch):
    (acme, acme_url), (zeta, zeta_url) = shop.login(), shop.login()
    shop.sql(f"""CREATE TABLE note AS VALUES ('{acme}'), ('{zeta}'); GRANT SELECT ON note TO {acme}, {zeta};
        ALTER TABLE note ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON note USING (column1 = current_user)""")
    monkeypatch.setenv("PGUSER", zeta)
    monkeypatch.setenv("PGPASSWORD", SECRET)
    nameless = f"postgresql://{acme_url.partition('@')[2]}"
    urls = {"acme": acme_url, "zeta": zeta_url, "gone": None, "nameless": nameless, "odd": SECRET}
    shared = Database(login=lambda context: urls[context])
    for tenant, user in [("acme", acme), ("zeta", zeta)] * 2:
        db = open_db(shared, context=tenant)
        assert one(db, "SELECT * FROM note") == [user]
    db.refused(
        "query", sql=f"SELECT set_config('role', '{acme}', true), query_to_xml('TABLE note', true, true, '')"
    )
    assert f'"login":"{zeta}"' in (log := db.session.log.read_text()) and SECRET not in log
    for context in (None, "gone", "nameless", "odd", SECRET):
        said = open_db(shared, context=context).refused("query", sql="SELECT * FROM note")
        assert "names no login" in said and SECRET not in said
    with pytest.raises(ConfigError, match="login="):
        Database(acme_url, login=urls.get)


@pytest.mark.parametrize("options", ["SUPERUSER", "NOINHERIT IN ROLE pg_read_server_files"])
def test_a_login_that_reaches_the_servers_files_gets_a_warning(open_db, shop, options):
    with pytest.warns(UserWarning, match="server's files"):
        open_db(Database(shop.login(options)[1]))("schema")
    with warnings.catch_warnings(action="error"):
        open_db(Database(shop.url))("schema")


@pytest.mark.parametrize("apart", [False, True])
def test_a_login_that_can_reach_the_audit_store_is_refused(
    postgres_server, shop, postgres, apart, monkeypatch
):
    """The login spells the host another way, and with `apart` it names another database of that server."""
    monkeypatch.setattr(host_side, "_RECHECK_SECONDS", 0)

    def spelled(url):
        url = url.replace("127.0.0.1", "localhost") + "?hostaddr=127.0.0.1"
        return url if apart else url.replace(f"/{shop.admin.rpartition('/')[2]}?", f"/{name}?")

    name, (group, _) = postgres.rpartition("/")[2], shop.login()
    with Runtime([Database(login=spelled)], policy=ALL, audit=postgres) as runtime:
        for options, grant in [
            ("", "GRANT SELECT (data) ON coderuntime_lines TO {}"),
            ("", "GRANT TRUNCATE ON coderuntime_values TO {}"),
            ("", "CREATE VIEW peek AS TABLE coderuntime_logs; GRANT SELECT ON peek TO {}"),
            ("", "ALTER TABLE coderuntime_counts OWNER TO {0}; REVOKE ALL ON coderuntime_counts FROM {0}"),
            (f"NOINHERIT IN ROLE {group}", f"GRANT DELETE ON coderuntime_state TO {group}"),
            ("", "GRANT pg_read_all_data TO {}"),
            ("", "GRANT pg_read_server_files TO {}"),
            ("", f"ALTER DATABASE {name} OWNER TO {{}}"),
        ]:
            user, url = shop.login(options)
            with runtime.session(context=url) as session:
                assert one(db := Caller(session, "db"), "SELECT 1") == [1], grant
                shop.sql(grant.format(user), postgres)
                assert "audit store's tables" in db.refused("query", sql="SELECT 1"), grant
    with (
        pytest.raises(ConfigError, match="audit store's tables"),
        Runtime([Database(spelled(url))], policy=ALL, audit=postgres) as runtime,
    ):
        runtime.session()


def test_a_setting_on_a_shared_login_is_no_boundary_as_the_docs_say(open_db, shop):
    shop.sql(f"""CREATE TABLE order_ AS VALUES ('acme'), ('zeta'); GRANT SELECT ON order_ TO {shop.user};
        ALTER TABLE order_ ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON order_ USING (column1 = current_setting('app.tenant'))""")
    db = open_db(Database(f"{shop.url}?options=-capp.tenant%3Dacme"))
    assert one(db, "TABLE order_") == ["acme"]
    other = "SELECT set_config('app.tenant', 'zeta', true), query_to_xml('TABLE order_', true, false, '')"
    assert "zeta" in one(db, other)[1]


def test_no_password_is_shown(open_db, shop):
    wrong = Database(shop.url.replace(SECRET, PASSWORD))
    with pytest.raises(ConfigError, match="password authentication failed") as refusal:
        open_db(wrong)("schema")
    with pytest.raises(ConfigError, match="looks like") as malformed:
        Database(shop.url.replace("postgresql", "mysql"))
    said = "".join(traceback.format_exception(refusal.value) + traceback.format_exception(malformed.value))
    assert "s3cr3t" not in said + repr(wrong) and SECRET not in said


def test_the_configuration_takes_a_url_and_hides_its_password(shop, tmp_path):
    from coderuntime.cli.flags import as_argv

    def cli(*words):
        command = [sys.executable, "-m", "coderuntime", *words, "--config", "app.toml"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.stdout + done.stderr

    (tmp_path / "app.toml").write_text(f'root = "."\n[capabilities.db]\npath = "{shop.url}"\n')
    (tmp_path / "job.py").write_text(
        "print(caps.db.query('SELECT max(name) FROM item'))\ncaps.fs.read('app.toml')"
    )
    said = cli("run", "job.py", "--allow", "db.query", "--allow", "fs.read", "--audit", "logs")
    assert "[{'max': 'tea'}]" in said and "PermissionDenied" in said
    said += cli("config") + str([*as_argv({"--set": [f"capabilities.db.path={shop.url}"]})])
    assert said.count(f"postgresql://{shop.user}@") == 2
    assert SECRET not in said + "".join(log.read_text() for log in tmp_path.glob("logs/*.jsonl"))
