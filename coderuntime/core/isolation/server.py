"""The fork server: a fresh interpreter, holding none of the application's memory, that forks workers.

Each request is one signed integer. Zero comes with a socket and asks for a worker on it. A pid says that
the host is done with that worker: only then is it reaped, so the host never signals a reused pid.
"""

import gc
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from coderuntime.core.isolation import kernel, probe
from coderuntime.core.isolation.confinement import Confinement
from coderuntime.core.isolation.launch import REQUEST
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json
from coderuntime.worker import tape
from coderuntime.worker.channel import FD

if TYPE_CHECKING:
    from coderuntime.worker.main import Worker

_CHECK_MS = 500
_FILLING: list[object] = []
_MOST_FILLING = 50_000


def main(
    control_fd: int, host: int, imports: list[str], wanted: list[str] | None, language: bool
) -> NoReturn:
    control = socket.socket(fileno=control_fd)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        worker, confinement, facts = _prepare(imports, wanted, language)
    except Exception as error:
        control.sendall(dump_json({"error": str(error) or type(error).__name__}) + b"\n")
        os._exit(1)
    control.sendall(dump_json(facts) + b"\n")
    children: set[int] = set()
    try:
        # Our own modules need none of Python's after-fork work, which copies some 150 pages. Others' may.
        fork = os.fork if imports or sys.platform != "linux" else kernel.bare_fork
        _serve(control, host, children, partial(_start_worker, fork, os.getpid(), worker, confinement))
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
        os._exit(0)


def _prepare(
    imports: list[str], wanted: list[str] | None, language: bool
) -> tuple["Worker", Confinement, dict[str, Any]]:
    layers = _choose_layers(wanted)
    recorder = tape.Tape()
    tape.install(recorder)  # Before the imports below, which bind the clocks by name.
    from coderuntime.worker import modules
    from coderuntime.worker.main import Worker

    modules.preload(imports, "seccomp" in layers and "landlock" not in layers)
    worker = Worker(recorder, imports, language)
    sys.dont_write_bytecode = True
    confinement = Confinement(layers, modules.readable(imports))
    if "landlock" in layers:
        modules.hide_unreadable(imports)
    worker.rehearse()
    gc.collect()
    _fill_holes()
    gc.freeze()  # Or each child's collector would touch, and so copy, every inherited page.
    gc.enable()
    if "rlimits" in layers:
        with open("/proc/self/statm") as sizes:
            worker.base_bytes = int(sizes.read().split()[0]) * os.sysconf("SC_PAGESIZE")
    abi = kernel.landlock_abi() if "landlock" in layers else 0
    return worker, confinement, {"layers": layers, "landlock_abi": abi}


def _fill_holes() -> None:
    """Use up the free blocks that lie scattered over the heap, for good.

    A child would take its first objects from them, and so copy a whole page for each.
    """
    for size in range(48, 513, 16):
        adjacent = last = 0
        while adjacent < 16384 // size - 4 and len(_FILLING) < _MOST_FILLING:
            _FILLING.append(block := bytes(size - 33))
            adjacent, last = adjacent + 1 if id(block) - last == size else 0, id(block)
    _FILLING.extend([n + 0.5 for n in range(2000)])


def _choose_layers(wanted: list[str] | None) -> list[str]:
    """By default, all that work, of which seccomp must be one."""
    if wanted is not None:
        return wanted if sys.platform == "linux" else []
    found = probe.layers()
    for layer in found:
        if layer.name == "seccomp" and not layer.works:
            raise OSError(
                f'seccomp is missing ({layer.detail}). {layer.fix} Or pass isolation="process" '
                "(--isolation process): limits hold, but hostile code could get round the gate and the log"
            )
    return [layer.name for layer in found if layer.works]


def _serve(control: socket.socket, host: int, children: set[int], start: Callable[[int], int]) -> None:
    dying: list[int] = []
    waiting = select.poll()
    waiting.register(control, select.POLLIN)
    # The pipe closing says that the host is gone, unless a process that it forked still holds the pipe.
    while os.getppid() == host:
        if dying:
            reaped = [pid for pid in dying if os.waitpid(pid, os.WNOHANG)[0]]
            children.difference_update(reaped)
            dying = [pid for pid in dying if pid in children]
        if not waiting.poll(10 if dying else _CHECK_MS):
            continue
        message, fds, _, _ = socket.recv_fds(control, REQUEST.size, 1)
        if len(message) < REQUEST.size:
            return
        (pid,) = REQUEST.unpack(message)
        if pid in children and pid not in dying:
            os.kill(pid, signal.SIGKILL)
            dying.append(pid)
        for fd in fds:
            try:
                children.add(start(fd))
            except OSError as error:
                _refuse(fd, error)
            os.close(fd)


def _start_worker(
    fork: Callable[[], int], server: int, worker: "Worker", confinement: Confinement, fd: int
) -> int:
    if pid := fork():
        return pid
    try:
        try:
            confinement.apply(fd, FD, server)
        except Exception as error:
            _refuse(fd, error)
        else:
            worker.serve(os.getpid())
    finally:
        os._exit(1)


def _refuse(fd: int, error: Exception) -> None:
    try:
        os.write(fd, frames.pack(frames.FAILED, str(error).encode()))
    except OSError:
        return  # The host has stopped waiting for this worker.
