"""OpenAI Responses, used without server-side state: the log holds the conversation."""

from collections.abc import Callable, Sequence

from coderuntime import Output, pictures
from coderuntime.agent.arguments import argument_text
from coderuntime.agent.endpoint import wire
from coderuntime.agent.endpoint.wire import Json, RequestOptions, count, table, tables, text
from coderuntime.agent.model import Delta, Message, Reply, Request, Stop, ToolCall, Usage

_DELTAS: dict[str, Delta] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}


def body(request: Request, options: RequestOptions) -> Json:
    return wire.without_none(
        model=options.model,
        instructions=request.system or None,
        input=[item for message in request.messages for item in _items(message)],
        tools=[{"type": "function", **tool, "strict": False} for tool in request.tools] or None,
        tool_choice="required" if request.force_tool and request.tools else None,
        store=False,
        stream=options.stream,
        max_output_tokens=options.max_tokens,
        temperature=options.temperature,
        reasoning=options.effort and {"effort": options.effort},
    )


def call_output(call_id: str, said: str, outputs: Sequence[Output]) -> Json:
    return {"type": "function_call_output", "call_id": call_id, "output": _content(said, outputs)}


def _content(said: str, outputs: Sequence[Output]) -> str | list[Json]:
    images = [
        {"type": "input_image", "image_url": pictures.data_url(each), "detail": "auto"} for each in outputs
    ]
    return [{"type": "input_text", "text": said}, *images] if images else said


def _items(message: Message) -> list[Json]:
    if message.role == "tool":
        return [call_output(message.call_id, message.content, message.outputs)]
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
        for call in message.calls
    ]
    if output := wire.native("responses", message):
        # Items go back whole, for `phase` and `encrypted_content`, but with each call as it was understood.
        return [item | calls.pop(0) if item.get("type") == "function_call" else item for item in output]
    content = _content(message.content, message.outputs)
    said = [{"type": "message", "role": message.role, "content": content}] if content else []
    return [*said, *calls]


class ResponsesReader:
    def __init__(self, on_delta: Callable[[Delta, str], None]) -> None:
        self.done = False
        self._on_delta = on_delta
        self._items: list[Json] = []
        self._response: Json = {}

    def whole(self, body: Json) -> None:
        self._finish(body)
        if "output" not in body:
            raise wire.MalformedReply("it has no `output`")
        reply = self.reply()
        self._on_delta("reasoning", reply.reasoning)
        self._on_delta("text", reply.text)

    def event(self, event: Json) -> None:
        kind = text(event, "type")
        if kind in _DELTAS:
            self._on_delta(_DELTAS[kind], text(event, "delta"))
        elif kind == "response.output_item.done":
            self._items.append(table(event, "item"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._finish(table(event, "response") | {"status": kind.removeprefix("response.")})
        elif kind == "error" or event.get("error"):
            raise wire.Reported(event.get("error") or event)

    def _finish(self, response: Json) -> None:
        if response.get("error") or response.get("status") == "failed":
            raise wire.Reported(response.get("error") or "the response failed")
        self._response = response
        self.done = True

    def reply(self) -> Reply:
        status = text(self._response, "status")
        if not self._response or status not in ("", "completed", "incomplete"):
            raise wire.Unfinished
        # Only the streamed items carry the final `encrypted_content`.
        items = self._items or tables(self._response, "output")
        said, thought, calls = [], [], []
        cut, refused = status == "incomplete", False
        for item in items:
            cut |= item.get("status") == "incomplete"
            if item.get("type") == "message":
                parts = tables(item, "content")
                said.append("".join(text(part, "text") + text(part, "refusal") for part in parts))
                refused |= any(part.get("type") == "refusal" for part in parts)
            elif item.get("type") == "reasoning":
                thought += [text(part, "text") for part in tables(item, "summary") or tables(item, "content")]
            elif item.get("type") == "function_call":
                arguments = argument_text(item.get("arguments"))
                calls.append(ToolCall(text(item, "name"), arguments, text(item, "call_id")))
        refused |= table(self._response, "incomplete_details").get("reason") == "content_filter"
        stop: Stop = "refusal" if refused else "length" if cut else "end"
        usage = table(self._response, "usage")
        return Reply(
            text="\n\n".join(said),
            calls=tuple(calls),
            stop=stop,
            usage=Usage(
                count(usage, "input_tokens"),
                count(usage, "output_tokens"),
                count(table(usage, "input_tokens_details"), "cached_tokens"),
                count(table(usage, "output_tokens_details"), "reasoning_tokens"),
            ),
            reasoning="\n\n".join(thought),
            native=wire.keep_native("responses", items),
        )


WIRE = wire.Wire("/responses", body, ResponsesReader)
