"""Bring back a session's variables in a new worker, from a checkpoint, a replay or both."""

import os
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from coderuntime.core.errors import AuditError, StoreUnavailable, Unreplayable
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.run import Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.history import Checkpoint, History
from coderuntime.core.results import Recovery
from coderuntime.core.session import checkpoints
from coderuntime.core.session.checkpoints import CheckpointFailed
from coderuntime.core.session.replay import rerun
from coderuntime.core.session.resumable import check_replayable
from coderuntime.core.wire import frames


class _Way(NamedTuple):
    start: Checkpoint | None
    """What is loaded. The runs after it are replayed."""
    check: Checkpoint | None = None
    """One that lacks some variables. When the replay gets there, the saved values correct it."""
    salvages: bool = False


def bring_back(session: SessionState, history: History) -> Recovery:
    """Try each way in turn. Raises Unreplayable, with the first that failed, if none works."""
    began, failures, unloadable = time.monotonic(), list[Unreplayable](), False
    for way in _ways(history.checkpoints):
        if way.salvages and not unloadable:
            break
        try:
            recovery = _follow(session, history, way)
        except Unreplayable as error:
            failures.append(error)
            unloadable |= isinstance(error, CheckpointFailed)
            continue
        reasons = [*dict.fromkeys(map(str, failures))]
        if history.checkpoints and (unsaved := history.checkpoints[-1].unsaved):
            reasons.insert(0, f"The checkpoint could not hold {', '.join(unsaved[:20])}.")
        return replace(recovery, fallback=" ".join(reasons), seconds=time.monotonic() - began)
    session.sandbox.stop()
    raise Unreplayable(" ".join(dict.fromkeys(map(str, failures))))


def _ways(taken: list[Checkpoint]) -> Iterator[_Way]:
    """Those that lose least come first, and of those the quickest."""
    if newest := taken[-1] if taken else None:
        if newest.unsaved:
            yield from [_Way(each, newest) for each in taken if not each.unsaved][-1:]
            yield _Way(None, newest)
        yield _Way(newest)
    yield _Way(None)
    yield _Way(newest, salvages=True)


def _follow(session: SessionState, history: History, way: _Way) -> Recovery:
    first, sandbox = way.start.runs if way.start else 0, session.sandbox
    runs = [run for run in history.lifetime[first:] if run.end is not None]
    check_replayable(runs)
    gate, lost, done = Gate(session, Run(), lambda: None), list[str](), frames.Done()
    if way.start:
        (waiting := Run()).begin(session.limits.wall_seconds, 0)
        sandbox.start(os.urandom(32), waiting.is_over)  # The checkpoint has the seed that counts.
        lost, _ = _load(session, way.start, frames.Job("load", insists=way.salvages))
    for count, run in enumerate(runs, first + 1):
        done = rerun(run, sandbox, session.shared.threads, gate) or done
        if way.check and way.check.runs == count:
            lost, done = _load(session, way.check, frames.Job("mend"))
    loaded = way.start.record.integer("run") if way.start else None
    return Recovery(loaded, len(runs), tuple(lost), tuple(done.doubted), done.doubt)


def _load(session: SessionState, checkpoint: Checkpoint, job: frames.Job) -> tuple[list[str], frames.Done]:
    try:
        return checkpoints.load(session, checkpoint.record, job)
    except StoreUnavailable:
        raise
    except (AuditError, CheckpointFailed) as error:
        run = checkpoint.record.integer("run")
        raise CheckpointFailed(f"The checkpoint after run {run} can't be loaded: {error}.") from None
