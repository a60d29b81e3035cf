"""The fork server: a fresh interpreter, holding none of the application's memory, that forks workers.

Each request is one signed integer. Zero comes with a socket and asks for a worker on it. A pid says that
the host is done with that worker: only then is it reaped, so the host never signals a reused pid.
"""

import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NoReturn

from coderuntime.core.isolation import grants, kernel
from coderuntime.core.isolation.confinement import (
    SERVER_FILES,
    Confinement,
    available_layers,
    listen_for_permits,
)
from coderuntime.core.isolation.launch import REQUEST
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json

_CHECK_MS = 500


def main(host: int, imports: list[str], wanted: list[str] | None, language: bool) -> NoReturn:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)  # Workers keep the standard streams, so all three must be /dev/null.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, SERVER_FILES), hard))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        layers = available_layers() if wanted is None else wanted if sys.platform == "linux" else []
        boot = import_module("coderuntime.worker.boot")
        worker = boot.load(imports, layers, language)
        try:
            boot.check_native()
            listeners, why_not = [listen_for_permits(layers)], ""
        except OSError as error:
            listeners, why_not = [], str(error)
        confinement = Confinement(layers, grants.readable(worker.packages), not why_not)
        boot.settle(worker, layers, why_not)
        facts = {"layers": layers, "landlock_abi": kernel.landlock_abi() if "landlock" in layers else 0}
        hello = {
            "facts": facts | {"native": why_not or True},
            "bytes": "rlimits" in layers and _address_space(),
            "clone": listeners and kernel.syscall_number("clone"),
        }
        socket.send_fds(control, [dump_json(hello)], listeners)
        for listener in listeners:
            os.close(listener)
    except Exception as error:
        control.sendall(dump_json({"error": str(error)[:2000] or type(error).__name__}))
        os._exit(1)
    children: set[int] = set()
    try:
        # Our own modules need none of Python's after-fork work, which copies some 150 pages. Others' may.
        fork = os.fork if imports or sys.platform != "linux" else partial(kernel.call, "fork")
        _serve(control, host, children, partial(_start_worker, fork, confinement, worker.serve))
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
        os._exit(0)


def _address_space() -> int:
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[0]) * os.sysconf("SC_PAGESIZE")


def _serve(control: socket.socket, host: int, children: set[int], start: Callable[[int], int]) -> None:
    dying: set[int] = set()
    waiting = select.poll()
    waiting.register(control, select.POLLIN)
    # The pipe closing says that the host is gone, unless a process that it forked still holds the pipe.
    while os.getppid() == host:
        for pid in [pid for pid in dying if os.waitpid(pid, os.WNOHANG)[0]]:
            children.remove(pid)
            dying.remove(pid)
        if not waiting.poll(10 if dying else _CHECK_MS):
            continue
        message, fds, _, _ = socket.recv_fds(control, REQUEST.size, 1)
        if len(message) < REQUEST.size:
            return
        if (pid := REQUEST.unpack(message)[0]) in children:
            os.kill(pid, signal.SIGKILL)
            dying.add(pid)
        for fd in fds:
            try:
                children.add(start(fd))
            except OSError as error:
                _refuse(fd, 0, error)
            os.close(fd)


def _start_worker(fork: Callable[[], int], confinement: Confinement, run: Callable[[], None], fd: int) -> int:
    if pid := fork():
        return pid
    try:
        confinement.apply(fd)
    except Exception as error:
        _refuse(fd, os.getpid(), error)
    else:
        run()
    finally:
        os._exit(1)


def _refuse(fd: int, pid: int, error: Exception) -> None:
    with suppress(OSError):  # The host has stopped waiting for this worker.
        os.write(fd, frames.pack(frames.FAILED, f"{pid} {error}".encode(errors="replace")))
