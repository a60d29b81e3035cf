"""A model's call of the code tool in pydantic-ai's messages, and the approvals that it is deferred for.

pydantic-ai approves a tool call by its id, and one snippet may ask several times under the same id. So the
requests that were shown are noted in the metadata of the model's message, which the application stores and
brings back. A bare yes answers those only if they are the first: it could be an old one sent again.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart

from coderuntime import Approval, ConfigError
from coderuntime.adapters._extras import private
from coderuntime.adapters._questions import KIND, answers_in, question
from coderuntime.adapters._steps import Step, StepResult

_CHANNEL = "pydantic-ai"
_QUEUED = (
    "This snippet has not started, because another of the same reply waits for approval. "
    "Approve it to run it afterwards."
)
_AMBIGUOUS = (
    "This tool call was deferred before, so a bare approval could be for its earlier question. Nothing was "
    "approved. Send the question back too: requests.build_results(..., metadata=requests.metadata)."
)


class ModelCall:
    """`turn` names the model's message, and `code` is the snippet as it was when it was deferred."""

    def __init__(self, messages: Sequence[ModelMessage], id: str, metadata: object = None) -> None:
        self.id, self._given = id, metadata if isinstance(metadata, Mapping) else {}
        responses = (each for each in reversed(messages) if isinstance(each, ModelResponse))
        self._response = next(responses, None)
        if self._response and all(call.tool_call_id != id for call in self._response.tool_calls):
            self._response = None  # Another tool is calling it.
        self._note = self._notes().get(id, {})
        self.code: str = self._note.get("code", "")
        self.turn: str | None = self._note.get("turn") or self._given.get("turn")
        if self._response and not self.turn:
            self.turn = f"{self._response.run_id} {self._response.timestamp.isoformat()}"

    def answers(self, ctx: RunContext[Any]) -> dict[str, Approval]:
        """Requests that the application names in the results' metadata come before those in the note."""
        if not ctx.tool_call_approved:
            return {}
        by, given = private("pydantic-ai", ctx, "_answered_by"), self._given
        if "approvals" in given:
            return answers_in(given, _CHANNEL, by)
        echoed = given.get("type") == KIND
        if not echoed and self._note.get("later"):
            raise ConfigError(_AMBIGUOUS)
        shown: list[str] = (
            [each["id"] for each in given["requests"]] if echoed else self._note.get("requests", ())
        )
        return dict.fromkeys(shown, Approval(True, by, "", _CHANNEL))

    def refusals(self, part: ToolReturnPart) -> dict[str, Approval]:
        refusal = Approval(False, part.answered_by, str(part.content), _CHANNEL)
        return dict.fromkeys(self._note.get("requests", ()), refusal)

    def ask(self, step: Step, result: StepResult) -> dict[str, Any]:
        """Note what is asked, and give it as the deferred call's metadata."""
        asked = question(result)
        if result.queued:
            asked.update(requests=[], how=_QUEUED)
        shown = [each["id"] for each in asked["requests"]]
        later = bool(shown and result.asked.difference(shown))
        note = {"turn": step.turn, "code": step.code, "requests": shown, "later": later}
        assert self._response is not None
        # New dicts: a resumed run has a shallow copy of the application's message.
        self._response.metadata = {**(self._response.metadata or {}), KIND: {**self._notes(), self.id: note}}
        return {**asked, "turn": step.turn}

    def _notes(self) -> dict[str, Any]:
        return ((self._response and self._response.metadata) or {}).get(KIND, {})  # type: ignore[no-any-return]


def denied(messages: Sequence[ModelMessage]) -> Iterator[tuple[ModelCall, ToolReturnPart]]:
    """The paused calls of the model's last message that were denied, and have not yet been ended."""
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return
        for part in message.parts:
            if isinstance(part, ToolReturnPart) and part.outcome == "denied" and part.metadata is None:
                call = ModelCall(messages, part.tool_call_id)
                if call.refusals(part):
                    yield call, part
