"""Run one program confined. This runs in a fresh Python, because namespaces need a single thread.

    warden      outside the new PID namespace; kills init when the host says so or dies
    └ init      PID 1: builds the view and reaps. The kernel ends every process in here along with it
      └ program no privileges, Landlock, seccomp

The plan comes from the host as marshal data. How things ended goes back as lines on a socket.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import struct
from collections.abc import Callable
from typing import Any, NoReturn

from coderuntime import kernel

_NEW_MOUNTS, _NEW_UTS, _NEW_IPC, _NEW_USER, _NEW_PID, _NEW_NET = (1 << n for n in (17, 26, 27, 28, 29, 30))
_NOSUID_NODEV, _BIND, _RECURSIVE, _PRIVATE = 6, 1 << 12, 1 << 14, 1 << 18
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_OPEN_TREE, _MOVE_MOUNT, _CLONE_TREE, _NO_FOLLOW, _FROM_DESCRIPTOR = 428, 429, 1, 0x100, 4
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_PIDFD_OPEN = 434  # Python has no os.pidfd_open where it was built for an old kernel, as conda's are.
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_DESCRIPTORS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_SCRATCH = ("/tmp", "/dev/shm")
_HOST, _BLANK_FILE, _BLANK_FOLDER = "/.host", "/.file", "/.folder"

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
    change = struct.pack("QQQQ", 1, 0, 0, 0)
    kernel.call(
        _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, change, len(change), what="mount_setattr"
    )


def _tmpfs(path: str, megabytes: int = 1) -> None:
    os.makedirs(path, exist_ok=True)
    _mount("tmpfs", path, b"tmpfs", _NOSUID_NODEV, f"size={megabytes}m,mode=755")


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
    kernel.call(plan["pivot_root"], b"/tmp", os.fsencode("/tmp" + _HOST), what="pivot_root")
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
    try:
        _mount("proc", "/proc", b"proc", _NOSUID_NODEV | 8)
    except OSError:
        pass
    else:
        _freeze("/proc")
    for path, real in sorted(plan["readable"].items()):
        _bring(real, path)
        _freeze(path)
    _bring(plan["root"], plan["root"])
    kernel.call("umount2", _HOST.encode(), _DETACH)
    os.rmdir(_HOST)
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
    # Without `network` the namespace holds nothing but its own loopback, which test suites need.
    ruleset = kernel.landlock_ruleset(
        read=["/proc"], execute=plan["readable"], write=[plan["root"], *_SCRATCH, *_DEVICES], network=True
    )
    syscalls = kernel.SyscallFilter(plan["filter"])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on.
        signal.signal(number, signal.SIG_DFL)
    for name, most in plan["limits"].items():
        kernel.lower_limit(name, most)
    kernel.drop_privileges()
    if plan["landlock"]:
        kernel.landlock_restrict(ruleset)
    syscalls.load()
    try:
        os.chdir(plan["cwd"])
        os.execve(plan["program"], plan["argv"], plan["env"])
    except OSError as error:
        _report(plan, "errno", error.errno)


def _init(plan: Plan, warden: int) -> None:
    kernel.die_with_parent()
    if select.select([warden], [], [], 0)[0]:
        return
    os.setsid()  # Or `kill 0` would reach the warden.
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets no signal from inside that it doesn't handle.
    _build_view(plan)
    if not plan["network"]:
        with socket.socket() as probe:
            fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    program = os.fork() or _finish(plan, lambda: _program(plan))
    while (ended := os.wait())[0] != program:
        pass
    _report(plan, "exit", os.waitstatus_to_exitcode(ended[1]))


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
    init = os.fork() or _finish(plan, lambda: _init(plan, warden))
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


def _finish(plan: Plan, role: Callable[[], None]) -> NoReturn:
    try:
        role()
    except BaseException as error:
        _report(plan, "unconfined", error)
    finally:
        os._exit(0)


def main(descriptor: int) -> None:
    with open(descriptor, "rb") as file:
        plan = marshal.load(file)
    os.set_inheritable(plan["channel"], False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _finish(plan, lambda: _warden(plan))
