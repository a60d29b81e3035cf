"""Where in a LangGraph run a tool call is, and the interrupts with which it asks for approval.

LangGraph resumes a node by running it again from its start, and gives its interrupts their answers by
position. A resume that is delivered twice would so answer a question that nobody has seen. Here an answer
names its request instead, and position counts for nothing.
"""

import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from langchain_core.runnables import ensure_config
from langgraph.errors import GraphInterrupt
from langgraph.func import task
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from coderuntime import Approval
from coderuntime.adapters._extras import private, unfit
from coderuntime.adapters._questions import answers_in, question
from coderuntime.adapters._steps import StepResult

_CHANNEL = "langgraph"
_SCRATCHPAD, _CHECKPOINTER, _CHECKPOINTS = "__pregel_scratchpad", "__pregel_checkpointer", "checkpoint_map"
"""Private keys of a node's config."""
_interrupting = threading.Lock()
"""A ToolNode's threads share one list of answers."""
_settled: deque[str] = deque(maxlen=10_000)
"""Requests whose snippets have ended. A node still has their answers when it calls another code tool."""


def _task_id() -> str:
    """An id for a call that has none. LangGraph makes a task's id from its place among the node's tasks."""
    return str(ensure_config()["configurable"]["checkpoint_ns"])


number_call: Any = task(_task_id, name="coderuntime_call")  # type: ignore[call-overload, unused-ignore]


class Visit:
    """One execution of a tool call. `runtime` is the `ToolRuntime`, which only a ToolNode gives."""

    def __init__(self, runtime: Any, call: str | None) -> None:
        self.runtime, self.call, self.config = runtime, call, ensure_config()
        settings = self.config.get("configurable", {})
        self._scratchpad = settings.get(_SCRATCHPAD)
        if self._scratchpad is not None or getattr(runtime, "execution_info", None) is not None:
            for key in {_SCRATCHPAD, _CHECKPOINTER, _CHECKPOINTS} - settings.keys():
                raise unfit("langgraph", key)  # Or a node that starts again would repeat its snippet.
        self._is_stored = self._scratchpad is not None and bool(settings.get(_CHECKPOINTER))
        self.thread = None if settings.get("thread_id") is None else str(settings["thread_id"])
        self.namespace: str = settings.get("checkpoint_ns", "").rpartition("|")[0]
        """Of the graph that it is in. This differs from one call of a subgraph to the next."""

    @property
    def nodes(self) -> str:
        """The names of the nodes that lead to that graph."""
        return "|".join(part.partition(":")[0] for part in self.namespace.split("|"))

    @property
    def invocation(self) -> object:
        """LangGraph gives an invocation no id, but it does make a stream writer for each."""
        writer = getattr(self.runtime, "stream_writer", None)
        return writer if self._scratchpad and "<locals>" in getattr(writer, "__qualname__", "") else None

    @property
    def needs_number(self) -> bool:
        return self._is_stored and not self.call

    def names(self) -> tuple[str | None, str]:
        """The turn and the call, as `Step` has them. Subgraphs that run side by side are in one turn."""
        if not (self._is_stored and self.call):
            return None, ""
        checkpoint = self.config["configurable"][_CHECKPOINTS][""]
        # `update_state` makes a new checkpoint, but leaves the model's message as it was.
        message, node = self._message_id(), self.config["configurable"]["checkpoint_ns"]
        return message if message and not self.namespace else checkpoint, f"{message or node} {self.call}"

    @property
    def answers(self) -> dict[str, Approval]:
        """All that this node has been resumed with. The first for a request counts."""
        user = self._scratchpad and getattr(get_runtime().server_info, "user", None)
        by = user.identity if user else None
        given = [answers_in(value, _CHANNEL, by) for value in self._resumed_with()]
        found = {id: answer for answers in reversed(given) for id, answer in answers.items()}
        return {id: found[id] for id in found.keys() - _settled.copy()} if found else {}

    def ask(self, result: StepResult) -> NoReturn:
        with _interrupting:
            while True:  # What it returns was among `answers` already.
                interrupt(question(result))

    def use_up_answers(self, result: StepResult) -> None:
        """Or a later `interrupt` in this node would take one of ours for its own."""
        ours = [each for each in self._resumed_with() if result.asked & answers_in(each, _CHANNEL).keys()]
        _settled.extend(result.asked)
        with _interrupting, suppress(GraphInterrupt):  # Another thread has used them.
            while ours and interrupt(None) is not ours[-1]:
                pass

    def _message_id(self) -> str | None:
        state = getattr(self.runtime, "state", None)
        messages = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", state)
        for message in reversed(messages) if isinstance(messages, list) else ():
            if any(each["id"] == self.call for each in getattr(message, "tool_calls", ())):
                return message.id  # type: ignore[no-any-return]
        return None

    def _resumed_with(self) -> list[Any]:
        """`interrupt` would tell only by interrupting, and a snippet must not start before we know."""
        if self._scratchpad is None:
            return []
        own = partial(private, "langgraph", self._scratchpad)
        return [*own("resume"), own("get_null_resume")(False)]
