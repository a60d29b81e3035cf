"""A snippet's requests for approval as interruptions of the OpenAI Agents SDK.

The SDK asks about a function tool once, before it starts. Only an agent that is used as a tool can interrupt
a run part-way, and again and again. So the snippet runs inside such an agent, whose "model" is no model: it
makes one tool call for each request, and passes the answers on. The SDK keeps that agent's items in its
`RunState`, and each item has its request's id.
"""

import asyncio
import json
import sys
import uuid
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from typing import Any

from agents import Agent, FunctionTool, Model, ModelResponse, RunConfig, Usage
from agents.tool_context import ToolContext
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseOutputText

from coderuntime import Approval, Result
from coderuntime.adapters._extras import unfit
from coderuntime.adapters._lasting import LastingBridge
from coderuntime.adapters._steps import Step, StepResult
from coderuntime.serialize import request_to_json

_CHANNEL = "openai-agents"
_OTHER_ACTION = "action"
_QUEUED = "It has not started, because another snippet of the same reply waits for approval."


def _new_id() -> str:
    return uuid.uuid4().hex


@dataclass
class SdkRun:
    """One `Runner.run`. A snippet that pauses ends it, so two that meet in it are of one turn."""

    turn: str = field(default_factory=_new_id)
    conversation: str = field(default_factory=_new_id)
    """For want of one that the application names. A run that resumes another takes over its name."""
    under_way: list[asyncio.Event] = field(default_factory=list)
    """Its calls of the code tool, in the model's order. Each is set when it returns."""


@dataclass
class _Invocation:
    bridge: LastingBridge
    run: SdkRun
    step: Callable[[SdkRun], Step]
    earlier: list[asyncio.Event]
    result: Result | None = None


_invocation: ContextVar[_Invocation] = ContextVar("coderuntime_invocation")


class Relay:
    """`name` is the code tool's. An interruption has the name of its action, if that is among `actions`."""

    def __init__(self, name: str, actions: Iterable[str]) -> None:
        names = {*actions, name, _OTHER_ACTION}
        tools: list[Any] = [
            FunctionTool(each, "", {}, _approved, False, needs_approval=True) for each in names
        ]
        agent = Agent(name=f"coderuntime {name}", model=_Asker(name, names), tools=tools)
        # With a config of its own, the outer run's `model` does not replace ours.
        config = RunConfig(tracing_disabled=True)
        self._tool = agent.as_tool(
            name, "", run_config=config, max_turns=sys.maxsize, failure_error_function=None
        )

    @property
    def tool_fields(self) -> dict[str, Any]:
        """Those by which the SDK finds the agent behind a tool, to store and restore its state."""
        if not (names := [each.name for each in fields(self._tool) if "agent" in each.name]):
            raise unfit("openai-agents", "the fields of an agent that is a tool")
        return {name: getattr(self._tool, name) for name in names}

    async def perform(
        self, bridge: LastingBridge, ctx: ToolContext[Any], run: SdkRun, step: Callable[[SdkRun], Step]
    ) -> Result | None:
        """None if it is interrupted. When the SDK resumes, it keeps the `start` that it was first given."""
        invocation, returned = _Invocation(bridge, run, step, list(run.under_way)), asyncio.Event()
        start = {"turn": run.turn, "conversation": run.conversation, "call": _new_id()}
        token = _invocation.set(invocation)
        run.under_way.append(returned)
        try:
            await self._tool.on_invoke_tool(ctx, json.dumps({"input": json.dumps(start)}))
        finally:
            returned.set()
            run.under_way.remove(returned)
            _invocation.reset(token)
        return invocation.result


class _Asker(Model):  # type: ignore[misc, unused-ignore]
    def __init__(self, code_tool: str, names: set[str]) -> None:
        self._code_tool, self._names = code_tool, names

    async def get_response(self, system_instructions: Any, input: Any, *_: Any, **__: Any) -> ModelResponse:
        invocation, start = _invocation.get(), json.loads(input[0]["content"])
        invocation.run.conversation = start["conversation"]
        step = replace(invocation.step(invocation.run), turn=start["turn"], call=start["call"])
        answers = _last_answers(input)
        if (go_on := answers.pop("", None)) is not None:
            if not go_on.approved:
                return _end(invocation, Result("error", observation=f"Nothing ran: {go_on.reason}"))
            for earlier in invocation.earlier:
                await earlier.wait()
        result = await invocation.bridge.arun(replace(step, answers=answers))
        if result.status != "paused":
            return _end(invocation, result)
        return ModelResponse(self._calls(step, result), Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("The SDK streams an agent tool only if it is given on_stream.")

    def _calls(self, step: Step, result: StepResult) -> list[Any]:
        if result.queued:
            return [_call(self._code_tool, "", {"code": step.code, "reason": _QUEUED})]
        return [
            _call(each.name if each.name in self._names else _OTHER_ACTION, each.id, request_to_json(each))
            for each in result.pending
        ]


def _call(name: str, request_id: str, arguments: dict[str, Any]) -> ResponseFunctionToolCall:
    call_id, text = f"{request_id}_{_new_id()}", json.dumps(arguments)
    return ResponseFunctionToolCall(type="function_call", call_id=call_id, name=name, arguments=text)


async def _approved(ctx: ToolContext[Any], arguments: str) -> str:
    """The SDK calls this only after a yes. After a no, the call's output is the reason."""
    return str(ctx.tool_call_id)


def _last_answers(items: list[Any]) -> dict[str, Approval]:
    """By request id, which is empty for a snippet that was queued."""
    answers = {}
    for item in reversed(items):
        if item.get("type") != "function_call_output":
            break
        approved = item["output"] == item["call_id"]
        reason = "" if approved else str(item["output"])
        answers[item["call_id"].partition("_")[0]] = Approval(approved, None, reason, _CHANNEL)
    return answers


def _end(invocation: _Invocation, result: Result) -> ModelResponse:
    invocation.result = result
    text = ResponseOutputText(type="output_text", text=result.status, annotations=[])
    message = ResponseOutputMessage(
        id="end", type="message", role="assistant", status="completed", content=[text]
    )
    return ModelResponse([message], Usage(), None)
