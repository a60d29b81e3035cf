import errno
import json
import math
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
from audit_support import Script, audit, rechain

from coderuntime.audit.cursor import Cursor
from coderuntime.audit.filters import Filter
from coderuntime.audit.follow import Follower
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.journal.writer import LogWriter
from coderuntime.stores.opening import open_store


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(either_store, monkeypatch):
    monkeypatch.setenv("CODERUNTIME_AUDIT", str(either_store))  # `store.where` prints without its password.
    (store := open_store(either_store)).make()
    return store


def begin(store, session, **labels):
    script = Script.__new__(Script)
    script.log, script.calls, script.path = LogWriter.create(store.log(session), None), 0, None
    return script.add("session.start", labels=labels).add("run.start", {"code": "pass"}, run=1)


def new_rows(where, *flags, status=0):
    ran = audit("export", where, "--cursor", "cursor", *flags)
    assert ran.status == status, ran.err
    return [json.loads(line) for line in ran.out.splitlines()]


def new_calls(store, *flags):
    return [(row["session"], row["call"], row["status"]) for row in new_rows(store.where, *flags)]


def test_each_call_comes_once_as_logs_appear_and_grow(store):
    first = begin(store, "b", team="red").call().call(status=None).call()
    assert new_calls(store) == [("b", 1, "ok"), ("b", 3, "ok")]
    assert new_calls(store) == []
    first.add("call.end", call=2, status="error", duration_ms=1).call()
    begin(store, "a").call().finish()
    assert new_calls(store) == [("a", 1, "ok"), ("b", 2, "error"), ("b", 4, "ok")]
    first.call().finish()
    assert [row["labels"] for row in new_rows(store.where, "--label", "team=red")] == [{"team": "red"}]


def test_a_call_whose_host_died_comes_as_unknown_though_the_log_did_not_change(store):
    script = begin(store, "a").call(status=None)
    assert new_calls(store) == []
    script.stop()
    assert (new_calls(store), new_calls(store)) == ([("a", 1, "unknown")], [])


def test_a_call_that_waits_comes_again_with_its_outcome(store):
    asked = {"id": "r1", "call": 1, "name": "mail.send", "expires_at": "2999-01-01T00:00:00+00:00"}
    script = begin(store, "a").add("approval.request", **asked)
    assert new_calls(store) == [("a", 1, "pending")]
    script.add("approval.decision", id="r1", call=1, approved=True, by="ann").call(
        "mail.send", decision="ask"
    )
    script.finish()
    assert [(row["status"], row["by"]) for row in new_rows(store.where)] == [("ok", "ann")]


def test_a_call_that_waits_comes_again_when_its_run_is_cancelled(store):
    script = begin(store, "a").add("approval.request", run=1, call=1, name="mail.send")
    assert new_calls(store) == [("a", 1, "pending")]
    script.add("run.end", run=1, status="error")
    assert new_calls(store) == [("a", 1, "abandoned")]
    script.add("session.end").stop()
    assert new_calls(store) == []


def test_any_split_of_a_log_gives_the_rows_of_one_export(tmp_path):
    whole = Script(tmp_path / "whole").call().call(status="denied").call().finish().read_bytes()
    Path("logs").mkdir()
    rows = []
    for end in [*range(0, len(whole), 173), len(whole)]:  # Most of these tear a line.
        Path("logs/s1.jsonl").write_bytes(whole[:end])
        rows += new_rows("logs", "--records")
    assert rows == [json.loads(line) for line in whole.splitlines()]


def test_a_torn_line_that_a_resume_cuts_off_is_never_exported():
    log = Script(Path("logs")).call().stop()
    log.write_bytes(log.read_bytes() + b'{"v":1,"seq":4,"ts":"20')
    assert len(new_rows("logs", "--records")) == 4
    writer, _, _ = LogWriter.reopen(open_store("logs").log("s1"), None)
    writer.append({"event": "session.resume"})
    writer.commit()
    writer.release()
    assert [row["event"] for row in new_rows("logs", "--records")] == ["session.resume"]


def test_a_new_log_under_the_id_of_a_pruned_one_is_exported_whole(store):
    begin(store, "a", old="y").call().finish()
    assert len(new_rows(store.where, "--records")) == 6
    audit("prune", store.where, "--label", "old=y")
    begin(store, "a", old="n").call().finish()
    events = [row["event"] for row in new_rows(store.where, "--records")]
    assert (events[0], events[-1], len(events)) == ("session.start", "prune", 7)


def test_a_prune_spares_what_is_not_exported_or_else_the_export_says_what_it_lost(store):
    assert new_calls(store) == []
    for name in "ab":
        begin(store, name, name=name, old="y").call().finish()
    prune = ("prune", store.where, "--label", "old=y", "--json")
    assert [each["action"] for each in audit(*prune, "--cursor", "cursor").json] == ["spared"] * 2
    audit(*prune, "--label", "name=a")
    ran = audit("export", store.where, "--cursor", "cursor")
    assert (ran.status, "a.jsonl was pruned before" in ran.err, ran.out.count("\n")) == (1, True, 1)
    assert [each["action"] for each in audit(*prune, "--cursor", "cursor").json] == ["removed"]
    assert new_calls(store) == []
    assert "b.jsonl" not in Path("cursor").read_text()


def test_a_rewritten_log_is_reported_and_exported_again():
    log = Script(Path("logs")).call().call().finish()
    new_rows("logs")
    rechain(log, lambda records: records[:2] + records[4:])
    assert [row["call"] for row in new_rows("logs", status=1)] == [2]


def test_a_log_that_fails_in_the_middle_of_a_read_is_read_again(monkeypatch):
    Script(Path("logs")).call().call().finish()
    lines = LogFile.lines

    def failing(log, start=0, end=math.inf):
        yield from islice(lines(log, start, end), None if end == math.inf else 4)
        if end != math.inf:
            raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(LogFile, "lines", failing)
        assert [row["call"] for row in new_rows("logs", status=1)] == [1]
    assert [row["call"] for row in new_rows("logs")] == [1, 2]


def test_an_idle_poll_reads_no_log(store, monkeypatch):
    begin(store, "a").call().finish()
    live = begin(store, "b").call(status=None)
    follower = Follower(store, None, Cursor(1, "", "calls"), Filter(), None, pytest.fail)
    assert sum(len(list(rows)) for rows in follower.poll()) == 1
    follower.moved = False
    monkeypatch.setattr(type(store.log("a")), "lines", lambda *_: pytest.fail("a log was read"))
    assert (list(follower.poll()), follower.moved) == ([], False)
    live.stop()


def test_a_follower_that_is_killed_misses_nothing():
    script = Script(Path("logs")).call()
    flags = ["audit", "export", "logs", "--follow", "--cursor", "cursor"]
    with subprocess.Popen([sys.executable, "-m", "coderuntime", *flags], stdout=subprocess.PIPE) as follower:
        try:
            rows = [follower.stdout.readline()]
            for _ in range(600):  # More than a pipe holds, so it is killed part of the way through.
                script.call()
            rows.append(follower.stdout.readline())
        finally:
            follower.kill()
        rows += follower.stdout.readlines()
    script.finish()
    assert len(rows) < 601
    assert {row["call"] for row in (*map(json.loads, rows), *new_rows("logs"))} == set(range(1, 602))


def test_an_output_file_is_added_to_and_a_torn_row_spoils_no_other():
    script = Script(Path("logs")).call()
    new_rows("logs", "-o", "out")
    Path("out").write_text(Path("out").read_text() + '{"ts": "20')
    script.call().finish()
    new_rows("logs", "-o", "out")
    first, _, second = Path("out").read_text().splitlines()
    assert [json.loads(each)["call"] for each in (first, second)] == [1, 2]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (("logs", "--cursor", "cursor", "--records"), "an export of calls"),
        (("other", "--cursor", "cursor"), "is for the logs in"),
        (("logs", "--cursor", "notes"), "is not a cursor"),
        (("logs", "--cursor", "absent/cursor"), "Can't write the cursor"),
        (("logs", "--cursor", "logs/x.jsonl"), "would replace a log"),
        (("logs", "--follow", "--format", "csv"), "are for JSON Lines"),
    ],
)
def test_a_cursor_that_does_not_fit_is_refused_before_any_row(flags, says):
    for name in ("logs", "other"):
        Script(Path(name)).call().finish()
    new_rows("logs")
    Path("notes").write_text("mine")
    ran = audit("export", *flags)
    assert (says in ran.err, ran.out, Path("notes").read_text()) == (True, "", "mine")
