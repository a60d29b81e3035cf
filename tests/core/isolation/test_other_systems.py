"""Systems that lack something, each played by a host process of its own."""

import json
import subprocess
import sys

import pytest
from sessions import start_program

REFUSE = """
import errno, sys
from coderuntime.core.isolation import kernel
seccomp = kernel.libseccomp()
rules = seccomp.SyscallFilter(seccomp.ALLOW)
rules.add_rule(seccomp.ERRNO(errno.EPERM), {})
rules.load()
"""
NO_DEATH_SIGNAL = REFUSE.format('"prctl", seccomp.Arg(0, seccomp.EQ, 1)')
WINDOWS = """
import os, select, signal, socket, sys
os.supports_dir_fd.clear()  # Or shutil would pick a way to delete that Windows does not have.
import asyncio, httpx, psutil, subprocess, typer  # These have code of their own for Windows.
for name in "fcntl grp pwd pyseccomp resource termios".split():
    sys.modules[name] = None
for module, names in {
    os: "O_CLOEXEC O_DIRECTORY O_NOCTTY O_NOFOLLOW O_NONBLOCK O_PATH fdatasync fork geteuid getuid killpg "
    "pread register_at_fork",
    select: "POLLERR POLLHUP POLLIN poll",
    signal: "SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1",
    socket: "AF_UNIX send_fds",
}.items():
    for name in names.split():
        delattr(module, name)
"""
CLI = "\nfrom coderuntime.cli.main import main; main()"


def cli(system, *arguments):
    argv = [sys.executable, "-c", system + CLI, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("system", "check", "words"),
    [
        (
            NO_DEATH_SIGNAL,
            "worker",
            ["PR_SET_PDEATHSIG", "Allow that call", "ran with `--isolation process`"],
        ),
        (REFUSE.format('"prctl"'), "worker", ["AWS Lambda", "ran with `--isolation process`"]),
        (REFUSE.format('"landlock_create_ruleset"'), "landlock", ["missing", "5.13"]),
        (REFUSE.format('"landlock_create_ruleset"'), "native", ["without landlock", "Parquet", "5.13"]),
        (REFUSE.format('"unshare"'), "shell", ["user namespaces", "seccomp profile"]),
        ("import sys; sys.modules['pyseccomp'] = None", "seccomp", ["libseccomp", "apk add libseccomp"]),
        (WINDOWS, "worker", ["WSL 2"]),
    ],
    ids=[
        "no death signal",
        "no prctl",
        "no Landlock",
        "no native",
        "no namespaces",
        "no libseccomp",
        "Windows",
    ],
)
def test_doctor_names_the_cause_and_the_fix(tmp_path, system, check, words):
    done = cli(system, "doctor", "--json", "--audit", tmp_path)
    (found,) = (each for each in json.loads(done.stdout)["checks"] if each["name"] == check)
    assert not found["works"]
    assert [word for word in words if word not in found["detail"] + found["fix"]] == []


def test_without_a_death_signal_a_busy_worker_still_ends_with_its_server(tmp_path):
    source = f"""{NO_DEATH_SIGNAL}
import os
from sessions import eventually, is_gone, server_pid, worker_pid
from coderuntime import Runtime
with Runtime(audit=sys.argv[1], isolation="process") as runtime, runtime.session() as session:
    worker, server = worker_pid(session), server_pid(runtime)
    kill = lambda event: is_gone(server) or os.kill(server, 9)
    result = session.run("print(1)\\nwhile True: pass", on_event=kill)
    print(result.error.kind, eventually(lambda: is_gone(worker)), runtime.run("2").value)
"""
    with start_program(source, tmp_path) as host:
        assert host.stdout.read() == "crashed True 2\n"


def test_libseccomp_is_found_without_ldconfig_or_a_compiler():
    source = """
        import ctypes.util
        ctypes.util.find_library = nothing = lambda name: None
        from coderuntime.core.isolation import kernel
        print(kernel.libseccomp().SyscallFilter.__name__, ctypes.util.find_library is nothing)
    """
    with start_program(source) as host:
        assert host.stdout.read() == "SyscallFilter True\n"


@pytest.mark.parametrize("flags", [[], ["--isolation", "process"], ["--root", "."]], ids=str)
def test_on_windows_a_run_is_refused_with_the_way_forward(tmp_path, flags):
    done = cli(WINDOWS, "run", "-c", "1", "--audit", tmp_path, *flags)
    assert (done.returncode, "WSL 2" in done.stderr) == (2, True), done.stderr


def test_on_windows_logs_can_be_read(make_runtime, tmp_path):
    session_id = make_runtime().run("print('from Linux')").session_id
    logs = ["--audit", tmp_path / "logs"]
    for command in (
        ["list"],
        ["verify"],
        ["show", session_id],
        ["export", session_id],
        ["report", session_id, "-o", tmp_path / "report.html"],
    ):
        done = cli(WINDOWS, "audit", *command, *logs)
        assert done.returncode == 0, done.stderr
    assert "from Linux" in (tmp_path / "report.html").read_text("utf-8")


def test_workers_that_cannot_be_confined_leave_no_zombies(tmp_path):
    source = f"""{NO_DEATH_SIGNAL}
import contextlib, psutil
from sessions import eventually, server_pid
from coderuntime import ConfinementError, Runtime
with Runtime(audit=sys.argv[1]) as runtime:
    for _ in range(4):
        with contextlib.suppress(ConfinementError):
            assert not runtime.run("1").ok
    print(eventually(lambda: len(psutil.Process(server_pid(runtime)).children()) <= 3))  # The spares.
"""
    with start_program(source, tmp_path) as host:
        assert host.stdout.read() == "True\n"
