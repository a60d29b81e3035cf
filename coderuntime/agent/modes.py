"""The three ways to act: what each tells the model, and which actions it finds in a reply. No I/O."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from coderuntime.agent import markup, prompts
from coderuntime.agent.arguments import Unreadable, read_arguments
from coderuntime.agent.model import Message, Reply, ToolCall

MODES = ("code", "json", "tags")


@dataclass(frozen=True, slots=True)
class Act:
    """One thing to do: run `code`, call `tool`, or only tell the model of a `problem`.

    `call_id` is empty for what was found in the text.
    """

    call_id: str = ""
    code: str | None = None
    tool: str = ""
    args: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""


@dataclass(frozen=True, slots=True)
class Mode:
    """`fenced` is True for a model without tool calling, False to run no fence, None to find out."""

    name: str
    fenced: bool | None = None
    force_tool: bool = False
    tools: Sequence[Mapping[str, Any]] = ()

    @property
    def sent_tools(self) -> Sequence[Mapping[str, Any]]:
        """The tools that go in the API's own field."""
        return () if self.name == "tags" else self.tools

    def system(self, menu: str) -> str:
        if self.name == "json":
            return prompts.JSON
        if self.name == "tags":
            lines = (json.dumps({"type": "function", "function": tool}) for tool in self.tools)
            return prompts.TAGS.format(tools="\n".join(lines))
        by_fenced = {True: prompts.FENCED, False: prompts.CODE, None: prompts.CODE_OR_FENCED}
        return f"{prompts.FORCED if self.force_tool else by_fenced[self.fenced]}\n{menu}"

    def acts(self, reply: Reply, calls_tools: bool) -> list[Act]:
        """What a reply asks for. `calls_tools` says that the model has used tool calling before.

        Raises `markup.CutOff` if the text stops inside an action.
        """
        if reply.calls:
            return [self._called(call) for call in reply.calls]
        if self.name == "tags":
            return [self._tagged(tag) for tag in markup.tool_tags(reply.text)]
        if self.name == "json" or self.fenced is False or (self.fenced is None and calls_tools):
            return []
        blocks, after = markup.python_blocks(reply.text)
        # A model that was offered a tool, and goes on talking after its code, is only showing it.
        return [Act(code=code) for code in blocks] if self.fenced or not after.strip() else []

    def observed(self, act: Act, text: str, error: bool, last: bool) -> Message:
        """The message that tells the model how an action came out. It may be the `last` of its reply."""
        text = text or "(no output)"
        if act.call_id:
            return Message("tool", text, call_id=act.call_id, error=error, observed=True)
        if self.name == "tags":
            # What a file says must not be able to close the tag and speak as the user.
            text = text.replace("</tool_response>", "<\\/tool_response>")
            return Message("user", f"<tool_response>\n{text}\n</tool_response>", error=error, observed=True)
        return Message("user", prompts.output(text, error, last), error=error, observed=True)

    def _called(self, call: ToolCall) -> Act:
        try:
            args = read_arguments(call.arguments)
        except Unreadable as error:
            return Act(call.id, problem=prompts.unreadable(str(error)))
        if self.name != "code":
            return Act(call.id, tool=call.name, args=args)
        if call.name != "run_python":
            return Act(call.id, problem=prompts.unknown_tool(call.name))
        if not isinstance(args.get("code"), str):
            return Act(call.id, problem=prompts.NO_CODE)
        return Act(call.id, code=args["code"])

    def _tagged(self, tag: markup.Tag) -> Act:
        if tag.problem:
            return Act(problem=prompts.unreadable(tag.problem))
        if not tag.textual:
            return Act(tool=tag.name, args=tag.arguments)
        schema: Any = next((tool["parameters"] for tool in self.tools if tool["name"] == tag.name), {})
        known = schema.get("properties", {})
        return Act(tool=tag.name, args={k: _typed(v, known.get(k, {})) for k, v in tag.arguments.items()})


def _typed(text: str, schema: Any) -> Any:
    """An element's text as a value: JSON, unless the parameter takes a string."""
    if not isinstance(schema, dict) or not schema or _takes_string(schema):
        return text
    try:
        value = read_arguments(f'{{"value": {text}}}')
    except Unreadable:
        return text
    return value["value"] if len(value) == 1 else text


def _takes_string(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    worded = any(isinstance(choice, str) for choice in schema.get("enum", ()))
    return worded or "string" in schema.get("type", "") or any(map(_takes_string, options))
