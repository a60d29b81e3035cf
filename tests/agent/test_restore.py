import json
import threading

import pytest
from agent.scripts import code, fence, last_seen, tag

from coderuntime import ReplayError, SessionError
from coderuntime.agent import Agent, Reply, ScriptedModel, ToolCall, Usage, is_agent_log, prompts

ORDERS = ["a", "big1", "b"]
SCRIPTS = {
    "code": code(f"for order in {ORDERS}: caps.shop.refund(order)"),
    "json": Reply(calls=tuple(ToolCall("shop_refund", json.dumps({"order": order})) for order in ORDERS)),
    "tags": "\n".join(tag("shop_refund", {"order": order}) for order in ORDERS),
}


@pytest.mark.parametrize("mode", SCRIPTS)
def test_a_paused_task_goes_on_in_its_own_mode_with_no_effect_repeated(runtime, refunded, mode):
    paused = Agent(runtime, ScriptedModel([SCRIPTS[mode]]), mode=mode).run("Go.")
    assert (paused.stop_reason, refunded) == ("paused", ["a"])
    assert paused.to_data()["pending"][0]["resources"] == ["big1"]
    agent = Agent(runtime, ScriptedModel(["done"]))
    assert agent.resume(paused.session_id).stop_reason == "paused"
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    done = agent.resume(paused.session_id)
    assert (done.answer, done.steps, done.usage.requests, refunded) == ("done", 2, 2, ORDERS)
    assert agent.resume(paused.session_id) == done


def test_the_paused_session_object_can_go_on(runtime, refunded):
    agent = Agent(runtime, ScriptedModel([SCRIPTS["code"], "done"]))
    with runtime.session() as session:
        [request] = agent.run("Go.", session=session).pending
        runtime.decide(session.id, request.id, True)
        assert (agent.resume(session).answer, refunded) == ("done", ORDERS)


def test_a_crash_after_any_record_repeats_no_effect(runtime, refunded, records):
    """The log is cut after each of its lines in turn, which is all that a killed host leaves."""
    script = [
        Reply(calls=(code("x = 7; caps.shop.refund('a')"), code("caps.shop.refund('b')"))),
        Reply("", stop="length"),
        code("print(x)"),
        "done",
    ]

    def agent():
        replies = [lambda request: script[sum(m.role == "assistant" for m in request.messages)]] * 9
        return Agent(runtime, ScriptedModel(replies), verify={"ok": lambda _: True})

    first = agent()
    whole = first.run("Go.")
    log = runtime.audit / f"{whole.session_id}.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)
    for kept in range(2, len(lines)):
        log.write_bytes(b"".join(lines[:kept]))
        before = records(runtime, whole.session_id)
        started = [record["args"]["order"] for record in before if record["event"] == "call.start"]
        refunded.clear()
        again = agent()
        result = again.resume(whole.session_id)
        assert (started + refunded, result.answer, result.verified, result.steps) == (
            ["a", "b"],
            "done",
            True,
            4,
        )
        if before[-1]["event"] == "call.start":
            assert "OutcomeUnknown" in str(again.model.requests[0].messages)
        elif again.model.requests:
            assert again.model.requests[-1].messages == first.model.requests[-1].messages


def test_a_stopped_task_goes_on_with_its_variables_and_what_it_spent(runtime):
    spent = Reply(fence("x = 6 * 7"), usage=Usage(100, 5))
    stopped = Agent(runtime, ScriptedModel([spent]), max_steps=1, verify={"old": lambda _: True}).run("Go.")
    assert (
        Agent(runtime, ScriptedModel([]), token_budget=105).resume(stopped.session_id).stop_reason == "budget"
    )
    model = ScriptedModel([fence("x"), "done"])
    result = Agent(runtime, model).resume(stopped.session_id)
    assert "42" in last_seen(model)
    assert (result.answer, result.verified, result.ok) == ("done", None, False)


def test_code_that_the_log_holds_only_redacted_is_not_run(runtime, refunded):
    with runtime.session() as session:
        session.conceal("order-canary")
        Agent(runtime, ScriptedModel([code("caps.shop.refund('order-canary')"), "done"])).run(
            "Go.", session=session
        )
    lines = session.log.read_bytes().splitlines(keepends=True)
    session.log.write_bytes(b"".join(lines[:4]))
    model = ScriptedModel(["done"])
    Agent(runtime, model).resume(session.id)
    assert (last_seen(model), refunded) == (prompts.REDACTED, ["order-canary"])


def test_a_log_without_a_task_or_without_values_is_refused(runtime, make_runtime):
    plain = runtime.run("1")
    assert not is_agent_log(runtime.audit / f"{plain.session_id}.jsonl")
    with pytest.raises(SessionError, match="No agent ran"):
        Agent(runtime, ScriptedModel([])).resume(plain.session_id)
    agent = Agent(make_runtime(audit_values="digests"), ScriptedModel([]))
    with pytest.raises(ReplayError, match="digests"):
        agent.resume(agent.run("Go.").session_id)


def test_code_that_the_application_ran_meanwhile_is_not_taken_for_the_agents(runtime, refunded):
    cancel = threading.Event()

    def stop_at_first_result(event):
        if event.kind == "observation":
            cancel.set()

    agent = Agent(runtime, ScriptedModel([Reply(calls=(code("1"), code("caps.shop.refund('a')"))), "done"]))
    with runtime.session() as session:
        stopped = agent.run("Go.", session=session, cancel=cancel, on_event=stop_at_first_result)
        assert (stopped.stop_reason, refunded) == ("cancelled", [])
        session.run("2")
        assert (agent.resume(session).answer, refunded) == ("done", ["a"])
