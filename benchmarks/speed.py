"""coderuntime beside Monty and plain CPython, with confinement, validation, policy and the log on.

Usage: python benchmarks/speed.py [--rounds N] [WORD ...]    (only the rows whose names hold a WORD)
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import opentelemetry.trace  # noqa: F401 (Monty is several times slower where this is not installed.)
import psutil
import workloads
from harness import COLUMNS, Row, Timed, cells, compare, cores, machine, print_table, timed
from pydantic_monty import Monty

from coderuntime import Capability, Policy, Runtime

FUNCTIONS = {each.__name__: each for each in (workloads.orders, workloads.customer, workloads.double)}
POLICY = Policy(allow=["shop.*"], deny=["shop.refund"])
# With no second core only CPU cost counts, so the targets differ.
ON_ONE_CORE = {"10,000 calls through .map": 0.8, "one read call": 1.8, "trivial run, warm session": 3}
Case = tuple[str, str, Callable[[], tuple[Timed, Timed]], float | None]
# A process of its own, so that it has as clean a heap as a worker does.
PLAIN_PYTHON = """
import sys, time
for line in sys.stdin:
    *body, last = eval(line).strip().split("\\n")
    names, began = {}, time.perf_counter()
    exec("\\n".join(body), names)
    print(repr((eval(last, names), time.perf_counter() - began)), flush=True)
"""


def shop() -> Capability:
    cap = Capability("shop", "Orders and customers.")
    for function in FUNCTIONS.values():
        cap.action(effect="read")(function)
    return cap


def beside_monty(runtime: Runtime, stack: ExitStack) -> Iterator[Case]:
    session = stack.enter_context(runtime.session())
    unlimited: Any = {"max_suspensions": 10**9}
    peer = stack.enter_context(stack.enter_context(Monty()).checkout(limits=unlimited))
    numbers = itertools.count()

    def same(
        code: str, expected: object, ours: str | None = None, **scale: int
    ) -> Callable[[], tuple[Timed, Timed]]:
        our_code, their_code = (ours or code).format(shop="caps.shop."), code.format(shop="")
        return lambda: (
            timed(lambda: session.run(our_code).value, expected, **scale),
            timed(lambda: peer.feed_run(their_code, external_lookup=FUNCTIONS), expected, **scale),
        )

    def trivial() -> tuple[Timed, Timed]:
        """Each run has other code, so that no cache could help either side."""
        return (
            timed(lambda: session.run(f"{next(numbers)} >= 0").value, True, times=1000),
            timed(lambda: peer.feed_run(f"{next(numbers)} >= 0"), True, times=1000),
        )

    def fresh(**options: Any) -> tuple[Timed, Timed]:
        pool = stack.enter_context(Monty(**options))

        def theirs() -> object:
            with pool.checkout() as checked_out:
                return checked_out.feed_run("1 + 1")

        return timed(lambda: runtime.run("1 + 1").value, 2, times=150), timed(theirs, 2, times=150)

    report = eval_last(workloads.WHOLE_JOB.format(shop=""), dict(FUNCTIONS))
    each = "sum([{shop}double(n) for n in range(COUNT)])"
    mapped = "sum({shop}double.map(range(10_000)))"
    yield "a whole job: 10,000 rows, 200 lookups", "Monty", same(workloads.WHOLE_JOB, report, times=3), 0.5
    yield "10,000 calls through .map", "Monty", same(each.replace("COUNT", "10_000"), 99_990_000, mapped), 0.5
    yield "a 100,000-row result", "Monty", same("len({shop}orders(100_000))", 100_000), 0.4
    yield "one read call", "Monty", same(each.replace("COUNT", "2000"), 3_998_000, units=2000), 1.5
    yield "trivial run, warm session", "Monty", trivial, 2
    yield (
        "new session and first run",
        "Monty, a fresh process each",
        lambda: fresh(max_checkouts_per_worker=1),
        1.5,
    )
    warmed = {"max_checkouts_per_worker": 1, "pre_warm": 3, "max_processes": 8}
    yield "new session and first run", "Monty, fresh and pre-warmed", lambda: fresh(**warmed), None
    yield "new session and first run", "Monty's default, reusing processes", fresh, None


def eval_last(code: str, names: dict[str, Any]) -> object:
    *body, last = code.strip().split("\n")
    exec("\n".join(body), names)
    return eval(last, names)


def beside_cpython(runtime: Runtime, stack: ExitStack, scratch: Path) -> Iterator[Case]:
    def compute(code: str) -> tuple[Timed, Timed]:
        argv = [sys.executable, "-c", PLAIN_PYTHON]
        plain = stack.enter_context(
            subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        session = stack.enter_context(runtime.session())

        def run_plain() -> tuple[object, float]:
            assert plain.stdin and plain.stdout
            print(repr(code), file=plain.stdin, flush=True)
            return eval(plain.stdout.readline())  # type: ignore[no-any-return]

        return timed(lambda: session.run(code).value, run_plain()[0]), lambda: run_plain()[1]

    def command() -> tuple[Timed, Timed]:
        """Beside an empty environment: the start-up hooks of ours would flatter the ratio."""
        venv.create(scratch / "bare")
        ours = [Path(sys.executable).with_name("coderuntime"), "run", "-c", "1", "--audit", scratch]
        theirs = [scratch / "bare/bin/python", "-c", "pass"]
        return (
            timed(lambda: subprocess.run(ours, capture_output=True).stdout, b"1\n"),
            timed(lambda: subprocess.run(theirs, capture_output=True).stdout, b"", times=5),
        )

    for name, code in workloads.COMPUTE.items():
        yield f"compute: {name}", "CPython", lambda code=code: compute(code), 1.1  # type: ignore[misc]
    yield "`coderuntime run -c 1`", "`python -c pass`", command, 25


def idle_sessions(scratch: Path, count: int = 1000) -> str:
    me = psutil.Process()
    with Runtime([shop()], policy=POLICY, audit=scratch) as runtime:
        before, others = me.memory_full_info().uss, set(me.children(recursive=True))
        for n in range(count):
            assert runtime.session().run(f"x = caps.shop.double({n})").ok
        time.sleep(0.5)
        workers = sum(each.memory_full_info().uss for each in set(me.children(recursive=True)) - others)
        host = me.memory_full_info().uss - before
    megabytes = (workers + host) / count / 1e6
    return f"{count:,} idle sessions: {megabytes:.2f} MB of private memory each (target: 3)."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    rows: list[Row] = []

    def wanted(name: str) -> bool:
        return not options.words or any(word in name for word in options.words)

    def measure(cases: Iterator[Case]) -> Iterator[list[str]]:
        for name, peer, prepare, target in cases:
            if wanted(name):
                target = target if cores() > 1 else ON_ONE_CORE.get(name)
                rows.append(compare(name, peer, *prepare(), target, options.rounds))
                yield cells(rows[-1])

    print(f"{machine()}, pydantic-monty {version('pydantic-monty')}. Medians of {options.rounds} rounds.\n")
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            runtime = stack.enter_context(Runtime([shop()], policy=POLICY, audit=folder))
            cases = itertools.chain(
                beside_monty(runtime, stack), beside_cpython(runtime, stack, Path(folder))
            )
            print_table(COLUMNS, measure(cases))
        if compute := [row.ratio for row in rows if row.work.startswith("compute")]:
            print(f"Mean of the compute ratios: {statistics.mean(compute):.2f} (target: 1.05).")
        if wanted("idle sessions"):
            print(idle_sessions(Path(folder)))


if __name__ == "__main__":
    main()
