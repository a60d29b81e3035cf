"""A prune that is killed, that finds the disk full, or that is not alone."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
from audit_support import KEY, Script, audit, rechain

from coderuntime.audit.prune import prune, prune_mark
from coderuntime.core.journal.folder import FolderStore

STEPS = ("open", "write", "fsync", "ftruncate", "truncate", "unlink", "rmdir", "rename")


class Killed(BaseException):
    pass


class Disk:
    """Dies before a chosen step. While `full` says so, it takes a few bytes of each write and no more."""

    def __init__(self, patch, full, steps=-1):
        self.full, self.steps = full, steps
        for name in STEPS:
            patch.setattr(os, name, self.wrap(name, getattr(os, name)))

    def wrap(self, name, real):
        def step(*args, **options):
            if name == "open" and not args[1] & os.O_CREAT:
                return real(*args, **options)
            if self.steps == 0:
                raise Killed
            self.steps -= 1
            if self.full(name, args):
                if name == "write" and os.fstat(args[0]).st_size == 0:
                    return real(args[0], args[1][:20])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args, **options)

        return step


@pytest.fixture
def logs(tmp_path):
    logs = tmp_path / "logs"
    (tmp_path / "key").write_bytes(KEY)
    for name in ("a", "b"):
        Script(logs, name, KEY, labels={"old": "yes"}).call(result="x" * 20_000).call(
            result="y" * 20_000
        ).finish()
    audit("seal", logs, "-o", tmp_path / "seal")
    return logs


def run_prune(logs):
    return audit("prune", logs, "--label", "old=yes", "--key-file", logs.parent / "key")


def verify(logs, *flags):
    ran = audit("verify", logs, *flags, "--json")
    return ran.status, {each["session"]: each["status"] for each in ran.json["logs"]}


def against_seal(logs):
    return verify(logs, "--key-file", logs.parent / "key", "--seal", logs.parent / "seal")


def assert_finished(logs):
    assert os.listdir(logs) == ["prune.log"]
    assert against_seal(logs) == (0, {"a": "pruned", "b": "pruned", "prune.log": "intact"})


def both_have_values(logs):
    return (logs / "a").exists() and (logs / "b").exists()


DISKS = {
    "room": lambda logs: lambda name, args: False,
    "no blocks": lambda logs: lambda name, args: name == "write" and both_have_values(logs),
    "no inodes": lambda logs: lambda name, args: name == "open" and both_have_values(logs),
    "refilled": lambda logs: lambda name, args: name == "write" and any(logs.glob("*.jsonl")),
}


@pytest.mark.parametrize("disk", DISKS)
def test_killed_at_any_step_it_leaves_what_verifies_and_can_be_run_again(logs, tmp_path, monkeypatch, disk):
    shutil.copytree(logs, tmp_path / "before")
    for steps in itertools.count():
        with monkeypatch.context() as patch:
            Disk(patch, DISKS[disk](logs), steps)
            try:
                assert run_prune(logs).status == 0
                break
            except Killed:
                pass
        status, found = against_seal(logs)
        assert (status, {found["a"], found["b"]} <= {"intact", "pruned"}) == (0, True), (steps, found)
        if any(logs.glob("*.jsonl")):
            assert verify(logs)[0] == 0
        with monkeypatch.context() as patch:
            Disk(patch, DISKS[disk](logs))
            assert run_prune(logs).status == 0
        assert_finished(logs)
        shutil.rmtree(logs)
        shutil.copytree(tmp_path / "before", logs)
    assert steps > 10
    assert_finished(logs)


def prune_on_a_disk_that_stays_full(logs, monkeypatch):
    with monkeypatch.context() as patch:
        Disk(patch, lambda name, args: name == "write")
        ran = run_prune(logs)
    assert (ran.status, "still too full" in ran.err) == (1, True)


def test_a_disk_that_stays_full_is_freed_and_the_names_vouch_for_it(logs, monkeypatch):
    prune_on_a_disk_that_stays_full(logs, monkeypatch)
    assert sum(each.stat().st_size for each in logs.rglob("*")) < 100
    assert against_seal(logs)[0] == 0
    assert audit("prune", logs, "--label", "old=yes").status == 1  # Its record needs the key.
    assert run_prune(logs).status == 0
    assert_finished(logs)


def test_a_forged_note_is_neither_accepted_nor_signed(logs):
    head = json.loads(audit("seal", logs, "--json").out)["logs"]["a.jsonl"]
    for mac in ("", "0" * 32):
        forged = (logs / "a.jsonl").rename(logs / f"a.pruned-{head['records']}-{head['digest']}-{mac}")
        assert run_prune(logs).status == 1
        status, found = against_seal(logs)
        assert (status, found["a"]) == (1, "missing")
        forged.rename(logs / "a.jsonl")


def test_finishing_spares_a_new_session_of_the_same_id_and_a_linked_backup(logs, tmp_path, monkeypatch):
    os.link(logs / "a.jsonl", tmp_path / "backup")
    prune_on_a_disk_that_stays_full(logs, monkeypatch)
    Script(logs, "a", KEY).call(result="z" * 20_000).finish()
    assert run_prune(logs).status == 0
    assert verify(logs) == (0, {"a": "intact", "prune.log": "intact"})
    assert b"session.end" in (tmp_path / "backup").read_bytes()


@pytest.mark.parametrize("harm", ["unsigned record", "altered value", "another log"])
def test_a_prune_record_excuses_only_the_missing_values_of_its_own_log(logs, tmp_path, harm):
    shutil.copytree(logs, tmp_path / "before")
    run_prune(logs)
    shutil.copytree(tmp_path / "before", logs, dirs_exist_ok=True)
    first, second = sorted((logs / "a").iterdir(), key=lambda path: path.read_bytes())
    first.unlink()
    assert verify(logs, "--key-file", tmp_path / "key")[1]["a"] == "pruned"
    assert verify(logs, "--seal", tmp_path / "seal")[0] == 1
    if harm == "unsigned record":
        rechain(logs / "prune.log")
    elif harm == "altered value":
        second.write_text("1")
    else:
        rechain(logs / "a.jsonl", lambda records: [{**records[0], "other": 1}, *records[1:]], KEY)
    assert verify(logs, "--key-file", tmp_path / "key")[1]["a"] == "tampered"


def test_two_prunes_take_turns_and_record_each_removal_once(logs):
    store, second = FolderStore(logs), []

    def start():
        return prune(store, store.logs(), labels={"old": "yes"}, key=KEY)

    first = start()
    assert next(first).action == "removed"
    other = threading.Thread(target=second.extend, args=[start()])
    other.start()
    other.join(0.4)
    assert (other.is_alive(), prune_mark(store)) == (True, 0)
    assert [each.action for each in first] == ["removed"]
    other.join()
    assert (second, len((logs / "prune.log").read_text().splitlines())) == ([], 2)
    assert prune_mark(store) > 0
    assert_finished(logs)


@pytest.mark.parametrize("size", ["size=256k", "size=1m,nr_inodes=12"])
def test_a_disk_that_is_really_full_is_freed(logs, tmp_path, size):
    (tmp_path / "small").mkdir()
    mount = f"mount -t tmpfs -o {size} tmpfs small"
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rm", "sh", "-c", mount], cwd=tmp_path):
        pytest.skip("this user may not mount a tmpfs")
    script = f"""
        {mount} && cp -r logs small && mv logs before || exit 9
        n=0; while head -c 4096 /dev/zero > small/$n; do n=$((n + 1)); done
        "$0" -m coderuntime audit prune small/logs --label old=yes --key-file key && cp -r small/logs logs
    """
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, sys.executable], cwd=tmp_path, capture_output=True
    )
    assert (done.returncode, b"No space left" in done.stderr) == (0, True), done.stderr
    assert_finished(logs)
