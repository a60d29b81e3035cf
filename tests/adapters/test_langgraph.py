"""Approvals as LangGraph's interrupts, in graphs of other shapes than `create_agent`'s."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest
from adapters.contract import run_documented, shop
from sessions import records

from coderuntime import ConfigError, Policy, Runtime

pytest.importorskip("langchain", reason="needs the extra langchain")

from adapters.test_langchain import scripted_model
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import tool
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.runtime import Runtime as GraphRuntime
from langgraph.runtime import ServerInfo
from langgraph.types import Command, interrupt

from coderuntime.adapters.langchain import CodeTool

pytestmark = pytest.mark.usefixtures("offline")
threads = itertools.count()
GO = {"messages": ["Go."]}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    rule = {"decision": "ask", "calls": ["tools.refund"], "args": {"amount": {"minimum": 1}}}
    policy = Policy(allow=["tools.*"], rules=[rule])
    with Runtime(policy=policy, audit=tmp_path_factory.mktemp("logs"), approver="pause") as made:
        yield made


@pytest.fixture
def app(runtime):
    """A refund of 0 needs no approval."""
    functions, done = shop()
    with CodeTool(functions, runtime=runtime) as code:
        yield SimpleNamespace(
            code=code, done=done, config={"configurable": {"thread_id": str(next(threads))}}
        )


def graph_of(*nodes, checkpointer=True):
    graph = StateGraph(MessagesState)
    for at, node in enumerate(nodes):
        graph.add_node(f"node{at}", node).add_edge(START, f"node{at}")
    return graph.compile(checkpointer=InMemorySaver() if checkpointer else None)


def calling(*calls):
    made = [{"name": name, "args": args, "id": f"c{at}"} for at, (name, args) in enumerate(calls)]
    return {"messages": [AIMessage("", tool_calls=made)]}


def yes(state):
    asked = state["__interrupt__"]
    approvals = {each["id"]: True for interrupt in asked for each in interrupt.value["requests"]}
    return Command(resume={each.id: {"approvals": approvals} for each in asked})


def invoker(graph, config, awaited):
    return lambda given: asyncio.run(graph.ainvoke(given, config)) if awaited else graph.invoke(given, config)


def test_an_answer_that_names_no_request_is_asked_again(app):
    agent = create_agent(scripted_model("refund(0), refund(1)"), [app.code], checkpointer=InMemorySaver())
    first = agent.invoke(GO, app.config)
    for unclear in (True, "yes", {"approvals": {"0123456789ab": True}}):
        state = agent.invoke(Command(resume=unclear), app.config)
        assert state["__interrupt__"][0].value == first["__interrupt__"][0].value
    assert app.done == [0]
    assert agent.invoke(yes(state), app.config)["messages"][-1].content == "done"
    assert app.done == [0, 1]


@pytest.mark.parametrize("awaited", [False, True])
def test_a_tool_node_that_runs_all_its_calls_again_repeats_none(app, awaited):
    invoke = invoker(graph_of(ToolNode([app.code])), app.config, awaited)
    snippets = ["refund(0)", "refund(1), refund(2)", "refund(3)"]
    state = invoke(calling(*(("run_python", {"code": each}) for each in snippets)))
    for _ in range(3):
        state = invoke(yes(state))
    assert ("__interrupt__" in state, sorted(app.done)) == (False, [0, 1, 2, 3])


def test_another_tools_interrupt_repeats_no_snippet_where_nothing_pauses(tmp_path):
    @tool
    def confirm() -> str:
        """Asks a person."""
        return interrupt("Sure?")

    (functions, done), config = shop(), {"configurable": {"thread_id": "1"}}
    with CodeTool(functions, policy=Policy(allow=["tools.*"]), audit=tmp_path) as code:
        graph = graph_of(ToolNode([code, confirm]))
        graph.invoke(calling(("run_python", {"code": "refund(1)"}), ("confirm", {})), config)
        state = graph.invoke(Command(resume="sure"), config)
    assert ([each.content for each in state["messages"][1:]], done) == (["'refunded 1'", "sure"], [1])


@pytest.mark.parametrize("awaited", [False, True])
def test_a_node_that_starts_again_repeats_no_snippet_and_keeps_its_own_answers(app, awaited):
    snippet = "refund(0), refund(1)"

    def node(state):
        return {"messages": [app.code.invoke(snippet), interrupt("Again?"), app.code.invoke(snippet)]}

    async def awaiting(state):
        first = await app.code.ainvoke(snippet)
        return {"messages": [first, interrupt("Again?"), await app.code.ainvoke(snippet)]}

    invoke = invoker(graph_of(awaiting if awaited else node), app.config, awaited)
    state = invoke(yes(invoke({"messages": []})))
    assert (state["__interrupt__"][0].value, app.done) == ("Again?", [0, 1])
    state = invoke(yes(invoke(Command(resume="again"))))
    assert (state["messages"][1].content, app.done) == ("again", [0, 1, 0, 1])


def test_an_edit_of_the_state_and_a_replay_of_a_checkpoint_repeat_nothing(app):
    model = scripted_model("refund(0), refund(1)")
    model.messages = itertools.chain(model.messages, ["done"])
    agent = create_agent(model, [app.code], checkpointer=InMemorySaver())
    agent.invoke(GO, app.config)
    paused = agent.get_state(app.config).config
    agent.update_state(app.config, {"messages": []}, as_node="model")
    agent.invoke(yes(agent.invoke(None, app.config)), app.config)
    assert agent.invoke(None, paused)["messages"][-2].content == "('refunded 0', 'refunded 1')"
    assert app.done == [0, 1]


def test_sub_agents_side_by_side_each_pause_and_have_their_own_variables(app):
    helpers = [
        create_agent(scripted_model(f"n = {n}", "refund(n)", "refund(0), n"), [app.code]) for n in (1, 2)
    ]
    graph = graph_of(*helpers)
    state = graph.invoke(yes(graph.invoke(GO, app.config)), app.config)
    assert sorted(app.done) == [0, 0, 1, 2]
    assert {"('refunded 0', 1)", "('refunded 0', 2)"} < {each.content for each in state["messages"]}


def test_one_sub_agent_twice_at_once_cancels_neither(app):
    def helper(n):
        agent = create_agent(scripted_model(f"refund({n})"), [app.code])
        return tool(f"helper{n}", description="Helps.")(lambda: agent.invoke(GO)["messages"][-2].content)

    model = scripted_model()
    model.messages = iter([calling(("helper1", {}), ("helper2", {}))["messages"][0], "done"])
    boss = create_agent(model, [helper(1), helper(2)], checkpointer=InMemorySaver())
    state = boss.invoke(GO, app.config)
    for _ in range(2):
        state = boss.invoke(yes(state), app.config)
    assert [each.content for each in state["messages"][-3:]] == ["'refunded 1'", "'refunded 2'", "done"]


def test_it_follows_langchains_own_review_of_the_snippet(app):
    review = HumanInTheLoopMiddleware({"run_python": True}, interrupt_mode="per_call")
    agent = create_agent(
        scripted_model("refund(1)"), [app.code], middleware=[review], checkpointer=InMemorySaver()
    )
    agent.invoke(GO, app.config)
    state = agent.invoke(Command(resume={"type": "approve"}), app.config)
    assert app.done == []
    assert agent.invoke(yes(state), app.config)["messages"][-2].content == "'refunded 1'"


def test_agents_without_names_and_with_other_tools_share_no_thread(app, runtime):
    with CodeTool(runtime=runtime) as other:
        create_agent(scripted_model("secret = 1"), [app.code]).invoke(GO, app.config)
        state = create_agent(scripted_model("secret"), [other]).invoke(GO, app.config)
    assert "NameError" in state["messages"][-2].content


def test_a_script_with_a_fixed_thread_starts_afresh_and_its_agents_count_together(tmp_path):
    once = Policy(rules=[{"decision": "allow", "calls": ["tools.refund"], "max_calls": 1}])
    (functions, done), config = shop(), {"configurable": {"thread_id": "1"}}
    for _ in range(2):
        with CodeTool(functions, policy=once, audit=tmp_path) as code:
            first = create_agent(scripted_model("n", "n = 1; refund(n)"), [code], name="a")
            second = create_agent(scripted_model("refund(n)"), [code], name="b")
            graph = StateGraph(MessagesState).add_sequence([("a", first), ("b", second)]).add_edge(START, "a")
            said = graph.compile(checkpointer=InMemorySaver()).invoke(GO, config)["messages"]
        assert "NameError" in said[2].content and "PermissionDenied" in said[-2].content
    assert done == [1, 1]


@pytest.mark.parametrize("name", ["_SCRATCHPAD", "_CHECKPOINTER", "_CHECKPOINTS"])
def test_a_version_without_a_private_name_runs_nothing_and_says_so(app, monkeypatch, name):
    monkeypatch.setattr(f"coderuntime.adapters._langgraph.{name}", "renamed")
    agent = create_agent(scripted_model("refund(0)"), [app.code], checkpointer=InMemorySaver())
    with pytest.raises(ConfigError, match="langgraph lacks renamed"):
        agent.invoke(GO, app.config)
    assert app.done == []


def test_without_a_checkpointer_the_call_is_denied(app):
    state = create_agent(scripted_model("refund(1)"), [app.code]).invoke(GO, app.config)
    assert "can't pause" in state["messages"][-2].content and app.done == []


def test_the_user_that_the_server_has_authenticated_is_logged(app, runtime):
    agent = create_agent(scripted_model("refund(1)"), [app.code], checkpointer=InMemorySaver())
    state = agent.invoke(GO, app.config)
    served = GraphRuntime(server_info=ServerInfo("assistant", "graph", SimpleNamespace(identity="ada")))
    agent.invoke(yes(state), {"configurable": {**app.config["configurable"], "__pregel_runtime": served}})
    log = runtime.audit / f"{state['__interrupt__'][0].value['requests'][0]['session_id']}.jsonl"
    assert [each["by"] for each in records(log, "approval.decision")] == ["ada"]


def test_the_documented_block_runs(capsys):
    run_documented("With LangGraph", model=scripted_model("refund(40), refund(60)", answer="Done."))
    assert capsys.readouterr().out == "tools.refund {'amount': 40}\ntools.refund {'amount': 60}\nDone.\n"
