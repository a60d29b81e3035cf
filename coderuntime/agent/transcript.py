"""The state of a task, as a function of its records.

The loop changes it only by applying a record that it has just logged. Applying a log's records again
therefore gives the same state, which is all that resume needs.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from coderuntime import pictures
from coderuntime.agent import compaction, prompts
from coderuntime.agent.arguments import replayable
from coderuntime.agent.meter import CHARS_PER_TOKEN, Meter, request_chars
from coderuntime.agent.model import Message, Reply, Request, ToolCall, Usage
from coderuntime.agent.modes import Act, Mode
from coderuntime.agent.outcome import CheckResult

Fields = Mapping[str, Any]
_LONGEST_CYCLE = 3


class Transcript:
    """Made from the fields of `agent.start`."""

    def __init__(self, start: Fields, meter: Meter) -> None:
        self.mode = Mode(start["mode"], start["fenced"], start["force_tool"], start["tools"])
        self.system: str = start["system"]
        self.check_names: list[str] = list(start["checks"])
        self.meter = meter
        self.messages = [Message("user", start.get("opening", start["task"]))]
        self.step = 0
        self.sent = 0
        """How many messages the model has been sent. Only compaction changes those."""
        self.edited = 0
        self.pending: list[Act] = []
        self.begun = False
        """The first pending action already has a run in the log, so it must not be started again."""
        self.answer: str | None = None
        self.checks: dict[str, CheckResult] = {}
        self.stopped: str | None = None
        """The stop reason, if the last record is `agent.end`."""
        self.calls_tools = False
        self.chars_per_token: float = CHARS_PER_TOKEN
        self._turns: list[int] = []

    @property
    def finished(self) -> bool:
        return self.stopped == "finished"

    def request(self) -> Request:
        mode = self.mode
        return Request(self.system, tuple(self.messages), mode.sent_tools, mode.force_tool, self.edited)

    def repeats(self, times: int) -> bool:
        """Whether the last steps, results included, are one short cycle gone through `times` times."""
        turns = self._turns
        return any(
            len(turns) >= size * times and turns[-size * times :] == turns[-size:] * times
            for size in range(1, _LONGEST_CYCLE + 1)
        )

    def apply(self, event: str, fields: Fields) -> None:
        self.stopped = fields["stop_reason"] if event == "agent.end" else None
        match event:
            case "model.request":
                self._requested(fields.get("compacted", ()))
            case "model.response" if "error" not in fields:
                self._replied(fields)
            case "agent.observation":
                self._observed(fields)
            case "agent.notice":
                self.answer = None
                self._say(Message("user", fields["text"]))
            case "agent.check":
                self.checks[fields["name"]] = CheckResult(fields["name"], fields["outcome"], fields["detail"])
            case "agent.end":
                self._turns.clear()

    def _requested(self, compacted: list[int]) -> None:
        for index in compacted:
            self.messages[index] = compaction.shorten(self.messages[index])
            self.edited = len(self.messages)
        for index in compaction.old_pictures(self.messages):
            self.messages[index] = compaction.drop_pictures(self.messages[index], prompts.IMAGES_DROPPED)
            self.edited = len(self.messages)
        self.sent = len(self.messages)

    def _replied(self, fields: Fields) -> None:
        reply = reply_from(fields)
        self.step = fields["step"]
        self.meter.add(reply.usage)
        if reply.usage.input_tokens and not reply.usage.estimated:
            self.chars_per_token = request_chars(self.request()) / reply.usage.input_tokens
        if problem := fields.get("problem"):
            # Calls that were cut off stay out of the history: a server would reject or complete them.
            self.messages += [Message("assistant", reply.text.strip() or "…"), Message("user", problem)]
        else:
            calls = tuple(dataclasses.replace(c, arguments=replayable(c.arguments)) for c in reply.calls)
            said = Message("assistant", reply.text, calls, reasoning=reply.reasoning, native=reply.native)
            self.messages.append(said)
            self.pending = self.mode.acts(reply, self.calls_tools)
            if not self.pending and reply.stop != "pause":
                self.answer = reply.text.strip()
        self.calls_tools |= bool(reply.calls)
        asked = [dataclasses.replace(act, call_id="") for act in self.pending]
        self._turns.append(hash(repr(asked or reply.text)))

    def _observed(self, fields: Fields) -> None:
        act = self.pending.pop(0)
        said = self.mode.observed(act, fields["text"], fields["error"], last=not self.pending)
        outputs = tuple(pictures.from_log(fields.get("outputs")))
        self._say(dataclasses.replace(said, outputs=outputs))
        self.begun = False
        self.answer = fields.get("answer", self.answer)
        self._turns.append(hash((self._turns.pop() if self._turns else 0, fields["text"], outputs)))
        # A pass from before this action proves nothing now.
        self.checks = {name: check for name, check in self.checks.items() if check.outcome == "failed"}

    def _say(self, message: Message) -> None:
        """Add to the last message while it is unsent, since many chat templates need turns to alternate."""
        last = self.messages[-1]
        if message.role == "user" and last.role != "assistant" and len(self.messages) > self.sent:
            content, outputs = f"{last.content}\n{message.content}", last.outputs + message.outputs
            self.messages[-1] = dataclasses.replace(last, content=content, outputs=outputs)
        else:
            self.messages.append(message)


def reply_fields(reply: Reply) -> dict[str, Any]:
    """A reply as the fields of `model.response`."""
    fields = dataclasses.asdict(reply) | {"calls": [dataclasses.asdict(call) for call in reply.calls]}
    return {name: value for name, value in fields.items() if value or name not in ("reasoning", "native")}


def reply_from(fields: Fields) -> Reply:
    return Reply(
        fields["text"],
        tuple(ToolCall(**call) for call in fields["calls"]),
        fields["stop"],
        Usage(**fields["usage"]),
        fields.get("reasoning", ""),
        fields.get("native", ""),
    )


def message_fields(message: Message) -> dict[str, Any]:
    fields = dataclasses.asdict(message) | {"outputs": len(message.outputs)}  # The observation has them.
    return {name: value for name, value in fields.items() if value or name == "content"}
