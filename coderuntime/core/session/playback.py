"""Serve a run's calls from its record. A recorded call never reaches a handler again if it had effects."""

import errno
import sys
from collections.abc import Callable, Iterator
from functools import partial

from coderuntime.core.errors import AuditError, ReplayError, StoreUnavailable, Unreplayable
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.records import request_digest
from coderuntime.core.gate.run import Invocation
from coderuntime.core.isolation.sandbox import Sandbox
from coderuntime.core.journal.calls import LoggedCall
from coderuntime.core.journal.history import LoggedRun
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.session.reordering import Reordering, is_native, is_optional
from coderuntime.core.wire import frames
from coderuntime.core.wire.values import dump_json

_NOT_RECORDED = frames.REFUSED + dump_json(frames.Failure("OSError", "not in the log", errno=errno.ECANCELED))


class Playback:
    """Stands where the gate would. With `live`, calls past the end of the record go on to the real gate."""

    def __init__(self, logged: LoggedRun, sandbox: Sandbox, gate: Gate | None, *, live: bool) -> None:
        self._logged, self._sandbox, self._gate, self._live = logged, sandbox, gate, gate if live else None
        self._unmatched = {id: past for id, past in logged.calls.items() if not is_optional(past)}
        self.order = Reordering(logged.calls) if any(map(is_native, logged.calls.values())) else None
        self._fault: Callable[[frames.Done | None], Exception] | None = None
        """Makes the error, once the worker has said what it suspects."""
        self.overran = False
        """Whether the snippet went on past the record, where there is no live gate."""

    def steps(self, call: Invocation) -> Iterator[bool]:
        if self.order is not None:
            id = self.order.id_for(call)
            reads = call.files is not None and call.files.reads
            if reads and (id is None or (id not in self._logged.calls and self._logged.is_whole)):
                call.reply = _NOT_RECORDED  # If that was more than reading ahead, the run will differ.
                return
            if id is None:
                return self._diverge(
                    call, self._logged.start, f"native code made a further call of {call.name}"
                )
            call.moved, call.id = id - call.id, id
        call.past = past = self._logged.calls.get(call.id)
        try:
            if past is not None:
                if what := self._mismatch(call, past):
                    return self._diverge(call, past.first, what)
                self._unmatched.pop(call.id, None)
                if past.end is not None:
                    return self._serve(call, past, past.end)
        except (ReplayError, AuditError) as error:
            fault = error if isinstance(error, StoreUnavailable) else Unreplayable(str(error))
            self._fault = lambda _: fault
            return call.run.fail("crashed", str(error))
        # What is left open is a read, which is safe to repeat, or a call that has yet to start.
        if self._live is not None:
            yield from self._live.steps(call)
        elif past is None or self._logged.end is None:
            self.overran = past is None
            if past is None or not self._unmatched:
                call.run.fail("cancelled", "the record ends here.")

    def flush(self, durable: bool = False) -> None:
        if self._live is not None:
            self._live.flush(durable)

    def abandon(self) -> None:
        if self._live is not None:
            self._live.abandon()

    def check_complete(self, done: frames.Done | None, stopped: bool = False) -> None:
        """Raise unless the snippet made every recorded call, or was `stopped` before it could."""
        if self._fault is not None:
            raise self._fault(done)
        if self._unmatched and not stopped:
            missed = self._unmatched[min(self._unmatched)]
            raise diverged(missed.first, f"the snippet ended without calling {missed.name}", done)

    def _diverge(self, call: Invocation, record: Record, what: str) -> None:
        self._fault = partial(diverged, record, what)
        call.run.fail("crashed", f"The replay diverged at {record}: {what}.")

    def _mismatch(self, call: Invocation, past: LoggedCall) -> str | None:
        if call.name != past.name:
            return f"line {call.line} called {call.name}, not {past.name}"
        # A JSON tool call's arguments come from the log, so they are the same.
        digest = past.first.text("request") if self._logged.has_code else ""
        if digest and digest != request_digest(call):
            return f"line {call.line} called {call.name} with other arguments"
        return None

    def _serve(self, call: Invocation, past: LoggedCall, end: Record) -> None:
        if self._gate is not None:
            self._gate.recall(call)
        error = needed(end, "error")
        if "file" in end.fields and not error:
            self._lend_again(call, past, end)
        call.reply = frames.REFUSED + error if error else needed(end, "result")
        with end.blamed():
            call.run.calls.append(past.as_result())

    def _lend_again(self, call: Invocation, past: LoggedCall, end: Record) -> None:
        (name, size, digest), descriptors = lent_file(past, end), self._sandbox.descriptors
        places = [*(self._gate.place_of(call.name, name) if self._gate else ()), *end.items("file", str)]
        if not self._sandbox.native:
            raise Unreplayable(f"{name} was read by descriptor in {end}, which this machine can't do.")
        if not (found := descriptors.find(places, size, digest, lambda: call.token.reason)):
            raise Unreplayable(
                f"The session can't be replayed: {name} has changed or gone since it was read in {end}. "
                "The log has no copy of so large a file, even if the session itself changed it. Put back the "
                f"{size:,} bytes with the SHA-256 {digest}, or resume without the variables."
            )
        descriptors.lent[digest] = found


def lent_file(call: LoggedCall, end: Record) -> tuple[str, int, str]:
    """Its name, size and digest."""
    check_held(end, "result")
    with end.blamed():
        result = end.value("result")
        return "".join(call.first.items("resources", str)[:1]), result["size"], result["sha256"]


def check_held(record: Record, *names: str) -> None:
    """Raise unless the log has these fields in full."""
    for name in filter(record.is_withheld, names):
        held = "is redacted" if not record.is_digest(name) else "is a digest, as its log stores digests only"
        raise Unreplayable(f"The session can't be replayed: the {name} in {record} {held}.")


def needed(record: Record, name: str) -> bytes:
    """A field's encoding, where a replay can't do without it. Empty if there is no such field."""
    check_held(record, name)
    return record.encoded(name) if name in record.fields else b""


def diverged(record: Record, what: str, done: frames.Done | None = None) -> ReplayError:
    then = str(next(read(record.log)).value("versions", {}).get("python"))
    cause = f"Code that depends on {(done and done.doubt) or 'object addresses'} can't be replayed"
    if not then.startswith(f"{sys.version_info.major}.{sys.version_info.minor}."):
        cause += f", and the session began under Python {then}, which may act otherwise. Try that version"
    return Unreplayable(f"The replay diverged at {record}: {what}. {cause}.")
