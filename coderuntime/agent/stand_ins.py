"""Models that are none: a script for tests, and a recorded log."""

import os
from collections import deque
from collections.abc import Callable, Iterable

from coderuntime import ConfigError
from coderuntime.agent.model import ModelError, Reply, Request, ToolCall
from coderuntime.agent.restore import fields_of, read_log
from coderuntime.agent.transcript import reply_from
from coderuntime.core.journal.calls import CallJoiner
from coderuntime.core.journal.cipher import GivenSecret, Secret
from coderuntime.core.journal.store import StoredLog
from coderuntime.stores.opening import log_at

Line = str | ToolCall | Reply


class ScriptedModel:
    """Gives its replies in order, each text, a `ToolCall`, a `Reply` or a function of the request.

    `requests` holds what it was asked.
    """

    name = "scripted"

    def __init__(self, replies: Iterable[Line | Callable[[Request], Line]]) -> None:
        self.requests: list[Request] = []
        self._replies = deque(replies)

    def complete(self, request: Request) -> Reply:
        self.requests.append(request)
        try:
            scripted = self._replies.popleft()
        except IndexError:
            raise ModelError("The scripted model has no reply left.") from None
        line = scripted(request) if callable(scripted) else scripted
        reply = (
            Reply(line)
            if isinstance(line, str)
            else Reply(calls=(line,))
            if isinstance(line, ToolCall)
            else line
        )
        request.on_delta("text", reply.text)
        return reply


class RecordedModel:
    """Gives the replies in an agent's log again, to the same task. What they ask for really runs.

    It answers sub-agents and `caps.llm.ask` from the record too. An encrypted log needs its `secret`.
    """

    def __init__(self, log: str | os.PathLike[str] | StoredLog, *, secret: GivenSecret = None) -> None:
        stored = log_at(log, Secret.read(secret))
        self.name = f"recorded:{stored.session}"
        self._tasks: dict[str, list[Reply]] = {}
        self._answers: dict[str, str] = {}
        self._load(stored)
        if not self._tasks:
            raise ConfigError(f"{stored} holds no agent's task. Give the log of `coderuntime agent`.")

    def _load(self, log: StoredLog) -> None:
        replies: list[Reply] = []
        calls = CallJoiner()
        for record in read_log(log):
            if record.event == "agent.start":
                start = fields_of(record)
                replies = self._tasks[start.get("opening", start["task"])] = []
            elif record.event == "model.response" and "error" not in record.fields:
                if {"text", "calls"} & set(record.items("redacted", str)):
                    raise ConfigError(f"{record} is redacted, so it can't be run again.")
                replies.append(reply_from(fields_of(record)))
            elif record.event == "session.child" and (child := log.store.log(record.text("child"))).size():
                self._load(child)
            elif (call := calls.take(record)) and call.name == "llm.ask" and record.text("status") == "ok":
                self._answers[fields_of(call.intent)["args"]["prompt"]] = fields_of(record)["result"]

    def complete(self, request: Request) -> Reply:
        asked = request.messages[0].content
        if not request.system and asked in self._answers:
            return Reply(self._answers[asked])
        if asked not in self._tasks:
            raise ModelError(
                f"The log records another task. Give this one: {next(iter(self._tasks))[:200]!r}"
            )
        step = sum(message.role == "assistant" for message in request.messages)
        if step >= len(self._tasks[asked]):
            raise ModelError(f"The log has no reply for step {step + 1}. Go on with a real model.")
        request.on_delta("text", self._tasks[asked][step].text)
        return self._tasks[asked][step]
