"""A real server that has a task at every point of its life is killed or frozen, and another goes on."""

import contextlib
import os
import shutil
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from service.reading import Reader
from service.serving import Process, until

from coderuntime.audit.verify import verify_log
from coderuntime.stores.opening import open_store

PARKING = str(Path(__file__).with_name("parking.py"))
FLAGS = ["--capability", f"{PARKING}:shop", "--allow", "shop.*", "--ask", "shop.refund", "--workers", "64"]
POINTS = ["accepted", "empty-log", "opened", "marked", "mid-run", "mid-effect", "ended", "closed"]
POINTS += ["finished", "paused", "pausing", "decided"]
CASES = [
    (point, kind, lasting)
    for point in POINTS
    for kind, lasting in [("code", False), ("code", True), ("task", False), ("task", True)]
    if not (lasting and point == "empty-log")
]


def start(folder, *flags, audit="logs", grace="0.1"):
    flags = [*FLAGS, *flags, "--model", "scripted", "--grace", grace]
    return Process(folder, *flags, audit=audit, entry=[PARKING])


def snippet(point, name):
    middle = {
        "mid-run": f"caps.shop.wait('{name}'); caps.shop.order('{name} 2')",
        "mid-effect": f"try: caps.shop.order('{name} 2', '{name}')\nexcept OutcomeUnknown: print('unknown')",
        **dict.fromkeys(["paused", "pausing", "decided"], f"caps.shop.refund('{name} 2')"),
    }.get(point, f"caps.shop.order('{name} 2')")
    head = f"# {'closed' if point == 'pausing' else point} {name}"
    return f"{head}\ncaps.shop.order('{name} 1')\n{middle}\nlast = caps.shop.order('{name} 3')\nlast"


@pytest.fixture(scope="module", params=["killed on sqlite", "frozen on postgres"])
def after(request, tmp_path_factory):
    folder, ids, frozen = tmp_path_factory.mktemp("crash"), {}, "frozen" in request.param
    audit = str(folder / "logs")
    if "postgres" in request.param:
        (database := request.getfixturevalue("postgres_server")).start()
        audit = f"{database.new_database()}?lease_seconds=3"
    (folder / "parked").mkdir()
    keyed = {"json": {"code": "caps.shop.order('keyed')"}, "headers": {"Idempotency-Key": "k"}}
    with contextlib.ExitStack() as stack:
        first = server = stack.enter_context(start(folder, audit=audit, grace="60"))
        for case in CASES:
            point, kind, lasting = case
            name, session_id = "-".join(map(str, case)), server.session() if lasting else None
            if lasting:
                server.submit(f"first = caps.shop.order('{name} 0')", session_id=session_id)
            ids[case] = server.submit(**{kind: snippet(point, name)}, session_id=session_id)
        keyed_id = server.client.post("/api/tasks", **keyed).json()["task_id"]
        before = {
            case: server.wait(id) for case, id in ids.items() if case[0] in ("finished", "paused", "decided")
        }
        server.alice.timeout = 0.1
        for task in (task for case, task in before.items() if case[0] == "decided"):
            with contextlib.suppress(httpx.ReadTimeout):
                server.decide(task)
        parked = sum(case[0] not in ("finished", "paused") for case in CASES)
        until(lambda: len(list((folder / "parked").iterdir())) == parked)
        server.wait(keyed_id)
        first.process.send_signal(signal.SIGSTOP if frozen else signal.SIGKILL)
        os.waitid(os.P_PID, first.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        shutil.rmtree(folder / "parked")
        server = stack.enter_context(start(folder, audit=audit))
        if frozen:  # It wakes when its tasks have gone on elsewhere, and does all that it still can.
            for id in ids.values():
                server.wait(id)
            first.process.send_signal(signal.SIGCONT)
            first.process.terminate()
            assert first.process.wait(90) == 0 and "Still running" not in first.said
        assert server.client.post("/api/tasks", **keyed).json() == {"task_id": keyed_id}
        yield SimpleNamespace(server=server, folder=folder, ids=ids, before=before, logs=open_store(audit))


def effects(folder, name):
    return Counter(
        line for line in (folder / "effects.txt").read_text().splitlines() if line.startswith(name)
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_after_a_kill_the_task_finishes_with_each_effect_done_once(after, case):
    (point, kind, lasting), name, server = case, "-".join(map(str, case)), after.server
    if point == "decided":
        until(lambda: server.get(after.ids[case])["status"] != "paused")
    task = server.wait(after.ids[case])
    if point in ("finished", "paused"):
        assert task == after.before[case]
    if point in ("paused", "pausing"):
        assert task["status"] == "paused" and f"{name} 2" not in effects(after.folder, name)
        server.decide(task).raise_for_status()
        task = server.wait(task["task_id"])
    assert task["status"] == "done", task
    said = task["result"]["observation" if kind == "code" else "answer"]
    assert said.endswith(f"'{name} 3'") and ("unknown" in said) == (point == "mid-effect")
    entries = Reader(server, task["task_id"], limit=3).read().entries.values()
    calls = [each["call"] for each in entries if each["kind"] == "call"]
    assert all(each["status"] == "ok" for each in calls if each["effect"] == "read")
    calls = [each for each in calls if each["effect"] != "read"]
    statuses = ["ok", "unknown" if point == "mid-effect" else "ok", "ok"]
    assert [(each["args"]["name"], each["status"]) for each in calls] == [
        (f"{name} {n}", status) for n, status in enumerate(statuses, 1)
    ]
    if lasting:
        later = server.run("first, last", session_id=task["session_id"])
        assert later["result"]["observation"] == f"('{name} 0', '{name} 3')"
    assert effects(after.folder, name) == {f"{name} {n}": 1 for n in range(0 if lasting else 1, 4)}
    assert verify_log(after.logs.log(task["session_id"]), None).ok


def test_after_a_shutdown_tasks_go_on_or_say_why_they_cannot(tmp_path):
    (tmp_path / "parked").mkdir()
    flags, secret = ["--root", ".", "--allow", "fs.write", "--review"], "\ncaps.shop.password()\n"
    with start(tmp_path, *flags) as server:
        staged = server.run("caps.fs.write('a.txt', 'x')")["session_id"]
        kept, orphan = (server.submit(snippet("mid-run", name)) for name in ("kept", "orphan"))
        redacted, ended = (
            server.submit(snippet(point, name).replace("\n", secret, 1))
            for point, name in [("mid-run", "redacted"), ("ended", "ended")]
        )
        until(lambda: len(list((tmp_path / "parked").iterdir())) == 4)
        stream = server.events(kept)
        next(stream)
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Still running: 4" in server.said
        assert list(stream)[-1][2] == {"status": "running"}
    shutil.rmtree(tmp_path / "parked")
    (tmp_path / "logs" / f"{orphan}.jsonl").unlink()
    with start(tmp_path, *flags) as server:
        assert server.wait(kept)["result"]["value"] == "kept 3"
        assert server.wait(ended)["result"]["value"] == "ended 3"
        assert "What ran can't be told" in server.wait(orphan)["error"]
        assert "can't be replayed" in server.wait(redacted)["error"]
        done = [f"{name} {n}" for name in ("kept", "ended") for n in (1, 2, 3)]
        assert effects(tmp_path, "") == Counter([*done, "orphan 1", "redacted 1"])
        digest = server.alice.get(f"/api/sessions/{staged}/changes").json()["digest"]
        server.alice.post(f"/api/sessions/{staged}/commit", json={"digest": digest}).raise_for_status()
        assert (tmp_path / "a.txt").read_text() == "x"
