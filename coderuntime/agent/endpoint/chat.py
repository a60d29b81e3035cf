"""OpenAI Chat Completions, and the dialects of DeepSeek, vLLM, Ollama and llama.cpp."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

from coderuntime import Output, pictures
from coderuntime.agent.arguments import argument_text
from coderuntime.agent.endpoint import wire
from coderuntime.agent.endpoint.opaque import OpaqueFields, of_call
from coderuntime.agent.endpoint.wire import Json, RequestOptions, count, table, tables, text
from coderuntime.agent.model import Delta, Message, Reply, Request, Stop, ToolCall, Usage

DIALECTS = ("openai", "deepseek", "vllm", "ollama", "llama.cpp")
_STOPS: dict[str, Stop] = {"length": "length", "content_filter": "refusal"}
# DeepSeek's and vLLM's ways of saying that they gave up in mid-reply.
_ABORTED = ("insufficient_system_resource", "abort", "error")
_DEEPSEEK_EFFORTS = {"low": "low", "medium": "high", "high": "high", "xhigh": "max", "max": "max"}


def body(request: Request, options: RequestOptions) -> Json:
    always_reasoning = options.dialect == "deepseek" and options.effort != "none"
    # DeepSeek wants the field on every assistant turn, even empty, and may stand behind any address.
    everywhere = always_reasoning or any(
        _kept(message).get("reasoning") == "reasoning_content" for message in request.messages
    )
    system = [{"role": "system", "content": request.system}] if request.system else []
    return wire.without_none(
        model=options.model,
        messages=[*system, *_turns(request.messages, everywhere)],
        tools=[{"type": "function", "function": dict(tool)} for tool in request.tools] or None,
        tool_choice="required" if request.force_tool and request.tools and not always_reasoning else None,
        stream=options.stream,
        stream_options={"include_usage": True} if options.stream and options.asks_usage else None,
        temperature=options.temperature,
        **{options.limit_field: options.max_tokens},
        **_effort(options.dialect, options.effort),
    )


def adapted(options: RequestOptions, refusal: str) -> RequestOptions:
    """The options without what a server's refusal names. Its address seldom says which server it is."""
    if "stream_options" in refusal:
        options = replace(options, asks_usage=False)
    if "max_completion_tokens" in refusal:  # Mistral names it to refuse it, and OpenAI to ask for it.
        other = "max_completion_tokens" if options.limit_field == "max_tokens" else "max_tokens"
        options = replace(options, limit_field=other)
    return options


def _effort(dialect: str, effort: str | None) -> Json:
    if effort is None or dialect == "openai":
        return {"reasoning_effort": effort}
    effort = "low" if effort == "minimal" else effort
    if dialect == "deepseek":
        thinking = {"type": "disabled" if effort == "none" else "enabled"}
        return {"thinking": thinking, "reasoning_effort": _DEEPSEEK_EFFORTS.get(effort)}
    level = "high" if effort in ("xhigh", "max") else effort
    if dialect == "ollama":
        return {"reasoning_effort": level}
    return {
        "chat_template_kwargs": {"enable_thinking": effort != "none"},
        "reasoning_effort": None if effort == "none" else level,
    }


def _turns(messages: Sequence[Message], reasoning_everywhere: bool) -> Iterator[Json]:
    """Only a user's turn may hold images, and none may come between the answers to one reply's calls."""
    waiting: list[Json] = []
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        turn = _message(message, reasoning_everywhere)
        if message.role == "user" and (message.outputs or waiting):
            turn["content"], waiting = [*waiting, *_parts(message.content, message.outputs)], []
        elif message.outputs:
            waiting += _parts(f"The images that the call {message.call_id} showed:", message.outputs)
        yield turn
        if waiting and (following is None or following.role == "assistant"):
            yield {"role": "user", "content": waiting}
            waiting = []


def _parts(said: str, outputs: Sequence[Output]) -> list[Json]:
    images = ({"type": "image_url", "image_url": {"url": pictures.data_url(each)}} for each in outputs)
    return [{"type": "text", "text": said}, *images]


def _message(message: Message, reasoning_everywhere: bool) -> Json:
    turn: Json = {"role": message.role, "content": message.content}
    if message.role == "tool":
        turn["tool_call_id"] = message.call_id
    kept = _kept(message)
    if message.calls:
        opaque: Iterator[Json] = chain(kept.get("calls", ()), repeat({}))
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | next(opaque)
            for call in message.calls
        ]
    if message.role == "assistant":
        name = "reasoning_content" if reasoning_everywhere else kept.get("reasoning")
        if name:
            turn[name] = message.reasoning
    return {**turn, **kept.get("message", {})}


def _kept(message: Message) -> Json:
    """The name of the turn's reasoning field, and the opaque fields of its `message` and its `calls`."""
    kept = wire.native("chat", message)
    return kept if isinstance(kept, dict) else {"reasoning": kept}


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    opaque: Json = field(default_factory=dict)


class ChatReader:
    def __init__(self, on_delta: Callable[[Delta, str], None]) -> None:
        self.done = False
        self._on_delta = on_delta
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._opaque = OpaqueFields()
        self._calls: list[_Call] = []
        self._open: dict[Any, _Call] = {}
        self._finish = ""
        self._usage: Json = {}
        self._chosen = False

    def whole(self, body: Json) -> None:
        self._read(body, streamed=False)
        self.done = True

    def event(self, event: Json) -> None:
        self._read(event, streamed=True)

    def _read(self, chunk: Json, streamed: bool) -> None:
        if chunk.get("error"):
            raise wire.Reported(chunk["error"])
        self._usage = table(chunk, "usage") or self._usage
        for choice in tables(chunk, "choices")[:1]:
            if choice.get("error"):  # OpenRouter's place for a provider that failed in mid-reply.
                raise wire.Reported(choice["error"])
            self._chosen = True
            self._finish = text(choice, "finish_reason") or self._finish
            if not streamed and not isinstance(choice.get("message"), dict):
                raise wire.MalformedReply("its choice has no `message`")
            self._add(table(choice, "delta" if streamed else "message"), streamed)

    def _add(self, part: Json, streamed: bool) -> None:
        self._opaque.add(part, streamed)
        for name in ("reasoning_content", "reasoning"):
            if isinstance(part.get(name), str):
                self._reasoning_field = name
                self._reasoning.append(part[name])
                self._on_delta("reasoning", part[name])
                break
        if isinstance(part.get("content"), list):
            said = "".join(text(piece, "text") for piece in tables(part, "content"))
        else:
            said = text(part, "content")
        if refusal := text(part, "refusal"):
            self._finish = "content_filter"
        self._text.append(said + refusal)
        self._on_delta("text", said + refusal)
        for position, fragment in enumerate(tables(part, "tool_calls")):
            key = count(fragment, "index") if streamed and "index" in fragment else position
            function = table(fragment, "function")
            if "index" not in fragment and not fragment.get("id") and function.get("name"):
                self._open.pop(key, None)  # Gemini sends each call whole, and may not tell them apart.
            self._add_call(key, text(fragment, "id"), function).opaque.update(of_call(fragment))
        if (legacy := table(part, "function_call")) and not part.get("tool_calls"):
            self._add_call("legacy", "", legacy)

    def _add_call(self, key: Any, call_id: str, function: Json) -> _Call:
        call, name = self._open.get(key), text(function, "name")
        # Ollama gives every call index 0, so a named fragment with a new id starts a new call too.
        if call is None or (name and call_id and call.id and call_id != call.id):
            call = self._open[key] = _Call(call_id)
            self._calls.append(call)
        call.id = call.id or call_id
        if name != call.name:  # Some servers repeat the name in every fragment.
            call.name += name
        call.arguments.append(argument_text(function.get("arguments")))
        return call

    def _native(self) -> str:
        message, calls = self._opaque.whole(), [call.opaque for call in self._calls]
        if message or any(calls):
            kept = {"reasoning": self._reasoning_field, "message": message, "calls": calls}
            return wire.keep_native("chat", kept)
        return wire.keep_native("chat", self._reasoning_field) if self._reasoning_field else ""

    def reply(self) -> Reply:
        if not (self.done or self._finish) or self._finish in _ABORTED:
            raise wire.Unfinished
        if not self._chosen:
            raise wire.MalformedReply("it has no `choices`")
        usage = self._usage
        return Reply(
            text=wire.joined(self._text),
            calls=tuple(ToolCall(call.name, wire.joined(call.arguments), call.id) for call in self._calls),
            stop=_STOPS.get(self._finish, "end"),
            usage=Usage(
                count(usage, "prompt_tokens"),
                count(usage, "completion_tokens"),
                count(table(usage, "prompt_tokens_details"), "cached_tokens")
                or count(usage, "prompt_cache_hit_tokens"),
                count(table(usage, "completion_tokens_details"), "reasoning_tokens"),
            ),
            reasoning=wire.joined(self._reasoning),
            native=self._native(),
        )


WIRE = wire.Wire("/chat/completions", body, ChatReader)
