"""Time and memory at one and ten times the size. Neither may grow faster than the work.

Usage: python benchmarks/scaling.py
"""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import duration, machine, print_table

from coderuntime import Capability, Limits, Policy, Runtime
from coderuntime.capabilities import Files

Work = Callable[[], object]
ROUNDS = 5


def echoes(count: int = 1) -> Capability:
    def echo(value: Any) -> Any:
        return value

    cap = Capability("kit")
    for number in range(count):
        cap.action(effect="read", name=f"echo{number}", resource=lambda: "items/0")(echo)
    return cap


@contextmanager
def running(code: str, capability: Capability, policy: Policy | None = None, runs: int = 1) -> Iterator[Work]:
    limits = Limits(calls=10**6, output_chars=10**9)
    with (
        tempfile.TemporaryDirectory() as logs,
        Runtime([capability], policy=policy or Policy(allow=["*"]), audit=logs, limits=limits) as runtime,
    ):

        def work() -> None:
            with runtime.session() as session:
                for _ in range(runs):
                    assert (result := session.run(code)).ok, result.observation

        yield work


@contextmanager
def searching(files: int) -> Iterator[Work]:
    with tempfile.TemporaryDirectory() as root:
        for number in range(files):
            path = Path(root, str(number // 100), f"{number}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text("x = 1\n" * 50 + "timeout = 5\n")
        with running(f"assert len(caps.fs.search('timeout')) == {files}", Files(root)) as work:
            yield work


def rules(count: int) -> Policy:
    return Policy(allow=["kit.*"], deny=[f"kit.*:private/{number}/**" for number in range(count)])


CALLS = "for n in range({}): caps.kit.echo0(n)"
ROWS = "len(caps.kit.echo0([dict(id=n) for n in range({})]))"
CASES: list[tuple[str, int, Callable[[int], Any]]] = [
    ("calls, one at a time", 2_000, lambda n: running(CALLS.format(n), echoes())),
    ("calls, through `.map`", 5_000, lambda n: running(f"len(caps.kit.echo0.map(range({n})))", echoes())),
    ("rules on one action, 200 calls", 100, lambda n: running(CALLS.format(200), echoes(), rules(n))),
    ("actions, 200 calls", 100, lambda n: running(CALLS.format(200), echoes(n))),
    ("lines of output", 10_000, lambda n: running(f"for n in range({n}): print('line', n)", echoes())),
    ("rows in a value", 20_000, lambda n: running(ROWS.format(n), echoes())),
    ("files searched", 500, searching),
    ("runs in a session", 500, lambda n: running("x = caps.kit.echo0(1)", echoes(), runs=n)),
]  # fmt: skip


def measure(work: Work) -> tuple[float, int]:
    work()
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return statistics.median(times), peak


def rows() -> Iterator[list[str]]:
    for name, size, prepare in CASES:
        found = []
        for each in (size, 10 * size):
            with prepare(each) as work:
                found.append(measure(work))
        (time_1, peak_1), (time_10, peak_10) = found
        growth = [f"{time_10 / time_1:.1f}", f"{peak_1 / 1e6:.2f} MB", f"{peak_10 / peak_1:.1f}"]
        yield [name, f"{size:,}", duration(time_1), *growth]


if __name__ == "__main__":
    print(f"{machine()}. Medians of {ROUNDS} rounds. Memory is the host's peak of Python allocations.\n")
    print_table(["Grows", "From", "Time", "Time ratio at 10x", "Memory", "Memory ratio at 10x"], rows())
