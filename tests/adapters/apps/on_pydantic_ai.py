"""An agent whose state is its messages, as JSON."""

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelMessagesTypeAdapter, ToolDenied
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from serving import next_snippets, options, serve, tools

from coderuntime.adapters.pydantic_ai import CodeMode


def scripted_model(messages, info):
    prompts = [
        (at, p) for at, each in enumerate(messages) for p in each.parts if p.part_kind == "user-prompt"
    ]
    start, prompt = prompts[-1]
    snippets = next_snippets(prompt.content, sum(each.kind == "response" for each in messages[start:]))
    return ModelResponse(
        [ToolCallPart("run_python", {"code": each}) for each in snippets] or [TextPart("done")]
    )


def results(waiting, answers):
    """A plain yes or no to the question where that says it all, and otherwise an answer for each request."""
    made = DeferredToolResults(answered_by=dict.fromkeys(waiting, "boss"))
    for call, question in waiting.items():
        said = {answers.get(each["id"]) for each in question["requests"]}
        made.approvals[call] = ToolDenied("too much") if said == {False} else True
        made.metadata[call] = {"approvals": answers} if said - {True} and said != {False} else question
    return made


def handle(request):
    state = request.get("state", {"messages": "[]", "waiting": {}})
    history = ModelMessagesTypeAdapter.validate_json(state["messages"])
    if "say" in request and state["waiting"]:  # pydantic-ai takes no prompt after a call without an answer.
        del history[-1]
    with CodeMode(**options(request)) as mode:
        agent = Agent(
            FunctionModel(scripted_model),
            name=request.get("agent", "shop"),
            tools=tools(request["folder"]),
            capabilities=[mode],
            output_type=[str, DeferredToolRequests],
        )
        result = agent.run_sync(
            request.get("say"),
            message_history=history,
            deferred_tool_results=results(state["waiting"], request["answers"])
            if "answers" in request
            else None,
            conversation_id="chat",
            user_id=request.get("user", "ann"),
        )
    questions = {} if result.output == "done" else result.output.metadata
    parts = [part for each in result.all_messages() for part in each.parts]
    return {
        "asked": [each for question in questions.values() for each in question["requests"]],
        "seen": [part.content for part in parts if part.part_kind == "tool-return"],
        "state": {
            "messages": result.all_messages_json().decode(),
            "waiting": questions,
        },
    }


serve(handle)
