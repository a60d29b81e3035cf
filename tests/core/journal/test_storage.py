"""`ctx.storage` acts as plain files do, in either store, with or without encryption."""

import random
from contextlib import closing

import pytest
from inline_command import command

from coderuntime import AuditError, Capability, Context, Policy
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs import commit
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.storage import PIECE_BYTES, SessionStorage
from coderuntime.stores.opening import open_store

SECRET = b"s" * 32
ENCRYPTED = {"audit_values": "encrypted", "audit_secret": SECRET}
EVERYTHING = Policy(allow=["*"])
STAGES = """
caps.fs.write("notes.md", "one")
caps.fs.write("notes.md", " two", append=True)
open("large.bin", "wb").write(bytes(range(256)) * 9000)
total = sum(open("large.bin", "rb").read())
"""


@pytest.fixture
def held(either_store):
    """A log, and its lease."""
    (store := open_store(either_store)).make()
    lease = (log := store.log("s")).lease(create=True)
    with closing(store):
        yield log, lease
        lease.release()


@pytest.mark.parametrize("cipher", [None, Secret.read(SECRET).cipher("test")], ids=["clear", "encrypted"])
def test_random_changes_give_what_they_give_in_memory(held, cipher):
    def open_storage(capability="one"):
        return SessionStorage(capability, lambda: held[0].state_files(held[1]), cipher)

    chance, expected, storage = random.Random(1), {}, open_storage()
    open_storage("other").write("a", [b"another capability's"])
    for step in range(70):
        name, other, size = *chance.sample("abc", 2), PIECE_BYTES + 5 if step % 20 == 3 else step % 9
        old = expected.get(name, b"")
        match chance.choice(["append", "append", "cut", "replace", "rename", "remove", "reopen"]):
            case "rename" if name in expected:
                storage.rename(name, other)
                expected[other] = expected.pop(name)
            case "remove":
                storage.remove(name)
                expected.pop(name, None)
            case "reopen":
                storage = open_storage()
            case how:
                at = {"append": len(old), "cut": chance.randint(0, len(old))}.get(how, 0)
                storage.write(name, blocks := [chance.randbytes(size), b"", b"xy"[: step % 3]], at=at)
                expected[name] = old[:at] + b"".join(blocks)
        assert storage.names() == sorted(expected)
        for name, content in expected.items():
            with storage.open(name) as file:
                assert file.read() == content
                at = file.seek(chance.randint(0, len(content)))
                assert file.read(4) == content[at : at + 4]
    for attempt in (storage.open, lambda name: storage.rename(name, "a")):
        with pytest.raises(FileNotFoundError):
            attempt("absent")
        with pytest.raises(ValueError, match="can't name"):
            attempt("../other/a")


def test_an_encrypted_file_drops_a_torn_end_and_refuses_an_altered_piece(tmp_path):
    files = open_store(tmp_path).log("s").state_files()
    storage, path = SessionStorage("one", lambda: files, Secret.read(SECRET).cipher("test")), "one/a"
    storage.write("a", [b"first", b"later"])
    whole = files.open(path).read()
    files.write(path, [whole[:-1]])
    assert storage.open("a").read() == b"first"
    files.write(path, [whole[len(whole) // 2 :], whole[: len(whole) // 2]])
    with pytest.raises(OSError, match="damaged"):
        storage.open("a").read()


def test_a_process_that_has_lost_its_lease_changes_nothing(postgres):
    (store := open_store(postgres)).make()
    with closing(store):
        files = (log := store.log("s")).state_files(lease := log.lease(create=True))
        files.write("one/a", [b"ours"])
        store.database.execute("UPDATE coderuntime_logs SET token = 1")
        for stale in (files, log.state_files()):
            with pytest.raises(AuditError):
                stale.write("one/a", [b"late"])
        assert files.open("one/a").read() == b"ours"
        lease.release()
        log.remove()
        assert store.database.execute("SELECT * FROM coderuntime_state") == []


@pytest.mark.parametrize("options", [{}, ENCRYPTED], ids=["clear", "encrypted"])
def test_another_replica_resumes_reviews_and_commits_staged_files(
    make_runtime, postgres, tmp_path, monkeypatch, options
):
    def replica(audit):
        return make_runtime([Files(root, staged=True)], policy=EVERYTHING, audit=audit, **options)

    (root := tmp_path / "root").mkdir()
    with replica(postgres).session(id="s") as session:
        assert session.run(STAGES).ok
        changes = session.changes()
    assert not session.log.state_folder.exists()
    # By way of a folder and back, so that each store has been the source and the target of a copy.
    assert command("audit", "copy", postgres, tmp_path / "copy").status == 0
    open_store(postgres).log("s").remove()
    assert command("audit", "copy", tmp_path / "copy", postgres).status == 0
    (tmp_path / "secret").write_bytes(SECRET)
    assert command("audit", "replay", postgres, "--secret-file", tmp_path / "secret").status == 0
    with replica(postgres).resume("s") as session, monkeypatch.context() as patch:
        # It stops as a killed host would: after the first rename, with no chance to undo that.
        patch.setattr(commit, "_apply", lambda *step, apply=commit._apply: apply(*step) or 1 / 0)
        patch.setattr(commit, "recover", lambda *_: None)
        with pytest.raises(ZeroDivisionError):
            session.commit()
    assert (root / "large.bin").exists()
    with replica(postgres).resume("s") as session:
        assert list(root.iterdir()) == []
        assert session.run("total").value == 9000 * sum(range(256))
        assert session.changes() == changes and "+one two" in changes
        session.commit()
    assert (root / "notes.md").read_text() == "one two"
    assert (root / "large.bin").read_bytes() == bytes(range(256)) * 9000
    assert open_store(postgres).log("s").state_files().names() == []


@pytest.mark.parametrize("options", [{}, ENCRYPTED], ids=["clear", "encrypted"])
def test_state_dir_still_works_and_says_whether_content_may_go_there(make_runtime, either_store, options):
    cap = Capability("notes", "Keeps a count.")

    @cap.action
    def count(ctx: Context) -> list:
        ctx.state_dir.mkdir(parents=True, exist_ok=True)
        (ctx.state_dir / ctx.call_id).touch()
        return [len(list(ctx.state_dir.iterdir())), ctx.keeps_values, ctx.storage.encrypted]

    runtime = make_runtime([cap], policy=EVERYTHING, audit=either_store, **options)
    runtime.run("caps.notes.count()", id="s")
    with runtime.resume("s") as session:
        assert session.run("caps.notes.count()").value == [2, not options, bool(options)]
