"""When checkpoints are taken and loaded, and what happens where they are not enough."""

import os
import shutil
import threading
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from sessions import eventually, kit, records

from coderuntime import Agent, Capability, Context, Limits, Policy, ReplayError, Runtime
from coderuntime.agent import Reply
from coderuntime.audit.replay import replay
from coderuntime.audit.verify import verify_log
from coderuntime.capabilities import Files

POLICY = Policy(allow=["kit.echo", "fs.*", "vault.*"], ask=["kit.act"])
QUICK = Limits(cpu_seconds=0.05)
BY_ADDRESS = "class Node: pass\nv = [id(Node()), str(Node)]"
OPEN = (
    "import sqlite3\ndb = sqlite3.connect(':memory:')\ndb.execute('create table t as select random() as r')\n"
)
ESCAPE = "real = type(caps).__getattr__.__getattribute__('__glo' + 'bals__')['sys'].modules"
TOKEN = "tok-12345678"
effects = []
vault = Capability("vault", "Secrets.")


@vault.action(effect="read", sensitive=True)
def pin() -> int:
    return 42


@vault.action(effect="read")
def sign_in(ctx: Context, echo: str = "", length: int = 12) -> str:
    ctx.conceal(TOKEN[:length])
    return {"plainly": TOKEN, "reversed": TOKEN[::-1]}.get(echo, "")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, work):
    options = {"policy": POLICY, "audit": tmp_path_factory.mktemp("logs"), "approver": "pause"}
    with Runtime([kit(effects), vault, Files(work)], **options) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def with_libraries(tmp_path_factory):
    imports = [name for name in ("numpy", "duckdb") if find_spec(name)]
    options = {"policy": POLICY, "audit": tmp_path_factory.mktemp("logs"), "approver": "pause"}
    with Runtime([kit(effects)], imports=imports, **options) as runtime:
        yield runtime


@pytest.fixture(autouse=True)
def no_effects():
    effects.clear()


def closed_after(runtime, *snippets, **options):
    with runtime.session(**options) as session:
        results = [session.run(code) for code in snippets]
    return session, results[-1]


def blobs(session):
    named = [each["data"]["value"] for each in records(session.log, "session.checkpoint")]
    return [path for name in named if (path := session.log.with_suffix("") / name).exists()]


def approved(runtime, paused):
    assert paused.status == "paused", paused.observation
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    return runtime.resume(paused.session_id)


def test_a_resume_loads_the_newest_and_replays_only_the_rest(runtime, monkeypatch):
    monkeypatch.setattr("coderuntime.api.checkpointing._LEAST_DEBT", 0.1)
    slow = "import time\nuntil = time.process_time() + 0.12\nwhile time.process_time() < until: pass\nn = 1"
    session, paused = closed_after(runtime, slow, "n += caps.kit.echo(1)", "caps.kit.act('a')\nn")
    with approved(runtime, paused) as resumed:
        assert (resumed.recovery.checkpoint, resumed.recovery.replayed) == (1, 1)
        assert (resumed.proceed().value, effects) == (2, ["a"])
    assert records(session.log, "session.resume")[0]["checkpoint"] == 1


def test_one_shot_runs_and_trivial_ones_take_none(runtime):
    alone = runtime.run(BY_ADDRESS)
    assert not records(runtime.audit / f"{alone.session_id}.jsonl", "session.checkpoint")
    with runtime.session() as session:
        assert [session.run(f"x = {n}").ok for n in range(5)] == [True] * 5
        assert not blobs(session)
    assert not blobs(closed_after(runtime, "1 + 1")[0])


def test_older_ones_are_removed_and_the_log_still_verifies_and_replays(runtime):
    session, _ = closed_after(runtime, *[f"s = {{{n}, 1}}" for n in range(4)])
    assert (len(records(session.log, "session.checkpoint")), len(blobs(session))) == (4, 1)
    with runtime.resume(session.id) as resumed:
        resumed.run("s = {9}")
        assert len(blobs(session)) == 1
        resumed.reset()
    log = runtime._store.log(session.id)
    assert (blobs(session), verify_log(log).status, replay(log).runs) == ([], "intact", 5)


def test_a_value_that_no_replay_could_make_survives_a_crash(runtime, make_runtime, tmp_path):
    with runtime.session() as session:
        session.run(BY_ADDRESS)
        value = session.run("v").value
        shutil.copytree(runtime.audit, tmp_path / "logs", ignore=lambda at, names: [
            name for name in names if at == str(runtime.audit) and session.id not in name
        ])  # fmt: skip
    with make_runtime().resume(session.id) as resumed:
        result = resumed.run("v")
    assert (result.value, result.recovery) == (value, None)


def test_without_a_checkpoint_such_a_variable_is_named(runtime):
    with runtime.resume(runtime.run(BY_ADDRESS).session_id) as session:
        assert (session.recovery.uncertain, session.recovery.cause) == (("v",), "object addresses")
        first, second = session.run("1"), session.run("2")
    assert first.recovery == session.recovery and first.observation.endswith("have others now: v.")
    assert (second.recovery, second.observation) == (None, "2")


@pytest.mark.parametrize("code", ["x = 2\nwhile True: pass", "x = 2\nbytearray(10**9)", "cancel", "reset"])
def test_a_session_pauses_and_resumes_after_an_interruption(runtime, code):
    with runtime.session(limits=QUICK if "while" in code else None) as session:
        session.run("x = 1")
        if code == "reset":
            session.reset()
            session.run("x = 2")
        elif code == "cancel":
            stop = lambda event: session.cancel()  # noqa: E731
            assert not session.run("import time\nx = 2\nprint()\ntime.sleep(60)", on_event=stop).ok
        else:
            assert session.run(code).error.kind in ("timeout", "memory")
        paused = session.run("caps.kit.act('a')\nx")
    with approved(runtime, paused) as resumed:
        assert (resumed.proceed().value, effects) == (2, ["a"])


def test_what_cannot_be_saved_comes_back_by_replay_and_the_session_says_so(runtime):
    setup = OPEN + "rows = [1, 2, 3]\nlazy = (n for n in rows)\nnext(lazy)"
    session, before = closed_after(runtime, "old = {1}", setup, "db.execute('select r from t').fetchone()")
    assert len(blobs(session)) == 2
    with runtime.resume(session.id) as resumed:
        recovery = resumed.recovery
        assert (recovery.checkpoint, recovery.replayed, recovery.lost) == (1, 2, ())
        assert "could not hold db, lazy" in recovery.fallback
        after = resumed.run("rows.append(4)\n(db.execute('select r from t').fetchone(), [*lazy])")
    assert after.value == (before.value, [2, 3, 4])


def test_where_that_replay_differs_a_variable_gets_its_saved_value_or_is_named(runtime):
    setup = (
        OPEN + "import os\npid = os.getpid()\nlazy = (n for n in [pid])\nmore = sqlite3.connect(':memory:')\n"
    )
    session, _ = closed_after(runtime, setup + "more.execute(f'create table p as select {pid}')\nn = 1")
    with runtime.resume(session.id) as resumed:
        assert resumed.recovery.lost == ("lazy", "more")
        result = resumed.run("import os\n(pid != os.getpid(), db.total_changes, 'lazy' in globals())")
    assert result.value == (True, 0, False)
    assert "these were lost: lazy, more" in result.observation and result.recovery.lost == ("lazy", "more")


def test_after_a_timeout_only_what_cannot_be_saved_is_lost(runtime):
    with runtime.session(limits=QUICK) as session:
        session.run(OPEN + "x = 1")
        session.run("while True: pass")
        refused = session.run("caps.kit.act(str(db.total_changes))")
        assert (
            "this run uses db, which no checkpoint can hold. Run 2 was interrupted" in refused.error.message
        )
        paused = session.run("caps.kit.act('a')\nx")
    with approved(runtime, paused) as resumed:
        result = resumed.proceed()
    assert (result.value, result.recovery.lost, effects) == (1, ("db",), ["a"])


@pytest.mark.parametrize("harm", ["altered", "removed"])
def test_a_damaged_checkpoint_reaches_no_worker_and_the_session_is_replayed(runtime, harm):
    session, _ = closed_after(runtime, "word = 'honest'")
    [blob] = blobs(session)
    blob.write_bytes(blob.read_bytes().replace(b"honest", b"forged")) if harm == "altered" else blob.unlink()
    with runtime.resume(session.id) as resumed:
        assert harm in resumed.recovery.fallback and resumed.recovery.checkpoint is None
        assert resumed.run("word").value == "honest"
    assert harm in records(session.log, "session.resume")[0]["fallback"]


@pytest.mark.parametrize("hook", ["__reduce__(self)", "__setstate__(self, state)"])
@pytest.mark.parametrize("body", ["caps.kit.echo(1)", "open('made.txt', 'w').close()", "while True: pass"])
def test_saving_and_loading_get_no_calls_and_no_more_time(runtime, work, hook, body):
    code = f"class Sly:\n    def {hook}:\n        {body}\nsly = Sly()\nsly.n = 1\nx = 2"
    session, _ = closed_after(runtime, code, limits=QUICK)
    with runtime.resume(session.id) as resumed:
        assert resumed.recovery.replayed == 1 and resumed.recovery.fallback
        assert resumed.run("sly.n, x").value == (1, 2)
        resumed.reset()
    assert not records(session.log, "call.start") and not (work / "made.txt").exists()


def test_where_the_order_of_a_set_cannot_be_kept_it_is_replayed(runtime):
    unknown = "\nreal['coderuntime.worker.checkpoints.sets']._KNOWN = False\ndel real"
    session, before = closed_after(runtime, ESCAPE + unknown, "s = set(range(0, 999, 64))\ns.pop()\n[*s]")
    with runtime.resume(session.id) as resumed:
        assert "could not hold s" in resumed.recovery.fallback and resumed.run("[*s]").value == before.value


def test_a_call_while_saving_is_refused(runtime):
    code = """class Sly:
    def __reduce__(self):
        try: return str, (caps.kit.echo('served'),)
        except PermissionDenied as error: return str, (error,)
sly = Sly()"""
    with runtime.resume(closed_after(runtime, code)[0].id) as session:
        assert session.run("sly").value == "caps can't be used while variables are being saved or loaded."


def test_an_open_file_that_a_resume_drops_fails_no_later_run(runtime):
    code = "import os\npid = os.getpid()\nfile = open('left.txt', 'w')\nfile.write('a')\nholder = [file, pid]"
    with runtime.resume(closed_after(runtime, code)[0].id) as session:
        assert "holder" in session.recovery.lost and session.run("1").ok


def test_a_worker_that_dies_while_saving_is_brought_back(runtime):
    stubborn = "class Sly:\n    def __reduce__(self):\n        sum(range(10**12))\nsly = Sly()\nx = {2}"
    with runtime.session(limits=QUICK) as session:
        first, second = session.run(stubborn), session.run("x")
        assert (first.state_lost, second.value, session.recovery.replayed) == (False, {2}, 1)
    assert not blobs(session)


@pytest.mark.parametrize("body", ["1 / 0", "while True: pass"])
def test_a_variable_that_fails_to_load_is_all_that_is_lost(runtime, body):
    code = f"class Sly:\n    def __setstate__(self, state):\n        {body}\nsly = Sly()\nsly.n = 1\nx = [2]"
    session, _ = closed_after(runtime, code, "while True: pass", limits=QUICK)
    with runtime.resume(session.id) as resumed:
        assert (resumed.recovery.lost, resumed.run("x").value) == (("sly",), [2])


def test_audit_replay_goes_on_without_what_a_resume_lost(runtime):
    session, _ = closed_after(runtime, "import os\nlazy = (n for n in [os.getpid()])")
    with runtime.resume(session.id) as resumed:
        assert resumed.run("lazy").error.type == "NameError"
    assert replay(runtime._store.log(session.id)).runs == 2


def test_a_loss_is_told_even_if_the_session_was_resumed_and_closed_meanwhile(runtime):
    id = runtime.run(BY_ADDRESS).session_id
    runtime.resume(id).close()
    with runtime.resume(id) as session:
        assert session.run("1").recovery.uncertain == ("v",)


def test_a_conversation_goes_on_in_another_runtime_with_no_replay(runtime, make_runtime):
    other = make_runtime([kit(), vault], policy=POLICY, audit=runtime.audit)
    for turn, replica in enumerate([runtime, other] * 2):
        with replica.conversation("c1") as session:
            assert session.run("n = globals().get('n', -1) + 1\nn").value == turn
            assert turn == 0 or (session.recovery.checkpoint, session.recovery.replayed) == (turn, 0)


def test_a_conversation_whose_last_save_ended_the_worker_is_resumed(runtime):
    with runtime.conversation("c2", limits=QUICK) as session:
        session.run("class Sly:\n    def __reduce__(self): sum(range(10**12))\nsly, x = Sly(), 2")
    with runtime.conversation("c2") as session:
        assert session.run("del sly\nx").value == 2


def test_a_checkpoint_is_bounded(runtime):
    limits = Limits(checkpoint_mb=1, memory_mb=64)
    session, _ = closed_after(runtime, "big = bytes(3 << 20)\nsmall = 1\nbytearray(10**9)", limits=limits)
    assert all(path.stat().st_size <= 1 << 20 for path in blobs(session))
    with runtime.resume(session.id) as resumed:
        assert (resumed.recovery.lost, resumed.run("small").value) == (("big",), 1)
    assert not blobs(closed_after(runtime, BY_ADDRESS, limits=Limits(checkpoint_mb=0))[0])


def test_the_host_does_not_take_the_workers_word_for_the_size(runtime):
    lie = "real['coderuntime.worker.checkpoints.keeper'].Keeper.do = lambda *_: b'[%d,[]]\\n' % n + bytes(n)"
    for size, stored in ((1 << 10, 1), (2 << 20, 0)):
        session, result = closed_after(
            runtime, f"{ESCAPE}\nn = {size}\n{lie}\nid(n)", limits=Limits(checkpoint_mb=1)
        )
        assert result.ok and len(blobs(session)) == stored


@pytest.mark.parametrize("secret", ["a sensitive result", "a concealed value"])
def test_none_is_taken_once_the_session_has_seen_a_secret(runtime, secret):
    with runtime.session() as session:
        session.run("x = caps.vault.pin()") if "result" in secret else session.conceal("123")
        session.run(BY_ADDRESS)
    with runtime.resume(session.id, variables=False) as resumed:
        assert resumed.run(BY_ADDRESS).ok
    assert not records(session.log, "session.checkpoint")


@pytest.mark.parametrize(
    ("code", "taken"),
    [
        ("caps.vault.sign_in()", 1),
        ("caps.vault.sign_in('plainly')[::-1]", 0),
        ("caps.vault.sign_in('reversed')[::-1]", 0),
        ("caps.vault.sign_in(length=3)", 0),
    ],
)
def test_a_credential_counts_as_seen_once_it_turns_up(runtime, code, taken):
    session, result = closed_after(runtime, f"x = [{code}]")
    assert result.ok and len(records(session.log, "session.checkpoint")) == taken


@pytest.mark.parametrize(("code", "taken"), [("x = {1}", 1), (f"x = {{len({TOKEN!r})}}", 0)])
def test_so_does_the_key_of_an_agents_model(runtime, code, taken):
    scripted = iter([f"```python\n{code}\n```", "Done."])

    def complete(request):
        request.conceal(TOKEN)
        return Reply(next(scripted))

    result = Agent(runtime, SimpleNamespace(complete=complete)).run("Count.")
    log = runtime.audit / f"{result.session_id}.jsonl"
    assert records(log, "run.end") and len(records(log, "session.checkpoint")) == taken


def test_an_encrypted_session_takes_them_after_a_secret_too(make_runtime, either_store):
    options = {"audit": either_store, "audit_values": "encrypted", "audit_secret": b"k" * 32}
    runtime = make_runtime([kit(effects), vault], policy=POLICY, approver="pause", **options)
    code = "pin = caps.vault.pin()\nword = 'plain' + 'sight'\nbig = bytes(2 << 20)\nmark = id(pin)"
    session, paused = closed_after(runtime, code, "caps.kit.act('a')\n(pin + 1, word, len(big))")
    with approved(runtime, paused) as resumed:
        assert (resumed.recovery.checkpoint, resumed.proceed().value) == (1, (43, "plainsight", 2 << 20))
    if not isinstance(either_store, str):
        assert blobs(session) and not any(b"plainsight" in path.read_bytes() for path in blobs(session))


def test_where_no_descriptor_can_cross_a_large_one_goes_in_a_frame(make_runtime):
    runtime = make_runtime(isolation="process")
    session, _ = closed_after(runtime, "big = b'\\n' * (3 << 20)\nmark = id(big)")
    with runtime.resume(session.id) as resumed:
        assert (resumed.recovery.checkpoint, resumed.run("big.count(10)").value) == (1, 3 << 20)


def test_the_variables_outlive_a_paused_run_that_is_abandoned(runtime):
    session, _ = closed_after(runtime, "x = 1", "caps.kit.act('a')")
    with runtime.resume(session.id) as resumed:
        assert resumed.abandon().error.kind == "cancelled"
    with runtime.resume(session.id) as resumed:
        assert (resumed.run("x").value, effects) == (1, [])


@pytest.mark.parametrize("counts", [False, True])
def test_after_a_reset_only_the_policys_counts_can_keep_it_from_pausing(runtime, counts):
    rules = [{"decision": "allow", "calls": ["*"], "max_calls": 9}]
    with runtime.session(policy=Policy(rules=rules) if counts else None) as session:
        session.conceal("card-4242")
        session.run("caps.kit.echo(0), open('card-' + '4242', 'w').close()")
        session.reset()
        result = session.run("caps.kit.act('a')")
    if counts:
        assert "resources" in result.error.message and "reset" not in result.error.message
    else:
        with approved(runtime, result) as resumed:
            assert resumed.proceed().ok


def test_none_is_taken_where_the_log_keeps_digests_only(make_runtime):
    session, _ = closed_after(make_runtime(audit_values="digests"), BY_ADDRESS)
    assert not records(session.log, "session.checkpoint")


def test_the_policy_counts_calls_from_before_the_checkpoint(runtime):
    once = Policy(rules=[{"decision": "allow", "calls": ["kit.echo"], "max_calls": 1}])
    session, _ = closed_after(runtime, "x = caps.kit.echo(1)", policy=once)
    with runtime.resume(session.id) as resumed:
        assert resumed.recovery.replayed == 0 and resumed.run("caps.kit.echo(2)").error.kind == "denied"


def test_a_session_that_rewrote_a_large_file_that_it_read_can_pause(runtime, work):
    if not runtime.native:
        pytest.skip("this machine has no native files")
    (work / "large.bin").write_bytes(os.urandom(2 << 20))
    read, write = (
        "data = open('large.bin', 'rb').read()",
        "with open('large.bin', 'wb') as f: f.write(data[::-1])",
    )
    _, paused = closed_after(runtime, read, write, "caps.kit.act('a')\nlen(data)")
    with approved(runtime, paused) as resumed:
        assert resumed.proceed().value == 2 << 20


def test_cancel_stops_a_save_that_hangs(runtime):
    code = "import time\nclass Sly:\n    def __reduce__(self): time.sleep(600)\nsly = Sly()\nx = id(sly)"
    with runtime.session() as session:
        running = threading.Thread(target=session.run, args=(code,))
        running.start()
        eventually(lambda: session._checkpointer._saving)
        session.cancel()
        running.join(30)
        assert not running.is_alive() and session.run("del sly\nx > 0").value is True


@pytest.mark.parametrize(
    "sql", ["random()", "hex(randomblob(8))", "strftime('%f', 'now')", "current_timestamp"]
)
def test_sqlite_is_on_the_tape(runtime, sql):
    code = f"import sqlite3\nv = sqlite3.connect(':memory:').execute({'select ' + sql!r}).fetchone()\n"
    paused = runtime.run(code + "caps.kit.act(str(v))")
    with approved(runtime, paused) as session:
        result = session.proceed()
    assert (result.ok, result.recovery, effects) == (True, None, [paused.pending[0].args["what"]])


@pytest.mark.parametrize(
    ("library", "code"),
    [
        ("numpy", "import numpy as np\nv = np.datetime64('now')"),
        ("DuckDB", "import duckdb\nv = duckdb.sql('select epoch_us(now())').fetchall()"),
    ],
)
def test_a_library_that_cannot_be_recorded_is_named(with_libraries, library, code):
    pytest.importorskip(library.lower())
    runtime = with_libraries
    paused = runtime.run(code + "\ncaps.kit.act(str(v))")
    threading.Event().wait(1.05 * (library == "numpy"))  # Its clock has whole seconds.
    with (
        approved(runtime, paused) as session,
        pytest.raises(ReplayError, match=f"depends on {library}'s clock"),
    ):
        session.proceed()
    assert not effects


def test_duckdbs_default_connection_is_not_forgotten(with_libraries):
    pytest.importorskip("duckdb")
    runtime = with_libraries
    steady, _ = closed_after(runtime, "import duckdb\nduckdb.sql('create table t as select 7')")
    with runtime.resume(steady.id) as session:
        assert session.run("duckdb.sql('from t').fetchall()").value == [(7,)]
    chancy, _ = closed_after(runtime, "import duckdb\nduckdb.sql('create table t as select random()')")
    with runtime.resume(chancy.id) as session:
        assert "the tables of duckdb.sql" in session.recovery.lost
