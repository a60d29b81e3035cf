"""Give an OpenAI model one tool, run_python: python examples/openai_client.py MODEL "TASK"."""

import sys

from openai import OpenAI

from coderuntime import Policy, Runtime
from coderuntime.adapters.clients import answer, tool_definition
from coderuntime.capabilities import Files

client, messages = OpenAI(), [{"role": "user", "content": sys.argv[2]}]
with Runtime([Files(".")], policy=Policy(allow=["fs.read"])) as runtime, runtime.session() as session:
    tools = [tool_definition(session, "chat")]
    for _ in range(20):
        reply = client.chat.completions.create(model=sys.argv[1], messages=messages, tools=tools).choices[0]
        if not reply.message.tool_calls:
            print(reply.message.content)
            sys.exit()
        messages += [reply.message, *(answer(session, call) for call in reply.message.tool_calls)]
sys.exit("No answer after 20 steps.")
