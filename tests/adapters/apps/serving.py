"""What the three applications share. Each serves every request in a process of its own, as replicas do.

An application imports its framework once and then forks for each line of JSON on its input, so nothing but
the folder passes from one request to the next. Its model is scripted: a user's message is a JSON list of
turns, each a list of snippets, and the model sends them and then says "done".
"""

import json
import os
import sys
from pathlib import Path

from coderuntime import Policy

POLICY = {"allow": ["tools.mail"], "ask": ["tools.refund"]}


def tools(folder):
    """Each effect adds a line to a file."""

    def happen(text):
        with open(folder / "effects", "a") as file:
            print(text, file=file)
        return text

    def mail(to: str) -> str:
        """Send a mail."""
        text = happen(f"mail {to}")
        if to == "crash":
            os._exit(0)
        return text

    def refund(amount: int) -> str:
        """Pay money back."""
        return happen(f"refund {amount}")

    return [mail, refund]


def options(request):
    audit = request["folder"] / request.get("audit", "logs")
    return {"policy": Policy(**POLICY), "audit": audit, "approver": "pause"}


def next_snippets(script, replies_so_far):
    turns = json.loads(script)
    return turns[replies_so_far] if replies_so_far < len(turns) else []


def serve(handle):
    for line in sys.stdin:
        request = json.loads(line)
        request["folder"] = Path(request["folder"])
        if (child := os.fork()) == 0:
            try:
                reply = handle(request)
            except Exception as error:
                reply = {"raised": f"{type(error).__name__}: {error}"}
            (request["folder"] / "reply").write_text(json.dumps(reply))
            os._exit(0)
        os.waitpid(child, 0)
        print(flush=True)
