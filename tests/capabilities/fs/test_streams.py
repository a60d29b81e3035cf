"""Large files, which `open()` reads by descriptor and writes as a stream."""

import hashlib
import json
import os
import re
import tracemalloc
from pathlib import Path

import pytest
from workspaces import fill, snapshot

from coderuntime import Hook, Limits, Policy, Redact, ReplayError, Runtime
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs import digests, disk
from coderuntime.core.journal.folder import StateFolder
from coderuntime.core.journal.reader import read

MIB = 1 << 20
BIG = b"0123456\n" * (5 * MIB // 8)  # Too large for a diff.
MAKE = "big = b'0123456\\n' * (5 * 2**20 // 8)\n"
READ = "len(open('big.bin', 'rb').read())"
NO_CHECKPOINTS = Limits(checkpoint_mb=0)
ASKING = Policy(allow=["fs.read"], ask=["fs.write"])
both = pytest.mark.parametrize("staged", [False, True])


def sha(data):
    return hashlib.sha256(data).hexdigest()


def write(path, data="big", mode="wb"):
    return f"{MAKE}with open({path!r}, {mode!r}) as file:\n    file.write({data})\n"


def logged(session, event):
    return [each for each in map(json.loads, session.log.read_text().splitlines()) if each["event"] == event]


def stored_bytes(session):
    return sum(path.stat().st_size for path in [session.log, *session.log.with_suffix("").rglob("*")])


def ok(result):
    assert result.ok, result.observation
    return result.value


@pytest.fixture(scope="module", autouse=True)
def native(runtime):
    with runtime.session() as session:
        session.run("1")
        if not logged(session, "run.start")[0]["inline"]:
            pytest.skip("this machine can't hand files to a worker")


@pytest.fixture
def start(runtime, root):
    """Open a session whose root has big.bin."""
    fill(root, {"big.bin": BIG})
    sessions = []

    def start_(staged=False, settings=(), **options):
        sessions.append(runtime.session(capabilities=[Files(root, staged, **dict(settings))], **options))
        return sessions[-1]

    yield start_
    for session in sessions:
        session.close()


@both
def test_a_large_file_is_logged_by_size_and_digest_whatever_may_cross(start, staged):
    session = start(staged, limits=Limits(value_bytes=100_000))
    assert ok(session.run(READ)) == len(BIG)
    assert logged(session, "call.end")[-1]["result"] == {"size": len(BIG), "sha256": sha(BIG)}
    assert stored_bytes(session) < 30_000


def test_a_small_file_and_a_direct_call_give_bytes(start):
    session = start()
    assert ok(session.run("open('notes.md').read(), len(caps.fs.read_bytes('big.bin'))")) == (
        "timeout\n",
        len(BIG),
    )
    assert not any("file" in record for record in logged(session, "call.end"))


def test_a_direct_read_that_cannot_cross_points_to_open(start):
    result = start(limits=Limits(value_bytes=100_000)).run("caps.fs.read_bytes('big.bin')")
    assert result.error.type == "ValueError"
    assert "5,242,880 bytes" in result.error.message
    assert "open() streams" in result.error.message


def test_a_digest_is_computed_once_and_again_after_a_change_that_keeps_size_and_time(
    start, root, monkeypatch
):
    session, passes, blocks = start(), [], digests.read_blocks
    monkeypatch.setattr(digests, "read_blocks", lambda *args: passes.append(1) or blocks(*args))
    ok(session.run(f"{READ}\n{write('new.bin')}\nopen('new.bin', 'rb').read(1)"))
    ok(session.run(READ))
    assert len(passes) == 1
    old = (root / "big.bin").stat()
    (root / "big.bin").write_bytes(BIG[::-1])
    os.utime(root / "big.bin", ns=(old.st_atime_ns, old.st_mtime_ns))
    ok(session.run(READ))
    assert logged(session, "call.end")[-1]["result"]["sha256"] == sha(BIG[::-1])


def test_a_file_that_grows_while_it_is_hashed_is_copied_instead(start, root, monkeypatch):
    def growing(*args):
        yield from blocks(*args)
        with (root / "big.bin").open("ab") as file:
            file.write(b"more")

    blocks = digests.read_blocks
    monkeypatch.setattr(digests, "read_blocks", growing)
    assert ok(start().run(READ)) == len(BIG) + 4
    result = start(limits=Limits(value_bytes=MIB)).run(READ)
    assert "big.bin changed while this call was under way" in result.error.message


@both
@pytest.mark.parametrize("code", [READ, write("new.bin"), write("notes.md", mode="ab")])
def test_a_max_bytes_that_was_set_bounds_streams_too(start, root, staged, code):
    session, before = start(staged, {"max_bytes": 2 * MIB}), snapshot(root)
    assert "over the limit of 2,097,152." in session.run(code).error.message
    assert snapshot(root) == before


@both
@pytest.mark.parametrize("data", ["big", "big[:2**21]"])
def test_whole_and_appended_writes_are_streamed(start, runtime, root, staged, data):
    session, new = start(staged), eval(data, {"big": BIG})
    for path, mode, old in [
        ("a/b/new", "wb", None),
        ("notes.md", "wb", b"timeout\n"),
        ("big.bin", "ab", BIG),
    ]:
        ok(session.run(write(path, data, mode)))
        assert logged(session, "call.start")[-1]["args"]["content"] == {"size": len(new), "sha256": sha(new)}
        *_, end = (each for each in read(runtime._store.log(session.id)) if each.event == "call.end")
        [record], whole = end.value("details")["files"], BIG + new if mode == "ab" else new
        assert (record["path"], record["before"], record["after"]) == (path, old and sha(old), sha(whole))
        assert (sha(new) if data == "big" else "+0123456\n") in record["diff"]
        assert ok(
            session.run(f"import hashlib\nhashlib.sha256(open({path!r}, 'rb').read()).hexdigest()")
        ) == sha(whole)
    if staged:
        assert not (root / "a").exists()
        assert f"{len(BIG + new):,} bytes, SHA-256 {sha(BIG + new)}" in str(session.changes())
        session.commit()
    assert [(root / name).read_bytes() for name in ("a/b/new", "notes.md", "big.bin")] == [
        new,
        new,
        BIG + new,
    ]


@both
def test_an_exclusive_stream_does_not_replace_a_file_that_came_meanwhile(start, root, staged):
    session = start(staged)
    code = f"import os\n{MAKE}file = os.open(name, os.O_RDWR | os.O_CREAT)\nos.write(file, big)\n"
    ok(session.run(code + "os.close(file)", inputs={"name": "free"}))
    assert logged(session, "call.start")[-2]["args"]["exclusive"] is True
    session = start(staged, policy=ASKING, approver=lambda request: bool(fill(root, {"taken": "theirs"})))
    assert session.run(code + "os.close(file)", inputs={"name": "taken"}).error.type == "FileExistsError"
    assert (root / "taken").read_text() == "theirs"


@both
def test_the_host_holds_only_a_few_blocks(start, root, staged):
    session = start(staged)
    code = write("new", "big * 6") + write("new", "big", "ab") + "caps.fs.move('new', 'big.bin')\n" + READ
    tracemalloc.start()
    try:
        assert ok(session.run(code)) == 7 * len(BIG)
        if staged:
            session.commit()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12 * MIB
    assert (root / "big.bin").stat().st_size == 7 * len(BIG)


@both
def test_streams_meet_the_checks_that_other_writes_do(start, root, tmp_path, staged):
    os.link(root / "big.bin", tmp_path / "outside/other")
    session, before = start(staged), snapshot(root)
    for code, words in [
        (write(".git/config"), "protected"),
        (write("a.db-journal", "big + bytes.fromhex('d9d505f920a163d7')"), "SQLite journal"),
        (write("big.bin", mode="ab"), "hard link"),
        (READ, "hard link"),
    ]:
        error = session.run(code).error
        assert (error.kind, words in error.message) == ("denied", True), error
    assert snapshot(root) == before
    session = start(staged, {"hard_links": True})
    ok(session.run(write("big.bin", mode="ab")))
    if staged:
        session.commit()
    assert ((root / "big.bin").read_bytes(), (tmp_path / "outside/other").read_bytes()) == (BIG * 2, BIG)


@both
@pytest.mark.parametrize("mode", ["wb", "ab"])
@pytest.mark.parametrize("ending", ["full", "cancelled"])
def test_a_write_that_ends_midway_leaves_the_old_file_whole(start, root, monkeypatch, staged, mode, ending):
    def midway(*args, **options):
        def cut():
            for number, block in enumerate(args[-1]):
                if number == 2 and ending == "full":
                    raise OSError(28, "No space left on device")
                if number == 2:
                    session.cancel()
                yield block

        return add(*args[:-1], cut(), **options)

    writer = (StateFolder, "write") if staged else (disk, "add_synced")
    session, add = start(staged), getattr(*writer)
    ok(session.run(write("big.bin", "big[::-1]")))
    with monkeypatch.context() as patch:
        patch.setattr(*writer, midway)
        assert not session.run(write("big.bin", "big[1:]", mode)).ok
    if staged:
        session.commit()
    assert (root / "big.bin").read_bytes() == BIG[::-1]
    assert sorted(os.listdir(root)) == [".env", "big.bin", "notes.md", "src"]


@both
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_content_that_changes_after_its_approval_is_not_written(start, root, staged, mode):
    def approve(request):
        for (
            scratch
        ) in session._state.sandbox.descriptors.scratch.values():  # As a thread of the worker could.
            os.pwrite(scratch.fileno(), b"other", MIB)
        return True

    session = start(staged, policy=ASKING, approver=approve)
    assert "still being changed" in session.run(write("notes.md", mode=mode)).error.message
    assert ok(session.run("open('notes.md').read()")) == "timeout\n"


def test_an_approver_gets_a_diff_or_else_the_size_and_digest(start):
    asked = []
    session = start(policy=ASKING, approver=lambda request: asked.append(request) or False)
    for code in (write("notes.md", "big[:2**20]"), write("new"), write("big.bin", mode="ab")):
        assert session.run(code).error.kind == "denied"
    small, new, appended = (each.preview for each in asked)
    assert "-timeout\n+0123456\n" in small
    assert new == f"--- /dev/null\n+++ b/new\n(writes 5,242,880 bytes, SHA-256 {sha(BIG)})\n"
    assert f"5,242,880 bytes before; appends 5,242,880 bytes, SHA-256 {sha(BIG)}" in appended


@both
def test_a_streamed_write_pauses_and_is_made_once_approved(start, runtime, root, staged):
    session = start(staged, policy=ASKING, approver="pause")
    [request] = session.run(f"{READ}\n" + write("big.bin", "big * 2")).pending
    assert request.args["content"] == {"size": 2 * len(BIG), "sha256": sha(BIG * 2)}
    assert (root / "big.bin").read_bytes() == BIG
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id, capabilities=[Files(root, staged)]) as resumed:
        ok(resumed.proceed())
        if staged:
            resumed.commit()
    assert (root / "big.bin").read_bytes() == BIG * 2


def test_a_run_does_not_pause_once_a_file_that_it_read_has_changed(start, root):
    session = start(policy=ASKING, approver="pause", limits=NO_CHECKPOINTS)
    ok(session.run(READ))
    (root / "big.bin").write_bytes(BIG[::-1])
    error = session.run("caps.fs.mkdir('new')").error
    assert (error.kind, "big.bin has changed since it was read" in error.message) == ("denied", True)
    (root / "big.bin").write_bytes(BIG)
    assert session.run("caps.fs.mkdir('new')").status == "paused"


def test_a_resume_opens_the_file_again_and_names_it_if_it_has_changed(start, runtime, root):
    with start(limits=NO_CHECKPOINTS) as session:
        ok(session.run(f"size = {READ}"))
    (root / "big.bin").write_bytes(BIG[::-1])
    with pytest.raises(ReplayError, match=f"big.bin has changed.*5,242,880 bytes.*{sha(BIG)}"):
        runtime.resume(session.id, capabilities=[Files(root)])
    (root / "big.bin").write_bytes(BIG)
    with runtime.resume(session.id, capabilities=[Files(root)]) as resumed:
        assert ok(resumed.run("size")) == len(BIG)


@both
def test_a_session_that_overwrote_what_it_read_needs_a_checkpoint_to_resume(start, runtime, root, staged):
    with start(staged) as session:
        ok(session.run(write("kept") + "first = open('kept', 'rb').read(1)"))
        ok(session.run(write("kept", "big * 2")))
    with runtime.resume(session.id, capabilities=[Files(root, staged)]) as resumed:
        assert ok(resumed.run("first")) == BIG[:1]
    with start(staged, limits=NO_CHECKPOINTS) as session:
        ok(session.run(write("out") + "open('out', 'rb').read(1)"))
        ok(session.run(write("out", "big * 2")))
    with pytest.raises(ReplayError, match=r"out has changed.*without the variables"):
        runtime.resume(session.id, capabilities=[Files(root, staged)])
    with runtime.resume(session.id, capabilities=[Files(root, staged)], variables=False) as resumed:
        assert ok(resumed.run("len(open('out', 'rb').read())")) == 2 * len(BIG)


def test_staged_content_is_found_again_before_and_after_its_commit(start, runtime, root):
    with start(staged=True) as session:
        ok(session.run(write("out", "big[1:]") + "first = open('out', 'rb').read(1)"))
    for _ in range(2):
        with runtime.resume(session.id, capabilities=[Files(root, True)]) as resumed:
            assert ok(resumed.run("first")) == b"1"
            resumed.commit()
    assert str(root / "out") in logged(session, "call.end")[-1]["file"]


def test_staged_files_past_the_disk_limit_end_the_run(start):
    session = start(staged=True, limits=Limits(disk_mb=8))
    ok(session.run(write("one")))
    ok(session.run("caps.fs.move('one', 'two')"))
    error = session.run(write("three")).error
    assert (error.kind, "staged files would pass the limit disk_mb (8)" in error.message) == ("budget", True)
    assert [each.path for each in session.changes().files] == ["two"]


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_secret_that_spans_two_blocks_is_not_staged_on_disk(start, root, mode):
    session = start(staged=True)
    session._state.log.scrubber.add("hunter2-hunter2")
    ok(session.run(write("out", "b'x'") + write("out", "big[:-7] + b'hunter2-' b'hunter2' + big", mode)))
    assert not any(b"hunter2" in blob.read_bytes() for blob in session.log.with_suffix("").rglob("*.blob"))
    session.commit()
    assert (root / "out").read_bytes().endswith(BIG[:-7] + b"hunter2-hunter2" + BIG)


def test_a_log_of_digests_has_no_staged_content_beside_it(make_runtime, root):
    runtime = make_runtime([Files(root, staged=True)], policy=Policy(allow=["fs.*"]), audit_values="digests")
    with runtime.session() as session:
        assert ok(session.run(write("big.bin") + READ)) == len(BIG)
        assert stored_bytes(session) < 30_000
        session.commit()
    assert (root / "big.bin").read_bytes() == BIG


def test_a_hook_still_redacts_a_large_file(make_runtime, root):
    fill(root, {"big.bin": BIG + b"CANARY"})
    hook = Hook(after=lambda call, result: Redact(result.replace(b"CANARY", b"-")))
    runtime = make_runtime([Files(root)], policy=Policy(allow=["fs.*"]), hooks=[hook])
    assert ok(runtime.run("open('big.bin', 'rb').read()[-3:]")) == b"6\n-"
    with runtime.session(limits=Limits(value_bytes=MIB)) as session:
        assert "unless a hook must see each result" in session.run(READ).error.message


def test_a_rule_on_the_content_sees_it_or_else_refuses(start, root):
    rules = [
        {"decision": "allow", "calls": ["fs.*"]},
        {"decision": "deny", "calls": ["fs.write"], "args": {"content": {"pattern": "CANARY"}}},
    ]
    session = start(policy=Policy(rules=rules), limits=Limits(value_bytes=6 * MIB))
    ok(session.run(write("clean", "big[:2**21]")))
    for data in ("big[:2**21] + b'CANARY'", "big + b'CANARY'"):
        assert session.run(write("out", data)).error.kind == "denied"
    assert not (root / "out").exists()


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    text = (Path(__file__).parents[3] / "docs/files.md").read_text()
    monkeypatch.chdir(fill(tmp_path, {"workspace/a": ""}))
    code = re.search(r"(?s)### Large files\n.*?```python\n(.*?)```", text)[1]
    exec(code, {"Files": Files, "Policy": Policy, "Runtime": Runtime})
