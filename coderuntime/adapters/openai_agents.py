"""OpenAI Agents SDK: `Agent(name=..., tools=[CodeTool(tools, policy=...)])`."""

import copy
import json
import uuid
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from coderuntime import CapabilityError, ConfigError, Output, PermissionDenied, pictures
from coderuntime.adapters._bridge import Closing
from coderuntime.adapters._extras import needs, private
from coderuntime.adapters._lasting import LastingBridge
from coderuntime.adapters._steps import Step
from coderuntime.adapters._texts import BAD_ARGUMENTS, NAME, code_from, code_schema
from coderuntime.adapters._tools import Tool, from_base64
from coderuntime.api.awaiting import settled
from coderuntime.authoring.tools import Returned

with needs("openai-agents"):
    from agents import FunctionTool, ToolOutputImage, ToolOutputText
    from agents.tool import (
        resolve_function_tool_failure_error_function,
        set_function_tool_failure_error_function,
    )
    from agents.tool_context import ToolContext

    from coderuntime.adapters._openai_agents_relay import Relay, SdkRun

__all__ = ["CodeTool"]

# The runner applies these round a model's call, and never sees a snippet's.
_RUNNER_CHECKS = {
    "needs_approval": "Use an ask rule and an approver",
    "tool_input_guardrails": "Use a coderuntime Hook",
    "tool_output_guardrails": "Use a coderuntime Hook",
    "allowed_callers": "Use a rule",
}


class CodeTool(Closing, FunctionTool):
    """One tool that runs Python, from which `tools` are called. Takes `Runtime`'s keywords, or `runtime=`.

    `conversation(ctx)` names the conversation whose variables a call uses. The SDK does not tell a tool
    its session, so without it variables last for one `Runner.run`, and for the runs that resume it.
    With `approver="pause"`, a call that needs approval is one of the run's interruptions.
    """

    def __init__(
        self,
        tools: Iterable[FunctionTool] = (),
        *,
        conversation: Callable[[ToolContext[Any]], Hashable] | None = None,
        name: str = NAME,
        **options: Any,
    ) -> None:
        answerer = _Answerer([_adopted(tool) for tool in tools], conversation, name, options)
        self._bridge = answerer.bridge
        super().__init__(
            name=name,
            description=self._bridge.describe(answerer.gated(None)),
            params_json_schema=code_schema(),
            on_invoke_tool=answerer.answer,
            **answerer.relay.tool_fields if answerer.relay else {},
        )


class _Answerer:
    """Apart from the tool, which the SDK copies."""

    def __init__(
        self,
        tools: list[FunctionTool],
        conversation: Callable[[Any], Hashable] | None,
        name: str,
        options: Any,
    ) -> None:
        self._tools, self._conversation, self._name = tools, conversation, name
        self._runs: dict[int, SdkRun] = {}
        self.bridge = LastingBridge("openai-agents", **options)
        self.bridge.close_with(self)
        self.bridge.check_tools(self.gated(None))
        self.relay = Relay(name, self._actions()) if self.bridge.pauses else None

    def gated(self, ctx: Any) -> list[Tool]:
        return [
            Tool(
                tool.name,
                tool.description,
                _relaxed(tool.params_json_schema) if tool.strict_json_schema else tool.params_json_schema,
                partial(_invoke, tool, ctx),
                {"timeout": tool.timeout_seconds},
                _returned_by(tool),
                _picture,
            )
            for tool in self._tools
        ]

    async def answer(self, ctx: ToolContext[Any], arguments: str) -> Any:
        code, bridge = code_from(arguments), self.bridge
        if code is None:
            return BAD_ARGUMENTS
        run, step = self._run_of(ctx), partial(self._step, ctx, code)
        result = await (self.relay.perform(bridge, ctx, run, step) if self.relay else bridge.arun(step(run)))
        if result is None:
            return None  # The SDK has its interruptions, and will call again.
        text, outputs = bridge.for_model(result)
        images = [ToolOutputImage(image_url=pictures.data_url(each)) for each in outputs]
        return [ToolOutputText(text=text), *images] if images else text

    def _step(self, ctx: ToolContext[Any], code: str, run: SdkRun) -> Step:
        name, tools = self._conversation(ctx) if self._conversation else None, self.gated(ctx)
        return Step(
            (self._name, name, run.conversation if name is None else None),
            code,
            tools,
            self.bridge.bare_names(tools),
            labels={} if name is None else {"conversation": str(name)},
            context=ctx.context,
            agent=ctx.agent.name if ctx.agent else None,
            traits=[tool.name for tool in tools],
            owner=ctx.usage if name is None else None,
        )

    def _run_of(self, ctx: ToolContext[Any]) -> SdkRun:
        """A run has one `Usage`, and nothing else that a tool can see."""
        if (address := id(ctx.usage)) not in self._runs:
            self._runs[address] = SdkRun()
            weakref.finalize(ctx.usage, self._runs.pop, address).atexit = False
        return self._runs[address]

    def _actions(self) -> list[str]:
        own = [action.name for each in self.bridge.runtime.capabilities for action in each.actions.values()]
        return [*own, *(f"tools.{name}" for name in self.bridge.names(self.gated(None)).values())]


def _adopted(tool: object) -> FunctionTool:
    """A copy that raises where the original would return its failure as text."""
    if not isinstance(tool, FunctionTool):
        raise ConfigError(
            f"Code can call function tools, not {tool!r:.80}. Decorate a function with @function_tool, "
            "keep a hosted tool in Agent(tools=), and pass a Runtime as runtime=."
        )
    for check, instead in _RUNNER_CHECKS.items():
        if getattr(tool, check):
            raise ConfigError(
                f"The tool {tool.name} has {check}, which calls from code would skip. {instead} in its "
                "place, or keep the tool in Agent(tools=)."
            )

    async def fail(ctx: Any, error: Exception) -> str:
        explain = resolve_function_tool_failure_error_function(tool, ctx)
        if explain is None:
            raise error
        raise CapabilityError(str(await settled(explain(ctx, error)))) from error

    return set_function_tool_failure_error_function(copy.copy(tool), fail)


async def _invoke(tool: FunctionTool, outer: ToolContext[Any], args: dict[str, Any]) -> Any:
    enabled: Any = tool.is_enabled
    if not await settled(enabled(outer, outer.agent) if callable(enabled) else enabled):
        raise PermissionDenied(f"the tool {tool.name} is not enabled in this run.")
    arguments = json.dumps(args)
    ctx = ToolContext.from_agent_context(
        outer, f"code_{uuid.uuid4().hex}", tool_name=tool.name, tool_arguments=arguments
    )
    return await tool.on_invoke_tool(ctx, arguments)


def _returned_by(tool: FunctionTool) -> Mapping[str, Any] | Returned | None:
    """With `output_type`, the result arrives with its Python types, where the schema describes its JSON."""
    adapter = private("openai-agents", tool, "_output_type_adapter")
    return Returned(adapter._type) if adapter else tool.output_json_schema


def _picture(part: Any) -> Output | None:
    if type(part) is dict and part.get("type") == "image":
        return from_base64(part.get("image_url"))
    return from_base64(part.image_url) if isinstance(part, ToolOutputImage) else None


def _relaxed(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A strict schema requires every argument and drops `= None`. Code leaves optional ones out."""
    fields = {}
    for name, field in schema.get("properties", {}).items():
        types = [each.get("type") for each in (field, *field.get("anyOf", ()))]
        nullable = any("null" in each for each in types if each)
        fields[name] = {"default": None, **field} if nullable else field
    required = [name for name in schema.get("required", ()) if "default" not in fields.get(name, {})]
    return {**schema, "properties": fields, "required": required}
