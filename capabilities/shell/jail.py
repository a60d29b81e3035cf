"""Run one program confined. This runs in a fresh Python, because namespaces need a single thread.

    warden      outside the new PID namespace; kills init when the host says so or dies
    └ init      PID 1: builds the view, meters and reaps. Every process in here ends along with it
      └ program no privileges, Landlock, seccomp

The plan comes from the host as marshal data. How things ended goes back as lines on a socket.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from coderuntime import kernel

_NEW_MOUNTS, _NEW_UTS, _NEW_IPC, _NEW_USER, _NEW_PID, _NEW_NET = (1 << n for n in (17, 26, 27, 28, 29, 30))
_NOSUID_NODEV, _BIND, _RECURSIVE, _PRIVATE = 6, 1 << 12, 1 << 14, 1 << 18
_READ_ONLY, _NOEXEC = 1, 8
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_OPEN_TREE, _MOVE_MOUNT, _CLONE_TREE, _NO_FOLLOW, _FROM_DESCRIPTOR = 428, 429, 1, 0x100, 4
_SET_INTERFACE_FLAGS, _UP, _SET_DEATH_SIGNAL = 0x8914, 1, 1
_PIDFD_OPEN = 434  # Python has no os.pidfd_open where it was built for an old kernel, as conda's are.
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_DESCRIPTORS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_SCRATCH = ("/tmp", "/dev/shm")
_HOST, _BLANK_FILE, _BLANK_FOLDER = "/.host", "/.file", "/.folder"

_METER_MS, _LEAST_FILE_BYTES, _FILE_CLOCK = 50, 4096, 5  # The clock is CLOCK_REALTIME_COARSE.
_LONGEST_FOLDER = 4095 - 256
_NICENESS = 5  # So that busy programs leave the host time for its other sessions.

Plan = dict[str, Any]


def _mount(source: str, target: str, kind: bytes | None, flags: int, options: str = "") -> None:
    paths = os.fsencode(source), os.fsencode(target)
    kernel.call("mount", *paths, kind, flags, options.encode(), what=f"mount {target}")


def _bind(source: str, target: str) -> None:
    _mount(source, target, None, _BIND | _RECURSIVE)


def _pin_link(path: str) -> None:
    """Mount a link on itself. `mount` would follow it, and these two calls don't."""
    name = os.fsencode(path)
    tree = kernel.call(_OPEN_TREE, _AT_FDCWD, name, _CLONE_TREE | _NO_FOLLOW, what="open_tree")
    kernel.call(_MOVE_MOUNT, tree, b"", _AT_FDCWD, name, _FROM_DESCRIPTOR, what="move_mount")
    os.close(tree)


def _freeze(path: str, flags: int = _AT_RECURSIVE) -> None:
    """Make a mount read-only. Landlock alone would leave chmod, utime and setxattr open."""
    name, change = os.fsencode(path), struct.pack("QQQQ", _READ_ONLY, 0, 0, 0)
    kernel.call(_MOUNT_SETATTR, _AT_FDCWD, name, flags, change, len(change), what="mount_setattr")


def _tmpfs(path: str, megabytes: int = 1) -> None:
    os.makedirs(path, exist_ok=True)
    _mount("tmpfs", path, b"tmpfs", _NOSUID_NODEV, f"size={megabytes}m,nr_inodes={megabytes << 8},mode=755")


def _bring(real: str, path: str) -> None:
    """Show the host's `real` at `path`."""
    if os.path.isdir(_HOST + real):
        os.makedirs(path, exist_ok=True)
    elif not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.close(os.open(path, os.O_CREAT, 0o400))
    _bind(_HOST + real, path)


def _build_view(plan: Plan) -> None:
    """Swap the host's file tree for an empty one, and bring in only what the plan lists."""
    _mount("none", "/", None, _RECURSIVE | _PRIVATE)
    _tmpfs("/tmp")
    os.mkdir("/tmp" + _HOST)
    kernel.call("pivot_root", b"/tmp", os.fsencode("/tmp" + _HOST))
    os.chdir("/")
    for path in _SCRATCH:
        _tmpfs(path, plan["scratch_mb"])
    # The folders that lead to a root under /tmp are not scratch: a write to `..` should fail, not vanish.
    shown = [plan["root"], *plan["readable"]]
    stems = {"/tmp/" + path.split("/")[2] for path in shown if path.startswith("/tmp/")} - set(shown)
    for path in stems:
        _tmpfs(path)
    for path in _DEVICES:
        _bring(path, path)
        _freeze(path)
    for name, number in _DESCRIPTORS.items():
        os.symlink(f"/proc/self/fd{number}", f"/dev/{name}")
    os.mkdir("/proc")
    # A container that masks parts of /proc refuses a fresh one. Most programs do without.
    with suppress(OSError):
        _mount("proc", "/proc", b"proc", _NOSUID_NODEV | _NOEXEC | _READ_ONLY)
    for path, real in sorted(plan["readable"].items()):
        _bring(real, path)
        _freeze(path)
    _bring(plan["root"], plan["root"])
    kernel.call("umount2", _HOST.encode(), _DETACH)
    os.rmdir(_HOST)
    if plan["alias"]:
        os.symlink(plan["root"], plan["alias"])
    _cover(plan)
    for path in (*stems, "/"):
        _freeze(path, 0)


def _cover(plan: Plan) -> None:
    os.close(os.open(_BLANK_FILE, os.O_CREAT, 0))
    os.mkdir(_BLANK_FOLDER, 0)
    for path in plan["pinned"]:  # A mount point can't be renamed, so what lies under it keeps its path.
        _bind(path, path)
    for path in plan["links"]:
        _pin_link(path)
    for path in plan["readonly"]:
        _bind(path, path)
        _freeze(path)
    for path in plan["hidden"]:
        _bind(_BLANK_FOLDER if os.path.isdir(path) else _BLANK_FILE, path)
        _freeze(path)


def _program(plan: Plan) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on.
        signal.signal(number, signal.SIG_DFL)
    os.nice(_NICENESS)
    # TCP stays open: without `network` the namespace holds only its own loopback, which test suites need.
    files = {"read": ["/proc"], "execute": plan["readable"], "write": [plan["root"], *_SCRATCH, *_DEVICES]}
    kernel.confine(limits=plan["limits"], files=files if plan["landlock"] else None, syscalls=plan["filter"])
    try:
        os.chdir(plan["cwd"])
        if plan["merge_stderr"]:
            os.dup2(1, 2)
        os.execve(plan["program"], plan["argv"], plan["env"])
    except OSError as error:
        _report(plan, "errno", error.errno)


class _Meter:
    """What the program's processes use between them. An rlimit binds only one process, or one file."""

    def __init__(self, plan: Plan) -> None:
        self._root, self._limits = plan["root"], plan["limits"]
        self._began = time.clock_gettime_ns(_FILE_CLOCK)
        self._free_when_measured, self._written = self._free_bytes(), 0

    def excess(self) -> str:
        threads, memory, disk = (self._limits[f"RLIMIT_{name}"] for name in ("NPROC", "DATA", "FSIZE"))
        if _total("status", b"Threads:") > threads:
            return f"it ran more than {threads:,} processes and threads"
        # The quick count has a shared page once for each process, so the exact one confirms it.
        resident = _total("status", b"VmRSS:") << 10
        if resident > memory and _total("smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") << 10 > memory:
            return f"its processes held more than memory_mb ({memory >> 20:,} MB) between them"
        # Free space also falls when others write, so it only says when to measure.
        if self._written + self._free_when_measured - (free := self._free_bytes()) > disk:
            self._free_when_measured, self._written = free, self._measure()
        return f"it wrote more than disk_mb ({disk >> 20:,} MB)" if self._written > disk else ""

    def _free_bytes(self) -> int:
        disk = os.statvfs(self._root)
        return disk.f_bfree * disk.f_frsize + disk.f_ffree * _LEAST_FILE_BYTES

    def _measure(self) -> int:
        """The size of what changed in the root since the start, and of deleted files that are still open."""
        written, folders, deleted = 0, [self._root], {}
        while folders:
            for path, facts in _entries(folders.pop(), os.lstat):
                if facts.st_ctime_ns >= self._began:
                    written += max(facts.st_blocks * 512, _LEAST_FILE_BYTES)
                if len(os.fsencode(path)) > _LONGEST_FOLDER:  # What lies deeper could not be measured.
                    return sys.maxsize
                if stat.S_ISDIR(facts.st_mode):
                    folders.append(path)
        for pid in _pids():
            for _, facts in _entries(f"/proc/{pid}/fd", os.stat):
                if not facts.st_nlink:
                    deleted[facts.st_dev, facts.st_ino] = facts.st_blocks * 512
        return written + sum(deleted.values())


def _pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def _total(name: str, *fields: bytes) -> int:
    """The sum of these fields of a file in /proc, over the program's processes."""
    total = 0
    for pid in _pids():
        with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as lines:
            total += sum(int(line.split()[1]) for line in lines if line.startswith(fields))
    return total


def _entries(folder: str, examine: Callable[[str], os.stat_result]) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                yield entry.path, examine(entry.path)


def _init(plan: Plan, warden: int) -> None:
    kernel.call("prctl", _SET_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0, what="PR_SET_PDEATHSIG")
    if select.select([warden], [], [], 0)[0]:
        return
    os.setsid()  # Or `kill 0` would reach the warden.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal from inside that it doesn't handle.
    _build_view(plan)
    if not plan["network"]:
        with socket.socket() as probe:
            fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    meter = _Meter(plan)
    program = os.fork() or _finish(plan, _program)
    ending, excess = select.poll(), ""
    ending.register(_watch(program), select.POLLIN)
    while not excess:
        ending.poll(_METER_MS)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == program:
                return _report(plan, "exit", os.waitstatus_to_exitcode(ended[1]))
        excess = meter.excess()
    _report(plan, "excess", excess)


def _warden(plan: Plan) -> None:
    host = _watch(plan["host"])  # Not the socket's end of file: a fork of the host may hold it open.
    if os.getppid() != plan["host"]:
        return
    uid, gid = os.geteuid(), os.getegid()
    spaces = _NEW_USER | _NEW_MOUNTS | _NEW_PID | _NEW_IPC | _NEW_UTS | (0 if plan["network"] else _NEW_NET)
    kernel.call("unshare", spaces)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    warden = _watch(os.getpid())
    init = os.fork() or _finish(plan, _init, warden)
    watched = select.poll()
    for descriptor in (host, plan["channel"], _watch(init)):
        watched.register(descriptor, select.POLLIN)
    watched.poll()
    os.kill(init, signal.SIGKILL)
    os.waitpid(init, 0)  # Returns only once the namespace is empty.


def _watch(pid: int) -> int:
    """A descriptor that becomes readable when the process ends."""
    return kernel.call(_PIDFD_OPEN, pid, 0, what="pidfd_open")


def _report(plan: Plan, kind: str, value: object) -> None:
    os.write(plan["channel"], f"{kind} {value}".replace("\n", " ").encode(errors="replace") + b"\n")


def _finish(plan: Plan, role: Callable[..., None], *arguments: int) -> NoReturn:
    try:
        role(plan, *arguments)
    except BaseException as error:
        _report(plan, "unconfined", error)
    finally:
        os._exit(0)


def main() -> None:
    with open(int(sys.argv[1]), "rb") as file:
        plan = marshal.load(file)
    os.set_inheritable(plan["channel"], False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _finish(plan, _warden)
