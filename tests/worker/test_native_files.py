"""Native code reaches the session's files through the gate. SQLite and libc need no package for that."""

import hashlib
import random
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from importlib.util import find_spec

import pytest
from sessions import kit, records, worker_pid
from stored_logs import replay

from coderuntime import Approval, Hook, Limits, Policy, Redact, ReplayError, Runtime
from coderuntime.capabilities import Files
from coderuntime.core.isolation.descriptors import Descriptors

HEAVY = ["duckdb", "pandas", "polars", "pyarrow"]
OLD = b"a\n1\n"


def opened(tmp_path_factory, imports):
    policy = Policy(allow=["fs.*", "kit.*"], deny=["fs.*:secret*"], ask=["fs.write:asked/**"])
    with Runtime([kit()], policy=policy, audit=tmp_path_factory.mktemp("logs"), imports=imports) as runtime:
        if (native := runtime._shared.pool.facts["native"]) is not True:
            pytest.skip(f"there are no native files here: {native}")
        yield runtime


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    yield from opened(tmp_path_factory, ["ctypes", "mmap"])


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    if missing := [name for name in HEAVY if find_spec(name) is None]:
        pytest.skip(f"needs {', '.join(missing)}")
    yield from opened(tmp_path_factory, HEAVY)


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").mkdir()
    for name in ("old.csv", "secret.csv"):
        (root / name).write_bytes(OLD)
    with closing(sqlite3.connect(root / "shop.db")) as shop:
        shop.executescript("create table t (a); insert into t values (1)")
    return root


@pytest.fixture
def start(root):
    made = []

    def make(runtime, staged=False, imported=True, **options):
        made.append(session := runtime.session(capabilities=[Files(root, staged)], **options))
        imports = "import os, sqlite3, time\n"
        if imported and "polars" in runtime._shared.imports:
            imports += (
                "import duckdb, pandas as pd, polars as pl, pyarrow as pa, pyarrow.csv, pyarrow.parquet as pq"
            )
        assert session.run(imports).ok
        return session

    yield make
    for each in made:
        each.close()


def ok(session, code):
    result = session.run(textwrap.dedent(code))
    assert result.ok, result.observation
    return result


def calls(result, *names):
    return [(call.name, *call.resources, call.status) for call in result.calls if call.name in names]


def rows(path):
    with closing(sqlite3.connect(path)) as database:
        return [a for (a,) in database.execute("select a from t")]


def files(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())


INSERT = "shop = sqlite3.connect('shop.db')\nshop.execute('insert into t values (2)')\nshop.commit()\n"


def test_a_native_change_is_a_call_and_the_log_marks_it(light, start, root):
    session = start(light)
    result = ok(session, INSERT)
    assert calls(result, "fs.read_bytes", "fs.write") == [
        ("fs.read_bytes", "shop.db", "ok"),
        ("fs.write", "shop.db", "ok"),
    ]
    assert (rows(root / "shop.db"), files(root)) == ([1, 2], ["old.csv", "secret.csv", "shop.db"])
    assert {(each["native"], each["line"] > 0) for each in records(session.log, "call.start")} == {
        (True, True)
    }


def test_a_database_stays_open_across_runs_and_is_written_only_when_it_changes(light, start, root):
    session = start(light)
    ok(session, INSERT)
    assert not calls(ok(session, "shop.execute('select * from t').fetchall()"), "fs.write")
    ok(session, "shop.execute('insert into t values (3)')")
    assert rows(root / "shop.db") == [1, 2]
    ok(session, "shop.commit()")
    assert rows(root / "shop.db") == [1, 2, 3]


@pytest.mark.parametrize("mode", ["wal", "truncate", "persist", "memory"])
def test_what_was_committed_is_there_whatever_the_journal(light, start, root, mode):
    session = start(light, policy=Policy(allow=["fs.read", "fs.write"]))
    ok(session, INSERT.replace("\n", f"\nshop.execute('pragma journal_mode = {mode}')\n", 1))
    assert (files(root), rows(root / "shop.db")) == (["old.csv", "secret.csv", "shop.db"], [1, 2])
    ok(session, "shop.close()")
    assert (rows(root / "shop.db"), files(root)) == ([1, 2], ["old.csv", "secret.csv", "shop.db"])


WAL = INSERT.replace("\n", "\nshop.execute('pragma journal_mode = wal')\n", 1)
SELECT = "shop = sqlite3.connect({})\nfound = shop.execute('select a from t').fetchall()\nshop.close()\nfound"


@pytest.fixture
def application(root):
    """Another program, which keeps the database open in WAL mode. Call it to have it commit a row."""
    code = """if True:
        import sqlite3, sys
        shop = None
        for line in sys.stdin:
            shop = shop or sqlite3.connect(sys.argv[1], isolation_level=None)
            shop.execute("pragma journal_mode = wal")
            print(shop.execute("insert into t values (?)", [int(line)]).rowcount, flush=True)
    """
    command = [sys.executable, "-c", code, root / "shop.db"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as program:

        def commit(value):
            print(value, file=program.stdin, flush=True)
            assert program.stdout.readline() == "1\n"

        yield commit


@pytest.mark.parametrize("name", ["'shop.db'", "'file:shop.db?mode=ro', uri=True"])
def test_a_query_leaves_a_database_that_another_program_has_open_alone(light, start, root, application, name):
    application(7)
    result = ok(start(light), SELECT.format(name))
    assert (result.value, calls(result, "fs.write", "fs.delete"), result.stderr) == ([(1,), (7,)], [], "")
    application(8)
    assert rows(root / "shop.db") == [1, 7, 8]


@pytest.mark.parametrize("first", ["application", "snippet"])
def test_a_database_that_another_program_has_open_is_not_changed(light, start, root, application, first):
    session = start(light)
    if first == "application":
        application(7)
    ok(session, "shop = sqlite3.connect('shop.db')")
    if first == "snippet":
        ok(session, "shop.execute('pragma journal_mode = wal').fetchall()")
        application(7)
    result = session.run("shop.execute('insert into t values (2)')\nshop.commit()\nshop.close()")
    assert (result.ok, "caps.db" in result.observation) == (False, True), result.observation
    application(8)
    assert rows(root / "shop.db") == [1, 7, 8]


def test_a_log_that_may_not_be_read_is_a_refusal_and_not_an_old_answer(light, start, application):
    application(7)
    result = start(light, policy=Policy(allow=["fs.*:shop.db"])).run(SELECT.format("'shop.db'"))
    assert (result.error.kind, "shop.db-" in result.error.message) == ("denied", True)


def test_commits_after_a_resume_are_kept(light, start, root):
    session = start(light)
    ok(session, WAL)
    session.close()
    with light.resume(session.id, capabilities=[Files(root)]) as resumed:
        ok(resumed, "shop.execute('insert into t values (3)')\nshop.commit()")
    assert rows(root / "shop.db") == [1, 2, 3]


def test_a_resume_does_not_rewrite_what_was_committed(light, start, root):
    session = start(light)
    ok(session, INSERT.replace("(2)')", "(?)', [os.getpid()])"))
    session.close()
    before = rows(root / "shop.db")
    with light.resume(session.id, capabilities=[Files(root)]) as resumed:
        result = resumed.run("shop.execute('insert into t values (3)')\nshop.commit()")
        assert ("other content" in result.error.message, rows(root / "shop.db")) == (True, before)
        ok(resumed, INSERT)
    assert rows(root / "shop.db") == [*before, 2]
    assert replay(session.log, imports=["ctypes", "mmap"]).runs == 4


def test_a_query_leaves_another_programs_transaction_alone(light, start, root):
    with closing(sqlite3.connect(root / "shop.db")) as other:
        other.execute("pragma cache_size = 1")
        other.executemany("insert into t values (?)", [["x" * 999]] * 200)
        result = start(light).run(SELECT.format("'shop.db'"))
        assert "shop.db-journal shows that another program" in result.observation
        other.commit()
    assert len(rows(root / "shop.db")) == 201


@pytest.mark.parametrize("seed", range(3))
def test_the_workspace_has_just_the_commits_of_a_log(light, start, root, seed):
    session, draw = start(light), random.Random(seed)
    steps = ["insert into t select zeroblob(9000) from t limit 40", "delete from t where rowid % 3 = 2"]
    steps = [
        *steps * 2,
        "begin",
        "commit",
        "rollback",
        "vacuum",
        "pragma wal_checkpoint",
        "savepoint s",
        "rollback to s",
    ]
    opening = "shop = sqlite3.connect('shop.db', isolation_level=None)\nreader = sqlite3.connect('shop.db')\n"
    ok(session, opening + "shop.executescript('pragma journal_mode = wal; pragma cache_size = 1')")
    for _ in range(25):
        code = f"""
            for step in {draw.choices(steps, k=4)}:
                try: shop.execute(step).fetchall()
                except sqlite3.OperationalError: pass
            reader.execute("select count(*), sum(rowid) from t").fetchall()
        """
        committed = ok(session, code).value
        with closing(sqlite3.connect(root / "shop.db")) as stored:
            assert stored.execute("select count(*), sum(rowid) from t").fetchall() == committed
            assert stored.execute("pragma integrity_check").fetchall() == [("ok",)]


def test_a_stopped_runs_commit_to_a_log_is_never_written(light, start, root):
    session = start(light, limits=Limits(wall_seconds=1))
    ok(session, WAL)
    assert not session.run("shop.execute('insert into t values (3)')\nshop.commit()\ntime.sleep(60)").ok
    ok(session, "shop.close()\n" + INSERT)
    assert rows(root / "shop.db") == [1, 2, 2]


def test_a_staged_database_can_stay_open_through_a_commit(light, start, root):
    session = start(light, staged=True)
    ok(session, INSERT.replace("(2)')", "(?)', [os.getpid()])"))
    session.commit()
    ok(session, "shop.execute('insert into t values (3)')\nshop.commit()")
    session.commit()
    assert rows(root / "shop.db") == [1, worker_pid(session), 3]
    replay(session.log, imports=["ctypes", "mmap"])


def test_there_can_be_more_commits_than_descriptors(light, start, root):
    ok(start(light), INSERT + "for n in range(1100): shop.execute('insert into t values (3)'), shop.commit()")
    assert len(rows(root / "shop.db")) == 1102


def test_no_connection_is_collected_while_sqlite_closes_another(light, start):
    code = """
        import gc
        for filling in range(gc.get_threshold()[0] - 100, gc.get_threshold()[0] + 5):
            closed = sqlite3.connect("/tmp/other.db")
            gc.collect(0)
            sqlite3.connect("shop.db").execute("select 1")
            filled = [[n] for n in range(filling)]
            closed.close()
            filled = None
        gc.isenabled()
    """
    assert ok(start(light), code).value


def test_an_open_transaction_never_reaches_the_workspace(light, start, root):
    session, before = start(light), (root / "shop.db").read_bytes()
    spill = "shop = sqlite3.connect('shop.db')\nshop.execute('pragma cache_size = 1')\n"
    result = ok(session, spill + "shop.executemany('insert into t values (?)', [['x' * 999]] * 200)\nNone")
    assert "shop.db was not written: a transaction is open" in result.stderr
    assert ((root / "shop.db").read_bytes(), files(root)) == (before, ["old.csv", "secret.csv", "shop.db"])
    ok(session, "shop.commit()")
    assert len(rows(root / "shop.db")) == 201


@pytest.mark.parametrize("name", ["notes-journal", "notes-shm", "notes-wal", "notes.wal"])
def test_a_file_that_is_only_named_like_a_journal_is_written(light, start, root, name):
    ok(start(light), f"os.write(fd := os.open({name!r}, os.O_RDWR | os.O_CREAT), b'text')\nos.close(fd)")
    assert (root / name).read_bytes() == b"text"


def test_a_finalizer_that_closes_a_file_keeps_the_exception_on_its_way(light, start):
    result = start(light).run("[sqlite3.connect('shop.db').execute('insert into t values (2)'), 1 / 0]")
    assert result.error.type == "ZeroDivisionError"


def test_an_exclusive_open_replaces_nothing_where_it_may_not_look(light, start, root):
    code = "os.close(os.open('old.csv', os.O_WRONLY | os.O_CREAT | os.O_EXCL))"
    result = start(light, policy=Policy(allow=["fs.write"])).run(code)
    assert (result.error.type, "needs fs.read" in result.observation) == ("FileExistsError", True)
    assert (root / "old.csv").read_bytes() == OLD


@pytest.mark.parametrize("reading", ["open('log', 'rb').read(1)", "os.read(os.open('log', os.O_RDONLY), 1)"])
def test_a_large_file_that_never_stops_growing_is_copied(light, start, root, monkeypatch, reading):
    (root / "log").write_bytes(b"x" * (2 << 20))
    opening = Descriptors.open

    def grown_meanwhile(self, request):
        with open(root / "log", "ab") as log:
            log.write(b"y")
        return opening(self, request)

    monkeypatch.setattr(Descriptors, "open", grown_meanwhile)
    assert ok(start(light), reading).value == b"x"


def test_a_database_in_a_missing_folder_is_an_error(light, start, root):
    assert start(light).run("sqlite3.connect('typo/shop.db')").error.type == "OperationalError"
    assert not (root / "typo").exists()


def test_a_rule_for_the_database_alone_is_enough(light, start, root):
    ok(start(light, policy=Policy(allow=["fs.*:shop.db"])), INSERT)
    assert rows(root / "shop.db") == [1, 2]


def test_a_database_that_may_only_be_read_can_be_queried_and_stays_as_it_is(light, start, root):
    session = start(light, policy=Policy(allow=["fs.read"]))
    assert ok(session, "sqlite3.connect('shop.db').execute('select a from t').fetchall()").value == [(1,)]
    result = session.run(INSERT)
    assert (result.error.kind, "fs.write on shop.db" in result.error.message) == ("denied", True)
    assert rows(root / "shop.db") == [1]
    assert ok(session, "sqlite3.connect('shop.db').execute('select a from t').fetchall()").value == [(1,)]


@pytest.mark.parametrize(
    "change",
    [
        "libc.mkdir(b'box', 0)",
        "libc.rename(b'old.csv', b'new.csv')",
        "libc.unlink(b'old.csv')",
        "libc.rmdir(b'empty')",
        WAL,
    ],
    ids=["mkdir", "rename", "unlink", "rmdir", "a commit to a log"],
)
def test_each_native_change_can_be_refused(light, start, root, change):
    def state():
        return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}

    (root / "empty").mkdir()
    session, before = start(light, policy=Policy(allow=["fs.read"])), state()
    result = session.run(f"import ctypes\nlibc = ctypes.CDLL(None)\n{change}")
    assert [call.status for call in result.calls if call.effect != "read"] == ["denied"]
    assert state() == before


def test_a_refused_write_keeps_the_next_call_from_being_made(light, start):
    session = start(light, policy=Policy(allow=["kit.*", "fs.read"]))
    result = session.run(
        "os.close(os.open('new', os.O_WRONLY | os.O_CREAT))\ncaps.kit.act('say it is saved')"
    )
    assert (result.error.kind, calls(result, "kit.act")) == ("denied", [])
    assert "new was not written, as line 1 asked" in result.observation


def test_a_refusal_that_a_library_swallows_still_fails_the_run(light, start):
    session = start(light, policy=Policy(allow=["fs.read"]))
    assert (
        session.run("os.close(os.open('new', os.O_WRONLY | os.O_CREAT))\nos.path.exists('new')").error.kind
        == "denied"
    )


def test_a_file_that_changed_meanwhile_is_not_overwritten(light, start, root):
    session = start(light)
    ok(session, INSERT)
    with closing(sqlite3.connect(root / "shop.db")) as other, other:
        other.execute("insert into t values (7)")
    for _ in range(2):
        result = session.run("shop.execute('insert into t values (3)')\nshop.commit()")
        assert "open it again" in result.observation
    ok(session, INSERT)
    assert rows(root / "shop.db") == [1, 2, 7, 2]


def test_what_a_stopped_run_changed_is_never_written(light, start, root):
    session = start(light, limits=Limits(wall_seconds=2))
    code = INSERT + "os.write(fd := os.open('old.csv', os.O_WRONLY | os.O_TRUNC), b'part')\nos.close(fd)\n"
    result = session.run(code + "os.close(os.open('new', os.O_WRONLY | os.O_CREAT))\ntime.sleep(60)")
    assert (result.error.kind, result.state_lost) == ("timeout", False)
    assert ok(session, "1").calls == []
    assert "a run was stopped" in session.run("shop.execute('delete from t')\nshop.commit()").observation
    assert (rows(root / "shop.db"), (root / "old.csv").read_bytes()) == ([1], OLD)
    assert files(root) == ["old.csv", "secret.csv", "shop.db"]


def test_a_run_stopped_inside_native_file_calls_keeps_its_variables(light, start):
    session = start(light, limits=Limits(wall_seconds=1))
    code = "import ctypes\nlibc = ctypes.CDLL(None)\nwhile True: libc.access(b'old.csv', 0)"
    for _ in range(2):
        result = session.run(code)
        assert (result.error.kind, result.state_lost) == ("timeout", False)


def test_native_writes_are_staged_for_review(light, start, root):
    session = start(light, staged=True)
    ok(session, INSERT)
    assert (rows(root / "shop.db"), [each.path for each in session.changes().files]) == ([1], ["shop.db"])
    session.commit()
    assert rows(root / "shop.db") == [1, 2]


def test_libc_lists_makes_moves_and_removes(light, start, root):
    code = """
        import ctypes
        libc = ctypes.CDLL(None, use_errno=True)
        def tried(name, *args):
            return ctypes.get_errno() if getattr(libc, name)(*args) else 0
        def listed(pattern):
            found = (ctypes.c_void_p * 9)()
            libc.glob(pattern, 2, None, found)
            return ctypes.cast(found[1], ctypes.POINTER(ctypes.c_char_p))[: found[0] or 0]
        os.close(os.open("made/deep/new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        [listed(b"*"), listed(b"made/*/*"), tried("mkdir", b"box", 0), tried("mkdir", b"box", 0),
         tried("rename", b"old.csv", b"box/kept.csv"), tried("rmdir", b"box"), tried("unlink", b"box"),
         tried("unlink", b"shop.db"), tried("unlink", b"shop.db"), tried("rename", b"box", b"/tmp/box"),
         tried("access", b"/etc/passwd", 0), tried("access", b"secret.csv", 0), listed(b"*")]
    """
    result = ok(start(light), code)
    assert result.value == [
        [b"made/", b"old.csv", b"shop.db"],
        [b"made/deep/new"],
        *(0, 17, 0, 39, 21, 0, 2, 18, 2, 13),
        [b"box/", b"made/"],
    ]
    assert files(root) == ["box/kept.csv", "made/deep/new", "secret.csv"]
    assert "fs.read on secret.csv" in result.stderr


def test_a_thread_can_count_its_cores(light, start):
    code = """
        import ctypes
        libc, cores = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_self.restype = ctypes.c_void_p
        failed = libc.pthread_getaffinity_np(ctypes.c_void_p(libc.pthread_self()), 128, cores)
        failed, int.from_bytes(cores.raw, "little").bit_count() == os.cpu_count()
    """
    assert ok(start(light), code).value == (0, True)


def test_a_hook_that_redacts_a_file_does_so_for_native_code(make_runtime, root):
    (root / "large.csv").write_bytes(b"card\n" * 400_000)
    hook = Hook(after=lambda call, got: Redact(got.replace(b"card", b"XXXX")))
    runtime = make_runtime([Files(root)], policy=Policy(allow=["fs.*"]), hooks=[hook])
    assert runtime.run("import os\nos.read(os.open('large.csv', os.O_RDONLY), 4)").value == b"XXXX"


def test_a_mapping_outlives_its_file_and_its_changes_are_written(light, start, root):
    session = start(light)
    ok(session, "import mmap\nwith open('old.csv', 'r+b') as file: view = mmap.mmap(file.fileno(), 0)")
    for letter in "xy":
        ok(session, f"view[0] = ord({letter!r})")
        assert (root / "old.csv").read_text() == f"{letter}\n1\n"


def test_tmp_is_private_shared_with_native_code_and_unlogged(light, start, tmp_path):
    session = start(light)
    code = """
        import tempfile
        with tempfile.NamedTemporaryFile() as file:
            sqlite3.connect(file.name).execute("create table t (a)")
            head = file.read(6)
        descriptor, name = tempfile.mkstemp()
        with os.fdopen(descriptor, "w") as file:
            file.write("kept")
        head, open(name).read(), tempfile.gettempdir(), os.listdir("/tmp") == [name[5:]]
    """
    result = ok(session, code)
    assert (result.value, result.calls) == ((b"SQLite", "kept", "/tmp", True), [])
    assert ok(start(light), "os.listdir('/tmp')").value == []
    caught = "try: open('/tmp/no/such')\nexcept FileNotFoundError as error: print(error)"
    assert "private to this session" in ok(session, caught).stdout


@pytest.mark.parametrize(
    "code",
    [
        "open('/tmp/one', 'wb').write(bytes(3 << 20))",
        "for n in range(9):\n with open(f'/tmp/{n}', 'wb') as file: file.write(bytes(300_000))",
        "with open('out', 'wb') as file: file.write(bytes(3 << 20))",
        "fd = os.open('out', os.O_WRONLY | os.O_CREAT)\nos.write(fd, bytes(3 << 20))\nos.close(fd)",
        "c = sqlite3.connect('/tmp/db')\nc.execute('create table t as select zeroblob(3000000)')",
    ],
)
def test_disk_mb_bounds_temporary_files_and_those_being_written(light, start, root, code):
    result = start(light, limits=Limits(disk_mb=2)).run(code)
    assert (result.error.kind, "disk_mb" in result.error.message) == ("budget", True)
    assert not (root / "out").exists()


def test_deleted_temporary_files_give_their_room_back(light, start):
    code = """
        for n in range(9):
            open("/tmp/f", "wb").write(bytes(3 << 19))
            os.remove("/tmp/f")
    """
    ok(start(light, limits=Limits(disk_mb=2)), code)


@pytest.mark.parametrize("folder", ["out", "/tmp"])
def test_more_small_files_than_there_are_descriptors(light, start, folder):
    code = f"""
        for n in range(1100):
            os.write(fd := os.open(f"{folder}/{{n}}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), b"%d" % n)
            os.close(fd)
        print(os.read(os.open("{folder}/7", os.O_RDONLY), 9))
        session_is_over
    """
    result = start(light, policy=Policy(allow=["fs.read"])).run(textwrap.dedent(code))
    assert result.stdout == "b'7'\n"


def test_a_large_file_that_is_flushed_as_it_grows_sends_each_part_once(light, start, root):
    code = """
        with open("log", "wb") as file:
            for n in range(3):
                file.write(bytes([n]) * (1 << 20))
                file.flush()
    """
    parts = [bytes([n]) * (1 << 20) for n in range(3)]
    sent = [call.args["content"] for call in ok(start(light), code).calls]
    assert sent == [{"size": 1 << 20, "sha256": hashlib.sha256(part).hexdigest()} for part in parts]
    assert (root / "log").read_bytes() == b"".join(parts)


# As threads do, it reads in another order the second time, and reads another file ahead.
UNSTEADY = """
def read(name):
    try:
        return os.read(os.open(name, os.O_RDONLY), 4)
    except OSError:
        return None
again = os.getpid() != first_worker
found = {name: read(name) for name in ["old.csv", "shop.db"][:: -1 if again else 1]}
read("one" if again else "other"), again or read("third")
began = caps.kit.echo(time.time())
read("one" if again else "other")
"""


def test_a_replay_lets_native_reads_change_their_order_and_number(light, start, root):
    session = start(light, approver="pause")
    worker = {"first_worker": worker_pid(session)}
    assert session.run(UNSTEADY, inputs=worker).ok
    writing = "os.write(fd := os.open('asked/new', os.O_WRONLY | os.O_CREAT | os.O_TRUNC), found['old.csv'])"
    ending = "\nos.close(fd)\nlater = time.time()\ncaps.kit.echo.map([later, time.time() > began])"
    (request,) = session.run(UNSTEADY + writing + ending).pending
    light.decide(session.id, request.id, Approval(True, by="ann"))
    with light.resume(session.id, capabilities=[Files(root)]) as resumed:
        assert (resumed.proceed().value[1], (root / "asked/new").read_bytes()) == (True, OLD)
    assert replay(session.log, imports=["ctypes", "mmap"]).runs == 4
    ids = [each["call"] for each in records(session.log, "call.start")]
    assert len(ids) == len(set(ids))


@pytest.mark.parametrize("when", ["==", "!="], ids=["one fewer", "one more"])
def test_a_replay_notices_a_native_write_that_differs(light, start, when):
    session = start(light)
    code = f"""
        os.open("old.csv", os.O_RDONLY)
        if os.getpid() {when} {worker_pid(session)}:
            os.close(os.open("new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
        caps.kit.echo()
    """
    ok(session, code)
    with pytest.raises(ReplayError, match="diverged"):
        replay(session.log, imports=["ctypes", "mmap"])


READS = [
    "pl.read_csv('{}')",
    "pl.scan_csv('{}').collect()",
    "duckdb.read_csv('{}').fetchall()",
    "duckdb.sql(\"from '{}'\")",
    "pa.csv.read_csv('{}')",
    "sqlite3.connect('{}').execute('select * from t')",
]


@pytest.mark.parametrize("code", READS)
def test_a_denied_file_stays_denied_and_the_error_says_so(heavy, start, code):
    session = start(heavy)
    result = session.run(code.format("secret.csv"))
    assert (result.error.kind, result.error.line) == ("denied", 1)
    assert "fs.read on secret.csv" in result.error.message
    caught = ok(session, f"try: {code.format('secret.csv')}\nexcept Exception: pass")
    assert "fs.read on secret.csv" in caught.observation


def test_a_file_is_examined_once_and_read_once_in_a_run(heavy, start):
    result = ok(start(heavy), "\n".join(READS[:4]).replace("{}", "old.csv"))
    assert [call.name for call in result.calls if call.resources == ("old.csv",)] == [
        "fs.stat",
        "fs.read_bytes",
    ]


def test_what_showing_a_lazy_value_read_is_not_kept_for_the_next_run(heavy, start, root):
    session = start(heavy)
    ok(session, "duckdb.read_csv('old.csv')")
    (root / "old.csv").write_text("a\n77\n")
    assert ok(session, "duckdb.read_csv('old.csv').fetchall()").value == [(77,)]


WRITES = [
    "pl.DataFrame({'a': [2]}).write_csv('{}')",
    "pl.LazyFrame({'a': [2]}).sink_csv('{}')",
    "duckdb.sql('select 2 as a').write_csv('{}')",
    "pa.csv.write_csv(pa.table({'a': [2]}), '{}')",
    "pd.DataFrame({'a': [2]}).to_csv('{}', index=False)",
]


@pytest.mark.parametrize("code", WRITES)
@pytest.mark.parametrize("name", ["old.csv", "new.csv"])
def test_leave_to_write_is_enough_to_write(heavy, start, root, code, name):
    looks_first = name == "old.csv" and "duckdb" in code  # Not finding it, it would open it as a new file.
    policy = Policy(allow=["fs.*"] if looks_first else [f"fs.write:{name}"])
    result = ok(start(heavy, policy=policy), code.replace("{}", name))
    assert ((root / name).read_text().replace('"', ""), result.stderr) == ("a\n2\n", "")


FAILING = [
    "pl.DataFrame({'a': [[1]]}).write_csv('old.csv')",
    "pl.LazyFrame({'a': ['1', 'x']}).select(pl.col('a').cast(int)).sink_csv('old.csv')",
    "duckdb.sql(\"select ('x' || range)::int from range(3)\").write_csv('old.csv')",
    "pd.DataFrame({'a': [1, 'é']}).to_csv('old.csv', encoding='ascii')",
    "pd.DataFrame({'a': ['\\x01']}).to_excel('old.csv', engine='openpyxl')",
    "pd.DataFrame({'a': [1]}).to_parquet('old.csv', compression='none such')",
    "with pq.ParquetWriter('old.csv', pa.schema([('a', 'int8')])): 1 / 0",
    "pa.csv.write_csv(pa.table({'a': [[1]]}), 'old.csv')",
    "with pa.OSFile('old.csv', 'wb') as file: file.write(b'part'); 1 / 0",
    "with pd.ExcelWriter('old.xlsx') as book: pd.DataFrame({'a': [1]}).to_excel(book); 1 / 0",
]


@pytest.mark.parametrize("code", FAILING)
def test_a_failed_write_leaves_the_old_file_whole(heavy, start, root, code):
    (root / "old.xlsx").write_bytes(OLD)
    session = start(heavy)
    assert session.run(code).error.kind == "exception"
    ok(session, f"try:\n {code}\nexcept Exception: pass\ncaps.kit.echo()")
    ok(session, "import gc\ngc.collect()")
    assert ((root / "old.csv").read_bytes(), (root / "old.xlsx").read_bytes()) == (OLD, OLD)
    assert files(root) == ["old.csv", "old.xlsx", "secret.csv", "shop.db"]


def test_a_failed_write_costs_no_other_file(heavy, start, root):
    code = "for n, a in enumerate([[1], [2], [[3]]]): pa.csv.write_csv(pa.table({'a': a}), f'{n}.csv')"
    assert "2.csv was not written" in start(heavy).run(code).stderr
    assert files(root)[:3] == ["0.csv", "1.csv", "old.csv"]


@pytest.mark.parametrize(
    "opening",
    [
        "writer = pq.ParquetWriter('old.xlsx', pa.schema([('a', 'int8')]))",
        "pd.DataFrame({'a': [1]}).to_excel(writer := pd.ExcelWriter('old.xlsx'))",
    ],
)
def test_a_file_that_a_package_has_not_finished_waits_for_its_close(heavy, start, root, opening):
    (root / "old.xlsx").write_bytes(OLD)
    session = start(heavy)
    assert "old.xlsx was not written: it is still open" in ok(session, opening).stderr
    assert (root / "old.xlsx").read_bytes() == OLD
    ok(session, "writer.close()")
    assert (root / "old.xlsx").read_bytes()[:2] in (b"PA", b"PK")


def test_a_native_write_pauses_for_approval_and_the_session_replays(heavy, start, root):
    for n in range(6):
        (root / f"part{n}.csv").write_text(f"a\n{n}\n")
    session = start(heavy, approver="pause")
    code = "total = duckdb.sql(\"select sum(a) as a from 'part*.csv'\").pl()\n"
    result = session.run(
        code + "pl.scan_csv('part*.csv').sink_parquet('asked/all.parquet')\nint(total.item())"
    )
    assert ([each.resources for each in result.pending], "asked" in files(root)) == (
        [("asked/all.parquet",)],
        False,
    )
    heavy.decide(session.id, result.pending[0].id, Approval(True, by="ann"))
    with heavy.resume(session.id, capabilities=[Files(root)]) as resumed:
        assert resumed.proceed().value == 15
        assert ok(resumed, "len(pd.read_parquet('asked/all.parquet'))").value == 6
    replay(session.log, imports=HEAVY)


def test_python_code_on_native_threads_can_print_and_call(heavy, start):
    code = """
        def looked_up(n):
            print(n)
            return caps.kit.echo(n)
        frame = pl.DataFrame({name: range(20) for name in "abcd"})
        frame.select(pl.all().map_elements(looked_up, return_dtype=pl.Int64)).equals(frame)
    """
    result = ok(start(heavy), code)
    assert (result.value, len(result.calls), len(result.stdout.split())) == (True, 80, 80)


@pytest.mark.parametrize(
    "code",
    [
        "import polars\npolars.read_csv('old.csv').group_by('a').len()",
        "import pyarrow.csv\npyarrow.csv.read_csv('old.csv')",
        "import duckdb\nduckdb.sql('set threads = 2')",
    ],
)
def test_too_few_threads_end_the_run_at_once(heavy, start, code):
    result = start(heavy, imported=False, limits=Limits(threads=0)).run(code)
    assert (result.error.kind, "threads" in result.error.message) == ("budget", True)


def test_a_collected_database_does_not_disturb_a_call(heavy, start, root):
    code = """
        import gc
        gc.set_threshold(5, 1, 1)
        for n in range(12):
            cycle = [duckdb.connect(f"{n}.duckdb"), sqlite3.connect("shop.db")]
            cycle[0].execute("create table t as select 1")
            cycle.append(cycle)
            os.close(os.open("old.csv", os.O_RDONLY))
            caps.kit.echo(n)
        del cycle
        gc.collect()
    """
    ok(start(heavy), code)
    assert len(list(root.glob("*.duckdb"))) == 12


def test_a_look_at_a_file_that_a_package_is_writing_does_not_empty_it(heavy, start, root):
    (root / "old.xlsx").write_bytes(OLD)
    code = "with pd.ExcelWriter('old.xlsx') as book:\n os.path.exists('old.xlsx')\n"
    code += " pd.DataFrame().to_excel(book)\n 1 / 0"
    assert start(heavy).run(code).error.type == "ZeroDivisionError"
    assert (root / "old.xlsx").read_bytes() == OLD


@pytest.mark.parametrize(
    "code",
    [
        "db = duckdb.connect('asked/new.db')\ndb.execute('create table t as select 1 as a')",
        "db = sqlite3.connect('asked/new.db')\ndb.execute('pragma journal_mode = wal')\n"
        "db.execute('create table t as select 1 as a')",
    ],
    ids=["duckdb", "sqlite"],
)
@pytest.mark.parametrize("closing", ["", "\ndb.close()"], ids=["open", "closed"])
def test_a_new_database_can_be_approved_after_a_pause(heavy, start, root, code, closing):
    (root / "asked").mkdir()
    session = start(heavy, approver="pause")
    result = session.run(code + closing)
    heavy.decide(session.id, result.pending[0].id, Approval(True, by="ann"))
    with heavy.resume(session.id, capabilities=[Files(root)], approver="pause") as resumed:
        result = resumed.proceed()
    assert result.ok, result.observation
    reading = code.partition("\n")[0] + "\ndb.execute('select a from t').fetchall()"
    assert ok(start(heavy, approver=lambda request: True), reading).value == [(1,)]


def test_commits_to_duckdb_after_a_resume_are_kept(heavy, start, root):
    import duckdb

    session = start(heavy, policy=Policy(allow=["fs.read", "fs.write"]))
    ok(session, "db = duckdb.connect('d.db')\ndb.execute('create table t as select 1 as a')\nNone")
    session.close()
    with heavy.resume(session.id, capabilities=[Files(root)]) as resumed:
        ok(resumed, "db.execute('insert into t values (2)')\nNone")
        ok(resumed, "db.execute('begin; insert into t values (3)')\nNone")
    assert not (root / "d.db.wal").exists()
    with duckdb.connect(root / "d.db") as db:
        assert db.execute("select a from t").fetchall() == [(1,), (2,)]


def test_a_duckdb_file_that_another_program_is_changing_can_only_be_read(heavy, start, root):
    import duckdb

    session = start(heavy)
    with duckdb.connect(root / "d.db") as other:
        other.execute("create table t as select 1 as a")
        assert "read_only=True" in session.run("duckdb.connect('d.db')").observation
        assert ok(session, "duckdb.connect('d.db', read_only=True).sql('from t').fetchall()").value == [(1,)]


def test_a_connection_that_a_package_was_the_last_to_hold_is_closed_in_peace(heavy, start):
    code = "sum(len(pd.read_sql('select * from t', sqlite3.connect('shop.db'))) for _ in range(300))"
    assert ok(start(heavy), code).value == 300


def test_a_package_that_used_files_frees_its_memory_without_a_collection(heavy, start):
    code = """
        import gc
        pq.write_table(pa.table({"a": range(100_000)}), "new.parquet")
        gc.disable()
        before = pa.total_allocated_bytes()
        pd.read_parquet("new.parquet").to_parquet("newer.parquet")
        pq.write_to_dataset(pq.read_table("new.parquet"), "parts")
    """
    ok(session := start(heavy), code + "    None")
    assert ok(session, "pa.total_allocated_bytes() - before").value < 100_000


@pytest.mark.parametrize("fate", ["time.sleep(60)", "os.remove('d.db')", "os.rename('d.db', 'e.db')"])
def test_duckdbs_log_stays_in_the_worker_whatever_becomes_of_its_database(heavy, start, root, fate):
    session = start(heavy, limits=Limits(wall_seconds=3))
    ok(session, "db = duckdb.connect('d.db')\ndb.execute('create table t (a int); checkpoint')\nNone")
    session.run(f"db.execute('insert into t values (1); checkpoint')\n{fate}")
    result = session.run("db.execute('insert into t values (2)')\nNone")
    assert (result.ok, list(root.glob("*.wal"))) == ("sleep" not in fate, [])


def test_a_commit_to_duckdbs_log_can_be_refused(heavy, start, root):
    session = start(heavy, policy=Policy(allow=["fs.read"]))
    result = session.run("db = duckdb.connect('d.db')\ndb.execute('create table t as select 1')\nNone")
    assert (calls(result, "fs.write"), list(root.glob("d.db*"))) == ([("fs.write", "d.db", "denied")], [])
