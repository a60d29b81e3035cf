"""A snippet that a framework sends, and what a conversation's log knows of those that it sent before.

Frameworks deliver a tool call again: to resume it, after a crash, or because a neighbour was interrupted.
So each run is marked in the log with the call that it serves, and the second delivery finds the first.
"""

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, Self

from coderuntime import Approval, ApprovalRequest, Result, Session
from coderuntime.adapters._tools import Tool
from coderuntime.api.observation import past_result
from coderuntime.api.stored import stored_log
from coderuntime.core.journal.history import History
from coderuntime.core.journal.reader import Record, read
from coderuntime.core.journal.writer import digest_of
from coderuntime.core.wire.values import encode

_MARK = "agent.snippet"
_NOT_KEPT = "This snippet has run already, so it was not run again. The log does not keep what it gave."


@dataclass(frozen=True)
class Step:
    """One snippet. `prelude` runs first, with `variables`, in a worker that has not yet run it.

    `key` names the conversation. With None, the snippet has a session to itself.
    """

    key: Hashable
    code: str
    tools: Sequence[Tool] = ()
    prelude: str = ""
    variables: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    context: Any = None

    # The rest is for conversations that outlast the process.
    agent: str | None = None
    """The agent's name. One without a name is known by its `traits`, such as its tools' names."""
    traits: Sequence[str] = ()
    owner: object = None
    """The conversation ends when this is collected."""
    turn: str | None = None
    """Names the model's reply, the same at each delivery. With None, the step is new and can't pause."""
    call: str = ""
    """Names the tool call within the turn."""
    answers: Mapping[str, Approval] = field(default_factory=dict)
    """By the id of the request that each is for."""
    may_ask: bool = True
    """False where nobody can be asked any more. A snippet that would go on waiting is then cancelled."""
    notice: str = ""
    """What the model must be told with this step's result."""

    @property
    def approves(self) -> bool:
        return any(answer.approved for answer in self.answers.values())


@dataclass(slots=True)
class StepResult(Result):
    queued: bool = False
    """It has not started: what is `pending` belongs to another snippet of the same turn."""
    asked: frozenset[str] = frozenset()
    """The ids of every request that this step has had to wait for."""

    @classmethod
    def of(cls, result: Result, **more: Any) -> Self:
        return cls(**{each.name: getattr(result, each.name) for each in fields(result)} | more)


class StepLog:
    """Which step each run of a session served. It stays true for as long as that `Session` is open."""

    def __init__(self, session: Session) -> None:
        self._runs: dict[str, int] = {}
        self._turns: set[tuple[int, str]] = set()
        self._requests: dict[str, int] = {}
        self._notices: dict[int, str] = {}
        mark, run = None, 0
        for record in read(stored_log(session)) if session.runs else ():
            if record.event == _MARK and "takes_over" in record.fields:
                self._add(run, _logged(record, "turn"), _logged(record, "snippet"))
            elif record.event == _MARK:
                mark = record
            elif record.event == "session.resume":
                mark = None
            elif record.event == "run.start":
                run += 1
                if mark is not None:
                    self._add(run, _logged(mark, "turn"), _logged(mark, "snippet"))
                    if "notice" in mark.fields and not mark.is_digest("notice"):
                        self._notices[run] = str(mark.value("notice"))
                mark = None
            elif record.event == "approval.request":
                self._requests[record.text("id")] = run

    def run(self, step: Step) -> int | None:
        """The number of the run that served it, if one has begun."""
        return None if step.turn is None else self._runs.get(_digest(_snippet(step)))

    def is_in_turn(self, run: int, step: Step) -> bool:
        return step.turn is not None and (run, _digest(step.turn)) in self._turns

    def asked(self, step: Step) -> frozenset[str]:
        last = self.run(step) or 0
        return frozenset(
            id for id, run in self._requests.items() if run <= last and self.is_in_turn(run, step)
        )

    def is_stray(self, step: Step) -> bool:
        """Whether it brings answers, but this session has not met it, nor asked those in its turn."""
        known = any(self.is_in_turn(self._requests.get(id, 0), step) for id in step.answers)
        return bool(step.answers) and not (known or self.run(step))

    def mark(self, session: Session, step: Step | None) -> None:
        """Say whose the next run is. Every run has a mark, or it might get that of one that never began."""
        notice = {"notice": step.notice} if step and step.notice else {}
        session.record(_MARK, turn=step and step.turn, snippet=step and _snippet(step), **notice)

    def delivered(self, step: Step, result: Result, *, queued: bool = False) -> StepResult:
        """The result of a run that an earlier delivery of the step began."""
        told = self._notices.get(self.run(step) or 0, "") + result.observation
        return StepResult.of(result, observation=told, queued=queued, asked=self.asked(step))

    def began(self, run: int, step: Step) -> None:
        self._add(run, _digest(step.turn), _digest(_snippet(step)))

    def take_over(self, session: Session, step: Step) -> None:
        """Make the open run this step's own if it has the same code, which would repeat its effects."""
        if step.turn is not None and _history(session).runs[-1].start.value("code") == step.code:
            session.record(_MARK, turn=step.turn, snippet=_snippet(step), takes_over=True)
            self.began(session.runs, step)

    def _add(self, run: int, turn: str, snippet: str) -> None:
        self._runs[snippet] = run
        self._turns.add((run, turn))


def waiting(session: Session) -> list[ApprovalRequest]:
    """The requests of its open run that can still be answered."""
    log = stored_log(session)
    return [each for each in History(log, read(log)).pending() if each.expires_at > datetime.now(UTC)]


def logged_result(session: Session, run: int) -> Result:
    logged = _history(session).runs[run - 1]
    if logged.start.is_digest("code"):
        return Result("ok", observation=_NOT_KEPT, session_id=session.id)
    return past_result(logged, session.limits.observation_chars)


def _history(session: Session) -> History:
    """As the model wrote and saw it, where an encrypted log keeps that."""
    log = stored_log(session)
    return History(log, map(Record.unredacted, read(log)))


def _snippet(step: Step) -> str:
    return sha256(json.dumps([step.turn, step.call, step.code]).encode()).hexdigest()


def _digest(value: object) -> str:
    """Marks are compared as digests, which is all that some logs keep."""
    return digest_of(encode(value))["value"]


def _logged(mark: Record, name: str) -> str:
    return str(mark.fields[name]["value"]) if mark.is_digest(name) else _digest(mark.value(name))
