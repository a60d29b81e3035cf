"""Serve a run's calls from its record. A recorded call never reaches a handler again if it had effects."""

import sys
from collections.abc import Callable, Iterator

from coderuntime.core.errors import AuditError, ReplayError, Unreplayable
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.records import request_digest
from coderuntime.core.gate.run import Invocation
from coderuntime.core.journal.calls import LoggedCall
from coderuntime.core.journal.history import LoggedRun
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.wire import frames

Recall = Callable[[Invocation], None]


class Playback:
    """Stands where the gate would. With `live`, calls past the end of the record go on to the real gate."""

    def __init__(self, logged: LoggedRun, live: Gate | None, recall: Recall | None) -> None:
        self._logged, self._live, self._recall = logged, live, recall
        self._matched = 0
        self._fault: ReplayError | None = None
        self.overran = False
        """Whether the snippet went on past the record, where there is no live gate."""

    def steps(self, call: Invocation) -> Iterator[bool]:
        call.past = past = self._logged.calls.get(call.id)
        try:
            if past is not None:
                self._match(call, past)
                if past.end is not None:
                    return self._serve(call, past, past.end)
        except (ReplayError, AuditError) as error:
            self._fault = Unreplayable(str(error))
            return call.run.fail("crashed", str(error))
        # What is left open is a read, which is safe to repeat, or a call that has yet to start.
        if self._live is not None:
            yield from self._live.steps(call)
        elif past is None or self._logged.end is None:
            self.overran = past is None
            if past is None or self._matched == len(self._logged.calls):
                call.run.fail("cancelled", "the record ends here.")

    def flush(self, durable: bool = False) -> None:
        if self._live is not None:
            self._live.flush(durable)

    def abandon(self) -> None:
        if self._live is not None:
            self._live.abandon()

    def check_complete(self, stopped: bool = False) -> None:
        """Raise unless the snippet made every recorded call, or was `stopped` before it could."""
        if self._fault is not None:
            raise self._fault
        if self._matched < len(self._logged.calls) and not stopped:
            missed = sorted(self._logged.calls.items())[self._matched][1]
            raise diverged(missed.first, f"the snippet ended without calling {missed.name}")

    def _match(self, call: Invocation, past: LoggedCall) -> None:
        if call.name != past.name:
            raise diverged(past.first, f"line {call.line} called {call.name}, not {past.name}")
        # A JSON tool call's arguments come from the log, so they are the same.
        digest = past.first.text("request") if self._logged.has_code else ""
        if digest and digest != request_digest(call.request):
            raise diverged(past.first, f"line {call.line} called {call.name} with other arguments")
        self._matched += 1

    def _serve(self, call: Invocation, past: LoggedCall, end: Record) -> None:
        if self._recall is not None:
            self._recall(call)
        error = needed(end, "error")
        call.reply = frames.REFUSED + error if error else needed(end, "result")
        with end.blamed():
            call.run.calls.append(past.as_result())


def check_held(record: Record, *names: str) -> None:
    """Raise unless the log has these fields in full."""
    for name in filter(record.is_withheld, names):
        held = "is redacted" if not record.is_digest(name) else "is a digest, as its log stores digests only"
        raise Unreplayable(f"The session can't be replayed: the {name} in {record} {held}.")


def needed(record: Record, name: str) -> bytes:
    """A field's encoding, where a replay can't do without it. Empty if there is no such field."""
    check_held(record, name)
    return record.encoded(name) if name in record.fields else b""


def diverged(record: Record, what: str) -> ReplayError:
    then = str(next(read(record.log)).value("versions", {}).get("python"))
    cause = "Code that depends on object addresses can't be replayed"
    if not then.startswith(f"{sys.version_info.major}.{sys.version_info.minor}."):
        cause += f", and the session began under Python {then}, which may act otherwise. Try that version"
    return Unreplayable(f"The replay diverged at {record}: {what}. {cause}.")
