"""An agent whose state is in LangGraph's SQLite checkpointer."""

import uuid

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command
from serving import next_snippets, options, serve, tools

from coderuntime.adapters.langchain import CodeTool


class ScriptedModel(BaseChatModel):
    _llm_type = "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, **options):
        start = max(at for at, each in enumerate(messages) if each.type == "human")
        snippets = next_snippets(messages[start].content, sum(each.type == "ai" for each in messages[start:]))
        calls = [{"name": "run_python", "args": {"code": each}, "id": uuid.uuid4().hex} for each in snippets]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("done", tool_calls=calls))])


def handle(request):
    folder, user = request["folder"], request.get("user", "ann")
    config = {"configurable": {"thread_id": "chat", "user_id": user}}
    with (
        CodeTool(tools(folder), **options(request)) as tool,
        SqliteSaver.from_conn_string(folder / "graph.db") as saver,
    ):
        agent = create_agent(ScriptedModel(), [tool], checkpointer=saver, name=request.get("agent", "shop"))
        if "say" in request:
            given = {"messages": [request["say"]]}
        elif "answers" in request:
            said = {"by": "boss", "reason": "too much"}
            approvals = {id: {"approved": yes, **said} for id, yes in request["answers"].items()}
            given = Command(resume=dict.fromkeys(request["state"], {"approvals": approvals}))  # noqa: RUF024
        else:
            given = None
        state = agent.invoke(given, config, durability="sync")
    interrupts = state.get("__interrupt__", [])
    asked = {each["id"]: each for interrupt in interrupts for each in interrupt.value["requests"]}
    return {
        "asked": list(asked.values()),
        "seen": [each.content for each in state["messages"] if each.type == "tool"],
        "state": [each.id for each in interrupts],
    }


serve(handle)
