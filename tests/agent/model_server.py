"""A scripted model behind real HTTP on loopback, speaking all three protocols."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROTOCOLS = ("chat", "responses", "messages")


@dataclass
class Turn:
    """A reply, to be rendered in whichever protocol asks. `calls` are (name, arguments as text)."""

    text: str = ""
    calls: tuple = ()
    reasoning: str = ""
    cut: bool = False
    drop_last: int = 0
    """How many events the stream loses at its end."""


@dataclass
class Raw:
    """A response as given. `drip` is then sent again and again, until the client goes away."""

    body: bytes | str | dict
    status: int = 200
    headers: dict = field(default_factory=dict)
    drip: bytes | None = None


def python(code, **options):
    return Turn(calls=(("run_python", json.dumps({"code": code})),), **options)


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]] if text else []


def chat(turn, tag):
    head = {"id": "c", "created": 1, "model": "m"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    usage["prompt_tokens_details"] = {"cached_tokens": 60}
    calls = [
        {"id": f"{tag}_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(turn.calls)
    ]
    finish = "length" if turn.cut else "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": turn.text or None, "tool_calls": calls or None}
    message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    deltas = [{"role": "assistant"}]
    deltas += [{"reasoning_content": part} for part in halves(turn.reasoning)]
    deltas += [{"content": part} for part in halves(turn.text)]
    for n, call in enumerate(calls):
        deltas.append({"tool_calls": [{**call, "index": n, "function": {"name": call["function"]["name"]}}]})
    for n, call in enumerate(calls):
        for part in halves(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": n, "function": {"arguments": part}}]})
    chunk = {**head, "object": "chat.completion.chunk"}
    events = [{**chunk, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events.append({**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})
    events += [{**chunk, "choices": [], "usage": usage}, "[DONE]"]
    return {**head, "object": "chat.completion", "choices": [choice], "usage": usage}, events


def responses(turn, tag):
    items, events = [], []
    if turn.reasoning:
        summary = [{"type": "summary_text", "text": turn.reasoning}]
        items.append(
            {"type": "reasoning", "id": f"rs_{tag}", "summary": summary, "encrypted_content": "sealed"}
        )
    if turn.text:
        content = [{"type": "output_text", "text": turn.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "status": "completed"}
        items.append({**message, "content": content, "phase": "commentary"})
    for n, (name, arguments) in enumerate(turn.calls):
        ids = {"id": f"fc_{tag}_{n}", "call_id": f"{tag}_{n}"}
        items.append({"type": "function_call", **ids, "name": name, "arguments": arguments})
    for index, item in enumerate(items):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            delta = {"type": "response.output_text.delta", **place, "content_index": 0, "logprobs": []}
            events += [{**delta, "delta": part} for part in halves(turn.text)]
        elif item["type"] == "function_call":
            delta = {"type": "response.function_call_arguments.delta", **place}
            events += [{**delta, "delta": part} for part in halves(item["arguments"])]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    status = "incomplete" if turn.cut else "completed"
    whole = {
        "id": "r", "object": "response", "created_at": 1, "model": "m", "output": items, "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if turn.cut else None,
        "parallel_tool_calls": True, "tool_choice": "auto", "tools": [],
        "usage": {
            "input_tokens": 100, "output_tokens": 10, "total_tokens": 110,
            "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 4},
        },
    }  # fmt: skip
    events.append({"type": f"response.{status}", "response": whole})
    return whole, [{**event, "sequence_number": n} for n, event in enumerate(events)]


def messages(turn, tag):
    streamed = []  # Each block whole, as it starts, and its deltas.
    if turn.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": part} for part in halves(turn.reasoning)]
        deltas.append({"type": "signature_delta", "signature": "sealed"})
        block = {"type": "thinking", "thinking": turn.reasoning, "signature": "sealed"}
        streamed.append((block, {**block, "thinking": "", "signature": ""}, deltas))
        streamed.append(({"type": "redacted_thinking", "data": "opaque"},) * 2 + ([],))
    if turn.text:
        deltas = [{"type": "text_delta", "text": part} for part in halves(turn.text)]
        streamed.append(({"type": "text", "text": turn.text}, {"type": "text", "text": ""}, deltas))
    for n, (name, arguments) in enumerate(turn.calls):
        block = {"type": "tool_use", "id": f"{tag}_{n}", "name": name, "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(arguments)]
        try:
            streamed.append(({**block, "input": json.loads(arguments)}, block, deltas))
        except ValueError:
            streamed.append((block, block, deltas))
    stop = "max_tokens" if turn.cut else "tool_use" if turn.calls else "end_turn"
    usage = {"input_tokens": 30, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 10}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
    events = [
        {"type": "message_start", "message": {**head, "content": [], "usage": usage | {"output_tokens": 1}}}
    ]
    for index, (_, start, deltas) in enumerate(streamed):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}})
    events.append({"type": "message_stop"})
    content = [block for block, _, _ in streamed]
    return {**head, "content": content, "stop_reason": stop, "usage": usage | {"output_tokens": 10}}, events


RENDER = {"chat": chat, "responses": responses, "messages": messages}


def sse(events):
    return "".join(
        f"data: {event}\n\n"
        if isinstance(event, str)
        else f"event: {event.get('type', 'message')}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n"
        for event in events
    ).encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append(body)
        server.headers.append({name.lower(): value for name, value in self.headers.items()})
        server.paths.append(self.path)
        answer = server.script.pop(0) if server.script else Raw("the script has ended", 400)
        if isinstance(answer, Turn):
            protocol = next(name for name in PROTOCOLS if name in self.path)
            whole, events = RENDER[protocol](answer, f"id{len(server.requests)}")
            answer = Raw(sse(events[: len(events) - answer.drop_last]) if body["stream"] else whole)
        data = json.dumps(answer.body) if isinstance(answer.body, dict) else answer.body
        try:
            self.send_response(answer.status)
            for name, value in answer.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data.encode() if isinstance(data, str) else data)
            while answer.drip is not None and not server.closing.wait(0.02):
                self.wfile.write(answer.drip)
        except OSError:
            pass

    def log_message(self, *args):
        pass


class ModelServer(ThreadingHTTPServer):
    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script = list(script)
        self.requests, self.headers, self.paths = [], [], []
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
