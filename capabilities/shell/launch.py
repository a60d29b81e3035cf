"""The host's side of running a program: plan it, start the jail, collect output, and see it gone."""

import errno
import fcntl
import marshal
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypedDict

from coderuntime import ConfinementError, OutcomeUnknown, Protected, kernel
from coderuntime.capabilities.offload import starting
from coderuntime.capabilities.shell import syscalls
from coderuntime.capabilities.shell.view import disarm_new_repositories, library_folders, view

# By location, since importing it by name would load the host's side too.
_START_JAIL = f"""
from importlib.machinery import SourceFileLoader
exec(SourceFileLoader("jail", {str(Path(__file__).with_name("jail.py"))!r}).get_code("jail"))
main()
"""
ROOT_ALIAS = None if os.path.lexists("/workspace") else "/workspace"
"""What a snippet knows the root as. It leads there for a program too, unless the host uses that name."""
_NOTHING = Protected()
_POLL_SECONDS, _GRACE_SECONDS = 0.02, 5
_PROCESSES, _SCRATCH_MB = 1024, 1024
# Python lacks these where it was built for an old kernel, as conda's are.
_CLOEXEC_SEALABLE, _ADD_SEALS, _NO_SHRINK_GROW_WRITE = 3, 1033, 14
_LANDLOCK_1 = (
    "Landlock version 1 (before Linux 5.19) refuses renames and links between folders while `readable` is "
    "set. Copy instead, leave `readable` out, or use a newer kernel"
)


class Completed(TypedDict):
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    truncated: bool


class _Output:
    """The start and the end of a stream, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self._half = max(limit // 2, 1)
        self._kept = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (extra := len(self._kept) - 2 * self._half) > 0:
            del self._kept[self._half : self._half + extra]
            self.dropped += extra

    def text(self, errors: str = "backslashreplace") -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._kept[: self._half] + gap + self._kept[self._half :]).decode(errors=errors)


def environment(extra: Mapping[str, str] | None) -> dict[str, str]:
    python = os.path.abspath(sys.executable)  # A `..` in it may pass through a folder that the jail lacks.
    folders = dict.fromkeys([os.path.dirname(python), "/usr/local/bin", "/usr/bin", "/bin"])
    return {"PATH": ":".join(folders), "HOME": "/tmp", "LANG": "C.UTF-8", "TERM": "dumb", **(extra or {})}


def locate(program: str, cwd: Path, search: str) -> str:
    """The file that `program` means: by its path if it has one, else the first on `search`."""
    if "/" in program:
        folder, name = os.path.split(os.path.join(cwd, program))
        return os.path.join(os.path.realpath(folder), name)  # A link keeps its name: venvs depend on that.
    for folder in filter(os.path.isabs, search.split(":")):
        if os.path.isfile(path := os.path.join(folder, program)) and os.access(path, os.X_OK):
            return path
    hint = " No shell parses the command: give each argument as its own item." if " " in program else ""
    raise FileNotFoundError(f"No program is named {program!r}.{hint}")


def run_confined(
    argv: Sequence[str],
    root: str | os.PathLike[str],
    *,
    protected: Protected = _NOTHING,
    cwd: str | os.PathLike[str] = ".",
    stdin: bytes = b"",
    timeout: float = 60,
    network: bool = False,
    env: Mapping[str, str] | None = None,
    readable: Iterable[str | os.PathLike[str]] = (),
    max_output: int = 200_000,
    memory_mb: int = 4096,
    cancelled: threading.Event | None = None,
    disk_mb: int = 4096,
    merge_stderr: bool = False,
    raw: bool = False,
) -> Completed:
    """Run a program as `caps.shell.run` does, but with no policy and no log.

    No process that it started is left when this returns. Raises `ConfinementError`, having run nothing,
    where the machine or the root can't be confined, and `OSError` where the program can't start.
    """
    deadline = time.monotonic() + timeout

    def why_stop() -> str:
        if time.monotonic() >= deadline:
            return "timed out"
        return "cancelled" if cancelled and cancelled.is_set() else ""

    if isinstance(argv, str) or not argv or any("\0" in word for word in argv):
        raise ValueError('argv must be a list of strings without NUL characters, such as ["ls", "-l"].')
    if not (abi := kernel.landlock_abi()):
        raise ConfinementError("Programs can't be confined here: that takes Linux 5.13 with Landlock.")
    root = Path(root).resolve()
    folder = (root / cwd).resolve()
    if not folder.is_relative_to(root) or not folder.is_dir():
        raise NotADirectoryError(f"cwd must be a folder inside the root, and {os.fspath(cwd)!r} is not.")
    extra, libraries = [os.path.abspath(path) for path in readable], ":".join(library_folders(root))
    # Version 1 refuses every rename between folders. The mounts hold by themselves, but for the pipes and
    # devices in a read-only folder, which the system's software does not have and `readable` might.
    landlock = abi > 1 or bool(extra)
    variables = ({"LD_LIBRARY_PATH": libraries} if libraries else {}) | environment(env)
    program = locate(argv[0], folder, variables["PATH"])
    syscall_filter = syscalls.compiled(network)
    output = _Output(max_output), _Output(max_output)
    with view(root, protected, extra, why_stop) as seen:
        plan = {
            "program": program, "argv": list(argv), "env": variables, "cwd": str(folder), "root": str(root),
            **seen.mounts, "landlock": landlock, "host": os.getpid(), "network": network,
            "filter": syscall_filter, "scratch_mb": _SCRATCH_MB, "libraries": libraries,
            "merge_stderr": merge_stderr, "alias": ROOT_ALIAS,
            "limits": {
                "RLIMIT_CORE": 0, "RLIMIT_NPROC": _PROCESSES, "RLIMIT_DATA": memory_mb << 20,
                "RLIMIT_FSIZE": disk_mb << 20,
            },
        }  # fmt: skip
        try:
            report, stopped = _supervise(plan, stdin, output, why_stop)
        finally:
            renamed = disarm_new_repositories(root, seen)

    if "unconfined" in report:
        raise ConfinementError(
            f"The program was not run, because it can't be confined here ({report['unconfined']}). "
            "That takes user namespaces, which containers and AppArmor profiles often switch off."
        )
    if "errno" in report:
        code = int(report["errno"])
        hint = " A script needs a first line such as #!/bin/sh." if code == errno.ENOEXEC else ""
        name = argv[0].removeprefix(f"{root}/")
        raise OSError(code, f"Can't start {name!r}: {os.strerror(code)}.{hint}")
    if not report and not stopped:
        raise OutcomeUnknown(f"{argv[0]} was ended from outside, perhaps for lack of memory.")
    notes = [f"programs may not make a .git, so it is now {path.relative_to(root)}" for path in renamed]
    exit_code = int(report.get("exit", -signal.SIGKILL))
    if abi == 1 and landlock and exit_code > 0:
        notes.append(_LANDLOCK_1)
    if exit_code == -signal.SIGXFSZ:
        notes.append(f"stopped, since a file grew past disk_mb ({disk_mb:,} MB)")
    timed_out = not report and stopped == "timed out"
    if "excess" in report:
        notes.append(f"stopped, since {report['excess']}")
    elif not report:
        notes.append(f"timed out after {timeout:.3g} s" if timed_out else "cancelled")
    errors = "surrogateescape" if raw else "backslashreplace"
    return Completed(
        exit_code=exit_code,
        stdout=output[0].text(errors),
        stderr=output[1].text(errors) + "".join(f"\n[{note}]" for note in notes),
        timed_out=timed_out,
        truncated=any(stream.dropped for stream in output),
    )


def _sealed(data: bytes) -> IO[bytes]:
    file = open(kernel.call("memfd_create", b"input", _CLOEXEC_SEALABLE), "w+b")  # noqa: SIM115
    file.write(data)
    file.seek(0)
    fcntl.fcntl(file, _ADD_SEALS, _NO_SHRINK_GROW_WRITE)
    return file


def _supervise(
    plan: dict[str, Any], stdin: bytes, output: Sequence[_Output], why_stop: Callable[[], str]
) -> tuple[dict[str, str], str]:
    """What the jail reported, and why we stopped it if we did."""
    python, variables = kernel.fresh_python(_START_JAIL)
    variables["LD_LIBRARY_PATH"] = plan["libraries"]
    ours, theirs = socket.socketpair()
    with ours, selectors.DefaultSelector() as streams:
        with (
            theirs,
            _sealed(stdin) as feed,
            _sealed(marshal.dumps({**plan, "channel": theirs.fileno()})) as file,
            starting(),
        ):
            warden = subprocess.Popen(
                [*python, str(file.fileno())],
                stdin=feed,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=(file.fileno(), theirs.fileno()),
                env=variables,
                cwd="/",
                start_new_session=True,
            )
        report, stopped = _Output(1 << 16), ""
        with warden:
            try:
                assert warden.stdout and warden.stderr
                for source, sink in ((warden.stdout, output[0]), (warden.stderr, output[1]), (ours, report)):
                    streams.register(source, selectors.EVENT_READ, sink)
                while streams.get_map():
                    ready = streams.select(_POLL_SECONDS)
                    for key, _ in ready:
                        if data := os.read(key.fd, 1 << 16):
                            key.data.add(data)
                        else:
                            streams.unregister(key.fileobj)
                    if not ready and warden.poll() is not None and not streams.select(0):
                        break  # A fork of the host holds a pipe open.
                    if not stopped and (stopped := why_stop()):
                        ours.shutdown(socket.SHUT_WR)
            finally:
                ours.shutdown(socket.SHUT_WR)
                try:
                    warden.wait(_GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    warden.kill()
    lines = (line.partition(" ") for line in report.text().splitlines())
    return {kind: value for kind, _, value in lines}, stopped
