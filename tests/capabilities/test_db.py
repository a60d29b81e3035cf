import datetime
import decimal
import os
import sqlite3
import threading
from contextlib import closing

import psutil
import pytest
from workspaces import Caller, fill, snapshot

from coderuntime import ConfigError, Policy, Runtime
from coderuntime.authoring.loading import load
from coderuntime.capabilities import Database, Files
from coderuntime.capabilities.db.sqlite import Sqlite

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=Policy(allow=["db.*", "fs.*"]), audit=tmp_path_factory.mktemp("logs")) as shared:
        yield shared


@pytest.fixture
def path(tmp_path):
    (tmp_path / "root").mkdir()
    with closing(sqlite3.connect(tmp_path / "root/shop.db")) as connection:
        connection.executescript(
            "CREATE TABLE item (id INTEGER PRIMARY KEY, name TEXT UNIQUE);"
            "INSERT INTO item VALUES (1, 'tea'), (2, 'café');"
        )
    return tmp_path / "root/shop.db"


def test_a_snippet_reads_the_schema_queries_and_executes_with_parameters(open_db, path):
    db = open_db(Database(path))
    assert [(table["name"], table["columns"]) for table in db("schema")] == [
        ("item", {"id": "INTEGER", "name": "TEXT"})
    ]
    hostile = "x'); DROP TABLE item; --"
    added = db("execute", sql="INSERT INTO item (name) VALUES (?) RETURNING id", params=[hostile])
    assert added == {"rowcount": 1, "lastrowid": 3, "rows": [{"id": 3}]}
    assert db.session.run("caps.db.query('SELECT name FROM item WHERE id = ?', (3,))").value == [
        {"name": hostile}
    ]
    values = {"day": datetime.date(2026, 1, 2), "sum": decimal.Decimal("1.10"), "raw": b"\0"}
    assert db("query", sql="SELECT :day a, :sum a, :raw a", params=values) == [
        {"a": "2026-01-02", "a:1": "1.10", "a:2": b"\0"}
    ]
    assert "no such column: nme" in db.fails("query", sql="SELECT nme FROM item").message
    assert "one statement" in db.fails("execute", sql="DELETE FROM item; SELECT 1").message
    assert (
        "UNIQUE" in db.fails("execute", sql="INSERT OR FAIL INTO item (name) VALUES ('a'), ('tea')").message
    )
    assert db("query", sql="SELECT count(*) n FROM item") == [{"n": 3}]


def test_query_only_reads_however_the_sql_looks(open_db, path):
    db, before = open_db(Database(path)), snapshot(path.parent)
    for sql in (
        "DELETE FROM item",
        "/* SELECT */ WITH x AS (SELECT 1) UPDATE item SET name = id RETURNING *",
        "CREATE TEMP TABLE t (a)",  # A read-only connection would let this through.
        "DROP TABLE item",
        "PRAGMA user_version = 5",
        "PRAGMA journal_mode = WAL",
        "BEGIN EXCLUSIVE",
    ):
        db.refused("query", sql=sql)
    assert snapshot(path.parent) == before
    assert db("query", sql="SELECT 'DELETE FROM item' AS \"drop\"") == [{"drop": "DELETE FROM item"}]
    assert len(db("query", sql="PRAGMA table_info(item)")) == 2


REBUILD = [
    "PRAGMA foreign_keys=OFF",
    "CREATE TABLE new (id INTEGER PRIMARY KEY, name TEXT NOT NULL)",
    "INSERT INTO new SELECT * FROM item",
    "DROP TABLE item",
    "ALTER TABLE new RENAME TO item",
    "PRAGMA foreign_key_check",
    "PRAGMA foreign_keys=ON",
]
ORPHAN = "INSERT INTO sale VALUES (99)"


@pytest.fixture
def with_sales(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            "CREATE TABLE sale (item REFERENCES item ON DELETE CASCADE); INSERT INTO sale VALUES (1), (2);"
        )
    return path


def test_foreign_keys_go_off_for_one_session_and_one_file(open_db, with_sales):
    fill(with_sales.parent, {"other.db": with_sales.read_bytes()})
    shared = Database(root=with_sales.parent)
    db, other, shop = open_db(shared), open_db(shared), {"database": "shop.db"}
    assert "Use execute" in db.refused("query", sql=REBUILD[0], **shop)
    assert "one statement" in db.fails("execute", sql=f"{REBUILD[0]}; SELECT 1", **shop).message
    for value, enforced in (("= OFF", 0), ("= 1", 1), ("(false)", 0), ("= 'yes'", 1), ("=0;", 0)):
        db("execute", sql=f"/* step */ pragma main.FOREIGN_KEYS{value}", **shop)
        assert db("query", sql="PRAGMA foreign_keys", **shop) == [{"foreign_keys": enforced}]
    assert "FOREIGN KEY" in other.fails("execute", sql=ORPHAN, **shop).message
    assert "FOREIGN KEY" in db.fails("execute", sql=ORPHAN, database="other.db").message
    db("execute", sql=ORPHAN, database="./shop.db")
    assert len(db("query", sql="PRAGMA foreign_key_check", **shop)) == 1


def test_the_recipe_for_changing_a_column_loses_no_row_across_a_resume(with_sales, either_store):
    def start():
        return Runtime([Database(with_sales)], policy=Policy(allow=["db.*"]), audit=either_store)

    with start() as first, first.session() as session:
        assert session.run(f"for step in {REBUILD[:3]}: caps.db.execute(step)").ok
    with start() as second, second.resume(session.id) as session:
        assert session.run(f"for step in {REBUILD[3:]}: assert not caps.db.execute(step)['rows']").ok
        db = Caller(session, "db")
        assert db("query", sql="SELECT name FROM sale JOIN item ON item = id") == [
            {"name": "tea"},
            {"name": "café"},
        ]
        assert "NOT NULL" in db("schema")[0]["sql"]
        assert "FOREIGN KEY" in db.fails("execute", sql=ORPHAN).message


def test_virtual_tables_can_be_queried(open_db, path):
    db = open_db(Database(path))
    assert db("query", sql="SELECT sum(value) n FROM json_each('[1, 2]')") == [{"n": 3}]
    db("execute", sql="CREATE VIRTUAL TABLE words USING fts5(body)")
    db("execute", sql="CREATE VIRTUAL TABLE boxes USING rtree(id, low, high)")
    db("execute", sql="INSERT INTO words VALUES ('green tea')")
    assert db("query", sql="SELECT * FROM words WHERE words MATCH 'tea'") == [{"body": "green tea"}]
    assert db("query", sql="SELECT * FROM boxes") == []


@pytest.mark.parametrize("action", ["query", "execute"])
def test_no_other_file_and_no_extension_can_be_reached(open_db, path, tmp_path, action):
    db, before = open_db(Database(path)), snapshot(tmp_path)
    for sql in (
        f"ATTACH '{tmp_path}/other.db' AS other",
        f"SELECT load_extension('{tmp_path}/none')",
        f"PRAGMA temp_store_directory = '{tmp_path}'",
        "PRAGMA writable_schema = ON",
    ):
        db.refused(action, sql=sql)
    assert db.fails(action, sql=f"VACUUM INTO '{tmp_path}/copy.db'").kind in ("denied", "capability")
    db.refused(action, sql="SELECT * FROM pragma_database_list")
    assert snapshot(tmp_path) == before


def test_rows_bytes_and_memory_are_capped(open_db, path):
    db = open_db(Database(path, max_rows=2, max_bytes=1000))
    assert len(db("query", sql="SELECT * FROM item")) == 2
    assert "limit of 2 rows" in db.fails("query", sql=ENDLESS + "SELECT i FROM n").message
    assert "limit of 1,000 bytes" in db.fails("query", sql="SELECT zeroblob(2000)").message
    assert "too big" in db.fails("query", sql="SELECT zeroblob(900000000)").message
    roomy = open_db(Database(path, max_bytes=1 << 30))
    assert "memory" in roomy.fails("query", sql="SELECT length(randomblob(900000000))").message


def test_a_slow_statement_is_stopped_and_changes_nothing(open_db, path):
    db = open_db(Database(path, timeout=0.2))
    assert "stopped" in db.fails("execute", sql=ENDLESS + "INSERT INTO item (name) SELECT i FROM n").message
    # One operation that never reaches SQLite's progress handler.
    stuck = "SELECT instr(printf('%.*c', 8000000, 'a'), printf('%.*c', 4000000, 'a') || 'b')"
    assert "stopped" in db.fails("query", sql=stuck).message
    assert open_db(Database(path))("query", sql="SELECT count(*) n FROM item") == [{"n": 2}]


def test_cancelling_ends_the_statement_and_closing_leaves_no_process(open_db, path):
    def engines():
        children = psutil.Process().children()
        return [
            child for child in children if child.status() != "zombie" and "db_engine" in str(child.cmdline())
        ]

    db = open_db(Database(path, timeout=100))
    db("schema")
    busy = engines()
    timer = threading.Timer(0.3, db.session.cancel)
    timer.start()
    assert db.fails("query", sql=ENDLESS + "SELECT count(*) FROM n").kind == "cancelled"
    assert len(busy) == 1 and not psutil.wait_procs(busy, timeout=20)[1]
    db("schema")
    db.session.close()
    assert engines() == []


def test_with_a_root_the_snippet_names_a_file_under_the_fs_rules(open_db, path):
    root = path.parent
    fill(
        root.parent, {name: path.read_bytes() for name in ("root/secret.db", "root/.git/x.db", "outside.db")}
    )
    (root / "alias.db").symlink_to("secret.db")
    os.link(root / "secret.db", root / "twin.db")
    policy = Policy(allow=["db.*"], deny=["fs.read:secret.db", "fs.write:shop.db"])
    db = open_db(*load("db", root=root), policy=policy)
    assert len(db("query", sql="SELECT * FROM item", database="shop.db")) == 2
    db.refused("execute", sql="DELETE FROM item", database="shop.db")
    for name in ("secret.db", "alias.db", "twin.db", "../outside.db", ".git/x.db"):
        db.refused("schema", database=name)
        db.refused("execute", sql="DELETE FROM item RETURNING *", database=name)
    assert db.fails("schema", database="none.db").type == "FileNotFoundError"
    assert db.fails("schema").kind == "invalid_call"


def test_a_file_swapped_as_sqlite_opens_it_is_not_read(open_db, path, monkeypatch):
    fill(path.parent.parent, {"outside.db": path.read_bytes()})
    identity = Sqlite._identity

    def swap(*args):
        found = identity(*args)
        path.rename(path.with_name("aside"))
        path.symlink_to("../outside.db")
        return found

    monkeypatch.setattr(Sqlite, "_identity", swap)
    assert "replaced" in open_db(Database(path)).refused("query", sql="SELECT * FROM item")


def test_a_journal_that_names_another_file_is_neither_written_nor_obeyed(open_db, path):
    journal = b"any" + bytes.fromhex("d9d505f920a163d7")
    db = open_db(Database(path), Files(path.parent))
    fs = Caller(db.session, "fs")
    fs.refused("write", path="shop.db-journal", content=journal)
    fs("write", path="draft", content=journal)
    fs.refused("move", source="draft", target="shop.db-journal")
    fill(path.parent, {"shop.db-journal": journal})
    assert "journal" in db.refused("schema")


def test_a_protected_database_is_not_changed(make_runtime, path):
    runtime = make_runtime([Database(path)], policy=Policy(allow=["db.*"]), protect=[path])
    db = Caller(runtime.session(), "db")
    assert "protected" in db.refused("execute", sql="DELETE FROM item")
    assert len(db("query", sql="SELECT * FROM item")) == 2


def test_it_loads_by_name_and_bad_settings_name_their_cause(open_db, path):
    assert len(open_db(*load("db", root=path.parent, settings={"path": "shop.db"}))("schema")) == 1
    for cause, settings in (("needs a database", {}), ("no database file", {"path": path.with_name("x")}),
                            ("max_rows", {"path": path, "max_rows": 0})):  # fmt: skip
        with pytest.raises(ConfigError, match=cause):
            Database(**settings)


def test_the_only_database_in_a_root_needs_no_naming(open_db, path):
    fill(path.parent, {"secret.sqlite": path.read_bytes()})
    policy = Policy(allow=["db.*"], deny=["fs.read:secret.sqlite", "fs.write:shop.db"])
    db = open_db(Database(root=path.parent), policy=policy)
    assert db.session.run("len(caps.db.query('SELECT * FROM item'))").calls[0].resources[0] == "shop.db"
    db.refused("execute", sql="DELETE FROM item")
    assert len(db("query", sql="SELECT * FROM item")) == 2
    fill(path.parent, {"second.db": path.read_bytes()})
    assert "several database files" in db.fails("query", sql="SELECT 1").message


def test_a_folder_given_as_the_path_points_to_root(path):
    with pytest.raises(ConfigError, match="pass it as root="):
        Database(path.parent)
