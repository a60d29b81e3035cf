"""Lines for scripted models."""

import json

from coderuntime.agent import ToolCall


def code(source):
    return ToolCall("run_python", json.dumps({"code": source}))


def fence(source):
    return f"```python\n{source}\n```"


def tag(name, args):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': args})}\n</tool_call>"


def last_seen(model, request=-1):
    return model.requests[request].messages[-1].content
