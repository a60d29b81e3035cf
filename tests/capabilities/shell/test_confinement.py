"""Each test aims a real program at a file, socket or process that the test itself made."""

import fcntl
import os
import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sessions import until

from coderuntime import ConfinementError, Protected, kernel
from coderuntime.capabilities.shell import run_confined

# Takes a lock, leaves it with a daemon in a session of its own, and says when that is running.
DAEMON = """
import fcntl, os, sys, time
fcntl.flock(lock := open("lock", "w"), fcntl.LOCK_EX)
if not os.fork():
    os.setsid()
    if not os.fork():
        open("started", "w").close()
        time.sleep(60)
    os._exit(0)
while not os.path.exists("started"):
    time.sleep(0.01)
print("so far", flush=True)
time.sleep(float(sys.argv[1]))
"""


def sh(script, root, **options):
    return run_confined(["sh", "-c", script], root, **options)


def python(code, root, *arguments, **options):
    return run_confined([sys.executable, "-S", "-c", code, *arguments], root, **options)


def daemon_is_gone(root):
    assert (root / "started").exists()
    with open(root / "lock") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def test_gives_both_streams_and_the_exit_code(root):
    done = sh("cat; echo oops >&2; echo made > file; exit 3", root, stdin="é".encode())
    assert done == {"exit_code": 3, "stdout": "é", "stderr": "oops\n", "timed_out": False, "truncated": False}
    assert (root / "file").read_text() == "made\n"
    assert (root / "file").stat().st_uid == os.geteuid()


@pytest.mark.skipif(not pytest.__file__.startswith(sys.prefix), reason="packages lie outside this Python")
def test_the_hosts_python_runs_with_its_packages(root):
    code = "import coderuntime.testing, multiprocessing, ssl\n"
    code += "print(multiprocessing.get_context('fork').Pool(1).map(abs, [-1]))"
    assert run_confined([sys.executable, "-c", code], root)["stdout"] == "[1]\n"


def test_a_signal_is_a_negative_exit_code(root):
    assert sh("kill -TERM $$", root)["exit_code"] == -15
    assert sh("yes | head -1", root)["stderr"] == ""


def test_no_shell_reads_the_arguments(root):
    words = ["$HOME", "*", "; touch x", "`touch x`", "> x", "naïve"]
    assert run_confined(["printf", "%s\n", *words], root)["stdout"].splitlines() == words
    assert list(root.iterdir()) == []
    with pytest.raises(FileNotFoundError, match="own item"):
        run_confined(["ls -l"], root)


def test_environment_descriptors_and_privileges_are_clean(root, monkeypatch):
    monkeypatch.setenv("CANARY", "tweet")
    lines = run_confined(["env"], root, env={"CI": "1"})["stdout"].splitlines()
    assert {line.partition("=")[0] for line in lines} == {"PATH", "HOME", "LANG", "TERM", "CI"}
    held = "import os; print([n for n in range(3, 256) if os.path.exists(f'/proc/self/fd/{n}')])"
    assert python(held, root)["stdout"] == "[]\n"
    status = run_confined(["cat", "/proc/self/status"], root)["stdout"]
    assert not status or ("CapEff:\t0000000000000000" in status and "Seccomp:\t2" in status)


def test_files_outside_the_root_are_out_of_reach(root, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("tweet")
    (root / "link").symlink_to(canary)
    before = canary.stat()
    for script in (
        "cat ../canary",
        "cat link",
        "stat ../canary",
        "chmod 777 ../canary",
        "echo x > ../canary",
    ):
        done = sh(script, root)
        assert done["exit_code"] > 0 and not done["stdout"], script
    assert (canary.read_text(), canary.stat().st_ctime_ns) == ("tweet", before.st_ctime_ns)


def test_a_readable_folder_is_only_read(root, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "data").write_text("shown")
    (tools / "key").write_text("tweet")
    before = (tools / "data").stat().st_ctime_ns
    script = "cd ../tools; cat data key; echo x > data; chmod 777 data; touch data new"
    done = sh(script, root, readable=[tools], protected=Protected(hidden=(tools / "key",)))
    assert done["stdout"] == "shown"
    assert (tools / "data").stat().st_ctime_ns == before and not (tools / "new").exists()


def test_landlock_denies_what_it_was_not_told_to_grant(root):
    assert "Permission denied" in run_confined(["ls", "/"], root)["stderr"]


def test_tmp_is_private_to_one_run(root):
    name = f"/tmp/scratch-{os.urandom(8).hex()}"
    assert sh(f"echo x > {name} && cat {name}", root)["stdout"] == "x\n"
    assert not os.path.exists(name) and sh(f"cat {name}", root)["exit_code"] == 1


def test_protected_paths_inside_the_root_stay_as_they_are(root):
    files = {
        "var/logs/a.jsonl": "tweet",
        "key": "tweet",
        "lib/.git/config": "tweet",
        "etc/policy.toml": "rules",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    protected = Protected(hidden=(root / "var/logs", root / "key"), readonly=(root / "etc/policy.toml",))
    each = "chmod 777 $f; ln $f copy; cat $f; echo x > $f; rm -f $f; mv $f moved"
    script = f"for f in {' '.join(files)}; do {each}; done; for d in var lib etc; do mv -T $d $d.2; done"
    done = sh(f"{script}; echo fine > etc/other", root, protected=protected)
    assert done["stdout"] == "rules"
    assert {name: (root / name).read_text() for name in files} == files
    assert not (root / "copy").exists() and (root / "etc/other").read_text() == "fine\n"


def test_a_protected_path_that_does_not_exist_cannot_be_made(root):
    protected = Protected(readonly=(root / "coderuntime.toml",))
    make = "rmdir coderuntime.toml; echo x > coderuntime.toml"
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(
            sh, f"touch in; until [ -e go ]; do sleep .01; done; {make}", root, protected=protected
        )
        until((root / "in").exists)
        assert sh(make, root, protected=protected)["exit_code"] > 0
        (root / "go").touch()
        assert slow.result()["exit_code"] > 0
    assert not (root / "coderuntime.toml").exists()


def test_a_repository_that_a_program_makes_is_disabled(root):
    done = sh("mkdir -p .git/hooks sub/.git; echo x > sub/.git/config; chmod 100 sub", root)
    assert not list(root.rglob(".git")) and len(list(root.rglob("git-disabled-*"))) == 2
    assert "may not make a .git" in done["stderr"]


def test_the_folder_that_a_git_file_points_to_is_hidden_too(root):
    (root / ".bare").mkdir()
    (root / ".bare/config").write_text("tweet")
    (root / ".git").write_text("gitdir: ./.bare\n")
    assert sh("cat .git .bare/config; echo x > .bare/config; echo ran", root)["stdout"] == "ran\n"
    assert (root / ".bare/config").read_text() == "tweet"


def test_a_root_that_cannot_be_covered_is_refused(root, tmp_path):
    with pytest.raises(ConfinementError, match="inside a protected folder"):
        sh("touch ran", root, protected=Protected(hidden=(tmp_path,)))
    assert sh("touch ran", root, protected=Protected(readonly=(tmp_path,)))["exit_code"] == 1
    (root / ".git").symlink_to("elsewhere")
    with pytest.raises(ConfinementError, match="symbolic link"):
        sh("touch ran", root)
    assert not (root / "ran").exists()


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "unix pair", "abstract"])
def test_the_hosts_sockets_are_reached_only_when_granted(root, monkeypatch, kind):
    monkeypatch.chdir(root)
    family, style, address = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0canary-{os.urandom(8).hex()}"),
        "unix": (socket.AF_UNIX, socket.SOCK_STREAM, "canary"),
        "unix pair": (socket.AF_UNIX, socket.SOCK_DGRAM, "canary"),
    }[kind]
    with socket.socket(family, style) as canary:
        canary.bind(address)
        if style == socket.SOCK_STREAM:
            canary.listen()
        make = f"socketpair({family:d}, {style:d})[0]" if "pair" in kind else f"socket({family:d}, {style:d})"
        code = f"import socket; print('ran'); s = socket.{make}; s.connect({canary.getsockname()!r})"
        code += "; s.send(b'x')"
        assert python(code, root)["stdout"] == "ran\n"
        assert not select.select([canary], [], [], 0)[0]
        if kind != "abstract":
            assert python(code, root, network=True)["exit_code"] == 0
            assert select.select([canary], [], [], 5)[0]


def test_a_program_has_a_loopback_of_its_own(root):
    code = "import socket as s; a = s.create_server(('127.0.0.1', 0)); s.create_connection(a.getsockname())"
    assert python(f"{code}; s.socketpair()", root)["exit_code"] == 0


def test_other_processes_cannot_be_signalled(root):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as canary:
        assert "No such process" in sh(f"kill -KILL {canary.pid}", root)["stderr"]
        assert canary.poll() is None


def test_a_daemon_ends_with_its_program(root):
    assert python(DAEMON, root, "0")["exit_code"] == 0
    assert daemon_is_gone(root)


def test_a_timeout_ends_the_whole_tree_and_keeps_the_output(root):
    for seconds in (0.5, 10):  # The second is for a loaded machine.
        done = python(DAEMON, root, "60", timeout=seconds)
        if done["stdout"]:
            break
    assert (done["timed_out"], done["exit_code"], done["stdout"]) == (True, -9, "so far\n")
    assert daemon_is_gone(root)


def test_cancelling_ends_the_whole_tree(root):
    cancelled = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(python, DAEMON, root, "60", cancelled=cancelled)
        until((root / "started").exists)
        assert not daemon_is_gone(root)
        cancelled.set()
        assert "cancelled" in running.result()["stderr"]
    assert daemon_is_gone(root)


def test_the_hosts_death_ends_the_whole_tree(root):
    code = "import sys, coderuntime.capabilities.shell as s; s.run_confined(sys.argv[2:], sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", code, root, sys.executable, "-c", DAEMON, "60"]) as host:
        until((root / "started").exists)
        host.kill()
    until(lambda: daemon_is_gone(root))


def test_long_output_loses_its_middle(root):
    done = sh("echo first; head -c 5000000 /dev/zero; echo last", root, max_output=100)
    assert done["truncated"] and len(done["stdout"]) < 150
    assert done["stdout"].startswith("first") and done["stdout"].endswith("last\n")
    assert "4,999,911 bytes left out" in done["stdout"]


def test_memory_is_capped(root):
    assert "MemoryError" in python("bytearray(200 << 20)", root, memory_mb=100)["stderr"]


def test_says_why_a_program_cannot_start(root):
    (root / "script").write_text("echo hi\n")
    with pytest.raises(PermissionError, match="script"):
        run_confined(["./script"], root)
    (root / "script").chmod(0o755)
    with pytest.raises(OSError, match="#!/bin/sh"):
        run_confined(["./script"], root)
    with pytest.raises(NotADirectoryError, match="inside the root"):
        run_confined(["true"], root, cwd="..")


def test_nothing_runs_without_landlock(root, monkeypatch):
    monkeypatch.setattr(kernel, "landlock_abi", lambda: 0)
    with pytest.raises(ConfinementError, match="Landlock"):
        sh("touch ran", root)
    assert not (root / "ran").exists()


def test_nothing_runs_without_user_namespaces(root):
    code = (
        "import sys, pyseccomp as s; from coderuntime.capabilities.shell import run_confined\n"
        "f = s.SyscallFilter(s.ALLOW); f.add_rule(s.ERRNO(1), 'unshare'); f.load()\n"
        "run_confined(['touch', 'ran'], sys.argv[1])"
    )
    done = subprocess.run([sys.executable, "-c", code, root], capture_output=True, text=True)
    assert "ConfinementError" in done.stderr and "user namespaces" in done.stderr
    assert not (root / "ran").exists()


def test_a_link_that_leads_to_a_protected_path_cannot_be_replaced(root):
    (root / "conf").mkdir()
    (root / "deep").mkdir()
    policies = (root / "conf/policy.toml", root.with_name(f"{root.name}-shared.toml"))
    for path in policies:
        path.write_text("rules")
    links = {"current": "conf", "deep/policy.toml": "../conf/policy.toml", "shared.toml": policies[1]}
    for name, target in (links | {"free": "deep", "python": sys.executable}).items():
        (root / name).symlink_to(target)
    script = f"for f in {' '.join(links)} deep free python; do rm -f $f; mv -T $f $f.2; ln -sfn x $f; done"
    done = sh(f"{script}; cat current/policy.toml", root, protected=Protected(readonly=policies))
    assert done["stdout"] == "rules"
    assert {name: (root / name).readlink() for name in links} == {n: Path(t) for n, t in links.items()}
    assert [os.readlink(root / name) for name in ("free", "python")] == ["x", "x"]
