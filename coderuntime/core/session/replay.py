"""Run a session again from its log alone, and confirm that it does the same. No handler is involved."""

import os
import re
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from coderuntime.core.errors import ReplayError
from coderuntime.core.gate.state import ENDED, Scope
from coderuntime.core.isolation.launch import HASH_SEED
from coderuntime.core.isolation.pool import Pool
from coderuntime.core.journal.chain import is_digest, load_encoded, read_key, read_records
from coderuntime.core.limits import Limits
from coderuntime.core.session.driver import Driver
from coderuntime.core.session.history import History, PastRun
from coderuntime.core.session.playback import Playback, Recall, diverged
from coderuntime.core.session.seat import Seat, layers_for
from coderuntime.core.threads import Threads
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import decode, encode

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_DATA = ("matplotlib", "numpy", "openpyxl", "pandas")
_SLACK = 3  # A run that only just kept within its time should not fail its replay on a busier machine.


@dataclass(frozen=True, slots=True)
class ReplayReport:
    """`partial` counts the runs that were interrupted or are still open: only their calls were compared."""

    runs: int
    calls: int
    partial: int = 0


def replay(
    log: str | os.PathLike[str],
    *,
    key: bytes | str | os.PathLike[str] | None = None,
    isolation: str = "kernel",
    imports: Collection[str] = (),
) -> ReplayReport:
    """Raises `ReplayError`, naming the record, at the first difference.

    Extra modules load before confinement, so a log may name only the `data` extra's and those in `imports`.
    """
    history = History(Path(log), read_records(Path(log), read_key(key)))
    check_replayable(history)
    with history.reading(history.start):
        limits, wanted = history.limits(), [str(name) for name in history.start["imports"]]
    if unknown := sorted(set(wanted) - {*imports, *_DATA}):
        raise ReplayError(f"The session imported {unknown}. If you trust them, name each with --import.")
    runs = [run for run in history.runs if run.has_code]
    for run in runs:
        history.needed(run.start, "code")
    threads, pool = Threads(), Pool(wanted, layers_for(isolation))
    seat = Seat(pool, limits)
    try:
        for run in runs:
            with history.reading(run.start):
                rerun(history, run, seat, threads, None)
    finally:
        seat.vacate()
        pool.close()
        threads.close()
    partial = sum(run.end is None or bool(run.end.get("interrupted")) for run in runs)
    return ReplayReport(len(runs), sum(len(run.calls) for run in runs), partial)


def check_replayable(history: History) -> None:
    if history.start.get("hash_seed") != HASH_SEED:
        raise ReplayError(f"{history.place(history.start)} has another hash seed, so sets would reorder.")


def prepare(history: History, run: PastRun, seat: Seat, scope: Scope, replayed: int) -> bytes:
    """The frame that runs the recorded code again, with its first `replayed` calls on the recorded tape."""
    code, inputs = history.needed(run.start, "code"), history.needed(run.start, "inputs")
    tape = [mark for field in run.tapes for mark in decode(load_encoded(history.path, field))]
    if "seed" in run.start:
        seat.vacate()
        seat.occupy(bytes.fromhex(run.start["seed"]))
    elif seat.worker is None:
        raise diverged(history, run.start, "the worker that it ran in could not be brought back")
    scope.code = decode(code)
    head = frames.Run(run.start["run"], None, replayed, tape)
    return seat.frame(head, code, inputs, load_encoded(history.path, run.menu))


def rerun(history: History, run: PastRun, seat: Seat, threads: Threads, recall: Recall | None) -> None:
    """Replay one run. For a resume, which gives `recall`, addresses in its output and value may differ."""
    whole = run.end is not None and not run.end.get("interrupted")
    limits = _with_slack(seat.limits) if whole else seat.limits
    scope, playback = Scope(None, None), Playback(history, run, None, recall)
    scope.first_call, scope.budget = min(run.calls, default=0), [limits.calls]
    payload = prepare(history, run, seat, scope, -1)
    if run.end is None and not run.calls:
        return
    seconds = limits.wall_seconds if whole or run.end is None else run.end["wall_ms"] / 1000 + 0.5
    scope.deadline = time.monotonic() + seconds
    driver = Driver(playback, scope, limits, threads, threading.RLock())
    seat.drive(driver, payload)
    playback.check_complete()
    if run.end is not None and whole:
        if scope.stopped is not ENDED and scope.stopped is not None:
            what = (
                "the snippet made a further call" if playback.overran else scope.stopped.message.rstrip(".")
            )
            raise diverged(history, run.end, what)
        _compare(history, run.end, driver, exact=recall is None)


def _with_slack(limits: Limits) -> Limits:
    return replace(limits, cpu_seconds=limits.cpu_seconds * _SLACK, wall_seconds=limits.wall_seconds * _SLACK)


def _compare(history: History, end: dict[str, Any], driver: Driver, exact: bool) -> None:
    assert driver.done is not None
    was, error = history.value(end, "error", {}).get("type"), driver.done.error
    if (error is not None) != (end["status"] == "error") or (error and was and error.type != was):
        now = f"raised {error.type}: {error.message[:200]}" if error else "succeeded"
        raise diverged(history, end, f"the run {now}, but the record has {was or end['status']}")
    found = {"value": decode(driver.value), "stdout": driver.stdout.text(), "stderr": driver.stderr.text()}
    for name, value in found.items():
        if name in end.get("redacted", ()) or is_digest(end[name]):
            continue
        ours, theirs = (encode(each).decode() for each in (value, history.value(end, name)))
        if not exact:
            ours, theirs = _ADDRESS.sub("0x", ours), _ADDRESS.sub("0x", theirs)
        if ours != theirs:
            at = max(next((i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), 0) - 20, 0)
            what = f"its {name} has {ours[at : at + 80]} where the record has {theirs[at : at + 80]}"
            raise diverged(history, end, what)
