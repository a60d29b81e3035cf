"""Throughput of `RayPool.map` beside a local `Runtime` on the same cores, and what each part takes in memory.

It starts a cluster of a head and two nodes on 127.0.0.1, and ends it afterwards. Ray's own processes and
the driver share the cores with the snippets, so their cost is in the ratio.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
from harness import Timed, compare, machine, print_table, timed

import coderuntime
from coderuntime import Result, Runtime

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from ray_cluster import LoopbackCluster

LOOP = "total = 0\nfor n in range(count):\n    total += n % 7\ntotal"
TARGET = 0.8
RUNS_PER_CORE = 2
SESSIONS = 50
CORES = len(os.sched_getaffinity(0))
Processes = Callable[[], Iterable[psutil.Process]]


def calibrate(runtime: Runtime, seconds: float) -> int:
    """The count at which LOOP takes that long. A fixed amount of work, so that a stolen core shows."""
    count, times = 200_000, []
    with runtime.session() as session:
        for _ in range(30):
            began = time.perf_counter()
            session.run(LOOP, inputs={"count": count})
            times.append(time.perf_counter() - began)
    return int(count * seconds / min(times))


def values(run_all: Callable[[], Iterable[Result]]) -> list[object]:
    return [result.value for result in run_all()]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def megabytes(processes: Iterable[psutil.Process]) -> float:
    """Proportional set size: a page that several processes share counts once."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def is_actor(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return "RuntimeActor" in " ".join(process.cmdline())
    return False


def everything() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def metered(work: Timed, processes: Processes, seconds: list[float]) -> Timed:
    """Also adds the CPU time of each round to `seconds`."""

    def measure() -> float:
        before, elapsed = cpu_seconds(processes()), work()
        seconds.append(cpu_seconds(processes()) - before)
        return elapsed

    return measure


def throughput(
    runtime: Runtime, pool: "coderuntime.RayPool", without_ray: Processes, runs: int, rounds: int
) -> Iterator[list[str]]:
    with ThreadPoolExecutor(CORES * RUNS_PER_CORE) as threads:
        for name, count in (("20 ms snippets", calibrate(runtime, 0.02)), ("Empty snippets", 0)):
            snippets, inputs = [LOOP] * runs, {"count": count}
            expected = [sum(n % 7 for n in range(count))] * runs
            on_ray = partial(pool.map, snippets, inputs=inputs, progress=False)
            local = partial(threads.map, partial(runtime.run, inputs=inputs), snippets)
            ours, theirs = (timed(partial(values, each), expected, units=runs) for each in (on_ray, local))
            spent: tuple[list[float], list[float]] = [], []
            sides = metered(ours, everything, spent[0]), metered(theirs, without_ray, spent[1])
            row = compare(name, "local", *sides, None, rounds)
            low, share, high = statistics.quantiles([1 / ratio for ratio in row.ratios], n=4)
            missed = f", below the aim of {TARGET:.0%}" if count and share < TARGET else ""
            rates = [f"{1 / statistics.median(each) / CORES:.0f}" for each in (row.ours, row.theirs)]
            yield [
                f"{name}: runs a second per core",
                *rates,
                f"{share:.0%} ({low:.0%} to {high:.0%}){missed}",
            ]
            costs = [statistics.median(each) / runs * 1000 for each in spent]
            yield [f"{name}: CPU ms a run", *(f"{each:.1f}" for each in costs), f"{costs[1] / costs[0]:.0%}"]
        began = time.process_time()
        ours()
        yield ["The driver's CPU ms a run", f"{(time.process_time() - began) / runs * 1000:.1f}", "", ""]


def session_megabytes(opener: "Runtime | coderuntime.RayPool", processes: Processes) -> str:
    before = megabytes(processes())
    with ExitStack() as stack:
        for _ in range(SESSIONS):
            assert stack.enter_context(opener.session()).run("x = 1; x").value == 1
        return f"{(megabytes(processes()) - before) / SESSIONS:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200, help="snippets in a round")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if options.runs < 1 or options.rounds < 2:
        parser.error("it takes at least 1 run and 2 rounds")
    load = os.getloadavg()[0]
    with ExitStack() as stack:
        make_runtime = partial(Runtime, audit=stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(LoopbackCluster())
        os.environ.update(cluster.environment)
        raylets = [cluster.add_node(cpus)[1] for cpus in (CORES - CORES // 2, CORES // 2)]
        pool = coderuntime.RayPool(make_runtime, cluster.address, actors=CORES, runs_per_actor=RUNS_PER_CORE)
        stack.enter_context(pool)
        runtime = stack.enter_context(make_runtime())

        def local() -> set[psutil.Process]:
            return {*everything()} - {*cluster.processes()}

        rows = list(throughput(runtime, pool, local, options.runs, options.rounds))
        node = [raylets[0], *raylets[0].children(recursive=True)]
        actors = [each for each in node if is_actor(each)]
        ours = {each for actor in actors for each in (actor, *actor.children(recursive=True))}
        rows.append(["MB for an idle actor and its workers", f"{megabytes(ours) / len(actors):.0f}", "", ""])
        rows.append(["MB for Ray's own processes on a node", f"{megabytes({*node} - ours):.0f}", "", ""])
        sessions = [session_megabytes(pool, cluster.processes), session_megabytes(runtime, local)]
        rows.append(["MB for each open session", *sessions, ""])
    print(f"{machine()}, Ray {version('ray')}, load average {load:.1f} at the start\n")
    print_table(["Measure", "Ray", "Local", "Ray's efficiency (quartiles)"], rows)


if __name__ == "__main__":
    main()
