import hashlib
import os

import pytest
from audit_support import KEY, Script, rechain

from coderuntime.audit.verify import verify_log
from coderuntime.core.journal.folder import LogFile

LINES = 10


def make(tmp_path, key=None):
    script = Script(tmp_path, key=key)
    return script.call().call(result="x" * 20_000).call(result="y" * 20_000).finish()


def change(log, edit):
    lines = log.read_bytes().splitlines(keepends=True)
    edit(lines)
    log.write_bytes(b"".join(lines))


@pytest.mark.parametrize("key", [None, KEY])
def test_an_untouched_log_is_intact(tmp_path, key):
    log = make(tmp_path, key)
    verdict = verify_log(LogFile(log), key)
    assert (verdict.ok, verdict.status, verdict.head.records) == (True, "intact", LINES)
    assert verdict.head.digest == hashlib.sha256(log.read_bytes().splitlines()[-1]).hexdigest()


@pytest.mark.parametrize("key", [None, KEY])
def test_a_change_to_any_byte_names_its_line(tmp_path, key):
    log = make(tmp_path, key)
    whole = log.read_bytes()
    # Only a key or a seal covers the last line.
    covered = len(whole) if key else whole.rindex(b"\n", 0, -1) + 1
    with open(log, "r+b", buffering=0) as file:
        for at in range(covered):
            os.pwrite(file.fileno(), bytes([whole[at] ^ 1]), at)
            verdict = verify_log(LogFile(log), key)
            line = whole.count(b"\n", 0, at) + 1
            assert (verdict.status, verdict.line) == ("tampered", line), (at, whole[at - 20 : at + 1])
            os.pwrite(file.fileno(), whole[at : at + 1], at)


EDITS = {
    "deletion": (lambda lines, at: lines.pop(at), 1),
    "reordering": (lambda lines, at: lines.insert(at + 1, lines.pop(at)), 1),
    "repetition": (lambda lines, at: lines.insert(at, lines[at]), 2),
    "blank line": (lambda lines, at: lines.insert(at, b"\n"), 1),
    "forged twin before": (
        lambda lines, at: lines.insert(at, lines[at].replace(b'"event":"', b'"event":"x')),
        1,
    ),
    "forged twin after": (
        lambda lines, at: lines.insert(at + 1, lines[at].replace(b'"event":"', b'"event":"x')),
        2,
    ),
}


@pytest.mark.parametrize("kind", EDITS)
@pytest.mark.parametrize("key", [None, KEY])
def test_moving_lines_names_the_first_bad_one(tmp_path, key, kind):
    log = make(tmp_path, key)
    whole, (edit, offset) = log.read_bytes(), EDITS[kind]
    for at in range(LINES - 1):
        change(log, lambda lines, at=at: edit(lines, at))
        verdict = verify_log(LogFile(log), key)
        assert (verdict.ok, verdict.status, verdict.line) == (False, "tampered", at + offset)
        log.write_bytes(whole)


@pytest.mark.parametrize("harm", ["swap", "delete", "pipe"])
def test_a_bad_value_file_names_the_line_that_uses_it(tmp_path, harm):
    log = make(tmp_path)
    first, second = sorted((tmp_path / "s1").iterdir(), key=lambda path: path.read_bytes())
    first.unlink()
    if harm == "swap":
        first.write_bytes(second.read_bytes())
    elif harm == "pipe":
        os.mkfifo(first)
    verdict = verify_log(LogFile(log))
    assert (verdict.status, verdict.line) == ("tampered", 6)
    assert first.name in verdict.detail


def test_a_value_file_outside_the_session_is_never_opened(tmp_path):
    log = make(tmp_path)
    rechain(log, lambda records: [*records[:3], {**records[3], "result": {"$sha256": "../s1.jsonl"}}])
    assert "does not name a value file" in verify_log(LogFile(log)).detail


@pytest.mark.parametrize("key", [None, KEY])
def test_a_log_cut_at_any_byte_is_torn_or_unfinished_not_tampered(tmp_path, key):
    log = make(tmp_path, key)
    whole = log.read_bytes()
    for size in reversed(range(len(whole))):
        os.truncate(log, size)
        verdict = verify_log(LogFile(log), key)
        expected = "unfinished" if whole[:size][-1:] in (b"", b"\n") else "torn"
        assert (verdict.ok, verdict.status) == (True, expected), size


@pytest.mark.parametrize(
    ("tail", "status"), [(b"\0" * 99, "torn"), (b"hello", "tampered"), (b'{"v":1\n', "tampered")]
)
def test_only_what_a_crash_could_leave_counts_as_torn(tmp_path, tail, status):
    log = make(tmp_path)
    change(log, lambda lines: lines.append(tail))
    verdict = verify_log(LogFile(log))
    assert (verdict.status, verdict.line) == (status, LINES + 1)


def test_dropping_the_newline_does_not_pass_a_forged_last_line_off_as_torn(tmp_path):
    log = make(tmp_path, KEY)
    log.write_bytes(log.read_bytes()[:-1].replace(b"session.end", b"session.odd"))
    verdict = verify_log(LogFile(log), KEY)
    assert (verdict.status, verdict.line) == ("tampered", LINES)


def test_a_log_saved_by_a_windows_editor_fails_with_the_cause(tmp_path):
    log = make(tmp_path)
    log.write_bytes(log.read_bytes().replace(b"\n", b"\r\n"))
    assert "CRLF" in verify_log(LogFile(log)).detail


def test_a_live_session_is_told_from_a_crashed_one(tmp_path):
    script = Script(tmp_path).call(status=None)
    assert verify_log(LogFile(script.path)).status == "live"
    assert verify_log(LogFile(script.stop())).status == "unfinished"


@pytest.mark.parametrize("forgers_key", [None, b"another key"])
def test_a_key_catches_a_rewritten_chain_with_macs_stripped_or_forged(tmp_path, forgers_key):
    log = make(tmp_path, KEY)
    rechain(log, lambda records: [{**records[0], "keyed": False}, *records[4:]], forgers_key)
    assert verify_log(LogFile(log)).ok
    verdict = verify_log(LogFile(log), KEY)
    assert (verdict.ok, verdict.line) == (False, 1)
    assert "MAC" in verdict.detail


def test_a_key_catches_an_unsigned_tail(tmp_path):
    log = make(tmp_path, KEY)
    change(log, lambda lines: lines.append(lines.pop().split(b',"mac"')[0] + b"}\n"))
    assert verify_log(LogFile(log), KEY).line == verify_log(LogFile(log)).line == LINES
