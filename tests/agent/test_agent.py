import asyncio
import json
import threading

import pytest
from agent.model_server import Raw, Turn, python
from agent.scripts import code, fence, last_seen, tag

from coderuntime import ConfigError, Limits
from coderuntime.agent import (
    Agent,
    Endpoint,
    ModelError,
    RecordedModel,
    Reply,
    ScriptedModel,
    ToolCall,
    Usage,
    prompts,
)

REFUND = "caps.shop.refund('a')"


def test_a_task_is_done_and_its_trajectory_logged(runtime, records):
    model = ScriptedModel([code("n = caps.shop.total('abc')"), code("print(n + 1)"), "It is 31."])
    result = Agent(runtime, model).run("Add one.", labels={"customer": "c42"})
    assert (result.answer, result.stop_reason, result.steps, result.verified) == (
        "It is 31.",
        "finished",
        3,
        None,
    )
    assert last_seen(model) == "31"
    assert [tool["name"] for tool in model.requests[0].tools] == ["run_python"]
    assert not model.requests[0].force_tool
    log = records(runtime, result.session_id)
    assert log[0]["labels"] == {"customer": "c42"}
    assert "caps.shop.total(" in log[1]["system"]
    seen = [[message["content"] for message in r["messages"]] for r in log if r["event"] == "model.request"]
    assert seen == [["Add one."], ["Assigned n: int"], ["31"]]
    assert [record["event"] for record in log[-3:]] == ["agent.end", "session.checkpoint", "session.end"]
    assert log[-3]["usage"] == result.to_data()["usage"]


def test_every_mode_gives_the_same_decisions_and_call_records(runtime, records, refunded):
    calls = [
        ("total", {"order": "ab"}),
        ("refund", {"order": "a", "amount": "5"}),
        ("refund", {"order": "locked1"}),
        ("refund", {"amount": 1}),
        ("close", {}),
    ]
    scripts = [
        ({}, [code(f"caps.shop.{name}(**{args})") for name, args in calls]),
        ({"fenced": True}, [fence(f"caps.shop.{name}(**{args})") for name, args in calls]),
        ({"mode": "json"}, [ToolCall(f"shop_{name}", json.dumps(args)) for name, args in calls]),
        ({"mode": "tags"}, [tag(f"shop_{name}", args) for name, args in calls]),
    ]
    keys = ("name", "args", "resources", "effect", "decision", "rule", "status", "result")
    logs = []
    for options, script in scripts:
        result = Agent(runtime, ScriptedModel([*script, "done"]), **options).run("Go.")
        log = records(runtime, result.session_id)
        logs.append([{key: r.get(key) for key in keys} for r in log if r["event"].startswith("call.")])
    assert [record["status"] for record in logs[0][1::2]] == ["ok", "ok", "denied", "invalid", "denied"]
    assert logs == [logs[0]] * 4
    assert refunded == ["a"] * 4


@pytest.mark.parametrize(
    ("options", "script"),
    [
        ({}, [f"I could run {REFUND} with run_python."]),
        ({}, [f"Like this:\n{fence(REFUND)}\nShall I?"]),
        ({}, [code("1"), f"I used:\n{fence(REFUND)}"]),
        ({"fenced": False}, [fence(REFUND)]),
        ({"fenced": True}, [f"<think>\n{fence(REFUND)}\n</think>No."]),
        ({"mode": "json"}, [fence(REFUND)]),
        ({"mode": "json"}, [code(REFUND), "No code here."]),
        ({"mode": "json"}, [tag("shop_refund", {"order": "a"})]),
        ({"mode": "tags"}, [f"<think>{tag('shop_refund', {'order': 'a'})}</think>No."]),
    ],
)
def test_prose_never_triggers_a_call(runtime, refunded, options, script):
    result = Agent(runtime, ScriptedModel(script), **options).run("Go.")
    assert (result.stop_reason, result.steps, refunded) == ("finished", len(script), [])


def test_a_model_that_ignores_the_tool_may_end_its_reply_with_code(runtime, refunded):
    model = ScriptedModel([f"I will refund it.\n{fence(REFUND)}\n", "done"])
    assert Agent(runtime, model).run("Go.").ok
    assert refunded == ["a"]
    assert "refunded 1" in last_seen(model)


@pytest.mark.parametrize(
    ("options", "reply"),
    [
        ({}, Reply(calls=(code(REFUND),), stop="length")),
        ({}, Reply(calls=(ToolCall("run_python", f'{{"code": "{REFUND}'),))),
        ({}, Reply(calls=(ToolCall("run_python", REFUND),))),
        ({}, Reply(calls=(ToolCall("python", json.dumps({"code": REFUND})),))),
        ({}, Reply(calls=(ToolCall("run_python", json.dumps({"source": REFUND})),))),
        ({}, Reply("")),
        ({}, Reply("The answer is", stop="length")),
        ({"fenced": True}, Reply(f"```python\n{REFUND}\n")),
        ({"mode": "tags"}, Reply(tag("shop_refund", {"order": "a"}).removesuffix("</tool_call>"))),
    ],
)
def test_a_cut_or_unreadable_reply_runs_nothing_and_is_asked_for_again(runtime, records, options, reply):
    model = ScriptedModel([reply, "done"])
    result = Agent(runtime, model, **options).run("Go.")
    assert result.answer == "done"
    assert records(runtime, result.session_id, "run.start") == []
    assert last_seen(model).startswith(("Not run", "Your reply was"))
    assert all(json.loads(call.arguments) is not None for call in model.requests[1].messages[1].calls)


def test_several_calls_run_in_order_and_each_gets_its_result(runtime, refunded):
    calls = (code("caps.shop.refund('a')"), code("1 / 0"), code("caps.shop.refund('b')"))
    model = ScriptedModel([Reply(calls=calls), "done"])
    Agent(runtime, model).run("Go.")
    _, said, *results = model.requests[1].messages
    assert refunded == ["a", "b"]
    assert [(m.call_id, m.error) for m in results] == list(
        zip([c.id for c in said.calls], [False, True, False], strict=True)
    )
    assert len({call.id for call in said.calls}) == 3


def test_qwen_coder_parameters_take_the_types_of_the_schema(runtime, records):
    call = "<function=shop_refund><parameter=order>12</parameter><parameter=amount>3</parameter></function>"
    model = ScriptedModel([f"<tool_call>{call}</tool_call>", "done"])
    result = Agent(runtime, model, mode="tags").run("Go.")
    assert records(runtime, result.session_id, "call.start")[0]["args"] == {"order": "12", "amount": 3}
    assert last_seen(model).startswith("<tool_response>\n")
    assert not model.requests[0].tools


def test_a_forced_model_finishes_in_code(runtime):
    model = ScriptedModel([code("__finish__({'n': 1})")])
    assert Agent(runtime, model, force_tool=True).run("Go.").answer == '{"n": 1}'
    assert model.requests[0].force_tool


def fail(request):
    raise RuntimeError("out of\nmemory")


@pytest.mark.parametrize(
    ("options", "script", "reason", "steps"),
    [
        ({"max_steps": 2}, [code(str(n)) for n in range(9)], "max_steps", 2),
        (
            {"token_budget": 150},
            [Reply(calls=(code(str(n)),), usage=Usage(90, 10)) for n in range(9)],
            "budget",
            2,
        ),
        ({"token_budget": 50}, [code(str(n)) for n in range(9)], "budget", 1),
        ({}, [code("1 / 0")] * 9, "repeating", 3),
        ({}, [code("1"), code("2")] * 9, "repeating", 6),
        ({}, [""] * 9, "repeating", 3),
        ({}, [fail], "model_error", 0),
        ({}, [Reply(calls=(code(REFUND),), stop="refusal")], "model_error", 1),
    ],
)
def test_stopping_is_not_succeeding(runtime, records, refunded, options, script, reason, steps):
    result = Agent(runtime, ScriptedModel(script), **options).run("Go.")
    assert (result.stop_reason, result.steps, result.answer, result.ok) == (reason, steps, None, False)
    assert len(result.error.splitlines()) == 1
    assert records(runtime, result.session_id, "agent.end")[0]["stop_reason"] == reason
    assert refunded == []


def test_the_same_code_with_new_results_is_not_repeating(runtime):
    model = ScriptedModel([code("n = 0"), *[code("n += 1; n")] * 4, code("n"), code("n"), "done"])
    assert Agent(runtime, model).run("Go.").ok
    assert prompts.REPEATED in last_seen(model)


def test_the_clock_stops_a_model_that_never_answers(runtime, serve):
    model = Endpoint(serve(Raw("", drip=b"\n")).url, "m")
    assert Agent(runtime, model, max_seconds=0.2).run("Go.").stop_reason == "timeout"


def test_another_thread_cancels_running_code(runtime, refunded):
    agent = Agent(
        runtime, ScriptedModel([code(f"print('on', flush=True)\nimport time\ntime.sleep(60)\n{REFUND}")])
    )

    def on_event(event):
        if event.kind == "stdout":
            threading.Thread(target=agent.cancel).start()

    assert (agent.run("Go.", on_event=on_event).stop_reason, refunded) == ("cancelled", [])


def test_cancelling_the_awaiting_task_is_logged(runtime, records):
    async def main(session):
        asked = asyncio.Event()

        class Slow:
            async def complete(self, request):
                asked.set()
                await asyncio.sleep(60)

        task = asyncio.create_task(Agent(runtime, Slow()).arun("Go.", session=session))
        await asked.wait()
        task.cancel()
        await task

    with runtime.session() as session, pytest.raises(asyncio.CancelledError):
        asyncio.run(main(session))
    assert records(runtime, session.id, "agent.end")[0]["stop_reason"] == "cancelled"


def test_events_stream_in_order_blocking_and_async(runtime, serve):
    turns = [python("caps.shop.total('a')", reasoning="hm"), python("print(1)"), Turn("done")]
    agent = Agent(runtime, Endpoint(serve(*turns * 3).url, "m"))

    async def collect():
        assert agent.run("Also where a loop is running.").ok
        return [event async for event in agent.astream("Go.")]

    for events in (list(agent.stream("Go.")), asyncio.run(collect())):
        kinds = [f"{event.step} {event.kind}" for event in events]
        assert list(dict.fromkeys(kinds)) == [
            "1 request", "1 reasoning", "1 code", "1 call.start", "1 call.end", "1 observation",
            "2 request", "2 code", "2 stdout", "2 observation", "3 request", "3 text", "3 end",
        ]  # fmt: skip
        assert events[-1].result.usage == Usage(300, 30, 180, requests=3)


def test_leaving_a_stream_cancels_the_task(runtime, serve, records):
    with runtime.session() as session:
        events = Agent(runtime, Endpoint(serve(Raw("", drip=b"\n")).url, "m")).stream("Go.", session=session)
        next(events)
        events.close()
    assert records(runtime, session.id, "agent.end")[0]["stop_reason"] == "cancelled"


def test_the_callers_session_stays_open_with_its_variables(runtime):
    with runtime.session(id="mine") as session:
        result = Agent(runtime, ScriptedModel([code("x = 4"), "done"])).run("Go.", session=session)
        assert (result.session_id, session.run("x").value) == ("mine", 4)


def test_large_inputs_and_results_stay_in_the_sandbox(runtime):
    rows = [{"n": n} for n in range(50_000)]
    model = ScriptedModel([code("rows"), code("sum(row['n'] for row in _result)"), "done"])
    Agent(runtime, model).run("Sum.", inputs={"rows": rows})
    opening, _, shown, _, total = model.requests[-1].messages
    assert "rows: list of length 50000" in opening.content
    assert len(opening.content) < 200
    assert len(shown.content) <= Limits().observation_chars
    assert "_result" in shown.content
    assert total.content == str(sum(range(50_000)))


def chatty(steps):
    return [code(f"print('{n}' * 3000)") for n in range(steps)]


def test_history_only_grows_while_the_window_has_room(runtime):
    model = ScriptedModel([*chatty(4), "done"])
    Agent(runtime, model, context_tokens=100_000).run("Go.")
    final = model.requests[-1].messages
    assert all(final[: len(request.messages)] == request.messages for request in model.requests)


def test_old_observations_are_compacted_and_never_the_task(runtime, records):
    task = "Keep every word. " * 100
    model = ScriptedModel([*chatty(6), "done"])
    result = Agent(runtime, model, context_tokens=5000).run(task)
    final = model.requests[-1]
    assert (final.messages[0].content, final.messages[-1].content) == (task, "5" * 3000)
    assert final.messages[2].content.endswith(prompts.COMPACTED)
    assert sum(len(message.content) for message in final.messages) < 15_000
    assert any(record.get("compacted") for record in records(runtime, result.session_id, "model.request"))


def test_a_server_that_reports_overflow_gets_a_shorter_history_until_none_is_left(runtime, serve):
    full = Raw({"error": {"type": "exceed_context_size_error", "message": "too big"}}, 400)
    server = serve(python("print('x' * 3000)"), full, Turn("done"), full)
    agent = Agent(runtime, Endpoint(server.url, "m"))
    assert agent.run("Go.").ok
    assert len(server.requests[2]["messages"][-1]["content"]) < 300
    assert "context window" in agent.run("Go.").error


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        ("json", ToolCall("shop_login", '{"password": "hunter2-canary"}')),
        ("code", code("caps.shop.login('hunter2-canary')")),
    ],
)
def test_neither_the_key_nor_a_sensitive_argument_reaches_the_log(runtime, serve, mode, call):
    key = "sk-canary-0123456789"
    server = serve(Turn(f"Your key is {key}", ((call.name, call.arguments),)), Turn("in"))
    result = Agent(runtime, Endpoint(server.url, "m", key=key), mode=mode).run("Go.")
    log = (runtime.audit / f"{result.session_id}.jsonl").read_text()
    assert '"name":"shop.login"' in log
    assert "canary" not in log


def test_a_recorded_log_stands_in_as_the_model(runtime, refunded):
    first = Agent(runtime, ScriptedModel([code(REFUND), "done"])).run("Go.")
    agent = Agent(runtime, RecordedModel(runtime.audit / f"{first.session_id}.jsonl"))
    assert (agent.run("Go.").answer, refunded) == ("done", ["a", "a"])
    assert "another task" in agent.run("Stop.").error


def test_a_models_own_error_is_the_reason(runtime):
    class Down:
        def complete(self, request):
            raise ModelError("Down for repair.")

    assert Agent(runtime, Down()).run("Go.").error == "Down for repair."


@pytest.mark.parametrize(
    "options", [{"mode": "xml"}, {"max_steps": 0}, {"mode": "json", "fenced": True}, {"verify": "pytest"}]
)
def test_bad_settings_fail_at_once(runtime, options):
    with pytest.raises(ConfigError):
        Agent(runtime, ScriptedModel([]), **options)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ("{'total': 1}.total", "write ['total']"),
        ("caps.shop.total(order: str) -> int", "That is a signature"),
        ("for order in caps.shop.total: pass", "Call it"),
        ("json.loads('1')", "import json"),
    ],
)
def test_the_mistakes_of_a_small_model_are_answered_with_the_fix(runtime, mistake, advice):
    model = ScriptedModel([fence(mistake), "done"])
    Agent(runtime, model, fenced=True).run("Go.")
    assert advice in last_seen(model)


def test_a_task_takes_a_time_zone_and_the_model_is_told(runtime, records):
    model = ScriptedModel([code("import time; time.localtime(0).tm_hour"), "Nine."])
    result = Agent(runtime, model).run("What hour?", timezone="Asia/Tokyo")
    assert last_seen(model) == "9"
    assert "Asia/Tokyo" in records(runtime, result.session_id)[1]["system"]
