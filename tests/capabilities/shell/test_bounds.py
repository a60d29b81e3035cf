"""What one program can take from the machine, and so from the other sessions on it."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sessions import eventually

from coderuntime import ConfinementError, Policy
from coderuntime.capabilities import Shell
from coderuntime.capabilities.shell import launch, run_confined, view

WRITERS = {
    "many files": "for n in range(40): open(str(n), 'wb').write(bytes(1 << 20))",
    "empty files": "for n in range(4000): open(str(n), 'w').close()",
    "deleted files": "held = [tempfile.TemporaryFile(dir='.') for _ in range(40)]\n"
    "for file in held: file.write(bytes(1 << 20))",
    "a closed folder": "os.mkdir('d', 0o300)\nfor n in range(40): open(f'd/{n}', 'wb').write(bytes(1 << 20))",
}


def python(code, root, **options):
    return run_confined([sys.executable, "-S", "-c", f"import os, tempfile, time\n{code}"], root, **options)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_program_that_writes_too_much_is_stopped(root, writer):
    done = python(f"{WRITERS[writer]}\ntime.sleep(60)", root, disk_mb=4, timeout=20)
    assert (done["exit_code"], done["timed_out"]) == (-9, False)
    assert "wrote more than disk_mb (4 MB)" in done["stderr"]


def test_one_file_cannot_pass_the_limit(root):
    done = run_confined(["dd", "if=/dev/zero", "of=big", "bs=1M", "count=9"], root, disk_mb=2)
    assert (root / "big").stat().st_size == 2 << 20 and "disk_mb (2 MB)" in done["stderr"]


def test_what_others_write_or_wrote_does_not_count(root, tmp_path):
    (root / "old").write_bytes(bytes(8 << 20))
    script = "touch in; until [ -e go ]; do sleep .01; done; sleep .2"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run_confined, ["sh", "-c", script], root, disk_mb=2)
        assert eventually((root / "in").exists)
        (tmp_path / "elsewhere").write_bytes(bytes(16 << 20))
        (root / "go").touch()
        assert running.result()["exit_code"] == 0


def test_memory_is_counted_over_all_processes_and_shared_pages_once(root):
    own = python("os.fork(); os.fork(); held = b'x' * (40 << 20); time.sleep(60)", root, memory_mb=100)
    assert "held more than memory_mb (100 MB)" in own["stderr"] and not own["timed_out"]
    shared = python("held = b'x' * (40 << 20); os.fork(); os.fork(); time.sleep(0.3)", root, memory_mb=100)
    assert shared["exit_code"] == 0


def test_the_number_of_processes_is_capped_for_root_too(root, monkeypatch):
    monkeypatch.setattr(launch, "_PROCESSES", 10)
    done = python("for _ in range(20): os.fork() or (time.sleep(60), os._exit(0))\ntime.sleep(60)", root)
    assert ("more than 10 processes" if os.geteuid() == 0 else "BlockingIOError") in done["stderr"]


def test_listing_a_large_root_ends_with_the_call(root):
    for n in range(600):
        (root / str(n)).touch()
    (cancelled := threading.Event()).set()
    with pytest.raises(TimeoutError, match="cancelled"):
        run_confined(["touch", "ran"], root, cancelled=cancelled)
    assert not (root / "ran").exists()


def test_a_root_with_too_much_to_keep_track_of_is_refused(root, monkeypatch):
    monkeypatch.setattr(view, "_MOST_SURVEY_BYTES", 1000)
    for n in range(20):
        (root / str(n)).symlink_to("x")
    with pytest.raises(ConfinementError, match="too many symbolic links"):
        run_confined(["touch", "ran"], root)
    assert not (root / "ran").exists()


def test_every_new_repository_is_disabled_and_only_a_few_are_named(root):
    done = python("for n in range(50): os.makedirs(f'{n}/a/.git'); os.chmod(str(n), 0o400)", root)
    assert not list(root.rglob(".git")) and len(list(root.rglob("git-disabled-*"))) == 50
    assert done["stderr"].count("may not make a .git") == 20


@pytest.mark.parametrize(
    "argv", [["echo", "x" * 200_000], ["echo", *["x"] * 300_000], ["x/" * 3000]], ids=len
)
def test_a_command_that_linux_would_not_start_is_refused_at_once(root, make_runtime, argv):
    with make_runtime([Shell(root)], policy=Policy(allow=["shell.run"])).session() as session:
        assert session.call("shell.run", {"argv": argv}).error.kind == "invalid_call"
