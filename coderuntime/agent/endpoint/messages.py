"""Anthropic Messages."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

from coderuntime import Output, pictures
from coderuntime.agent.arguments import argument_text
from coderuntime.agent.endpoint import wire
from coderuntime.agent.endpoint.wire import Json, RequestOptions, count, table, tables, text
from coderuntime.agent.model import Delta, Message, Reply, Request, Stop, ToolCall, Usage

DEFAULT_MAX_TOKENS = 16_000  # The API has no default of its own.
_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "schema_enforcement_failed": "length",
    "refusal": "refusal",
    "pause_turn": "pause",
}
_THINKING = ("thinking", "redacted_thinking")
_FRAGMENTS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def body(request: Request, options: RequestOptions) -> Json:
    turns: list[Json] = []
    for index, message in enumerate(request.messages):
        role = "assistant" if message.role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message, stale=index < request.edited)
    thinks = options.effort not in (None, "none")
    return wire.without_none(
        model=options.model,
        max_tokens=options.max_tokens or DEFAULT_MAX_TOKENS,
        system=request.system or None,
        messages=turns,
        tools=[_tool(**tool) for tool in request.tools] or None,
        tool_choice={"type": "any"} if request.force_tool and request.tools else None,
        # Nothing is cached unless asked for. A lone question has no system prompt, and no next turn.
        cache_control={"type": "ephemeral"} if request.system else None,
        stream=options.stream,
        thinking=options.effort and {"type": "adaptive" if thinks else "disabled"},
        output_config={"effort": "low" if options.effort == "minimal" else options.effort}
        if thinks
        else None,
    )


def _tool(name: str, parameters: Json, description: str | None = None) -> Json:
    return wire.without_none(name=name, description=description, input_schema=parameters)


def tool_result(call_id: str, said: str, outputs: Sequence[Output], error: bool) -> Json:
    """The API wants nothing but text in a result that is an error, so one with images is not marked so."""
    content = [{"type": "text", "text": said}, *map(_image, outputs)] if outputs else said
    failed = error and not outputs
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": failed}


def _image(output: Output) -> Json:
    source = {"type": "base64", "media_type": output.mime, "data": pictures.base64(output)}
    return {"type": "image", "source": source}


def _blocks(message: Message, stale: bool) -> list[Json]:
    if message.role == "tool":
        return [tool_result(message.call_id, message.content, message.outputs, message.error)]
    calls: list[Json] = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}
        for call in message.calls
    ]
    kept = wire.native("messages", message) or [{"type": "text", "text": message.content}, *calls]
    blocks = []
    for block in kept:
        kind = block.get("type")
        # Thinking is signed together with all that came before it, so compaction voids it.
        if not (kind in _THINKING and stale) and not (kind == "text" and not text(block, "text").strip()):
            blocks.append(block | calls.pop(0) if kind == "tool_use" else block)
    blocks += map(_image, message.outputs)
    return blocks or [{"type": "text", "text": "(empty)"}]


class MessagesReader:
    def __init__(self, on_delta: Callable[[Delta, str], None]) -> None:
        self.done = False
        self._on_delta = on_delta
        self._blocks: dict[int, Json] = {}
        self._fragments: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._stop = ""
        self._usage: Json = {}

    def whole(self, body: Json) -> None:
        if body.get("error"):
            raise wire.Reported(body["error"])
        if "content" not in body:
            raise wire.MalformedReply("it has no `content`")
        for index, block in enumerate(tables(body, "content")):
            self._start(index, block)
        self._stop, self._usage, self.done = text(body, "stop_reason"), table(body, "usage"), True

    def event(self, event: Json) -> None:
        kind, index = text(event, "type"), count(event, "index")
        if kind == "error" or event.get("error"):
            raise wire.Reported(event.get("error") or event)
        if kind == "message_start":
            self._usage = table(table(event, "message"), "usage")
        elif kind == "content_block_start":
            self._start(index, table(event, "content_block"))
        elif kind == "content_block_delta":
            delta = table(event, "delta")
            if index not in self._blocks:
                raise wire.MalformedReply("a delta came before its block")
            if name := _FRAGMENTS.get(text(delta, "type")):
                self._fragments[index, name].append(text(delta, name))
                self._show(delta)
        elif kind == "message_delta":
            self._stop = text(table(event, "delta"), "stop_reason") or self._stop
            self._usage |= wire.without_none(**table(event, "usage"))
        elif kind == "message_stop":
            self.done = True

    def _start(self, index: int, block: Json) -> None:
        self._blocks[index] = block
        self._show(block)

    def _show(self, part: Json) -> None:
        self._on_delta("reasoning", text(part, "thinking"))
        self._on_delta("text", text(part, "text"))

    def reply(self) -> Reply:
        if not (self.done or self._stop):
            raise wire.Unfinished
        blocks, calls = [], []
        for index, started in self._blocks.items():
            block = dict(started)
            for name in ("text", "thinking", "signature"):
                if (index, name) in self._fragments:
                    block[name] = wire.joined([text(block, name), *self._fragments[index, name]])
            if block.get("type") == "tool_use":
                streamed = wire.joined(self._fragments[index, "partial_json"])
                arguments = streamed or argument_text(block.get("input"))
                calls.append(ToolCall(text(block, "name"), arguments, text(block, "id")))
                block["input"] = {}  # The call itself supplies this when the turn is replayed.
            blocks.append(block)
        usage = self._usage
        cached = count(usage, "cache_read_input_tokens")
        return Reply(
            text="".join(text(block, "text") for block in blocks),
            calls=tuple(calls),
            stop=_STOPS.get(self._stop, "end"),
            usage=Usage(
                count(usage, "input_tokens") + count(usage, "cache_creation_input_tokens") + cached,
                count(usage, "output_tokens"),
                cached,
                count(table(usage, "output_tokens_details"), "thinking_tokens"),
            ),
            reasoning="".join(text(block, "thinking") for block in blocks),
            native=wire.keep_native("messages", blocks),
        )


WIRE = wire.Wire("/messages", body, MessagesReader, {"anthropic-version": "2026-10-21"})
