"""Apart from the rest, so that a server in its own process need not import pytest."""

import json
import re

from coderuntime.agent.model import Reply, ToolCall


class EchoModel:
    """Scripted: it runs what follows the task's first line as code, then answers with what it saw."""

    name = "scripted"

    def complete(self, request):
        if request.messages[-1].role == "tool":
            reply = Reply(f"I saw: {request.messages[-1].content}")
        else:
            code = json.dumps({"code": request.messages[0].content.partition("\n")[2]})
            reply = Reply("Let me work that out.", (ToolCall("run_python", code, "one"),))
        for word in re.findall(r"\S+\s*", reply.text):
            request.on_delta("text", word)
        return reply
