"""A bare OpenAI or Anthropic client: the tool's definition, and the answer to a call. Imports no SDK."""

from collections.abc import Mapping
from typing import Any, Literal

from coderuntime import ConfigError, Result, Runtime, Session
from coderuntime.adapters._texts import BAD_ARGUMENTS, NAME, code_from, code_schema, text_only
from coderuntime.agent.endpoint import messages, responses

__all__ = ["aanswer", "answer", "tool_definition"]

_KINDS = ("function", "function_call", "tool_use")


def tool_definition(
    source: Runtime | Session, dialect: Literal["chat", "responses", "anthropic"] = "chat"
) -> Any:
    """The `run_python` tool, described with what the policy might allow."""
    about = {"name": NAME, "description": source.describe()}
    if dialect == "chat":
        return {"type": "function", "function": {**about, "parameters": code_schema()}}
    if dialect == "responses":
        return {"type": "function", **about, "parameters": code_schema(), "strict": True}
    if dialect == "anthropic":
        return {**about, "input_schema": code_schema()}
    raise ConfigError(f'The dialect must be "chat", "responses" or "anthropic", not {dialect!r}.')


def answer(session: Session, call: Any) -> Any:
    """Run a tool call, as the SDK's object or a dict, and give the message or block that answers it."""
    kind, id, code = _read(call)
    return _reply(kind, id, code if isinstance(code, Result) else session.run(code))


async def aanswer(session: Session, call: Any) -> Any:
    kind, id, code = _read(call)
    return _reply(kind, id, code if isinstance(code, Result) else await session.arun(code))


def _read(call: Any) -> tuple[str, str, str | Result]:
    """The kind of call, its id, and its code or else what the model did wrong."""
    data = call.model_dump() if hasattr(call, "model_dump") else call
    if not isinstance(data, Mapping) or data.get("type") not in _KINDS:
        raise ConfigError(
            "answer takes one tool call: an item of message.tool_calls, a function_call item of "
            f"response.output, or a tool_use block of message.content. It got {call!r:.80}."
        )
    kind, function = data["type"], data.get("function") or data
    id = data["call_id" if kind == "function_call" else "id"]
    if function.get("name") != NAME:
        problem = f"There is no tool {function.get('name')!r:.80}. Call {NAME}, and use caps in the code."
        return kind, id, Result("error", observation=problem)
    code = code_from(function.get("input" if kind == "tool_use" else "arguments"))
    return kind, id, Result("error", observation=BAD_ARGUMENTS) if code is None else code


def _reply(kind: str, id: str, result: Result) -> Any:
    if kind == "tool_use":
        return messages.tool_result(id, result.observation, result.outputs, not result.ok)
    if kind == "function_call":
        return responses.call_output(id, result.observation, result.outputs)
    return {"role": "tool", "tool_call_id": id, "content": text_only(result)}  # It can hold only text.
