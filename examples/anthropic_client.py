"""Give an Anthropic model one tool, run_python: python examples/anthropic_client.py MODEL "TASK"."""

import sys

from anthropic import Anthropic

from coderuntime import Policy, Runtime
from coderuntime.adapters.clients import answer, tool_definition
from coderuntime.capabilities import Files

client, messages = Anthropic(), [{"role": "user", "content": sys.argv[2]}]
with Runtime([Files(".")], policy=Policy(allow=["fs.read"])) as runtime, runtime.session() as session:
    tools = [tool_definition(session, "anthropic")]
    for _ in range(20):
        reply = client.messages.create(model=sys.argv[1], max_tokens=4096, messages=messages, tools=tools)
        if not (results := [answer(session, block) for block in reply.content if block.type == "tool_use"]):
            print("".join(block.text for block in reply.content if block.type == "text"))
            sys.exit()
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
sys.exit("No answer after 20 steps.")
