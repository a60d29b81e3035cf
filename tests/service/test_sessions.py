from service.serving import Served, until


def changes(server, task):
    return server.client.get(f"/api/sessions/{task['session_id']}/changes").json()


def commit(caller, task, seen):
    return caller.post(f"/api/sessions/{task['session_id']}/commit", json={"digest": seen["digest"]})


def test_a_session_runs_its_tasks_in_order_and_keeps_variables_until_reset(served):
    session_id = served.session(policy={"deny": ["shop.order"]})
    served.submit("seen = []", session_id=session_id)
    ids = [served.submit(f"seen.append({n}); seen", session_id=session_id) for n in range(8)]
    assert served.wait(ids[-1])["result"]["value"] == list(range(8))
    assert served.run("caps.shop.order('x')", session_id=session_id)["result"]["error"]["kind"] == "denied"
    assert served.run("seen")["result"]["error"]["type"] == "NameError"
    assert served.client.post(f"/api/sessions/{session_id}/reset").status_code == 200
    assert served.run("seen", session_id=session_id)["result"]["error"]["type"] == "NameError"


def test_a_paused_task_holds_up_its_own_session_only(served):
    session_id = served.session()
    paused = served.run("n = caps.shop.refund('turn')", session_id=session_id)
    behind = served.submit("n + 1", session_id=session_id)
    assert served.run("1")["status"] == "done" and served.get(behind)["status"] == "queued"
    assert served.client.post(f"/api/sessions/{session_id}/close").status_code == 409
    served.decide(paused)
    assert served.wait(behind)["result"]["value"] == 2


def test_a_closed_session_and_that_of_a_single_task_take_no_more(served):
    session_id = served.session()
    task = served.run("1", session_id=session_id)
    assert served.client.post(f"/api/sessions/{session_id}/close").json()["open"] is False
    until(lambda: served.records(task, "session.end"))
    for closed in (session_id, served.run("1")["session_id"]):
        assert served.client.post("/api/tasks", json={"code": "1", "session_id": closed}).status_code == 409


def test_an_idle_session_gives_up_its_worker_and_comes_back_from_its_log(tmp_path, new_database):
    with Served(tmp_path, new_database(), idle_sessions=0) as server:
        session_id, secretive, lost = (server.session() for _ in range(3))
        first = server.run("n = caps.shop.order('idle')", session_id=session_id)
        assert server.records(first, "session.end")
        assert server.run("n", session_id=session_id)["result"]["value"] == 1
        assert server.effects == ["order idle"]

        server.run("p = caps.shop.password()", session_id=secretive)
        task = server.run("p", session_id=secretive)
        assert task["status"] == "failed" and "can't be replayed" in task["error"]

        server.run("1", session_id=lost)
        server.log(lost).remove()
        task = server.run("caps.shop.order('afresh')", session_id=lost)
        assert "is gone" in task["error"] and server.effects == ["order idle"]


def test_staged_changes_are_applied_by_an_approver_alone(staging):
    task = staging.run("caps.fs.write('a.txt', 'one\\n')")
    seen = changes(staging, task)
    assert task["staged"] == 1 and "+one" in seen["files"][0]["diff"]
    assert commit(staging.client, task, seen).status_code == 403
    assert not (staging.root / "a.txt").exists()
    after = commit(staging.alice, task, seen).json()
    assert (after["files"], after["review"]["by"]) == ([], "alice")
    assert (staging.root / "a.txt").read_text() == "one\n"
    assert commit(staging.alice, task, seen).status_code == 409


def test_changes_made_after_the_review_are_not_applied_by_it(staging):
    session_id = staging.session()
    task = staging.run("caps.fs.write('b.txt', 'harmless')", session_id=session_id)
    seen = changes(staging, task)
    staging.run("caps.fs.write('b.txt', 'swapped')", session_id=session_id)
    assert commit(staging.alice, task, seen).status_code == 409
    assert staging.client.post(f"/api/sessions/{session_id}/discard").json()["files"] == []
    assert not (staging.root / "b.txt").exists()


def test_a_file_that_changed_underneath_is_not_overwritten(staging):
    task = staging.run("caps.fs.write('c.txt', 'staged')")
    (staging.root / "c.txt").write_text("theirs")
    response = commit(staging.alice, task, changes(staging, task))
    assert response.status_code == 409 and "c.txt" in response.json()["detail"]
    assert (staging.root / "c.txt").read_text() == "theirs"


def test_a_request_gives_its_sessions_time_zone(served):
    hour = "import time; time.localtime(0).tm_hour"
    assert served.run(hour, timezone="Asia/Tokyo")["result"]["value"] == 9
    assert served.run(hour, session_id=served.session(timezone="Asia/Dubai"))["result"]["value"] == 4
    refused = served.client.post("/api/sessions", json={"timezone": "Asia/Tokio"})
    assert refused.status_code == 422 and "Asia/Tokyo" in refused.text
