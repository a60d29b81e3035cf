import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from workspaces import Caller, fill, snapshot

from coderuntime import Capability, CapabilityError, ConfigError, Context, Limits, Policy
from coderuntime.capabilities import Database, Files, Git
from coderuntime.capabilities.fs import commit
from coderuntime.core.journal.folder import StateFolder
from coderuntime.core.journal.storage import SessionStorage

WORK = """
caps.fs.edit("src/a.py", "1", "9")
caps.fs.move("src/deep", "lib/deep")
caps.fs.write("src/deep", "a file where a folder was")
caps.fs.delete("notes.md")
caps.fs.write("notes.md/inner", "a folder where a file was")
caps.fs.mkdir("empty")
"""
DONE = {
    ".env": b"CANARY timeout\n",
    "empty": None,
    "lib": None,
    "lib/deep": None,
    "lib/deep/b.py": b"x = 2\ntimeout = 3\n",
    "notes.md": None,
    "notes.md/inner": b"a folder where a file was",
    "src": None,
    "src/a.py": b"timeout = 9\n",
    "src/deep": b"a file where a folder was",
}


@pytest.fixture
def staged(open_fs):
    fs = open_fs(staged=True)
    assert fs.session.run(WORK).ok
    return fs


def test_the_disk_changes_only_on_commit(open_fs, root):
    (root / "src/a.py").chmod(0o755)
    before, fs = snapshot(root), open_fs(staged=True)
    assert fs.session.run(WORK).ok
    assert snapshot(root) == before
    changes = fs.session.changes()
    assert "-timeout = 1\n+timeout = 9\n" in changes
    assert [change.path for change in changes.files] == [
        "empty/", "lib/deep/b.py", "notes.md", "notes.md/inner", "src/a.py", "src/deep", "src/deep/b.py",
    ]  # fmt: skip
    assert fs.session.commit() == changes
    assert snapshot(root) == DONE
    assert (root / "src/a.py").stat().st_mode & 0o777 == 0o755
    assert fs.session.changes() == ""
    records = list(map(json.loads, fs.session.log.read_text().splitlines()))
    assert [(each["event"], each["operation"]) for each in records[-2:]] == [
        ("stage.start", "commit"),
        ("stage.end", "commit"),
    ]


def test_discard_drops_the_changes_and_their_copies(staged, root):
    before = snapshot(root)
    staged.session.discard()
    assert staged("read", path="notes.md") == "timeout\n"
    assert staged.session.commit() == ""
    assert snapshot(root) == before
    assert not list(staged.session.log.with_suffix("").rglob("*.blob"))


def test_sessions_do_not_see_each_others_changes(runtime, root):
    files = Files(root, staged=True)
    with runtime.session(capabilities=[files]) as one, runtime.session(capabilities=[files]) as two:
        Caller(one, "fs")("write", path="notes.md", content="one")
        assert Caller(two, "fs")("read", path="notes.md") == "timeout\n"


def test_a_change_that_is_taken_back_is_no_change(open_fs):
    fs = open_fs(staged=True)
    fs("move", source="src", target="lib")
    fs("move", source="lib", target="src")
    assert fs.session.changes() == ""


def swap_for_link(root):
    (root / "src").rename(root.parent / "outside/src")
    (root / "src").symlink_to(root.parent / "outside/src")


@pytest.mark.parametrize(
    ("named", "meddle"),
    [
        ("src/a.py", lambda root: fill(root, {"src/a.py": "timeout = 2\n"})),
        ("src/a.py", lambda root: (root / "src/a.py").unlink()),
        ("lib/deep/b.py", lambda root: fill(root, {"lib/deep/b.py": "theirs"})),
        ("src/deep", lambda root: fill(root, {"src/deep/theirs": "theirs"})),
        ("src/a.py", swap_for_link),
    ],
)
def test_commit_refuses_if_a_file_changed_underneath(staged, root, named, meddle):
    meddle(root)
    before = snapshot(root.parent)
    with pytest.raises(CapabilityError, match=f"Nothing was committed.*{named}"):
        staged.session.commit()
    assert snapshot(root.parent) == before
    assert staged("read", path="notes.md/inner") == "a folder where a file was"


def test_a_failure_at_any_step_undoes_the_commit(staged, root, monkeypatch):
    before, apply = snapshot(root), commit._apply
    for fail_at in range(100):
        steps = iter(range(100))

        def failing(disk, step, steps=steps, fail_at=fail_at):
            apply(disk, step)
            if next(steps) == fail_at:
                raise OSError(28, "No space left on device")

        monkeypatch.setattr(commit, "_apply", failing)
        try:
            staged.session.commit()
            break
        except CapabilityError as error:
            assert "No space left" in str(error)
            assert snapshot(root) == before
    assert fail_at == 12
    assert snapshot(root) == DONE


CRASH_AT_EACH_STEP = """
import os, shutil, sys
from pathlib import Path
from coderuntime.capabilities.fs.commit import commit
from coderuntime.capabilities.fs.disk import Disk
from coderuntime.capabilities.fs.journal import Journal
from coderuntime.capabilities.fs.paths import Root
from coderuntime.core.journal.folder import StateFolder
from coderuntime.core.journal.storage import SessionStorage

root, state, out = map(Path, sys.argv[1:])
for last in range(1000):
    here = out / str(last)
    shutil.copytree(root, here / "root"), shutil.copytree(state, here / "state")
    if os.fork() == 0:
        os.fsync = lambda descriptor: None
        steps = iter(range(1000))
        changing = ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir")
        sys.addaudithook(lambda event, args: event in changing and next(steps) == last and os._exit(9))
        journal = Journal(SessionStorage("state", lambda: StateFolder(here), None), durable=True)
        journal.refresh()
        commit(Disk(Root(here / "root")), journal)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


def test_a_host_that_dies_at_any_step_of_a_commit_leaves_all_or_nothing(staged, root, tmp_path):
    before, state = snapshot(root), staged.session.log.with_suffix("") / "state/fs"
    subprocess.run([sys.executable, "-c", CRASH_AT_EACH_STEP, root, state, tmp_path / "crashes"], check=True)
    outcomes = []
    for crash in (tmp_path / "crashes").iterdir():
        journal = commit.Journal(SessionStorage("state", partial(StateFolder, crash), None), durable=True)
        commit.recover(commit.Disk(Files(crash / "root")._root), journal)
        journal.refresh()
        outcomes.append(bool(journal.entries))
        assert snapshot(crash / "root") == (before if journal.entries else DONE), crash.name
    assert outcomes.count(True) > 12 and outcomes.count(False) > 1


def test_staged_changes_survive_a_resume_and_a_torn_record(make_runtime, root):
    policy = Policy(allow=["fs.*"])
    with make_runtime([Files(root, staged=True)], policy=policy).session() as first:
        assert first.run(WORK).ok
        changes = first.changes()
    with (first.log.with_suffix("") / "state/fs/staged.jsonl").open("a") as journal:
        journal.write('{"torn": [nu')
    with make_runtime([Files(root, staged=True)], policy=policy).resume(first.id) as second:
        assert second.changes() == changes
        assert second.run("caps.fs.edit('src/a.py', '9', '8'); caps.fs.edit('src/a.py', '8', '9')").ok
        second.commit()
    assert snapshot(root) == DONE


def test_no_content_is_left_beside_a_log_of_digests(make_runtime, root, tmp_path):
    runtime = make_runtime([Files(root, staged=True)], policy=Policy(allow=["fs.*"]), audit_values="digests")
    with runtime.session() as session:
        assert session.run(WORK).ok
        assert not any(b"where a folder" in (data or b"") for data in snapshot(tmp_path / "logs").values())
        session.commit()
    assert snapshot(root) == DONE


def test_a_damaged_copy_is_not_committed(staged, root):
    before = snapshot(root)
    next(staged.session.log.with_suffix("").rglob("*.blob")).write_text("other")
    with pytest.raises(CapabilityError, match="damaged"):
        staged.session.commit()
    assert snapshot(root) == before


def test_capabilities_that_would_not_see_the_changes_are_refused(runtime, root, tmp_path):
    fill(tmp_path, {"root/shop.db": "", "outside/shop.db": "", "root/.git/HEAD": ""})
    others = [Database(root / "shop.db"), Database(root=root / "src"), Database(root=tmp_path)]
    for other in others + ([Git(root)] if shutil.which("git") else []):
        with pytest.raises(ConfigError, match="stages its writes"):
            runtime.session(capabilities=[Files(root, staged=True), other])
    elsewhere = Database(os.fspath(tmp_path / "outside/shop.db"))
    runtime.session(capabilities=[Files(root, staged=True), elsewhere]).close()


def test_staged_content_has_a_limit_and_a_refused_move_leaves_no_copies(runtime, root):
    fill(root, {"src/a.py": "\0" * 1000, "src/b.py": "\0" * 2000, "big": "\0" * ((1 << 20) - 2000)})
    with runtime.session(capabilities=[Files(root, staged=True)], limits=Limits(disk_mb=1)) as session:
        fs = Caller(session, "fs")
        for content in (b"x", b"y"):
            fs("write", path="big", content=content, append=True)
        for args in ({"path": "b"}, {"path": "big", "append": True}):
            error = fs.fails("write", content="y" * 2000, **args)
            assert (error.kind, "disk_mb (1)" in error.message) == ("budget", True)
        assert "disk_mb" in fs.fails("move", source="src", target="lib").message
        assert len(list(session.log.with_suffix("").rglob("*.blob"))) == 1
        fs("delete", path="big")
        fs("move", source="src", target="lib")


def test_a_write_that_cannot_be_recorded_leaves_what_was_staged(open_fs, root, monkeypatch):
    def full(descriptor):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("staged.jsonl"):
            raise OSError(28, "No space left on device")

    fs = open_fs(staged=True)
    fs("write", path="a", content="first")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in fs.fails("write", path="a", content="second").message
    fs.session.commit()
    assert (root / "a").read_text() == "first"


@pytest.mark.parametrize("pieces", [["key=s3cret-token"], ["key=s3cr", "et-token"], ["", "key=s3cret-token"]])
def test_staged_content_with_a_secret_stays_in_memory(make_runtime, root, tmp_path, caplog, pieces):
    vault = Capability("vault", "Secrets.")

    @vault.action(effect="read")
    def unlock(ctx: Context) -> None:
        ctx.conceal("s3cret-token")

    def start():
        return make_runtime([Files(root, staged=True), vault], policy=Policy(allow=["fs.*", "vault.*"]))

    with start().session() as first:
        fs = Caller(first, "fs")
        Caller(first, "vault")("unlock")
        fs("write", path="plain", content="kept")
        for piece in pieces:
            fs("write", path="conf", content=piece, append=True)
        assert fs("read", path="conf") == "key=s3cret-token"
        state = snapshot(first.log.with_suffix("") / "state")
        assert b"kept" in state.values() and not any(b"s3cr" in (data or b"") for data in state.values())
    with start().resume(first.id, variables=False) as second:
        fs = Caller(second, "fs")
        assert "content of conf held a secret" in caplog.text
        assert "content of conf held a secret" in fs.fails("read", path="conf").message
        assert "was lost" in second.changes()
        with pytest.raises(CapabilityError, match=r"Nothing was committed.* conf held a secret"):
            second.commit()
        fs("write", path="conf", content="again")
        Caller(second, "vault")("unlock")
        assert "name holds a secret" in fs.fails("write", path="s3cret-token", content="x").message
        second.commit()
    assert [(root / name).read_text() for name in ("plain", "conf")] == ["kept", "again"]
