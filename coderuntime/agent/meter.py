"""Counting tokens against a budget that sub-agents share."""

import dataclasses
import json
import threading
from collections.abc import Iterable

from coderuntime.agent.model import Message, Reply, Request, Usage

CHARS_PER_TOKEN = 3  # Code and JSON run denser than prose, and a guess should err on the high side.
_PICTURE_CHARS = 1500 * CHARS_PER_TOKEN  # Providers charge by its pixels, which the host does not read.


class Meter:
    """What a task has used. Whatever it spends, its parent has spent too."""

    def __init__(self, budget: int | None, parent: "Meter | None" = None) -> None:
        self.usage = Usage()
        self._budget = budget
        self._parent = parent
        self._lock = threading.Lock()

    def add(self, usage: Usage) -> None:
        with self._lock:
            self.usage += usage
        if self._parent:
            self._parent.add(usage)

    def exhausted(self) -> str | None:
        """Why no further request may be made, if that is so."""
        if self._budget is not None and self.usage.total_tokens >= self._budget:
            return f"The budget of {self._budget} tokens is spent."
        return self._parent.exhausted() if self._parent else None


def message_chars(messages: Iterable[Message]) -> int:
    return sum(
        len(message.content)
        + len(message.reasoning)
        + sum(len(call.arguments) for call in message.calls)
        + _PICTURE_CHARS * len(message.outputs)
        for message in messages
    )


def request_chars(request: Request) -> int:
    return len(request.system) + len(json.dumps(list(request.tools))) + message_chars(request.messages)


def measured(request: Request, reply: Reply) -> Usage:
    """The usage of one request, estimated where the model reports none, so that a budget still binds."""
    if reply.usage.total_tokens:
        return dataclasses.replace(reply.usage, requests=1)
    said = message_chars([Message("assistant", reply.text, reply.calls, reasoning=reply.reasoning)])
    sent = request_chars(request)
    return Usage(sent // CHARS_PER_TOKEN, said // CHARS_PER_TOKEN, requests=1, estimated=True)
