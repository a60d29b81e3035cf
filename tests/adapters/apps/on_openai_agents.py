"""An agent whose state is a `RunState`, as JSON."""

import asyncio
import json
import uuid

from agents import Agent, Model, ModelResponse, RunConfig, Runner, RunState, Usage, function_tool
from agents.testing import assistant_message, function_call
from serving import next_snippets, options, serve, tools

from coderuntime.adapters.openai_agents import CodeTool


class ScriptedModel(Model):
    async def get_response(self, system_instructions, input, *args, **options):
        replies = {each["call_id"].partition("-")[0] for each in input if each.get("type") == "function_call"}
        made = [
            function_call("run_python", {"code": each}, call_id=f"{len(replies)}-{uuid.uuid4().hex}")
            for each in next_snippets(input[0]["content"], len(replies))
        ]
        return ModelResponse(made or [assistant_message("done")], Usage(), None)

    stream_response = None


async def handle(request):
    named = {} if request.get("unnamed") else {"conversation": lambda ctx: ctx.context["user"]}
    context = {"user": request.get("user", "ann")}
    with CodeTool(map(function_tool, tools(request["folder"])), **named, **options(request)) as tool:
        agent = Agent(request.get("agent", "shop"), tools=[tool])
        given = request.get("say") or await RunState.from_string(agent, request["state"])
        for item in [] if "say" in request else given.get_interruptions():
            answer = item.name == "run_python" or request["answers"].get(json.loads(item.arguments)["id"])
            if answer:
                given.approve(item)
            elif answer is False:
                given.reject(item, rejection_message="too much")
        given_context = {"context": context} if "say" in request else {}
        result = await Runner.run(agent, given, run_config=RunConfig(model=ScriptedModel()), **given_context)
    asked = [each for each in result.interruptions if each.name == "tools.refund"]
    return {
        "asked": [json.loads(each.arguments) for each in asked],
        "seen": [item.output for item in result.new_items if item.type == "tool_call_output_item"],
        "state": result.to_state().to_string(),
    }


serve(lambda request: asyncio.run(handle(request)))
