"""With a secret, nothing that was said reaches any file of the server's, or of its database's, in clear."""

import contextlib
import os
import re
import secrets

import pytest
from service.serving import Process, Served, until
from service.test_recovery import FLAGS, PARKING

from coderuntime.cli import main

KINDS = {"code", "input", "output", "value", "key", "task", "path", "content", "reason"}
CODE = """# said-code-{0}
print(given.replace('input', 'output'))
caps.fs.write('SAID-PATH-{0}.html'.lower(), 'SAID-CONTENT-{0}'.lower())
caps.shop.refund('x')
given.replace('input', 'value')
"""


def use_everything(server, folder, mark):
    """Leaves a task running and changes staged, so that what is kept only for a time is there too."""
    body = {"code": CODE.format(mark), "inputs": {"given": f"said-input-{mark}"}}
    keyed = {"json": body, "headers": {"Idempotency-Key": f"said-key-{mark}"}}
    task_id = server.client.post("/api/tasks", **keyed).json()["task_id"]
    server.decide(server.wait(task_id), reason=f"said-reason-{mark}").raise_for_status()
    task, path = server.wait(task_id), f"said-path-{mark}.html"
    assert (task["result"]["value"], task["staged"]) == (f"said-value-{mark}", 1)
    assert server.client.post("/api/tasks", **keyed).json()["task_id"] == task_id
    view = server.client.post(f"/api/tasks/{task_id}/views", json={"path": path}).json()["url"]
    assert server.client.get(view).text == f"said-content-{mark}"
    assert f"said-code-{mark}" in server.client.get(f"/api/tasks/{task_id}/report").text
    assert server.run(task=f"said-task-{mark}\n1")["result"]["answer"] == "I saw: 1"
    (folder / "parked").mkdir()
    running = server.submit(f"print('SAID-LIVE-{mark}'.lower()); caps.shop.wait('w')")
    until(lambda: f"said-live-{mark}" in server.get(running)["stream_preview"])
    return task


def found_in(folders, mark):
    found = set()
    for path in (path for folder in folders for path in folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            found |= set(re.findall(rb"said-(\w+)-" + mark.encode(), os.fsencode(path) + path.read_bytes()))
    return {each.decode() for each in found}


@pytest.mark.parametrize("encrypted", [True, False], ids=["encrypted", "control"])
def test_nothing_said_to_the_service_is_on_disk_in_clear(
    request, tmp_path, monkeypatch, capsys, new_database, encrypted
):
    audit, mark, folders = new_database() or "logs", secrets.token_hex(4), [tmp_path]
    (tmp_path / "workspace").mkdir()
    (tmp_path / "secret").write_text(secrets.token_hex(32))
    flags = [*FLAGS, "--root", "workspace", "--allow", "fs.*", "--review", "--model", "scripted"]
    flags += ["--secret-file", "secret"]
    if encrypted:
        started = Process(tmp_path, *flags, audit=audit, entry=[PARKING])
    else:  # A thread costs less, and the control shows only that the search can find each kind.
        started = Served(tmp_path, None if audit == "logs" else audit, replicas=1, staged=True)
    with started as server:
        task = use_everything(server, tmp_path, mark)
        if audit != "logs":
            database = request.getfixturevalue("postgres_server")
            until(lambda: database.sql("SELECT 1 FROM coderuntime_service_feed_parts", audit))
            database.sql("CHECKPOINT")
            ((number,),) = database.sql(
                "SELECT oid FROM pg_database WHERE datname = current_database()", audit
            )
            folders += [database.folder / "data/pg_wal", database.folder / f"data/base/{number}"]
        found = found_in(folders, mark)
    assert not found if encrypted else found >= KINDS
    if encrypted:
        monkeypatch.chdir(tmp_path)
        check_that_it_takes_the_secret(tmp_path, flags, audit, task, capsys)


def check_that_it_takes_the_secret(folder, flags, audit, task, capsys):
    (folder / "other").write_text(secrets.token_hex(32))
    for given, error in [(["--secret-file", "other"], "another secret"), ([], "are encrypted")]:
        with pytest.raises(SystemExit) as refused:
            main.main(["serve", "--port", "0", "--audit", audit, *given])
        assert refused.value.code and error in capsys.readouterr().err
    with Process(folder, *flags, audit=audit, entry=[PARKING]) as server:
        assert server.get(task["task_id"]) == task
        changes = server.alice.get(path := f"/api/sessions/{task['session_id']}/changes").json()
        server.alice.post(path.replace("changes", "commit"), json={"digest": changes["digest"]})
        assert (folder / "workspace" / changes["files"][0]["path"]).read_text().startswith("said-content")
