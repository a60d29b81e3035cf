import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from service.serving import Served, until

from coderuntime.audit.prune import prune
from coderuntime.audit.verify import verify_log
from coderuntime.core.errors import StoreUnavailable
from coderuntime.serialize import result_to_json
from coderuntime.service.store import TaskStore


def test_a_snippet_is_accepted_at_once_and_gives_the_result_of_run(served):
    code = "print('hi'); caps.shop.wait('accepted'); (n + 1, b'x')"
    response = served.client.post("/api/tasks", json={"code": code, "inputs": {"n": 41}})
    assert (response.status_code, list(response.json())) == (201, ["task_id"])
    task_id = response.json()["task_id"]
    until(lambda: served.get(task_id)["stream_preview"] == "hi\n")
    assert (served.get(task_id)["status"], served.get(task_id)["result"]) == ("running", None)
    served.gate("accepted").set()
    task, direct = served.wait(task_id), result_to_json(served.runtime.run(code, inputs={"n": 41}))
    for result in (task["result"], direct):
        result["session_id"] = result["calls"][0]["duration_ms"] = None
    assert (task["status"], task["result"]) == ("done", direct)
    assert verify_log(served.log(task_id), None).ok and served.records(task, "session.end")


def test_a_task_goes_to_the_model(served):
    task = served.run(task="Add them.\nprint(2 + 3)")
    assert (task["status"], task["result"]["answer"]) == ("done", "I saw: 5")
    assert task["stream_preview"] == "Let me work that out.\n5\nI saw: 5"


def test_a_snippet_that_raises_fails_with_its_error(served):
    task = served.run("1 / 0")
    assert (task["status"], task["result"]["error"]["type"]) == ("failed", "ZeroDivisionError")


def test_text_that_is_not_utf_8_survives_the_store(served):
    task = served.run("caps.shop.order('\\ud800'); '\\ud800'")
    assert task["status"] == "done" and task["result"]["value"]["$type"] == "str"
    assert list(served.events(task["task_id"]))[-1][2] == {"status": "done"}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, ["code"]),
        ({"code": "1", "task": "x"}, ["code"]),
        ({"code": 1}, ["code"]),
        ({"code": "\ud800"}, ["code"]),
        ({"task": " \n"}, ["task"]),
        ({"code": "1", "root": "/"}, ["root"]),
        ({"code": "1", "inputs": {"caps": 1}}, ["inputs", "caps"]),
        ({"code": "1", "inputs": {"a": json.loads("[" * 150 + "]" * 150)}}, ["inputs"]),
        ({"code": "1", "labels": {"site": "other"}}, ["labels", "site"]),
        ({"code": "1", "limits": {"wall_seconds": 121}}, ["limits", "wall_seconds"]),
        ({"code": "1", "limits": {"memory_mb": 0}}, ["limits", "memory_mb"]),
        ({"code": "1", "limits": {"cpu_seconds": float("nan")}}, ["limits", "cpu_seconds"]),
        ({"code": "1", "policy": {"deny": ["shop"]}}, ["policy", "deny"]),
        ({"code": "1", "capabilities": ["/tmp/mine.py"]}, ["capabilities"]),
        ({"code": "1", "session_id": "nowhere"}, ["session_id"]),
        ({"code": "1", "session_id": "any", "policy": {"allow": ["*"]}}, ["policy"]),
    ],
)
def test_a_malformed_body_gets_422_naming_the_field(served, body, field):
    before = served.client.get("/api/tasks").json()["tasks"]
    response = served.client.post("/api/tasks", content=json.dumps(body))
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (422, ["body", *field])
    assert served.client.get("/api/tasks").json()["tasks"] == before


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"code": "\xff"}', b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_gets_422(served, body):
    response = served.client.post("/api/tasks", content=body)
    assert (response.status_code, response.json()["detail"][0]["loc"][0]) == (422, "body")


@pytest.mark.parametrize(
    ("narrowing", "call"),
    [
        ({"policy": {"allow": ["*"]}}, "wipe"),
        ({"policy": {"ask": ["shop.wipe"]}}, "wipe"),
        ({"policy": {"allow": ["fs.*"]}}, "order"),
        ({"policy": {"allow": []}}, "order"),
        ({"policy": {"deny": ["shop.order"]}}, "order"),
        ({"capabilities": ["fs"]}, "order"),
        ({"capabilities": [], "policy": {"allow": ["*"]}}, "order"),
    ],
)
def test_a_request_narrows_the_policy_and_never_widens_it(served, narrowing, call):
    task = served.run(f"caps.shop.{call}('narrowed')", **narrowing)
    assert task["result"]["error"]["kind"] == "denied"
    assert f"{call} narrowed" not in served.effects


@pytest.mark.parametrize("query", ["limit=1_0", "limit=0", "limit=501", "cursor=1.0", f"cursor={2**63}"])
def test_a_malformed_query_gets_422_naming_the_parameter(served, query):
    response = served.client.get(f"/api/tasks?{query}")
    assert (response.status_code, response.json()["detail"][0]["loc"]) == (
        422,
        ["query", query.split("=")[0]],
    )


def test_what_a_request_leaves_out_stays_as_the_server_has_it(served):
    narrowing = {"policy": {"deny": ["fs.*"]}, "limits": {"calls": 1}, "labels": {"customer": "c42"}}
    task = served.run("caps.shop.order('first'); caps.shop.order('second')", **narrowing)
    assert task["result"]["error"]["kind"] == "budget"
    assert "order first" in served.effects and "order second" not in served.effects
    assert served.records(task, "session.start")[0]["labels"] == {"customer": "c42", "site": "test"}
    assert served.run("caps.shop.refund('x')", policy={"allow": ["*"]})["status"] == "paused"


def test_posts_with_one_idempotency_key_make_one_task(served):
    def post(code):
        return served.client.post("/api/tasks", json={"code": code}, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(post, ["caps.shop.order('once')"] * 8))
    assert {each.status_code for each in answers} == {201}
    (task_id,) = {each.json()["task_id"] for each in answers}
    assert served.wait(task_id)["status"] == "done" and served.effects.count("order once") == 1
    assert post("caps.shop.order('other')").status_code == 409


def test_a_full_queue_gets_429_yet_retries_and_cancellations_pass(tmp_path, new_database):
    with Served(tmp_path, new_database(), replicas=1, workers=1, max_queue=1, model=False) as server:
        assert server.client.post("/api/tasks", json={"task": "x"}).json()["detail"][0]["loc"][1] == "task"
        paused = server.run("caps.shop.refund('x')")
        running, keyed = server.block("busy"), {"json": {"code": "1"}, "headers": {"Idempotency-Key": "k"}}
        queued = server.client.post("/api/tasks", **keyed).json()
        refused = server.client.post("/api/tasks", json={"code": "2"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert server.client.post("/api/tasks", **keyed).json() == queued
        health = server.client.get("/api/health").json()
        assert [health[name] for name in ("status", "queued", "running", "paused")] == ["ok", 1, 1, 1]
        for task_id in (paused["task_id"], queued["task_id"], running):
            assert server.cancel(task_id).json()["status"] == "cancelled"
        assert not server.log(queued["task_id"]).size()
        assert server.run("3")["result"]["value"] == 3


@pytest.mark.parametrize("kind", ["code", "task"])
def test_cancel_stops_a_running_task(served, kind):
    task_id = served.submit(**{kind: "# Spin.\nprint('spinning', flush=True)\nwhile True: pass"})
    until(lambda: "spinning" in served.get(task_id)["stream_preview"])
    assert served.cancel(task_id).status_code == 200
    task = served.wait(task_id)
    assert (task["status"], task["cancelled_by"]) == ("cancelled", "client")
    assert served.records(task, "run.end")[0]["error"]["kind"] == "cancelled"
    assert served.cancel(task_id).status_code == 200


def test_cancel_is_never_lost_however_soon_it_comes(served):
    for _ in range(10):
        served.cancel(task_id := served.submit("import time; time.sleep(100)"))
        assert served.wait(task_id)["status"] == "cancelled"


def test_cancel_leaves_an_ended_task_as_it_is(served):
    task = served.run("1")
    assert served.cancel(task["task_id"]).status_code == 409
    assert served.get(task["task_id"]) == task
    assert served.cancel("unknown").status_code == 404


def test_the_list_pages_from_the_newest_and_is_not_shifted_by_new_tasks(served):
    session_id = served.session()
    ids = [served.run(f"1 / {n}", session_id=session_id)["task_id"] for n in range(5)]
    seen, query = [], {"limit": 2, "session_id": session_id}
    while query.get("cursor", "") is not None:
        page = served.client.get("/api/tasks", params=query).json()
        seen.append([each["task_id"] for each in page["tasks"]])
        query["cursor"] = page["next_cursor"]
        served.run("'later'", session_id=session_id)
    assert seen == [ids[:2:-1], ids[2:0:-1], ids[:1]]
    failed = served.client.get("/api/tasks", params={"status": "failed", "session_id": session_id}).json()
    assert [each["summary"] for each in failed["tasks"]] == ["1 / 0"]


def test_a_result_that_the_store_could_not_take_is_recovered_from_the_log(served, monkeypatch):
    update, failures = TaskStore.update_task, [StoreUnavailable("database or disk is full")]

    def failing(store, id, **values):
        if values.get("status") == "done" and failures:
            raise failures.pop()
        return update(store, id, **values)

    monkeypatch.setattr(TaskStore, "update_task", failing)
    task = served.run("caps.shop.order('full disk')")
    assert (task["result"]["value"], failures, served.effects.count("order full disk")) == (1, [], 1)


def test_a_task_that_the_store_could_not_take_gets_503(served, monkeypatch):
    def failing(store, row):
        raise StoreUnavailable("database or disk is full")

    monkeypatch.setattr(TaskStore, "add", failing)
    response = served.client.post("/api/tasks", json={"code": "1"})
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")


def test_pruning_a_log_erases_its_task(served):
    kept, task = served.run("'kept'"), served.run("'erase-me'", labels={"customer": "gone"})
    log = served.log(task["task_id"])
    assert [each.action for each in prune(log.store, [log], labels={"customer": "gone"})] == ["removed"]
    until(lambda: served.client.get(f"/api/tasks/{task['task_id']}").status_code == 404)
    until(lambda: not any(b"erase-me" in each.read_bytes() for each in served.logs.glob("tasks.sqlite*")))
    assert served.get(kept["task_id"]) == kept
