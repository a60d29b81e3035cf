"""pydantic-ai: `Agent(model, tools=..., toolsets=..., capabilities=[CodeMode(policy=...)])`."""

import asyncio
import uuid
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from coderuntime import Capability, CapabilityError, ConfigError, InvalidCall, PermissionDenied, Result
from coderuntime.adapters._bridge import Closing
from coderuntime.adapters._extras import needs
from coderuntime.adapters._lasting import LastingBridge
from coderuntime.adapters._steps import Step
from coderuntime.adapters._texts import NAME, code_schema, text_only
from coderuntime.adapters._tools import Tool

with needs("pydantic-ai"):
    from pydantic import TypeAdapter, ValidationError
    from pydantic_ai import BinaryContent, RunContext, ToolDefinition, ToolDenied, ToolReturn
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.tool_manager import ToolManager
    from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, ToolsetTool, WrapperToolset
    from typing_extensions import TypedDict

    from coderuntime.adapters._pydantic_ai_calls import ModelCall, denied
    from coderuntime.adapters._pydantic_ai_tools import is_for_code, returned_by, without_search

__all__ = ["CodeMode"]

_MORE = ' There are more tools than these. Run help(caps, "words") to find one, and then call it.'


class CodeMode(Closing, AbstractCapability[Any]):
    """Turns all of an agent's tools into one code tool. Takes `Runtime`'s arguments, or `runtime=`.

    `conversation(ctx)` names the conversation whose variables a run uses. By default that is the run's
    `user_id` and `conversation_id`. With `approver="pause"`, a call that needs approval is deferred.
    """

    _bridge: LastingBridge

    def __init__(
        self,
        capabilities: Iterable[Capability] = (),
        *,
        conversation: Callable[[RunContext[Any]], Hashable] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._bridge = LastingBridge("pydantic-ai", capabilities, **options)
        self._bridge.close_with(self)
        self._conversation = conversation

    def wrap(self, *toolsets: AbstractToolset[Any]) -> AbstractToolset[Any]:
        """Only these toolsets as the code tool, for `Agent(toolsets=[...])`."""
        return _CodeToolset(toolsets[0] if len(toolsets) == 1 else CombinedToolset(toolsets), self)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return self.wrap(toolset)

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds processes, so it has no place in an agent's spec."""

    def _step(self, ctx: RunContext[Any], code: str, tools: list[Tool], **delivery: Any) -> Step:
        name = self._conversation(ctx) if self._conversation else ctx.conversation_id
        named, owner = {"conversation": name, "user": ctx.user_id}, ctx.usage if name is None else None
        toolsets = ctx.agent.toolsets if ctx.agent else ()
        return Step(
            (ctx.user_id, name if owner is None else self._bridge.conversations.key_for(owner)),
            code,
            tools,
            self._bridge.bare_names(tools),
            labels={label: str(value) for label, value in named.items() if value is not None},
            context=ctx.deps,
            agent=ctx.agent.name if ctx.agent else None,
            traits=[name for toolset in toolsets for name in getattr(toolset, "tools", ())],
            owner=owner,
            **(delivery if owner is None else {}),
        )


class _Code(TypedDict):
    code: str


_VALIDATOR: Any = TypeAdapter(_Code).validator


@dataclass(kw_only=True)
class _CodeTool(ToolsetTool[Any]):
    inner: dict[str, ToolsetTool[Any]]


@dataclass
class _CodeToolset(WrapperToolset[Any]):
    mode: CodeMode

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self.wrapped.get_tools(ctx)
        beside = {name: tool for name, tool in tools.items() if not is_for_code(tool)}
        inner = without_search({name: tool for name, tool in tools.items() if name not in beside}, ctx)
        shown = {name: tool for name, tool in inner.items() if ctx.is_tool_available(tools[name].tool_def)}
        if self.mode._bridge.pauses:
            await self._end_denied(ctx, inner)
        if NAME in beside:
            raise ConfigError(f"An external tool is named {NAME}, as the code tool is. Rename it.")
        definition = ToolDefinition(
            name=NAME,
            description=self.mode._bridge.describe(self._gated(shown, ctx))
            + _MORE * (len(shown) < len(inner)),
            parameters_json_schema=code_schema(),
            sequential=True,
        )
        tool = _CodeTool(
            toolset=self, tool_def=definition, max_retries=3, args_validator=_VALIDATOR, inner=inner
        )
        return {NAME: tool, **beside}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not isinstance(tool, _CodeTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        bridge, content = self.mode._bridge, list[Any]()
        tools = self._gated(tool.inner, ctx, content)
        call = ModelCall(ctx.messages, str(ctx.tool_call_id), ctx.tool_call_metadata)
        if call.code and call.code != tool_args["code"]:
            raise ConfigError("This snippet has begun, so override_args can't change it. Approve or deny it.")
        answers = call.answers(ctx) if bridge.pauses else {}
        step = self.mode._step(ctx, tool_args["code"], tools, turn=call.turn, call=call.id, answers=answers)
        result = await bridge.arun(step)
        if result.status == "paused":
            raise ApprovalRequired(call.ask(step, result))
        # An error is a result too: a few ModelRetry in a row would end the agent's run.
        text, outputs = bridge.for_model(result)
        content += [BinaryContent(each.data, media_type=each.mime) for each in outputs]
        return ToolReturn(text, content=content or None, metadata=_facts(result))

    async def _end_denied(self, ctx: RunContext[Any], inner: dict[str, ToolsetTool[Any]]) -> None:
        """pydantic-ai answers a denied call without its tool. The model must hear what the snippet did."""
        bridge = self.mode._bridge
        for call, part in denied(ctx.messages):
            delivery = {"turn": call.turn, "call": call.id, "answers": call.refusals(part)}
            step = self.mode._step(ctx, call.code, self._gated(inner, ctx), may_ask=False, **delivery)
            result = await bridge.arun(step)
            part.content, part.metadata = f"{part.content}\n{text_only(result)}", _facts(result)

    def _gated(
        self, tools: dict[str, ToolsetTool[Any]], ctx: RunContext[Any], content: list[Any] | None = None
    ) -> list[Tool]:
        # Through a ToolManager, so that validators, hooks and usage apply as to a direct call.
        manager = ToolManager(self.wrapped, root_capability=ctx.root_capability, ctx=ctx, tools=tools)
        one_at_a_time = any(tool.tool_def.sequential for tool in tools.values())
        turn = asyncio.Lock() if one_at_a_time else nullcontext()
        return [
            Tool(
                name,
                tool.tool_def.description or "",
                tool.tool_def.parameters_json_schema,
                partial(_invoke, manager, turn, [] if content is None else content, name),
                returns=returned_by(tool),
                convert=_picture,
            )
            for name, tool in tools.items()
        ]


def _facts(result: Result) -> dict[str, str]:
    return {"session_id": result.session_id, "status": result.status}


async def _invoke(
    manager: ToolManager[Any], turn: Any, content: list[Any], name: str, args: dict[str, Any]
) -> Any:
    # As JSON text, which is how a model's arguments reach the validator.
    call = ToolCallPart(name, ToolCallPart(name, args).args_as_json_str(), f"code_{uuid.uuid4().hex}")
    try:
        async with turn:
            result = await manager.handle_call(call, wrap_validation_errors=False)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InvalidCall(f"tools.{name}: {'; '.join(problems)}") from None
    except (ModelRetry, ToolFailed) as error:
        raise CapabilityError(error.message, retryable=isinstance(error, ModelRetry)) from None
    except (ApprovalRequired, CallDeferred):
        raise PermissionDenied(f"{name} needs an approval or an answer that code can't wait for.") from None
    if isinstance(result, ToolDenied):
        raise PermissionDenied(result.message)
    if isinstance(result, ToolReturn):
        content += [result.content] if isinstance(result.content, str) else result.content or ()
        return result.return_value
    return result


def _picture(part: Any) -> dict[str, Any] | None:
    """It keeps its own fields, which the tool's stub names."""
    if isinstance(part, BinaryContent) and part.is_image:
        return {**asdict(part), "type": "image", "mime_type": part.media_type}
    return None
