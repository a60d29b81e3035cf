"""Reading a task back from its session's log."""

from collections.abc import Iterator
from typing import Any

from coderuntime import ReplayError, SessionError
from coderuntime.agent import prompts
from coderuntime.agent.meter import Meter
from coderuntime.agent.model import Usage
from coderuntime.agent.modes import Act
from coderuntime.agent.transcript import Transcript
from coderuntime.core.journal.calls import CallJoiner
from coderuntime.core.journal.chain import Chain
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.scrubber import REDACTED
from coderuntime.core.journal.store import StoredLog
from coderuntime.stores.opening import Where, log_at

DELEGATIONS = ("llm.ask", "agent.run")
_ENVELOPE = {"v", "seq", "ts", "session", "prev", "event", "mac", "redacted"}


def read_log(log: Where | StoredLog) -> Iterator[Record]:
    return map(Record.unredacted, read(log_at(log), chain=Chain()))


def is_agent_log(log: Where | StoredLog) -> bool:
    """Whether an agent started a task in this session, so that `Agent.resume` is the way to go on."""
    return any(record.event == "agent.start" for record in read_log(log))


def fields_of(record: Record) -> dict[str, Any]:
    """A record's own fields as Python values."""
    if any(map(record.is_digest, record.fields)):
        raise ReplayError(f"{record} holds only digests. Log full values to resume.")
    return {name: record.value(name) for name in record.fields if name not in _ENVELOPE}


def restore(log: Where | StoredLog, budget: int | None) -> Transcript:
    """The state of the last task in a log. Resuming the session has already checked the log's key."""
    transcript = None
    calls = CallJoiner()
    redacted = False
    for record in read_log(log):
        event = record.event
        try:
            if event == "agent.start":
                transcript, redacted = Transcript(fields_of(record), Meter(budget)), False
            if transcript is None:
                continue
            if event.startswith(("model.", "agent.")):
                transcript.apply(event, fields_of(record))
                redacted |= bool(record.fields.get("redacted"))
            elif event == "run.start" and transcript.pending:
                if transcript.begun:
                    raise ReplayError(
                        f"{record}: other code ran in the session while the agent's "
                        "was unanswered, so its outcome is lost. Start a new task."
                    )
                transcript.begun = not transcript.stopped  # After a stop, a run is the application's own.
            elif (call := calls.take(record)) and record is call.end and call.name in DELEGATIONS:
                details = record.value("details", {})
                transcript.meter.add(Usage(**details.get("usage", {})))
        except (KeyError, TypeError, IndexError) as error:
            raise ReplayError(f"{record} is malformed: {error!r}.") from None
    if transcript is None:
        raise SessionError(f"No agent ran in {log}. Go on with `coderuntime resume`, or Session.proceed().")
    if redacted:
        _distrust_redacted(transcript)
    return transcript


def _distrust_redacted(transcript: Transcript) -> None:
    """The history is no longer what the model wrote: signatures over it are void, and it must not run."""
    transcript.edited = len(transcript.messages)
    for index in range(transcript.begun, len(transcript.pending)):
        act = transcript.pending[index]
        if REDACTED in repr(act):
            transcript.pending[index] = Act(act.call_id, problem=prompts.REDACTED)
