import errno
import json
import os
import subprocess
import sys

import pytest
from audit_support import KEY, Script, audit, backdate, rechain

NAMELESS = {**os.environ, "LOGNAME": "", "USER": "", "USERNAME": "", "LNAME": ""}


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "key").write_bytes(KEY)
    return tmp_path / "logs"


def old(logs, name="old", key=None, **start):
    return backdate(Script(logs, name, key, **start).call(result="x" * 20_000).finish(), key=key)


def prune(*words):
    return {each["session"]: each["action"] for each in audit("prune", *words, "--json").json}


def sealed(logs):
    audit("seal", logs, "-o", logs.parent / "seal")
    return "--seal", logs.parent / "seal"


def verdict(logs, *flags):
    ran = audit("verify", logs, *flags, "--json")
    return ran.status, next(each["status"] for each in ran.json["logs"] if each["session"] == "old")


def test_old_logs_go_with_their_values_and_the_removal_is_recorded(logs):
    old(logs)
    Script(logs, "new").finish()
    assert prune(logs, "--older-than", "30d") == {"old": "removed"}
    assert sorted(path.name for path in logs.iterdir()) == ["new.jsonl", "prune.log"]
    record = json.loads((logs / "prune.log").read_text())
    assert (record["removed"], record["records"]) == ("old", 6)
    assert audit("verify", logs).status == 0


def test_age_and_label_must_both_hold(logs):
    old(logs, "a", labels={"customer": "c1"})
    old(logs, "b", labels={"customer": "c2"})
    Script(logs, "c", labels={"customer": "c1"}).finish()
    assert prune(logs, "--before", "2021-01-01", "--label", "customer=c1") == {"a": "removed"}
    assert prune(logs, "--label", "customer=c1") == {"c": "removed"}


def test_a_dry_run_or_a_missing_rule_changes_nothing(logs):
    old(logs)
    before = sorted(logs.rglob("*"))
    assert prune(logs, "--older-than", "1d", "--dry-run") == {"old": "would remove"}
    assert audit("prune", logs).status == audit("prune", logs, "--older-than", "30").status == 2
    assert sorted(logs.rglob("*")) == before


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_live_and_paused_sessions_and_their_children_are_spared(logs, flags):
    live = Script(logs, "live")
    Script(logs, "paused").add("run.pause", run=1, requests=["r"]).stop()
    Script(logs, "decided").add("run.pause", run=1).add("approval.decision", call=1, approved=True).stop()
    old(logs, "child", parent={"session": "paused", "call": 1})
    assert set(prune(logs, "--older-than", "0s", *flags).values()) == {"spared"}
    assert len(list(logs.glob("*.jsonl"))) == 4
    live.stop()


def test_a_tampered_log_is_kept_as_evidence(logs):
    log = old(logs)
    log.write_bytes(log.read_bytes().replace(b"a.txt", b"b.txt"))
    assert audit("prune", logs, "--older-than", "1d").status == 1
    assert log.exists()


def test_nothing_is_removed_unless_the_removal_can_be_recorded(logs):
    log = old(logs)
    (logs / "prune.log").mkdir()
    ran = audit("prune", logs, "--older-than", "1d")
    assert (ran.status, log.exists()) == (1, True)
    assert "Nothing was removed" in ran.err


def test_a_link_in_place_of_the_value_folder_is_not_followed(logs, tmp_path):
    backdate(Script(logs, "old").finish())
    (logs / "old").symlink_to(tmp_path, target_is_directory=True)
    assert prune(logs, "--older-than", "1d") == {"old": "removed"}
    assert (tmp_path / "key").exists()


def test_a_signed_removal_passes_an_older_seal(logs, tmp_path):
    old(logs, key=KEY)
    flags = (*sealed(logs), "--key-file", tmp_path / "key")
    assert prune(logs, "--older-than", "1d") == {"old": "failed"}
    assert prune(logs, "--older-than", "1d", "--key-file", tmp_path / "key") == {"old": "removed"}
    assert verdict(logs, *flags) == (0, "pruned")


def test_an_unsigned_removal_is_told_from_a_missing_log_but_passes_only_if_accepted(logs):
    old(logs)
    flags = sealed(logs)
    prune(logs, "--older-than", "1d")
    assert verdict(logs, *flags) == (1, "pruned")
    assert verdict(logs, *flags, "--accept-pruned") == (0, "pruned")
    (logs / "prune.log").unlink()
    assert verdict(logs, *flags, "--accept-pruned") == (1, "missing")


def test_a_folder_with_keyed_and_unkeyed_logs_is_pruned_in_two_goes(logs, tmp_path):
    old(logs, key=KEY)
    old(logs, "bare")
    signed = prune(logs, "--older-than", "1d", "--key-file", tmp_path / "key")
    assert signed == {"old": "removed", "bare": "failed"}
    assert prune(logs, "--older-than", "1d") == {"bare": "removed"}
    assert audit("verify", logs).status == 0


def test_a_forged_prune_record_does_not_hide_a_deletion(logs, tmp_path):
    old(logs, key=KEY)
    flags = (*sealed(logs), "--key-file", tmp_path / "key", "--accept-pruned")
    prune(logs, "--older-than", "1d", "--key-file", tmp_path / "key")
    for forgers_key in (None, b"another key"):
        rechain(logs / "prune.log", key=forgers_key)
        assert verdict(logs, *flags) == (1, "missing")


def test_pruning_does_not_launder_a_cut_tail(logs, tmp_path):
    log = old(logs, key=KEY)
    flags = (*sealed(logs), "--key-file", tmp_path / "key")
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:2]))
    prune(logs, "--older-than", "1d", "--key-file", tmp_path / "key")
    assert verdict(logs, *flags) == (1, "missing")


def test_the_prune_log_is_chained_sealed_and_mended_after_a_crash(logs):
    old(logs, "a")
    prune(logs, "--older-than", "1d")
    with open(logs / "prune.log", "ab") as file:
        file.write(b'{"v":1,"seq":1,')
    old(logs, "b")
    prune(logs, "--older-than", "1d")
    flags = sealed(logs)
    assert audit("verify", logs, *flags).status == 0
    rechain(logs / "prune.log", lambda records: records[:1])
    assert "the tail was cut" in audit("verify", logs, *flags).out


def test_a_log_that_was_made_read_only_is_still_pruned(logs, monkeypatch):
    log, real_open = old(logs), os.open

    def as_a_plain_user(path, flags, *rest, **options):
        if os.fsdecode(path) == str(log) and flags & os.O_WRONLY:
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", as_a_plain_user)
    assert prune(logs, "--older-than", "1d") == {"old": "removed"}


def test_prune_needs_nothing_that_windows_lacks(logs):
    old(logs)
    windows = "import os, sys; os.supports_dir_fd.clear(); import typer; "
    windows += "sys.modules['fcntl'] = sys.modules['pwd'] = None; "
    windows += "del os.getuid, os.O_NOFOLLOW, os.O_NONBLOCK, os.O_CLOEXEC, os.fdatasync; "
    program = windows + "from coderuntime.cli.main import main; main()"
    subprocess.run(
        [sys.executable, "-c", program, "audit", "prune", logs, "--before", "1d"], check=True, env=NAMELESS
    )
    assert os.listdir(logs) == ["prune.log"]


@pytest.mark.parametrize("stem", ["..", ".", "my notes", "a.b"])
def test_a_stray_name_like_a_retired_logs_removes_nothing(logs, stem):
    (logs / stem).mkdir(parents=True, exist_ok=True)
    (canary := logs / stem / "canary").touch()
    (logs / f"{stem}.pruned-1-{'0' * 64}-").touch()
    audit("prune", logs, "--older-than", "30d")
    assert canary.exists()
