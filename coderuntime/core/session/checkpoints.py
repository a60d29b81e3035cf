"""Have a worker save or load its variables. To the host a checkpoint is bytes, which it never parses.

That runs the snippet's own code, such as `__reduce__`. So it is driven as a run is, with every call refused.
"""

import threading
import time
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from coderuntime.core.cancel import ENDED
from coderuntime.core.errors import Unreplayable
from coderuntime.core.gate.records import milliseconds
from coderuntime.core.gate.run import Invocation, Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.reader import Record
from coderuntime.core.journal.writer import Fields
from coderuntime.core.limits import MIB
from coderuntime.core.session.driver import Driver
from coderuntime.core.session.replay import with_slack
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json, encode

_PATIENCE_SECONDS = 5
_REFUSED = frames.REFUSED + dump_json(
    frames.Failure("PermissionDenied", "caps can't be used while variables are being saved or loaded.")
)


class CheckpointFailed(Unreplayable):
    """The message says why, in a few words."""


class NoCalls:
    """Stands where the gate would."""

    def steps(self, call: Invocation) -> Iterator[bool]:
        call.reply = _REFUSED
        return iter(())

    def flush(self, durable: bool = False) -> None: ...
    def abandon(self) -> None: ...


def may_take(session: SessionState) -> bool:
    """Nobody can take a secret out of a checkpoint."""
    log = session.log
    in_clear = not log.encrypted and log.scrubber.was_given_any
    return not (log.digests_only or in_clear or session.parent) and session.limits.checkpoint_mb > 0


def take(session: SessionState, run: Run, job: frames.Job) -> tuple[Fields, list[str]] | None:
    """Append a checkpoint's record. Gives its blob and what it lacks, or None if it is over `job.most`."""
    sandbox, limits, began = session.sandbox, session.limits, time.monotonic()
    room = limits.disk_mb * MIB - sandbox.descriptors.disk_bytes() if sandbox.native else limits.value_bytes
    spare = session.log.room - session.log.most_bytes // 4  # The rest is for records.
    job.most = min(job.most, limits.checkpoint_mb * MIB, room, spare)
    if job.most <= 0:
        return None
    try:
        report, data, _ = _ask(session, run, job, b"")
        data = data or sandbox.descriptors.read(frames.CHECKPOINT, min(report.size, job.most))
    finally:
        sandbox.descriptors.drop(frames.CHECKPOINT)
    if not session.log.encrypted and session.log.scrubber.scrub(data) != data:  # As from a large file.
        session.log.scrubber.was_given_any = True
    if not 0 < len(data) == report.size <= job.most or not may_take(session):
        return None
    blob = session.log.put_blob(data)
    record = {"event": "session.checkpoint", "run": session.runs, "data": blob}
    record["wall_ms"] = milliseconds(time.monotonic() - began)
    session.log.append(record, {"unsaved": encode(report.lost)} if report.lost else {})
    return blob, report.lost


def load(session: SessionState, record: Record, job: frames.Job) -> tuple[list[str], frames.Done]:
    """Give the session's worker the checkpoint of that record. Gives what is lost, and what is in doubt."""
    if (data := record.blob("data")) is None:  # This checks its digest.
        raise CheckpointFailed("it has been removed")
    descriptors = session.sandbox.descriptors
    try:
        if len(data) >= frames.LARGE_FILE and session.sandbox.native:
            descriptors.write(frames.CHECKPOINT, data)
            data = b""
        report, _, done = _ask(session, Run(), job, data)
        return report.lost, done
    except OSError as error:
        raise CheckpointFailed(f"it could not be handed over: {error.strerror}") from None
    finally:
        descriptors.drop(frames.CHECKPOINT)


def _ask(
    session: SessionState, run: Run, job: frames.Job, data: bytes
) -> tuple[frames.Report, bytes, frames.Done]:
    sandbox, limits = session.sandbox, with_slack(session.limits)
    if job.kind == "save" and not job.insists:  # One that only saves time must not cost much of it.
        limits = replace(limits, wall_seconds=min(limits.wall_seconds, job.seconds + _PATIENCE_SECONDS))
    run.begin(limits.wall_seconds, limits.calls)
    head = frames.RunHead(session.runs, inline=session.inline, job=job)
    driver = Driver(NoCalls(), run, limits, session.shared.threads, threading.RLock())
    driver.drive(sandbox, b"%b\n%b" % (sandbox.frame(head, b'""', b"", session.menu.outline), data))
    salvaged = job.kind == "load" and job.insists and sandbox.worker is not None
    if (stopped := run.token.reason) is not ENDED and stopped is not None and not salvaged:
        raise CheckpointFailed(stopped.message.replace("the run", "it").rstrip("."))
    if driver.done is not None and (error := driver.done.error):
        raise CheckpointFailed(session.log.scrubber.scrub(f"{error.type}: {error.message}")[:400])
    line, _, data = driver.value.partition(b"\n")
    try:
        report = msgspec.json.decode(line[: frames.HEAD_BYTES], type=frames.Report)
    except (ValueError, msgspec.DecodeError):
        raise CheckpointFailed("the worker sent a malformed report") from None
    return report, data, driver.done or frames.Done()
