import pytest
from service.serving import Served, until

from coderuntime import Approval
from coderuntime.audit.verify import verify_log
from coderuntime.core.journal.writer import LogWriter

CATCHES = """# Refund, whatever happens.
caps.shop.order('{0} before')
try:
    caps.shop.refund('{0}')
except PermissionError:
    pass
caps.shop.order('{0} after')
"""


def effects(served, item):
    return [each for each in served.effects if item in each]


@pytest.mark.parametrize("kind", ["code", "task"])
def test_only_an_approver_can_approve_and_the_log_names_them(served, kind):
    item = f"approved {kind}"
    task = served.run(**{kind: CATCHES.format(item)})
    (request,) = task["pending"]
    assert (task["status"], request["source"]) == ("paused", f"caps.shop.refund('{item}')")
    path = f"/api/tasks/{task['task_id']}/approvals/{request['id']}"
    assert served.client.post(path, json={"approved": True}).status_code == 403
    assert served.decide(task, by="bob").status_code == served.decide(task, "yes").status_code == 422
    assert served.get(task["task_id"]) == task and effects(served, item) == [f"order {item} before"]

    assert served.decide(task, reason="fine").status_code == 200
    assert served.wait(task["task_id"])["status"] == "done"
    assert effects(served, item) == [f"order {item} before", f"refund {item}", f"order {item} after"]
    (decision,) = served.records(task, "approval.decision")
    assert [decision[name] for name in ("by", "reason", "channel")] == ["alice", "fine", "http"]
    assert served.decide(task, False).status_code == 409


def test_an_approver_cannot_start_work(served):
    assert served.alice.post("/api/tasks", json={"code": "1"}).status_code == 403
    assert served.alice.post("/api/sessions").status_code == 403


def test_a_refusal_reaches_the_snippet_with_its_reason(served):
    task = served.run("caps.shop.refund('refused')")
    served.decide(task, False, reason="too large")
    error = served.wait(task["task_id"])["result"]["error"]
    assert error["kind"] == "denied" and "alice refused: too large" in error["message"]
    assert not effects(served, "refused")


def test_a_task_goes_on_when_each_of_its_requests_has_an_answer(served):
    task = served.run("caps.shop.refund.map(['pair a', 'pair b'], return_exceptions=True)[0]")
    index = [each["args"]["item"] for each in task["pending"]].index("pair a")
    left = served.decide(task, index=index).json()
    assert (left["status"], [each["args"] for each in left["pending"]]) == ("paused", [{"item": "pair b"}])
    assert served.decide(task, False, index=index).status_code == 409
    served.decide(left, False)
    assert served.wait(task["task_id"])["result"]["value"] == 1
    assert effects(served, "pair") == ["refund pair a"]


@pytest.mark.parametrize("kind", ["code", "task"])
def test_a_paused_task_that_is_cancelled_makes_no_further_call(served, kind):
    item, session_id = f"dropped {kind}", served.session()
    served.run("kept = 7", session_id=session_id)
    task = served.run(**{kind: CATCHES.format(item)}, session_id=session_id)
    assert served.cancel(task["task_id"]).json()["status"] == "cancelled"
    assert served.decide(task).status_code == 409
    assert served.run("1 + 1", session_id=session_id)["result"]["value"] == 2
    assert effects(served, item) == [f"order {item} before"]
    assert served.records(task, "run.end")[1]["error"]["kind"] == "cancelled"
    assert verify_log(served.log(session_id), None).ok


def test_an_answer_given_outside_the_service_is_taken_up(served):
    task = served.run("caps.shop.refund('outside')")
    served.runtime.decide(task["session_id"], task["pending"][0]["id"], Approval(True, "bob"))
    until(lambda: served.get(task["task_id"])["status"] == "done")
    assert effects(served, "outside") == ["refund outside"]


def test_a_request_that_expires_is_refused_and_frees_its_task(tmp_path, new_database):
    with Served(tmp_path, new_database(), runtime={"approval_seconds": 0.2}) as server:
        task_id = server.submit("caps.shop.refund('late')")
        until(lambda: server.get(task_id)["status"] == "failed")
        assert "expired" in server.get(task_id)["result"]["error"]["message"] and not server.effects


def test_several_answers_are_each_bound_to_their_own_call_and_fail_alone(served):
    many = served.run("caps.shop.refund.map([{'item': x} for x in ('b1', 'b2')])")
    one, done = served.run("caps.shop.refund('b3')"), served.run("1")
    ids = {each["args"]["item"]: each["id"] for task in (many, one) for each in task["pending"]}
    given = [
        (many["task_id"], ids["b1"], True, 200),
        (many["task_id"], ids["b3"], True, 409),
        ("nothing", ids["b3"], True, 404),
        (one["task_id"], ids["b3"], False, 200),
        (many["task_id"], ids["b1"], False, 409),
        (done["task_id"], ids["b2"], True, 409),
        (many["task_id"], ids["b2"], True, 200),
    ]
    answers = [{"task_id": t, "request_id": r, "approved": a, "reason": r} for t, r, a, _ in given]
    assert served.client.post("/api/approvals", json={"answers": answers}).status_code == 403
    assert served.alice.post("/api/approvals", json={"answers": answers * 30}).status_code == 422
    results = served.alice.post("/api/approvals", json={"answers": answers}).json()["results"]
    assert [(each["task_id"], each["request_id"], each["status"]) for each in results] == [
        (task_id, request_id, status) for task_id, request_id, _, status in given
    ]
    assert all(bool(each["detail"]) == (each["status"] != 200) for each in results)
    assert [served.wait(each["task_id"])["status"] for each in (many, one)] == ["done", "failed"]
    assert sorted(each for each in served.effects if "refund b" in each) == ["refund b1", "refund b2"]
    logged = [record for task in (many, one) for record in served.records(task, "approval.decision")]
    assert [(each["id"], each["reason"], each["by"], each["approved"]) for each in logged] == [
        (ids[item], ids[item], "alice", item != "b3") for item in ("b1", "b2", "b3")
    ]


def test_the_log_is_read_once_for_all_answers_to_a_task(served, monkeypatch):
    task = served.run("caps.shop.refund.map(['read 1', 'read 2', 'read 3', 'left'])")
    answers = [{"task_id": task["task_id"], "request_id": e["id"], "approved": True} for e in task["pending"]]
    reopen, opened = LogWriter.reopen, []
    monkeypatch.setattr(LogWriter, "reopen", lambda log, *rest: opened.append(log) or reopen(log, *rest))
    results = served.alice.post("/api/approvals", json={"answers": answers[:3]}).json()["results"]
    assert [each["status"] for each in results] == [200] * 3 and len(opened) == 1
    assert served.get(task["task_id"])["pending"] == task["pending"][3:]
