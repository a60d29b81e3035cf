"""Run recorded code again, and confirm that it does the same. No handler is involved."""

import re
import threading
from dataclasses import replace
from itertools import zip_longest

from coderuntime.core.cancel import ENDED
from coderuntime.core.errors import Unreplayable
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.run import Run
from coderuntime.core.isolation.launch import HASH_SEED
from coderuntime.core.isolation.sandbox import Sandbox
from coderuntime.core.journal.history import History, LoggedRun
from coderuntime.core.journal.reader import Record
from coderuntime.core.limits import Limits
from coderuntime.core.session.driver import Driver
from coderuntime.core.session.playback import Playback, diverged, needed
from coderuntime.core.threads import Threads
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import decode, encode

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_SLACK = 3  # A run that only just kept within its time should not fail its replay on a busier machine.


def check_hash_seed(history: History) -> None:
    if history.start.fields.get("hash_seed") != HASH_SEED:
        raise Unreplayable(f"{history.start} has another hash seed, so sets would reorder.")


def prepare(logged: LoggedRun, sandbox: Sandbox, run: Run, replayed: int) -> bytes:
    """The frame that runs the recorded code again, with its first `replayed` calls on the recorded tape."""
    start = logged.start
    code, inputs = needed(start, "code"), needed(start, "inputs")
    tape = [mark for record in logged.tapes for mark in record.json("tape")]
    if "seed" in start.fields:
        sandbox.start(bytes.fromhex(start.json("seed")), run.is_over)
    elif sandbox.worker is None:
        raise diverged(start, "the worker that it ran in could not be brought back")
    run.code = decode(code)
    if (level := start.integer("level") or 1) > frames.LEVEL:
        raise Unreplayable(f"{start} ran under a newer coderuntime. Upgrade this one.")
    head = frames.RunHead(start.fields["run"], None, replayed, tape, level, start.integer("inline") or 0)
    return sandbox.frame(head, code, inputs, logged.offer.encoded("menu"))


def with_slack(limits: Limits) -> Limits:
    return replace(limits, cpu_seconds=limits.cpu_seconds * _SLACK, wall_seconds=limits.wall_seconds * _SLACK)


def rerun(logged: LoggedRun, sandbox: Sandbox, threads: Threads, gate: Gate | None) -> frames.Done | None:
    """Replay one run. For a resume, which gives its `gate`, addresses in its output and value may differ."""
    end, limits = logged.end, with_slack(sandbox.limits) if logged.is_whole else sandbox.limits
    run, playback = Run(), Playback(logged, sandbox, gate, live=False)
    run.first_call = min(logged.calls, default=0)
    run.begin(limits.wall_seconds, limits.calls)
    with logged.start.blamed():
        payload = prepare(logged, sandbox, run, -1)
        if end is None and not logged.calls:
            return None
        if end is not None and not logged.is_whole:
            run.begin(end.fields["wall_ms"] / 1000 + 0.5, limits.calls)
    driver = Driver(playback, run, limits, threads, threading.RLock())
    driver.drive(sandbox, payload)
    playback.check_complete(driver.done)
    if end is not None and logged.is_whole:
        if (stopped := run.token.reason) and stopped is not ENDED:
            what = "the snippet made a further call" if playback.overran else stopped.message.rstrip(".")
            raise diverged(end, what, driver.done)
        with end.blamed():
            _compare(end, driver, limits.value_bytes, gate, native=playback.order is not None)
    return driver.done


def _compare(end: Record, driver: Driver, most_bytes: int, gate: Gate | None, *, native: bool) -> None:
    assert driver.done is not None
    exact, scrub = gate is None, str if gate is None else gate.scrub
    was, error, status = end.value("error", {}).get("type"), driver.done.error, end.text("status")
    if (error is not None) != (status == "error") or (error and was and error.type != was):
        now = f"raised {error.type}: {scrub(error.message)[:200]}" if error else "succeeded"
        raise diverged(end, f"the run {now}, but the record has {was or status}", driver.done)
    found = {"value": decode(driver.value, most_bytes), "stdout": driver.stdout.text()}
    # What is said there depends on how far native threads had got, and on which warnings came before.
    if exact and not native:
        found["stderr"] = driver.stderr.text()
    if exact:  # A resume needs the variables, not the same pixels from a newer library.
        found["outputs"] = driver.outputs or None
    for name, value in found.items():
        if end.is_withheld(name):
            continue
        ours, theirs = (encode(each, rich=True).decode() for each in (value, end.value(name)))
        if not exact:
            ours, theirs = _ADDRESS.sub("0x", ours), _ADDRESS.sub("0x", theirs)
        if ours != theirs:
            if end.redacted().is_withheld(name):  # Only the replay may see what an encrypted log has there.
                raise diverged(end, f"its {name}, which holds a secret, differs", driver.done)
            ours = scrub(ours)
            at = max(next((i for i, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), 0) - 20, 0)
            what = f"its {name} has {ours[at : at + 80]} where the record has {theirs[at : at + 80]}"
            raise diverged(end, what, driver.done)
