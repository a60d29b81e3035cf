"""What it costs to bring a session back, and to take turns with it in two processes' runtimes.

    python benchmarks/lasting.py [--postgres URL] [--released PYTHON] [--small]

`--released` names the Python of an environment that has a release without checkpoints.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, cycle

import cloudpickle
import numpy as np
import pandas as pd
from harness import COLUMNS, Row, Timed, cells, compare, machine, print_table, timed

from coderuntime import Runtime
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.writer import LogWriter

BUSY = """
import time
until = time.process_time() + {seconds}
while time.process_time() < until: sum(range(100_000))
total = globals().get("total", 0) + 1
def double(): return 2 * total
"""
TABLE = "import numpy as np, pandas as pd\ndf = pd.DataFrame(np.random.rand({rows}, 10))\nturns = 0"
LIGHT_TURN = "turns += 1\ndf.iloc[0, 0] = turns\nint(df.iloc[0, 0])"
# A replay would not make the same `id`, so the session has to save the whole table after each of these.
SAVED_TURN = "mark = id(df)\n" + LIGHT_TURN
TIMER = """
import sys, tempfile, time
from coderuntime import Runtime
with tempfile.TemporaryDirectory() as logs, Runtime(audit=logs) as runtime, runtime.session() as session:
    for line in sys.stdin:
        run, times = (runtime.run, 150) if line == "one-shot\\n" else (session.run, 2000)
        began = time.perf_counter()
        assert all([run("x = 1 + 1\\nx").value == 2 for _ in range(times)])
        print((time.perf_counter() - began) / times, flush=True)
"""


def resuming(logs: str, seconds: float, runs: int, rounds: int) -> Iterator[Row]:
    """The longer session has the same variables. Its earlier runs are short, to save five minutes."""
    with Runtime(audit=logs) as runtime:

        def record(lengths: list[float]) -> tuple[str, float]:
            began = time.perf_counter()
            with runtime.session() as session:
                assert all(session.run(BUSY.format(seconds=each)).ok for each in lengths)
            return session.id, time.perf_counter() - began

        def resume(id: str, total: int, part: bool) -> Timed:
            def measure() -> float:
                began = time.perf_counter()
                with runtime.resume(id) as session:
                    whole, recovery = time.perf_counter() - began, session.recovery
                    assert recovery is not None and session.run("double()").value == 2 * total
                return recovery.seconds if part else whole

            return measure

        (short, first), (long, _) = (
            record([seconds] * runs),
            record([seconds / 20] * 9 * runs + [seconds] * runs),
        )
        work = f"Resuming after {runs} runs of {seconds} s"
        yield compare(work, "the first time", resume(short, runs, False), lambda: first, 0.02, rounds)
        ours, theirs = resume(long, 10 * runs, True), resume(short, runs, True)
        yield compare(
            f"Restoring the variables after {10 * runs:,} runs", f"after {runs}", ours, theirs, 1, rounds * 3
        )


def alternating(audit: str, store: str, rows: int, rounds: int) -> Iterator[Row]:
    df = pd.DataFrame(np.random.rand(rows, 10))
    with ExitStack() as stack:
        replicas = [stack.enter_context(Runtime(audit=audit, imports=["pandas"])) for _ in range(2)]

        def floor() -> object:
            log = LogWriter.create(replicas[0]._store.log(os.urandom(8).hex()), None)
            try:
                log.append({"event": "session.start", "data": (blob := log.put_blob(cloudpickle.dumps(df)))})
                log.commit(durable=True)
                data = next(read(log.log)).blob("data")
                log.drop_blob(blob)
            finally:
                log.release()
            return len(cloudpickle.loads(data)), replicas[0].run("1").value

        for code, kind in ((SAVED_TURN, "saved each turn"), (LIGHT_TURN, "turns that are quick to replay")):
            key, turns, order = os.urandom(8).hex(), count(1), cycle(replicas)
            with next(order).conversation(key) as session:
                assert session.run(TABLE.format(rows=rows)).ok

            def turn() -> bool:
                with next(order).conversation(key) as session:  # noqa: B023
                    return bool(session.run(code).value == next(turns))  # noqa: B023

            work = f"Two replicas alternating over {df.memory_usage().sum() / 1e6:.0f} MB in {store}, {kind}"
            beside = "cloudpickle, the store and a new session"
            yield compare(work, beside, timed(turn, True), timed(floor, (rows, 1)), 2, rounds)


def unaffected(released: str, rounds: int) -> Iterator[Row]:
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1, "cwd": "/"}
        both = [
            stack.enter_context(subprocess.Popen([each, "-c", TIMER], **pipes))
            for each in (sys.executable, released)
        ]

        def ask(process: "subprocess.Popen[str]", what: str) -> Timed:
            def measure() -> float:
                assert process.stdin is not None and process.stdout is not None
                process.stdin.write(what + "\n")
                return float(process.stdout.readline())

            return measure

        for what, work in (
            ("one-shot", "A one-shot `runtime.run`"),
            ("warm", "A trivial run in a warm session"),
        ):
            yield compare(work, "the release", ask(both[0], what), ask(both[1], what), 1, rounds * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", metavar="URL", help="also measure on this database")
    parser.add_argument("--released", metavar="PYTHON")
    parser.add_argument("--small", action="store_true", help="fewer runs and rounds, to try the script")
    options = parser.parse_args()
    runs, rounds = (10, 4) if options.small else (100, 9)

    def rows(logs: str) -> Iterator[Row]:
        yield from resuming(logs, 0.3, runs, rounds)
        yield from alternating(logs, "a folder", 625_000, rounds)
        if options.postgres:
            yield from alternating(options.postgres, "PostgreSQL", 625_000, rounds)
        if options.released:
            yield from unaffected(options.released, rounds)

    print(f"{machine()}\n")
    with tempfile.TemporaryDirectory() as logs:
        print_table(COLUMNS, map(cells, rows(logs)))


if __name__ == "__main__":
    main()
