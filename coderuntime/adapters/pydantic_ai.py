"""pydantic-ai: `Agent(model, tools=..., toolsets=..., capabilities=[CodeMode(policy=...)])`."""

import asyncio
import uuid
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from coderuntime import Capability, CapabilityError, ConfigError, InvalidCall, PermissionDenied
from coderuntime.adapters._bridge import Bridge, Closing, Step
from coderuntime.adapters._extras import needs
from coderuntime.adapters._texts import NAME, code_schema
from coderuntime.adapters._tools import Tool, crossing

with needs("pydantic-ai"):
    from pydantic import TypeAdapter, ValidationError
    from pydantic_ai import BinaryContent, RunContext, ToolDefinition, ToolDenied, ToolReturn
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.tool_manager import ToolManager
    from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, ToolsetTool, WrapperToolset
    from pydantic_core import to_jsonable_python
    from typing_extensions import TypedDict

__all__ = ["CodeMode"]


class CodeMode(Closing, AbstractCapability[Any]):
    """Turns all of an agent's tools into one code tool. Takes `Runtime`'s arguments, or `runtime=`.

    `conversation(ctx)` names the conversation whose variables a run uses. By default that is the run's
    `user_id` and `conversation_id`.
    """

    def __init__(
        self,
        capabilities: Iterable[Capability] = (),
        *,
        conversation: Callable[[RunContext[Any]], Hashable] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._bridge = Bridge("pydantic-ai", capabilities, **options)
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

    def _key(self, ctx: RunContext[Any]) -> tuple[Hashable, dict[str, str]]:
        if self._conversation is None:
            name: Hashable = ctx.conversation_id
        else:
            name = self._conversation(ctx)
        named = {"conversation": name, "user": ctx.user_id}
        labels = {label: str(value) for label, value in named.items() if value is not None}
        return (ctx.user_id, self._bridge.conversations.key_for(ctx.usage) if name is None else name), labels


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
        # External tools run in the caller's client, after the agent's run has ended.
        inner = {name: tool for name, tool in tools.items() if tool.tool_def.kind != "external"}
        beside = {name: tool for name, tool in tools.items() if name not in inner}
        if NAME in beside:
            raise ConfigError(f"An external tool is named {NAME}, as the code tool is. Rename it.")
        definition = ToolDefinition(
            name=NAME,
            description=self.mode._bridge.describe(self._gated(inner, ctx)),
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
        tools, (key, labels) = self._gated(tool.inner, ctx, content), self.mode._key(ctx)
        step = Step(key, tool_args["code"], tools, bridge.bare_names(tools), labels=labels, context=ctx.deps)
        result = await bridge.arun(step)
        # An error is a result too: a few ModelRetry in a row would end the agent's run.
        facts = {"session_id": result.session_id, "status": result.status}
        text, outputs = bridge.for_model(result)
        content += [BinaryContent(each.data, media_type=each.mime) for each in outputs]
        return ToolReturn(text, content=content or None, metadata=facts)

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
                returns=tool.tool_def.return_schema,
            )
            for name, tool in tools.items()
        ]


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
        result = result.return_value
    return crossing(result, partial(to_jsonable_python, bytes_mode="base64"), _picture)


def _picture(part: Any) -> dict[str, Any] | None:
    """It keeps its own fields, which the tool's stub names."""
    if isinstance(part, BinaryContent) and part.is_image:
        return {**asdict(part), "type": "image", "mime_type": part.media_type}
    return None
