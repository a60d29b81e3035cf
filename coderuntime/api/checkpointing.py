"""When a session takes a checkpoint, and which ones it keeps."""

import time
from contextlib import suppress

from coderuntime.core import logs
from coderuntime.core.cancel import failure
from coderuntime.core.errors import AuditError, CodeRuntimeError
from coderuntime.core.gate.run import Run
from coderuntime.core.gate.state import SessionState
from coderuntime.core.journal.history import History
from coderuntime.core.journal.writer import Fields
from coderuntime.core.limits import MIB
from coderuntime.core.results import Recovery, Result
from coderuntime.core.session import checkpoints
from coderuntime.core.session.driver import Driver
from coderuntime.core.session.resumable import mentions
from coderuntime.core.session.variables import bring_back
from coderuntime.core.wire.frames import Job

_CHEAP_SECONDS = 0.1  # A checkpoint that takes less is worth it wherever a replay might differ.
_LEAST_DEBT = 0.5  # Seconds of replay. Even a tiny checkpoint takes 2 ms, so sooner ones slow all code.
_WORTH = 5  # A checkpoint that only saves time must save this many times what it costs.
_BYTES_A_SECOND = 200 * MIB  # How fast the bytes of a table are saved, hashed and stored.
_CALL_SECONDS = 100e-6  # To replay a call, or a run that does nothing.
_INTERRUPTIONS = ("timeout", "memory", "budget", "cancelled", "crashed", "audit")


class Checkpointer:
    """Use it only while the session has its turn, but for `cancel`."""

    def __init__(self, session: SessionState) -> None:
        self._session = session
        self.enabled = True
        self._blobs: list[Fields] = []
        """Those that may be in the store."""
        self._whole: Fields | None = None
        """The last that had all the variables."""
        self._unsaved: list[str] = []
        self._debt = self._cost = 0.0
        """The seconds that a replay since the last one would take, and those that the last attempt took."""
        self._needed = False
        """Whether a replay since the last one could fail or differ."""
        self._has_news = False
        """Whether a run that had variables has ended since then."""
        self._had_gap = False
        """Whether a run was interrupted, so that no replay can make what a checkpoint lacks."""
        self._saving: Run | None = None

    def resumed(self, history: History, recovery: Recovery) -> None:
        whole = [each.record.fields["data"] for each in history.checkpoints if not each.unsaved][-1:]
        self._blobs = whole + [each.fields["data"] for each in history.checkpoint_records]
        self._whole = next(iter(whole), None)
        self._unsaved = history.checkpoints[-1].unsaved if history.checkpoints else []
        self._had_gap = any(run.end and not run.is_whole for run in history.lifetime)
        self._needed = bool(recovery.lost or recovery.uncertain)
        self._debt = recovery.seconds * bool(recovery.replayed)
        if self._session.state_lost:
            self.forget()

    def after_run(self, result: Result, driver: Driver, code: str) -> Recovery | None:
        """Gives how the variables came back, if saving them ended the worker."""
        session, done = self._session, driver.done
        if done is None or session.sandbox.worker is None:
            if result.status != "paused":
                self.forget()
            return None
        self._debt += driver.cpu_seconds + _CALL_SECONDS * (1 + len(result.calls))
        self._has_news |= bool(done.risk)
        if result.error is not None and result.error.kind in _INTERRUPTIONS:
            self._needed = self._had_gap = self._has_news = True
        elif done.doubt or (self._had_gap and self._unsaved and mentions(code, self._unsaved)):
            self._needed = True
        elif session.sandbox.descriptors.has_lent:  # The log has no copy of a large file, and it may change.
            changed = any(call.effect != "read" for call in result.calls)
            self._needed |= changed or session.approver == "pause"
        worthwhile = self._debt > _LEAST_DEBT and self._debt > _WORTH * self._cost and self._has_news
        if self._needed or worthwhile or (done.risk == "some" and self._cost < _CHEAP_SECONDS):
            self._take(self._debt / _WORTH)
            if session.sandbox.worker is None:
                return self._recover()
        return None

    def before_leaving(self) -> None:
        """Another process may go on from here. Afterwards the worker may be gone."""
        if self._has_news:
            self._needed |= self._session.sandbox.descriptors.has_lent or self._had_gap
            if self._needed or self._cost < max(self._debt, _CHEAP_SECONDS):
                self._take(self._debt)

    def forget(self) -> None:
        """The variables are gone, and the log says so."""
        with suppress(AuditError):
            self._keep_only(None)
        self._unsaved, self._debt, self._cost = [], 0, 0
        self._needed = self._has_news = self._had_gap = False

    def cancel(self) -> None:
        if (run := self._saving) is not None:
            run.token.cancel(failure("cancelled", "it was cancelled."))

    def _take(self, seconds: float) -> None:
        """One that is not needed is given up if it is large, and would take longer than `seconds`."""
        session, began = self._session, time.monotonic()
        if not (self.enabled and session.sandbox.worker and checkpoints.may_take(session)):
            return
        most = 1 << 60 if self._needed else max(MIB, int(seconds * _BYTES_A_SECOND))
        try:
            taken = self._save(Job("save", self._needed, most, seconds))
            if taken is not None:
                blob, self._unsaved = taken
                self._blobs.append(blob)
                session.log.commit(durable=self._needed)  # Or a power cut could leave no way back.
                self._keep_only(self._whole if self._unsaved else blob, blob)
                self._debt, self._cost = 0, time.monotonic() - began
                self._needed = self._has_news = session.sandbox.descriptors.has_lent = False
                return
        except (CodeRuntimeError, OSError) as error:
            logs.logger().warning(f"no checkpoint was taken: {error}", session=session.id)
        self._cost = max(time.monotonic() - began, self._debt * 2 / _WORTH)  # Until the debt has doubled.

    def _save(self, job: Job) -> tuple[Fields, list[str]] | None:
        """If a variable's own code hangs, try once more without that variable."""
        session = self._session
        while True:
            self._saving = run = Run()
            try:
                return checkpoints.take(session, run, job)
            except checkpoints.CheckpointFailed:
                kind = run.token.reason and run.token.reason.kind
                if session.sandbox.worker is None or (job.again and kind == "timeout"):
                    self.enabled = kind == "cancelled"
                if not self.enabled or kind != "timeout":
                    raise
                job.again = True
            finally:
                self._saving = None

    def _keep_only(self, whole: Fields | None, newest: Fields | None = None) -> None:
        self._whole = whole
        for blob in [each for each in self._blobs if each not in (whole, newest)]:
            self._session.log.drop_blob(blob)
            self._blobs.remove(blob)

    def _recover(self) -> Recovery | None:
        session, log = self._session, self._session.log
        try:
            log.commit()
            if (history := History(log.log, log.read_back(log.log))).interrupted is None:
                return bring_back(session, history)
        except CodeRuntimeError as error:
            logs.logger().warning(f"the variables were lost with their worker: {error}", session=session.id)
        session.sandbox.stop()
        session.state_lost = True
        return None
