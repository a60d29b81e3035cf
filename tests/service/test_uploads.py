import hashlib
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from audit_support import audit
from service.serving import CLIENT, Served, until
from service.tenants import Team
from service.test_encryption import found_in
from service.test_views import download

from coderuntime import Hook
from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.cipher import Secret
from coderuntime.service import uploads
from coderuntime.service.attaching import Attaching

LARGE = bytes(range(256)) * 20_000
READ = "import hashlib\n[hashlib.sha256(open(path, 'rb').read()).hexdigest() for path in uploads]"
SECRET = b"s" * 32


def send(server, name, content=b"x", key=None):
    headers = {"Idempotency-Key": key} if key else {}
    return server.client.post("/api/uploads", params={"name": name}, content=content, headers=headers)


def ids(server, files):
    return [send(server, *each).raise_for_status().json()["upload_id"] for each in files.items()]


def digests(files):
    return [hashlib.sha256(each).hexdigest() for each in files.values()]


def stored(server):
    return [server.service.store.database.read(f"SELECT 1 FROM upload_{each}") for each in ("files", "parts")]


def until_none_is_stored(server):
    until(lambda: stored(server) == [[], []])


def opened(server, *headers):
    """A connection on which an upload's head has been sent."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)
    head = ["POST /api/uploads?name=a HTTP/1.1", "Host: localhost", f"Authorization: Bearer {CLIENT}"]
    connection.sendall("\r\n".join([*head, *headers, "", ""]).encode())
    return connection


@pytest.fixture
def limit(served, monkeypatch):
    def lower(**limits):
        for each in served.replicas:
            monkeypatch.setattr(
                each.service.store.uploads, "limits", replace(uploads.UploadLimits(), **limits)
            )

    yield lower
    served.service.store.uploads.drop("1 = 1")


def test_each_upload_is_a_logged_write_and_the_snippet_gets_the_paths(served):
    files = {"empty": b"", "売上 50%+#?.csv": b"\xff\r\n", "-rf *": b"1", "large.bin": LARGE}
    task = served.run(READ, uploads=ids(served, files))
    assert task["result"]["value"] == digests(files)
    paths = [f"uploads/client/{task['task_id']}/{name}" for name in files]
    assert [(served.root / path).read_bytes() for path in paths] == list(files.values())
    writes = [each for each in served.records(task, "call.start") if each["name"] == "fs.write"]
    assert [(each["resources"], each["decision"]) for each in writes] == [([p], "allow") for p in paths]
    assert (
        served.log(task["session_id"]).size() < 50_000 and download(served, task, paths[3]).content == LARGE
    )
    listed = served.client.get(f"/api/tasks/{task['task_id']}/files").json()["files"]
    assert [each["uploaded"] for each in listed] == [True] * 4
    assert stored(served) == [[], []]


def test_a_model_is_told_where_the_files_are(served):
    task = served.run(task="Look.\n'''", uploads=ids(served, {"a b.txt": b"abc"}), upload_folder="told")
    assert served.records(task, "agent.start")[0]["task"].endswith('\n- "told/a b.txt" (3 bytes)')
    assert task["text"] == "Look.\n'''" and (served.root / "told/a b.txt").read_text() == "abc"


@pytest.mark.parametrize(
    "terms",
    [
        {"policy": {"deny": ["fs.write"]}, "upload_folder": "no"},
        {"capabilities": ["shop"], "upload_folder": "no"},
        {"upload_folder": "../no"},
    ],
)
def test_an_upload_that_the_gate_refuses_is_not_written_and_its_task_does_not_run(served, terms):
    task = served.run("caps.shop.order('after')", uploads=ids(served, {"a": b"x"}), **terms)
    assert task["status"] == "failed" and "no/a was not written" in task["error"]
    assert "PermissionDenied" in task["error"] and "order after" not in served.effects
    assert not [*served.root.parent.rglob("no")]
    until_none_is_stored(served)


@pytest.mark.parametrize("kind", ["code", "task"])
def test_an_upload_under_ask_waits_for_its_approver(served, kind):
    files, folder = {"small": b"one\n", "large": LARGE, "third": b"3"}, served.root / "reports" / kind
    text = {kind: "'''Go.\nprint(1) #'''"}
    task = served.run(**text, uploads=ids(served, files), upload_folder=f"reports/{kind}")
    assert "+one" in task["pending"][0]["preview"] and not folder.exists()
    for name in ("large", "third"):
        served.decide(task).raise_for_status()
        task = served.wait(task["task_id"])
        assert task["pending"][0]["resources"] == [f"reports/{kind}/{name}"]
    served.decide(task, approved=kind == "task", reason="not that").raise_for_status()
    task = served.wait(task["task_id"])
    assert task["status"] == "done" if kind == "task" else "not that" in task["error"]
    assert (folder / "large").read_bytes() == LARGE and (folder / "third").exists() == (kind == "task")
    starts = served.records(task, "call.start")
    assert [each["approval"]["by"] for each in starts] == ["alice"] * 3


def test_cancelling_a_paused_upload_writes_nothing_and_its_session_goes_on(served):
    session_id = served.session()
    served.run("kept = 1", session_id=session_id)
    task = served.run(
        "1", uploads=ids(served, {"a": LARGE}), upload_folder="reports/no", session_id=session_id
    )
    assert served.cancel(task["task_id"]).json()["status"] == "cancelled"
    assert served.records(task, "run.end")[-1]["error"]["kind"] == "cancelled"
    assert served.run("kept", session_id=session_id)["result"]["value"] == 1
    assert not (served.root / "reports/no").exists()
    until_none_is_stored(served)


def test_of_uploads_that_race_for_a_name_one_is_written_and_none_replaces_it(served):
    contents = [bytes([n]) * size for n, size in enumerate([9, 9, 5 << 20, 5 << 20])]
    given = [ids(served, {"a": each}) for each in contents]
    with ThreadPoolExecutor() as pool:
        tasks = list(pool.map(lambda each: served.run("1", uploads=each, upload_folder="race"), given))
    (won,) = [content for content, task in zip(contents, tasks, strict=True) if task["status"] == "done"]
    assert (served.root / "race/a").read_bytes() == won
    assert sum("replaces no file" in (task["error"] or "") for task in tasks) == 3
    until_none_is_stored(served)


def test_under_review_an_upload_is_staged_and_replaces_neither_a_staged_file_nor_a_later_one(staging):
    session_id, files = staging.session(), {"a": b"mine", "large": LARGE}
    where = {"session_id": session_id, "upload_folder": "."}
    task = staging.run(READ, uploads=ids(staging, files), **where)
    assert (task["result"]["value"], task["staged"]) == (digests(files), 2)
    task = staging.run("1", uploads=ids(staging, {"b": b"new", "a": b"other"}), **where)
    assert "replaces no file" in task["error"] and task["staged"] == 3
    assert not (staging.root / "large").exists()
    (staging.root / "a").write_text("meanwhile")
    digest = staging.alice.get(f"/api/sessions/{session_id}/changes").json()["digest"]
    assert (
        staging.alice.post(f"/api/sessions/{session_id}/commit", json={"digest": digest}).status_code == 409
    )
    assert (staging.root / "a").read_text() == "meanwhile"
    (staging.root / "a").unlink()
    digest = staging.alice.get(f"/api/sessions/{session_id}/changes").json()["digest"]
    staging.alice.post(f"/api/sessions/{session_id}/commit", json={"digest": digest}).raise_for_status()
    assert [(staging.root / name).read_bytes() for name in files] == list(files.values())


def test_a_task_that_is_taken_up_again_writes_no_upload_twice(served, monkeypatch):
    write, failures = Attaching.write, [StoreUnavailable("It went away.")]

    def interrupted(*args):
        for result in write(*args):
            yield result
            if failures:
                (served.root / "again/a").write_text("changed since")
                raise failures.pop()

    monkeypatch.setattr(Attaching, "write", interrupted)
    task = served.run("uploads", uploads=ids(served, {"a": LARGE, "b": b"2"}), upload_folder="again")
    assert task["result"]["value"] == ["again/a", "again/b"]
    assert [(served.root / "again" / name).read_text() for name in "ab"] == ["changed since", "2"]
    assert len(served.records(task, "call.start")) == 2


def test_a_repeated_upload_and_task_with_their_keys_do_nothing_twice(served):
    def attempt():
        body = {
            "code": "caps.shop.order('once')",
            "uploads": [send(served, "a", key="k").json()["upload_id"]],
        }
        return served.client.post("/api/tasks", json=body, headers={"Idempotency-Key": "k"}).json()["task_id"]

    first = send(served, "a", key="k").json()
    assert served.wait(task_id := attempt())["status"] == "done" and stored(served) == [[], []]
    assert attempt() == task_id and served.effects.count("order once") == 1
    other = send(served, "a", b"other", key="k").json()
    assert other["upload_id"] != first["upload_id"]
    for each in (first, other):
        assert served.client.delete(f"/api/uploads/{each['upload_id']}").status_code == 204
    assert stored(served) == [[], []]


def test_a_task_with_a_bad_list_of_uploads_takes_none_of_them(served, limit):
    limit(task_bytes=5, task_files=3)
    a, b, c, other_a = *ids(served, {"a": b"12", "b": b"34", "c": b"56"}), *ids(served, {"a": b""})
    for status, cause, body in [
        (422, "no such upload", {"uploads": [a, "gone\0"]}),
        (422, "Two files are named a", {"uploads": [a, other_a]}),
        (422, "may have 3 files", {"uploads": [a, b, c, other_a]}),
        (413, "6 bytes", {"uploads": [a, b, c]}),
        (422, "another name", {"uploads": [a], "inputs": {"uploads": 1}}),
    ]:
        response = served.client.post("/api/tasks", json={"code": "1", **body})
        assert response.status_code == status and cause in response.text
    assert len(served.client.get("/api/uploads").json()["uploads"]) == 4
    assert served.run("len(uploads)", uploads=[a, b])["result"]["value"] == 2
    assert served.client.post("/api/tasks", json={"code": "1", "uploads": [a]}).status_code == 422


def test_a_name_is_a_plain_one_and_the_body_is_no_form(served):
    for name in ("", "..", ".\u200b.", "../a", "a/b", "C:\\a", "a\nb", "a\0", "a\u202egpj.exe", "é" * 128):
        assert send(served, name).json()["detail"][0]["loc"] == ["query", "name"]
    assert served.client.post("/api/uploads?name=%E9").status_code == 422
    assert served.client.post("/api/uploads?name=a", files={"file": b"x"}).status_code == 415
    assert served.alice.post("/api/uploads?name=a").status_code == 403
    assert stored(served) == [[], []]


def test_a_name_becomes_the_one_that_a_person_would_type():
    for given, typed in [
        ("e\u0301", "é"),
        ("\u200f\u200fקבץ.txt", "קבץ.txt"),
        ("\u202aa\xadb\u202c", "ab"),
    ]:
        assert uploads.file_name(given) == typed


def test_an_upload_past_a_limit_is_refused_before_its_body_or_as_soon_as_it_passes(served, limit):
    limit(file_bytes=2 << 20, unused_bytes=3 << 20)
    with opened(served, f"Content-Length: {(2 << 20) + 1}") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert send(served, "a", iter([LARGE])).status_code == 413 and stored(served) == [[], []]
    assert send(served, "a", iter([bytes(2 << 20)])).json()["size"] == 2 << 20
    with opened(served, f"Content-Length: {1 << 20}"):  # It holds its room from the start.
        until(lambda: len(stored(served)[0]) == 2)
        refused = send(served, "b")
        assert refused.status_code == 429 and refused.headers["Retry-After"]
    until(lambda: send(served, "b").is_success)


def test_nothing_stays_of_an_upload_that_is_dropped_stalls_or_expires(served, limit, monkeypatch):
    with opened(served, f"Content-Length: {len(LARGE)}") as connection:
        connection.sendall(LARGE[: 3 << 20])
        until(lambda: stored(served)[1])
    until_none_is_stored(served)
    limit(seconds=0)
    expired = ids(served, {"a": b"x"})
    assert served.client.post("/api/tasks", json={"code": "1", "uploads": expired}).status_code == 422
    until_none_is_stored(served)
    monkeypatch.setattr(uploads, "PART_SECONDS", 0.05)
    with opened(served, "Content-Length: 9") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")
    until_none_is_stored(served)


def test_a_client_has_its_own_uploads_room_and_folder(tmp_path):
    with Team(tmp_path, None, upload_limits=uploads.UploadLimits(unused_bytes=4)) as team:
        acme, zeta = team.of("acme"), team.of("zeta")
        theirs = send(acme, "a", b"1234", key="k").json()["upload_id"]
        assert zeta.client.get("/api/uploads").json()["uploads"] == []
        assert zeta.client.delete(f"/api/uploads/{theirs}").status_code == 404
        assert zeta.client.post("/api/tasks", json={"code": "1", "uploads": [theirs]}).status_code == 422
        assert send(zeta, "a", b"1234", key="k").raise_for_status().json()["upload_id"] != theirs
        task = acme.run("uploads", uploads=[theirs])
        assert task["result"]["value"] == [f"uploads/acme/{task['task_id']}/a"]


def test_a_hook_sees_an_uploads_content_and_can_refuse_it(tmp_path):
    def no_zeros(call):
        assert b"\0" not in call.args["content"]

    with Served(tmp_path, model=False, runtime={"hooks": [Hook(before=no_zeros)]}) as server:
        files = {"ones": b"1" * (2 << 20), "zeros": bytes(2 << 20)}
        assert server.run("1", uploads=ids(server, files), upload_folder=".")["status"] == "failed"
        assert [each.name for each in server.root.iterdir()] == ["ones"]


def test_uploads_are_encrypted_and_erased(tmp_path, new_database):
    (secret := tmp_path / "secret").write_bytes(SECRET)
    database, encrypted = new_database(), {"audit_values": "encrypted", "audit_secret": SECRET}
    options = {"replicas": 1, "staged": True, "runtime": encrypted, "secret": Secret.read(SECRET)}
    with Served(tmp_path, database, **options) as server:
        files = {"said-name-1": b"." * (1 << 20) + b"said-content-1"}
        done = server.run(READ, uploads=ids(server, files), upload_folder=".")
        assert done["result"]["value"] == digests(files)
        assert download(server, done, "said-name-1").content == files["said-name-1"]
        paused = server.run(
            "1", uploads=ids(server, {"a": b"1", "b": b"said-waiting-1"}), upload_folder="reports"
        )
        _, kept = ids(server, {"c": b"said-waiting-1", "d": b"other"})
        rows = server.service.store.database.read("SELECT * FROM upload_files, upload_parts")
        assert (
            not found_in([tmp_path], "1")
            and "said-" not in str(rows)
            and digests({1: b"1"})[0] not in str(rows)
        )
        audit("erase", database or server.logs, "--containing", "said-waiting-1", "--secret-file", secret)
        assert server.get(paused["task_id"])["status"] == "failed"
        assert [each["upload_id"] for each in server.client.get("/api/uploads").json()["uploads"]] == [kept]
        assert [len(each) for each in stored(server)] == [1, 1]


def test_the_servers_memory_does_not_grow_with_a_file(tmp_path):
    with Served(tmp_path, model=False) as server:
        server.run("1", uploads=ids(server, {"warm": b"1"}))
        tracemalloc.start()
        try:
            given = ids(server, {"a": (bytes(1 << 16) for _ in range(32 << 4))})
            task = server.run("1", uploads=given, upload_folder=".")
            with server.client.stream("GET", f"/api/tasks/{task['task_id']}/file?path=a") as response:
                assert sum(map(len, response.iter_bytes())) == 32 << 20
            assert tracemalloc.get_traced_memory()[1] < 16 << 20
        finally:
            tracemalloc.stop()


def test_pruning_leaves_no_upload_or_name_of_one_in_the_store(tmp_path):
    with Served(tmp_path, model=False) as server:
        files = {"pruned-name": b"pruned-content"}
        done = server.run("1", uploads=ids(server, files))
        refused = server.run("1", uploads=ids(server, files), upload_folder="..")
        assert (done["status"], refused["status"]) == ("done", "failed")
        assert audit("prune", server.logs, "--older-than", "0s").status == 0
        until(lambda: not server.client.get("/api/tasks").json()["tasks"])
        assert stored(server) == [[], []]
    assert not [each for each in server.logs.rglob("*") if each.is_file() and b"pruned-" in each.read_bytes()]
