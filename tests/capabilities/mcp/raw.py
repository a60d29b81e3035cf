"""An MCP server without the SDK, so that it starts fast and may break the rules: `raw.py PAGES_FILE`.

The file holds each page of tools/list by its cursor, and the first under "start". `echo` gives its `texts`
back, `announce` says that the list has changed, and any other tool gives its name and the environment.
"""

import json
import os
import sys
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments, _meta=None):
    if name == "announce":
        send(method="notifications/tools/list_changed")
    if name == "echo":
        return {"content": [{"type": "text", "text": text} for text in arguments["texts"]]}
    for step in arguments.get("steps", ()):
        send(method="notifications/progress", params={"progressToken": _meta["progressToken"], **step})
    with open(sys.argv[1] + ".calls", "a") as calls:
        print(name, file=calls)
    return {"content": [], "structuredContent": {"tool": name, "env": dict(os.environ), "cwd": os.getcwd()}}


for line in sys.stdin:
    asked = json.loads(line)
    params = asked.get("params", {})
    if asked["method"] == "initialize":
        about = {
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "r", "version": "1"},
        }
        send(id=asked["id"], result={"protocolVersion": "2025-11-25", **about})
    elif asked["method"] == "tools/list":
        pages = json.loads(Path(sys.argv[1]).read_text())
        if page := pages.get(params.get("cursor", "start")):
            send(id=asked["id"], result=page)
        else:
            send(id=asked["id"], error={"code": -32602, "message": "no such cursor"})
    elif asked["method"] == "tools/call":
        send(id=asked["id"], result=call(**params))
    elif "id" in asked:
        send(id=asked["id"], error={"code": -32601, "message": "unknown"})
