"""Capabilities and helpers that the tests of the broker, the runtime and the sandbox share."""

import asyncio
import json
import os
import subprocess
import sys
import textwrap
import time
from typing import Any

import psutil

from coderuntime import Capability, Policy

EVERYTHING = Policy(allow=["*"])


def kit(effects=None):
    """Ordinary actions. `act` has an effect, which it adds to `effects`."""
    effects = [] if effects is None else effects
    cap = Capability("kit", "For tests.")

    @cap.action(effect="read")
    def echo(value: Any = None) -> Any:
        return value

    @cap.action(effect="read")
    def nap(seconds: float, value: Any = None) -> Any:
        time.sleep(seconds)
        return value

    @cap.action(effect="read")
    async def doze(seconds: float, value: Any = None) -> Any:
        await asyncio.sleep(seconds)
        return value

    @cap.action(resource="what")
    def act(what: str, amount: int = 0) -> int:
        effects.append(what)
        return len(effects)

    return cap


def records(log, event=None):
    found = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]
    return [each for each in found if event in (None, each["event"])]


def eventually(condition, seconds=10):
    give_up = time.monotonic() + seconds
    while not (held := condition()) and time.monotonic() < give_up:
        time.sleep(0.01)
    return held


def until(condition):
    assert eventually(condition, 30), "it never happened"


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def worker_pid(session):
    session.run("1")
    return session._state.sandbox.worker.pid


def server_pid(runtime):
    server = runtime._shared.pool._server
    assert type(server).__name__ == "Server", "A test that looks at the server needs the mark `own_servers`."
    return server._process.pid


def start_program(source, *args):
    """A host of its own, which can import this module."""
    env = {**os.environ, "PYTHONPATH": os.path.dirname(__file__)}
    argv = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, env=env)
