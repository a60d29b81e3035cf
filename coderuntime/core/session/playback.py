"""Serve a run's calls from its record. A recorded call never reaches a handler again if it had effects."""

from collections.abc import Callable
from datetime import datetime

from coderuntime.core.errors import AuditError, ReplayError
from coderuntime.core.gate.gate import Gate
from coderuntime.core.gate.records import request_digest
from coderuntime.core.gate.state import Invocation, Scope
from coderuntime.core.results import RunError
from coderuntime.core.session.history import History, PastCall, PastRun
from coderuntime.core.wire import frames

Recall = Callable[[Invocation], None]


class Playback:
    """Stands where the gate would. With `live`, calls past the end of the record go on to the real gate."""

    def __init__(self, history: History, run: PastRun, live: Gate | None, recall: Recall | None) -> None:
        self._recall = recall
        self._history, self._run, self._live = history, run, live
        self.matched = 0
        self.compares_arguments = True
        self.fault: ReplayError | None = None
        self.overran = False
        """Whether the snippet went on past the record, where there is no live gate."""

    def admit(self, call: Invocation) -> bool:
        past = self._run.calls.get(call.id)
        try:
            if past is not None:
                self._match(call, past)
                if past.end is not None:
                    if self._recall is not None:
                        self._recall(call)
                    call.reply = self._reply(past.end)
                    call.scope.calls.append(self._history.call_record(past))
                    return False
                self._carry_over(call, past)
        except (ReplayError, AuditError) as error:
            self.fault = ReplayError(str(error))
            call.scope.fail("crashed", str(error))
            return False
        if self._live is not None:
            return self._live.admit(call)
        if past is None or self._run.end is None:
            self.overran = past is None
            if past is None or self.matched == len(self._run.calls):
                call.scope.fail("cancelled", "the record ends here.")
        return False

    def commit(self, scope: Scope, *, durable: bool = False) -> None:
        if self._live is not None:
            self._live.commit(scope, durable=durable)

    def execute(self, call: Invocation) -> None:
        assert self._live is not None
        self._live.execute(call)

    def log_outcome(self, call: Invocation) -> None:
        assert self._live is not None
        self._live.log_outcome(call)

    def abandon(self, scope: Scope) -> None:
        if self._live is not None:
            self._live.abandon(scope)

    def check_complete(self, stopped: RunError | None = None) -> None:
        """Raise unless the snippet made every recorded call, or was `stopped` before it could."""
        if self.fault is not None:
            raise self.fault
        if self.matched < len(self._run.calls) and stopped is None:
            missed = sorted(self._run.calls.items())[self.matched][1].first
            raise diverged(self._history, missed, f"the snippet ended without calling {missed['name']}")

    def _match(self, call: Invocation, past: PastCall) -> None:
        first = past.first
        if call.name != first["name"]:
            raise diverged(self._history, first, f"line {call.line} called {call.name}, not {first['name']}")
        digest = first.get("request") if self.compares_arguments else None
        if digest is not None and digest != request_digest(call.request):
            raise diverged(self._history, first, f"line {call.line} called {call.name} with other arguments")
        self.matched += 1

    def _reply(self, end: dict[str, object]) -> bytes:
        if error := self._history.needed(end, "error"):
            return frames.REFUSED + error
        return self._history.needed(end, "result")

    def _carry_over(self, call: Invocation, past: PastCall) -> None:
        """What is left open is a read, which is safe to repeat, or a call that has yet to start."""
        call.logged = past.start is not None
        if (asked := past.asked) is not None and self._live is not None:
            call.asked = {
                "id": asked["id"],
                "args": self._history.needed(asked, "args"),
                "resources": self._history.value(asked, "resources"),
                "expires_at": datetime.fromisoformat(asked["expires_at"]),
                "preview": self._history.value(asked, "preview", ""),
                "answer": past.answer,
            }


def diverged(history: History, record: dict[str, object], what: str) -> ReplayError:
    return ReplayError(
        f"The replay diverged at {history.place(record)}: {what}. "
        "Code that depends on object addresses can't be replayed."
    )
