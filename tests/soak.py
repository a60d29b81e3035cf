"""The host that tests/core/session/test_soak.py runs: python soak.py FOLDER SESSIONS"""

import contextlib
import gc
import json
import logging
import os
import random
import resource
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from sessions import EVERYTHING, eventually, kit, records

from coderuntime import AuditError, Capability, Runtime

FOLDER, SESSIONS = Path(sys.argv[1]), int(sys.argv[2])
SNIPPETS = [
    "n",
    "print('x' * 100)\ncaps.kit.echo(n)",
    "caps.kit.echo.map([n] * 5)[-1]",
    "await caps.kit.doze(0.002, n)",
    "caps.tally.add(n)",
    "len(caps.kit.echo('x' * 20_000)) and n",
]
me, endings, live, wrong = psutil.Process(), Counter(), set(), []
effects = bytearray(10 * SESSIONS)
tally = Capability("tally")


@tally.action
def add(n: int) -> int:
    effects[n] += 1
    return n


def one_session(runtime, number):
    chance = random.Random(number)
    while True:
        try:
            session = runtime.session()
            break
        except AuditError:
            time.sleep(0.005)
    with session:
        live.add(session)
        for n in range(number * 10, number * 10 + 10):
            result = session.run(chance.choice(SNIPPETS), inputs={"n": n})
            endings[result.error.kind if result.error else "ok"] += 1
            if result.ok and result.value != n:
                wrong.append(n)
        live.discard(session)


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    yield
    resource.setrlimit(kind, before)


def make_trouble(done):
    """Kills only the children of this process, and theirs."""
    chance, turn = random.Random(1), 0
    while not done.wait(chance.uniform(0.01, 0.06)):
        turn += 1
        with contextlib.suppress(psutil.Error, IndexError):
            if turn % 40 == 20:
                me.children()[0].send_signal(signal.SIGKILL)
            elif turn % 4 == 0:
                chance.choice(me.children()[0].children()).send_signal(signal.SIGKILL)
            elif turn % 4 == 1:
                chance.choice(list(live)).cancel()
            else:  # A full disk, with a line cut in the middle; or no descriptor to spare.
                fault = (resource.RLIMIT_FSIZE, 3000) if turn % 4 == 2 else (resource.RLIMIT_NOFILE, 3)
                with limited(*fault):
                    time.sleep(0.01)


def usage():
    counts = len(me.children(recursive=True)), threading.active_count(), me.num_fds()
    return dict(zip(("processes", "threads", "descriptors"), counts, strict=True))


def blocks_after(runtime, numbers):
    done = threading.Event()
    with ThreadPoolExecutor(5) as pool:
        trouble = pool.submit(make_trouble, done)
        try:
            for start in range(numbers.start, numbers.stop, 50):
                list(pool.map(lambda n: one_session(runtime, n), range(start, min(start + 50, numbers.stop))))
        finally:
            done.set()
        trouble.result()
    import structlog  # noqa: F401 (The first error loads it, in either half, and it is no leak.)

    gc.collect()
    return sys.getallocatedblocks()


logging.disable()
before = usage()
with Runtime([kit(), tally], policy=EVERYTHING, audit=FOLDER / "logs") as shared:
    warm = blocks_after(shared, range(SESSIONS // 2))
    gained = blocks_after(shared, range(SESSIONS // 2, SESSIONS)) - warm
eventually(lambda: usage() == before)
logged = {
    record["args"]["n"]
    for log in (FOLDER / "logs").glob("*.jsonl")
    for record in records(log, "call.start")
    if record["name"] == "tally.add"
}
report = {
    "runs": endings.total(),
    "endings": endings,
    "wrong answers": len(wrong),
    "unlogged effects": sum(bool(count) and n not in logged for n, count in enumerate(effects)),
    "repeated effects": sum(count > 1 for count in effects),
    "left over": {name: count - before[name] for name, count in usage().items()},
    "blocks gained": gained,
}
os.write(1, json.dumps(report).encode())
