"""Conversations that outlast their adapter, and steps that are delivered again. No framework is needed."""

import asyncio
import json
import threading
import time
from dataclasses import replace

import jsonschema
import pytest
from adapters.contract import ROOT, last_events, shop
from sessions import eventually, records

from coderuntime import Approval, ConfigError, Limits, Policy, ReplayError, Runtime, SessionError
from coderuntime.adapters._lasting import LastingBridge
from coderuntime.adapters._questions import answers_in
from coderuntime.adapters._steps import Step
from coderuntime.adapters._tools import function_tool

POLICY = Policy(allow=["tools.price"], ask=["tools.refund"])


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=POLICY, audit=tmp_path_factory.mktemp("logs"), approver="pause") as made:
        yield made


@pytest.fixture
def chat(runtime, request):
    return Chat(runtime, request.node.name)


class Chat:
    """Each step goes through a new adapter, which knows only what the log holds."""

    def __init__(self, runtime, key):
        self.runtime, self.key = runtime, key
        functions, self.done = shop()
        self.tools = [function_tool(each.__name__, each) for each in functions]

    def step(self, code, **more):
        prelude = "price, refund = caps.tools.price, caps.tools.refund"
        return Step(**{"key": self.key, "code": code, "tools": self.tools, "prelude": prelude, **more})

    def run(self, step, **options):
        bridge = LastingBridge("test", runtime=self.runtime, **{"lasting": True, **options})
        try:
            return bridge.run(step)
        finally:
            bridge.close()


def approving(step, paused):
    return replace(step, answers={each.id: Approval(True) for each in paused.pending})


def test_an_answer_counts_only_for_the_request_that_it_names(chat):
    step = chat.step("refund(1), refund(2)", turn="t")
    yes = approving(step, chat.run(step))
    second = chat.run(yes)
    assert chat.run(yes).pending == second.pending
    assert ([each.args for each in second.pending], chat.done) == ([{"amount": 2}], [1])


def test_a_step_that_is_delivered_again_gets_its_result_and_leaves_a_later_one_waiting(chat):
    step, later = chat.step("refund(1)", turn="t"), chat.step("refund(1)", turn="next")
    yes = approving(step, chat.run(step))
    assert chat.run(yes).value == "refunded 1"
    waiting = chat.run(later)
    assert [chat.run(each).observation for each in (yes, step)] == ["'refunded 1'"] * 2
    assert (chat.done, chat.run(later).pending) == ([1], waiting.pending)


def test_one_resume_in_several_threads_at_once_has_one_effect(chat):
    step, results = chat.step("refund(1)", turn="t"), []
    yes = approving(step, chat.run(step))
    threads = [threading.Thread(target=lambda: results.append(chat.run(yes).value)) for _ in range(3)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert (results, chat.done) == (["refunded 1"] * 3, [1])


def test_answers_for_a_snippet_that_the_log_lacks_run_nothing(chat):
    step = chat.step("refund(1)", turn="t")
    paused = chat.run(step)
    with pytest.raises(SessionError, match="log does not have"):
        chat.run(replace(approving(step, paused), key="another"))
    refused = chat.run(replace(step, key="another", answers={paused.pending[0].id: Approval(False)}))
    assert "nothing ran" in refused.observation and chat.done == []


def test_a_request_can_be_answered_outside_the_framework(chat):
    step = chat.step("refund(1)", turn="t")
    (request,) = chat.run(step).pending
    assert request in chat.runtime.pending()
    chat.runtime.decide(request.session_id, request.id, True)
    assert (chat.run(step).value, chat.done) == ("refunded 1", [1])


def test_a_late_yes_is_a_refusal(make_runtime):
    chat = Chat(make_runtime(policy=POLICY, approver="pause", approval_seconds=0.2), "a")
    step = chat.step("refund(1)", turn="t")
    paused = chat.run(step)
    time.sleep(0.2)
    assert "expired" in chat.run(approving(step, paused)).observation and chat.done == []


def test_a_step_that_nothing_could_resume_is_refused_its_approval(chat):
    assert "can't pause" in chat.run(chat.step("refund(1)")).observation and chat.done == []


def test_a_changed_tool_stops_a_resume_but_not_the_conversation(chat):
    step = chat.step("price('tea'), refund(1)", turn="t", agent="shop")
    yes, fewer = approving(step, chat.run(step)), chat.tools[1:]
    with pytest.raises(ReplayError, match=r"tools\.price"):
        chat.run(replace(yes, tools=fewer))
    assert chat.run(yes).ok and chat.done == [1]
    chat.run(chat.step("n = price('tea')", agent="shop"))
    for tools in (fewer, []):
        assert chat.run(chat.step("n", agent="shop", tools=tools)).value == 4


def test_a_snippet_that_pauses_still_tells_of_the_one_that_it_cancelled(chat):
    first = chat.step("n = 3\nrefund(1), refund(2)", turn="t")
    chat.run(approving(first, chat.run(first)))
    instead = chat.step("refund(3)", turn="next")
    told = chat.run(approving(instead, chat.run(instead))).observation
    assert all(text in told for text in ("was cancelled", "tools.refund, 1 call: amount=1", "refunded 3"))
    assert "variables are gone" not in told and chat.done == [1, 3]


def test_only_the_same_user_and_agent_get_a_conversation(chat):
    class User:
        def __repr__(self):
            return "User()"

    look = chat.step("'secret' in globals()")
    chat.run(chat.step("secret = 1"))
    others = [{"key": (chat.key,)}, {"agent": "b"}, {"traits": ["b"]}, {"labels": {"user": "b"}}]
    assert [chat.run(replace(look, **each)).value for each in others] == [False] * 4
    terms = [{"policy": Policy()}, {"limits": Limits(calls=5)}, {"timezone": "UTC"}, {"labels": {"a": "b"}}]
    assert [chat.run(look, **each).value for each in terms] == [False] * 4
    assert chat.run(look).value is True
    bridge, ann = LastingBridge("test", runtime=chat.runtime), User()
    bridge.run(chat.step("secret = 1", key=ann))
    assert [bridge.run(replace(look, key=each)).value for each in (User(), ann)] == [False, True]
    bridge.close()


def test_a_conversation_outlasts_its_adapter_only_where_that_was_asked_for(chat, make_runtime):
    plain = Chat(make_runtime(), "1")
    for each, kept in ((plain, False), (chat, True)):
        each.run(Step(each.key, "secret = 1"), lasting=None)
        assert each.run(Step(each.key, "'secret' in globals()"), lasting=None).value is kept
    with pytest.raises(ConfigError, match="lasting=False"):
        chat.run(chat.step("1"), lasting=False)


def test_programs_that_have_the_default_folder_share_no_conversation(make_runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    chat = Chat(make_runtime(audit=None, approver="pause"), "1")

    def knows(program, folder):
        monkeypatch.setattr("sys.argv", [program])
        monkeypatch.chdir(folder)
        return chat.run(Step("1", "known = 'known' in globals(); known", agent="agent")).value

    starts = [("a.py", tmp_path), ("b.py", tmp_path), ("/bin/serve", tmp_path), ("/bin/serve", "/")]
    assert [knows(*each) for each in [*starts, starts[0]]] == [False, False, False, False, True]


def test_the_end_of_a_frameworks_run_does_not_cancel_the_run_that_resumes_it(make_runtime):
    bridge = LastingBridge("test", runtime=make_runtime(policy=Policy(allow=["tools.*"]), approver="pause"))
    runs, tidied = [threading.Event(), threading.Event()], threading.Event()

    def collect():
        bridge.conversations.after_collection(after := threading.Event(), tidied.set)
        del runs[0], after
        return tidied.wait(60)

    step = Step("a", "1", [function_tool("collect", collect)])
    bridge.run(replace(step, owner=runs[0]))
    assert bridge.run(replace(step, code="caps.tools.collect()", owner=runs[1])).value is True
    runs.clear()
    assert eventually(lambda: last_events(bridge.runtime.audit) == ["session.end"])
    bridge.close()


def test_a_log_of_digests_still_knows_a_step_and_what_the_policy_has_counted(make_runtime):
    twice = Policy(rules=[{"decision": "allow", "calls": ["tools.refund"], "max_calls": 2}])
    chat = Chat(make_runtime(policy=twice, audit_values="digests"), "a")
    seen = [chat.run(chat.step(f"refund({n})", turn=f"t{n}")).observation for n in (1, 1, 2, 3)]
    assert "not run again" in seen[1] and "PermissionDenied" in seen[3] and chat.done == [1, 2]


def test_a_damaged_log_refuses_the_steps(make_runtime, caplog):
    chat = Chat(make_runtime(policy=Policy(allow=["tools.*"])), "a")
    log = chat.runtime.audit / f"{chat.run(chat.step('1')).session_id}.jsonl"
    log.write_text(log.read_text().replace('"run":1', '"run":7', 1))
    refused = chat.run(chat.step("refund(1)"))
    assert (refused.error.kind, chat.done) == ("audit", [])
    assert log.stem in caplog.text and log.stem not in refused.observation


def test_its_own_bounds_hold(make_runtime):
    runtime = make_runtime()
    bridge = LastingBridge("test", runtime=runtime, lasting=True, max_sessions=1, idle_seconds=0.5)
    for key in "ab":
        asyncio.run(bridge.arun(Step(key, f"n = {key!r}")))
    assert "session.end" in last_events(runtime.audit)
    assert eventually(lambda: last_events(runtime.audit) == ["session.end"] * 2)
    assert bridge.run(Step("a", "n")).value == "a"
    bridge.close()


def test_the_same_code_in_a_later_turn_takes_over_the_paused_run(chat):
    first, again = (chat.step("price('tea'), refund(1)", turn=turn) for turn in ("t", "next"))
    paused = chat.run(first)
    assert chat.run(again).pending == paused.pending
    assert chat.run(approving(again, paused)).ok and chat.run(first).ok and chat.done == [1]
    log = chat.runtime.audit / f"{paused.session_id}.jsonl"
    assert len(records(log, "call.start")) == 2
    marks, schema = records(log, "agent.snippet"), (ROOT / "coderuntime/audit/log.schema.json").read_text()
    assert ["takes_over" in each for each in marks] == [False, False, True]
    for each in marks:
        jsonschema.validate(each, json.loads(schema))


def test_it_works_on_either_store_and_with_encrypted_values(make_runtime, either_store):
    secret = {"audit_values": "encrypted", "audit_secret": b"k" * 32}
    chat = Chat(make_runtime(policy=POLICY, approver="pause", audit=either_store, **secret), "a")
    step = chat.step("refund(1)", turn="t")
    yes = approving(step, chat.run(step))
    assert ([chat.run(yes).value for _ in range(2)], chat.done) == (["refunded 1"] * 2, [1])


def test_only_a_real_yes_or_no_is_an_answer():
    unclear = {"a": "no", "b": 1, "c": {"approved": "yes"}, "d": None, "e": {}}
    assert [answers_in(each, "test") for each in (True, "yes", {"a": True}, {"approvals": unclear})] == [
        {}
    ] * 4
    given = {"a": True, "b": {"approved": False, "by": "bob", "reason": "no"}, "c": Approval(True, "cy")}
    assert list(answers_in({"approvals": given}, "test", by="ann").values()) == [
        Approval(True, "ann", "", "test"),
        Approval(False, "bob", "no", "test"),
        Approval(True, "cy", "", "test"),
    ]
