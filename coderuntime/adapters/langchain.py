"""LangChain: `create_agent(model, tools=[CodeTool(tools, policy=...)])`."""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

from coderuntime import CapabilityError, ConfigError, InvalidCall, Output, PermissionDenied, pictures
from coderuntime.adapters._bridge import Closing
from coderuntime.adapters._extras import needs, private
from coderuntime.adapters._lasting import LastingBridge
from coderuntime.adapters._steps import Step, StepResult
from coderuntime.adapters._texts import BAD_ARGUMENTS, NAME, text_only
from coderuntime.adapters._tools import Tool, from_base64

with needs("langchain"):
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage
    from langchain_core.runnables import RunnableConfig, ensure_config
    from langchain_core.tools import BaseTool, ToolException
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.errors import GraphBubbleUp
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command
    from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

    from coderuntime.adapters._langgraph import Visit, number_call

__all__ = ["CodeTool"]


class _Arguments(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    code: str = Field(description="Python source.")
    runtime: ToolRuntime[Any, Any] = None  # type: ignore[assignment]


class CodeTool(Closing, BaseTool):
    """One tool that runs Python, from which `tools` are called. Takes `Runtime`'s keywords, or `runtime=`.

    `conversation(config)` names the conversation whose variables a call uses. By default that is the
    config's `user_id` and `thread_id`. Without a name, variables last for one invocation of the agent.
    With `approver="pause"`, a call that needs approval interrupts the graph.
    """

    _bridge: LastingBridge = PrivateAttr()
    _node: Any = PrivateAttr()
    _listed: Any = PrivateAttr()
    _conversation: Any = PrivateAttr()

    def __init__(
        self,
        tools: Iterable[BaseTool | Callable[..., Any]] = (),
        *,
        conversation: Callable[[RunnableConfig], Hashable] | None = None,
        name: str = NAME,
        **options: Any,
    ) -> None:
        given = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, BaseTool) else [tools]
        for each in given:
            if not (isinstance(each, BaseTool) or callable(each)):
                raise ConfigError(
                    f"Code can call tools and functions, not {each!r:.80}. Keep a provider's tool in "
                    "create_agent(tools=), and pass a Runtime as runtime=."
                )
        super().__init__(
            name=name,
            description="",
            args_schema=_Arguments,
            handle_tool_error=True,
            handle_validation_error=BAD_ARGUMENTS,
        )
        self._node, self._conversation = ToolNode(given), conversation
        private("langgraph", self._node, "_inject_tool_args")
        if len(self._node.tools_by_name) < len(given):
            raise ConfigError("Two of the tools have one name. Remove or rename one.")
        self._listed = [
            (_raising(tool), convert_to_openai_tool(tool)["function"])
            for tool in self._node.tools_by_name.values()
        ]
        self._bridge = LastingBridge("langchain", **options)
        self._bridge.close_with(self._node)  # Copies of this tool share it.
        tools_now = self._gated(_call, None)
        self._bridge.check_tools(tools_now)
        self.description = self._bridge.describe(tools_now)

    def _run(self, code: str, runtime: Any = None, tool_call_id: str | None = None) -> Any:
        visit = Visit(runtime, tool_call_id)
        if self._bridge.pauses and visit.needs_number:
            visit.call = number_call().result()
        return self._answer(visit, self._bridge.run(self._step(code, visit, _call)))

    async def _arun(self, code: str, runtime: Any = None, tool_call_id: str | None = None) -> Any:
        visit = Visit(runtime, tool_call_id)
        if self._bridge.pauses and visit.needs_number:
            visit.call = await number_call()
        return self._answer(visit, await self._bridge.arun(self._step(code, visit, _acall)))

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> Any:
        """`InjectedToolCallId` would refuse a call that has no id, such as `tool.invoke("1 + 1")`."""
        args, named = super()._to_args_and_kwargs(tool_input, tool_call_id)
        return args, {**named, "tool_call_id": tool_call_id}

    def _answer(self, visit: Visit, result: StepResult) -> Any:
        if result.status == "paused":
            visit.ask(result)
        visit.use_up_answers(result)
        if not result.ok:  # Anthropic's API refuses an image in a result that is an error.
            raise ToolException(text_only(result))
        text, outputs = self._bridge.for_model(result)
        images = [
            {"type": "image", "base64": pictures.base64(each), "mime_type": each.mime} for each in outputs
        ]
        return [{"type": "text", "text": text}, *images] if images else text

    def _step(self, code: str, visit: Visit, call: Callable[..., Any]) -> Step:
        settings, runtime = visit.config.get("configurable", {}), visit.runtime
        name = self._conversation(visit.config) if self._conversation else visit.thread
        named = {"conversation": name, "user": settings.get("user_id")}
        tools, owner = self._gated(call, runtime), visit.invocation if name is None else None
        key = name if owner is None else self._bridge.conversations.key_for(owner)
        # Subgraphs have their parent's thread, and their parent's invocation.
        place = visit.namespace if name is None else visit.nodes if self._bridge.lasting else ""
        turn, call_name = (None, "") if name is None else visit.names()
        return Step(
            None if key is None else (named["user"], key, place, self.name),
            code,
            tools,
            self._bridge.bare_names(tools),
            labels={label: str(value) for label, value in named.items() if value is not None},
            context=runtime and runtime.context,
            agent=visit.config.get("metadata", {}).get("lc_agent_name"),
            traits=[tool.name for tool in tools],
            owner=owner,
            turn=turn,
            call=call_name,
            answers=visit.answers if turn and self._bridge.pauses else {},
        )

    def _gated(self, call: Callable[..., Any], runtime: Any) -> list[Tool]:
        inject = partial(_injected, self._node, runtime)
        return [
            Tool(
                tool.name,
                tool.description,
                listed.get("parameters", {}),
                partial(call, tool, inject),
                convert=_picture,
            )
            for tool, listed in self._listed
        ]


def _raising(tool: BaseTool) -> BaseTool:
    """A copy that raises where the original would return its failure as text."""
    handler = tool.handle_tool_error

    def fail(error: ToolException) -> str:
        text = handler(error) if callable(handler) else handler if isinstance(handler, str) else error
        raise CapabilityError(str(text)) from error

    def refuse(error: Any) -> str:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise InvalidCall(f"tools.{tool.name}: {'; '.join(problems)}") from None

    return tool.model_copy(update={"handle_tool_error": fail, "handle_validation_error": refuse})


def _injected(node: Any, runtime: Any, tool: BaseTool, args: dict[str, Any]) -> Any:
    """With the state, store and runtime that the tool asks for, and none that a snippet made up."""
    if runtime is None:
        return args
    return node._inject_tool_args({"name": tool.name, "args": args, "id": None}, runtime)["args"]


def _call(tool: BaseTool, inject: Any, args: dict[str, Any]) -> Any:
    if getattr(tool, "func", True) is None:
        return _acall(tool, inject, args)
    try:
        return _value(tool, tool.run(inject(tool, args), **_run_options()))
    except GraphBubbleUp:
        raise _interrupted(tool) from None


async def _acall(tool: BaseTool, inject: Any, args: dict[str, Any]) -> Any:
    try:
        return _value(tool, await tool.arun(inject(tool, args), **_run_options()))
    except GraphBubbleUp:
        raise _interrupted(tool) from None


def _run_options() -> dict[str, Any]:
    """For `run`, because `invoke` would take arguments with `"type": "tool_call"` for a whole call."""
    config = ensure_config()
    return {"config": config, "callbacks": config.get("callbacks")}


def _interrupted(tool: BaseTool) -> PermissionDenied:
    return PermissionDenied(f"{tool.name} interrupts the graph, which a call from code can't wait for.")


def _value(tool: BaseTool, result: Any) -> Any:
    if isinstance(result, Command):
        raise CapabilityError(
            f"{tool.name} ran, but its Command was not applied: code can't steer the graph."
        )
    return result.content if isinstance(result, ToolMessage) else result


def _picture(part: Any) -> Output | None:
    """From a content block, in LangChain's form or in OpenAI's."""
    if type(part) is not dict or part.get("type") not in ("image", "image_url"):
        return None
    address = part.get("image_url")
    return from_base64(address.get("url") if type(address) is dict else address or part.get("base64"))
