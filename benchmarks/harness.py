"""Time two things in turns, so that both see the same machine, and print the ratios."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import psutil

COLUMNS = ["Work", "Beside", "Ours", "Theirs", "Ratio", "Quartiles", "Best rounds", "Target"]

Timed = Callable[[], float]
"""Does the work, checks its answer, and gives the seconds that one unit of it took."""


@dataclass(frozen=True)
class Row:
    work: str
    beside: str
    ours: list[float]
    theirs: list[float]
    target: float | None

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


def timed(work: Callable[[], object], expected: object, *, times: int = 1, units: int = 1) -> Timed:
    def measure() -> float:
        began = time.perf_counter()
        for _ in range(times):
            answer = work()
        seconds = time.perf_counter() - began
        if answer != expected:
            raise AssertionError(f"got {answer!r:.300}, expected {expected!r:.300}")
        return seconds / times / units

    return measure


def compare(work: str, beside: str, ours: Timed, theirs: Timed, target: float | None, rounds: int) -> Row:
    row = Row(work, beside, [], [], target)
    ours(), theirs()
    for turn in range(rounds):
        for measure, into in [(ours, row.ours), (theirs, row.theirs)][:: 1 if turn % 2 else -1]:
            into.append(measure())
    return row


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def ratio(value: float) -> str:
    return f"{value:.{3 if value < 0.1 else 2}f}"


def cells(row: Row) -> list[str]:
    low, _, high = statistics.quantiles(row.ratios, n=4)
    target = "" if row.target is None else f"{row.target:g}" + " (missed)" * (row.ratio > row.target)
    times = [duration(statistics.median(each)) for each in (row.ours, row.theirs)]
    ours, theirs = min(row.ours), min(row.theirs)
    best = f"{ratio(ours / theirs)} ({duration(ours)} to {duration(theirs)})"
    return [row.work, row.beside, *times, ratio(row.ratio), f"{ratio(low)} to {ratio(high)}", best, target]


def print_table(head: list[str], rows: Iterable[list[str]]) -> None:
    """As Markdown, a row at a time, so that it can go into the docs as it is."""
    print(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def cores() -> int:
    """How many this process may use, which `taskset` lowers."""
    return len(psutil.Process().cpu_affinity())


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}"
    python = f"CPython {platform.python_version()}"
    return f"{cores()} of {os.cpu_count()} cores, {memory:.0f} GiB, {system}, {python}"
