import pytest
from agent.scripts import code

from coderuntime import Policy
from coderuntime.agent import Agent, RecordedModel, Reply, ScriptedModel, Usage


@pytest.fixture
def delegating(make_runtime, shop):
    rules = [
        {"id": "once", "decision": "allow", "calls": ["shop.refund"], "max_calls": 1},
        {"id": "tainted", "decision": "deny", "calls": ["shop.login"], "after": ["shop.total"]},
    ]
    return make_runtime(
        [shop], policy=Policy(allow=["llm.*", "agent.*", "shop.total", "shop.login"], rules=rules)
    )


def seen(model):
    return "\n".join(request.messages[-1].content for request in model.requests)


def test_delegation_needs_the_policys_leave(runtime):
    model = ScriptedModel([code("caps.llm.ask('hi')"), "done"])
    assert Agent(runtime, model).run("Go.").answer == "done"
    assert "caps.llm" not in model.requests[0].system
    assert model.requests[1].messages[-1].error


def test_a_snippet_puts_slices_to_the_model_through_the_gate(delegating, records):
    def shout(request):
        return Reply(request.messages[0].content.upper(), usage=Usage(1000, 1))

    model = ScriptedModel([code("caps.llm.ask.map(['a', 'b'])"), shout, shout, "done"])
    result = Agent(delegating, model).run("Go.")
    assert model.requests[-1].messages[-1].content == "['A', 'B']"
    assert [r["name"] for r in records(delegating, result.session_id, "call.start")] == ["llm.ask"] * 2
    assert result.usage.requests == 4
    assert Agent(delegating, model).resume(result.session_id).usage == result.usage


def test_a_sub_agent_has_its_parents_labels_and_policy_state_and_a_linked_log(delegating, shop, records):
    model = ScriptedModel(
        [
            code("caps.shop.total('a'); caps.shop.refund('a'); caps.agent.run('Sub.', inputs={'n': 20})"),
            code("caps.shop.refund('b')"),
            code("caps.shop.login(str(n))"),
            code("n + 1"),
            lambda request: f"It is {request.messages[-1].content}",
            lambda request: request.messages[-1].content,
        ]
    )
    result = Agent(delegating, model).run("Go.", labels={"customer": "c42"})
    assert (result.answer, result.usage.requests, shop.refunded) == ("'It is 21'", 6, ["a"])
    [link] = records(delegating, result.session_id, "session.child")
    child = records(delegating, link["child"])
    assert (child[0]["labels"], child[0]["parent"]["session"]) == ({"customer": "c42"}, result.session_id)
    decisions = [(r["decision"], r["rule"]) for r in child if r["event"] == "call.start"]
    assert decisions == [("deny", "once"), ("deny", "tainted")]
    recorded = RecordedModel(delegating.audit / f"{result.session_id}.jsonl")
    assert Agent(delegating, recorded).run("Go.").answer == result.answer


def test_sub_agents_nest_only_so_deep(delegating):
    model = ScriptedModel([code("caps.agent.run('One.')"), code("caps.agent.run('Two.')"), "inner", "outer"])
    assert Agent(delegating, model, max_depth=1).run("Go.").answer == "outer"
    assert "PermissionDenied: Sub-agents may nest 1 deep" in seen(model)


@pytest.mark.parametrize("call", ["caps.llm.ask", "caps.agent.run"])
def test_delegated_work_spends_the_parents_budget(delegating, records, call):
    model = ScriptedModel([code(f"{call}('One.'); {call}('Two.')"), Reply("dear", usage=Usage(9000, 1))])
    result = Agent(delegating, model, token_budget=9000).run("Go.")
    assert (result.stop_reason, len(model.requests)) == ("budget", 2)
    assert "budget of 9000" in records(delegating, result.session_id, "agent.observation")[0]["text"]


def test_cancelling_a_task_stops_its_sub_agent(delegating, shop):
    def cancel(request):
        agent.cancel(session.id)
        return code("import time; time.sleep(60); caps.shop.refund('late')")

    agent = Agent(delegating, ScriptedModel([code("caps.agent.run('Sub.')"), cancel]))
    with delegating.session(capabilities=agent.capabilities) as session:
        assert agent.run("Go.", session=session).stop_reason == "cancelled"
    delegating.close(grace=30)
    assert shop.refunded == []
