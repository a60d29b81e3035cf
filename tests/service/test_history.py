"""A task's history comes from its log, whatever its feed has dropped."""

import pytest
from service.reading import Reader
from service.serving import Served, until

from coderuntime.agent.model import Reply, ToolCall
from coderuntime.core.journal.cipher import Secret
from coderuntime.service import history as history_module


def test_a_flood_of_reasoning_costs_no_earlier_step(tmp_path, monkeypatch):
    class Scripted:
        name = "scripted"

        def complete(self, request):
            if len(request.messages) == 1:
                return Reply("First.", (ToolCall("run_python", '{"code": "print(6 * 7)"}', "one"),))
            for _ in range(2100):
                request.on_delta("reasoning", "hm ")
            server.gate("thought").set()
            server.gate("answer").wait(60)
            return Reply("It is 42.", reasoning="hm " * 2100)

    monkeypatch.setattr("service.serving.EchoModel", Scripted)
    with Served(tmp_path) as server:
        task_id = server.submit(task="Think.")
        assert server.gate("thought").wait(60)
        reader = Reader(server, task_id).read()
        assert reader.texts("text", "code", "stdout") == ["First.", "print(6 * 7)", "42\n"]
        (live,) = reader.live
        assert live["step"] == 2 and live["text"].startswith("[... earlier text is left out")
        server.gate("answer").set()
        server.wait(task_id)
        assert reader.read().entries[live["key"]]["text"] == "hm " * 2100 and not reader.live
        assert [each["step"] for each in reader.entries.values()] == [1, 1, 1, 1, 2, 2]
        assert Reader(server, task_id, limit=1).read().entries == reader.entries


def test_output_is_live_while_it_runs_and_whole_afterwards(served):
    task_id = served.submit("for n in range(5000): print(n)\ncaps.shop.wait('printed')\nprint('end')")
    reader = Reader(served, task_id)
    until(lambda: reader.read().live and reader.live[0]["text"].endswith("4999\n") and reader.calls())
    assert reader.calls("name", "status") == [("shop.wait", "running")]
    key = reader.live[0]["key"]
    served.gate("printed").set()
    served.wait(task_id)
    assert reader.read().entries[key]["text"].split() == [*map(str, range(5000)), "end"]
    assert reader.calls("status") == [("ok",)]


def test_a_live_view_is_not_behind_the_events_and_says_where_output_stops(served):
    served.gate("at once").set()
    code = "import time\ncaps.shop.wait('at once')\nprint('x' * 500)\ntime.sleep(60)"
    task_id = served.submit(code, limits={"output_chars": 300})
    reader = Reader(served, task_id)
    until(lambda: [each["kind"] for each in reader.read().live][-2:] == ["stdout", "notice"])
    shown = reader.entries | {each["key"]: each for each in reader.live}
    assert shown["call:1"]["call"]["status"] == "ok" and "output_chars" in reader.live[-1]["text"]
    served.cancel(task_id)
    assert "omitted" in reader.read().texts("stdout")[0]


def test_each_call_says_who_answered_and_why_at_any_size_of_page(served):
    task = served.run("print('a')\ncaps.shop.refund.map([{'item': x} for x in 'xyz'])\nprint('b')")
    reader = Reader(served, task["task_id"], limit=2).read()
    assert sorted(reader.calls("request_id", "status")) == sorted(
        (e["id"], "pending") for e in task["pending"]
    )
    served.decide(task, reason="fine").raise_for_status()
    assert sorted(reader.read().calls("status")) == [("approved",), ("pending",), ("pending",)]
    served.decide(task, index=1), served.decide(task, False, index=2, reason="too much")
    served.wait(task["task_id"])
    told = {
        id: (status, each["by"], each["reason"])
        for id, status, each in reader.read().calls("request_id", "status", "approval")
    }
    assert [told[each["id"]] for each in task["pending"]] == [
        ("ok", "alice", "fine"), ("ok", "alice", ""), ("denied", "alice", "too much"),
    ]  # fmt: skip
    for limit in (1, 3, 1000):
        assert Reader(served, task["task_id"], limit=limit).read().entries == reader.entries


def test_a_cancelled_request_is_abandoned_and_the_output_before_it_stays(served):
    task = served.run("print('before')\ncaps.shop.refund('x')")
    reader = Reader(served, task["task_id"]).read()
    served.cancel(task["task_id"])
    for each in (reader.read(), Reader(served, task["task_id"]).read()):
        assert (each.texts("stdout"), each.calls("status")) == (["before\n"], [("abandoned",)])


def test_a_move_lists_its_source_once(served):
    task = served.run("caps.fs.write('from.txt', 'x')\ncaps.fs.move('from.txt', 'to.txt')")
    heard = [data["call"] for _, kind, data in served.events(task["task_id"]) if kind == "call.end"]
    (listed,) = Reader(served, task["task_id"]).read().calls("resources")[1]
    assert listed == heard[1]["resources"] == ["from.txt", "to.txt"]


def test_a_cursor_shows_nothing_of_another_task(served):
    session_id = served.session()
    first, second = (
        Reader(served, served.run(f"print({n})", session_id=session_id)["task_id"]).read() for n in (1, 2)
    )
    assert (first.texts("stdout"), second.texts("stdout")) == (["1\n"], ["2\n"])
    end = int(second.cursor.split(".")[1])
    for cursor in (
        "0.0.0.0.0",
        f"{end - 5}.{end}.0.0.0",
        f"{end}.{end + 1}.0.0.0",
        "x",
        "1" * 30 + ".1.1.1.1",
    ):
        assert second.get(cursor=cursor).json()["detail"][0]["loc"] == ["query", "cursor"]
    assert first.get(cursor=second.cursor).status_code == 422


def test_long_texts_are_cut_with_a_note_and_end_their_page(served, monkeypatch):
    monkeypatch.setattr(history_module, "TEXT_CHARS", 200)
    monkeypatch.setattr(history_module, "PAGE_CHARS", 100)
    reader = Reader(served, served.run(task="Print.\nprint('x' * 1000)")["task_id"]).read()
    (text,) = reader.texts("stdout")
    assert len(text) <= 200 and "characters omitted; the log has them" in text and reader.pages > 2


@pytest.mark.parametrize("values", ["encrypted", "digests"])
def test_history_has_its_texts_whatever_the_log_keeps(tmp_path, values):
    secret = b"s" * 32 if values == "encrypted" else None
    runtime = {"audit_values": values, "audit_secret": secret}
    with Served(tmp_path, runtime=runtime, secret=secret and Secret.read(secret)) as server:
        reader = Reader(
            server, server.run(task="Do.\nprint('hello')\ncaps.shop.order('tea')")["task_id"]
        ).read()
        assert reader.texts("text", "code", "stdout", "stderr")[:3] == [
            "Let me work that out.",
            "print('hello')\ncaps.shop.order('tea')",
            "hello\n",
        ]
        assert not any("not stored" in each for each in reader.texts("stderr", "observation", "text"))
        assert reader.calls("name", "status") == [("shop.order", "ok")]


@pytest.mark.parametrize("secret", [None, b"s" * 32], ids=["clear", "encrypted"])
def test_no_entry_or_diff_from_the_log_has_a_sensitive_value(tmp_path, secret):
    runtime = {"audit_values": "encrypted", "audit_secret": secret} if secret else {}
    code = "p = caps.shop.password()\nprint(p)\ncaps.shop.order(p)\ncaps.fs.write('a', p)\nraise KeyError(p)"
    with Served(tmp_path, staged=True, runtime=runtime, secret=secret and Secret.read(secret)) as server:
        for task in (server.run(code), server.run(task=f"Do.\n{code}")):
            reader = Reader(server, task["task_id"]).read()
            (file,) = server.client.get(f"/api/tasks/{task['task_id']}/changes").json()["files"]
            assert reader.texts("stdout") == ["[redacted]\n"] and "+[redacted]" in file["diff"]
            assert reader.calls("args")[1] == ({"item": "[redacted]"},)
            assert "horse" in str(task["result"]) and "horse" not in str([reader.entries, file])
