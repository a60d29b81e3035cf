import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from audit_support import audit
from service.serving import Served, until

from coderuntime.core.journal.cipher import Secret

SECRET = b"s" * 32


def test_an_erasure_reaches_the_tasks_of_a_running_server(tmp_path, new_database):
    (secret := tmp_path / "secret").write_bytes(SECRET)
    database, encrypted = new_database(), {"audit_values": "encrypted", "audit_secret": SECRET}
    with Served(tmp_path, database, replicas=1, runtime=encrypted, secret=Secret.read(SECRET)) as served:

        def erase(*flags):
            words = ("erase", database or served.logs, "--containing", "zoë müller", "--secret-file", secret)
            return {(each["action"], each["detail"]) for each in audit(*words, *flags, "--json").json}

        done = served.run("print(who); who", inputs={"who": "Zoë Müller"})
        paused, other = served.run("caps.shop.refund('Zoë Müller')"), served.run("'Bob'")
        running = served.submit("caps.shop.wait('held'); 'Zoë Müller'")
        until(lambda: served.get(running)["status"] == "running")
        assert paused["status"] == "paused"
        assert ("would erase", f"the task {done['task_id']}") in erase("--dry-run")
        assert served.get(done["task_id"]) == done

        assert any(action == "kept" and running in detail for action, detail in erase())
        served.gate("held").set()
        served.wait(running)
        until(lambda: not erase())
        for id, status in ((done["task_id"], "done"), (paused["task_id"], "failed"), (running, "done")):
            task = served.get(id)
            assert (task["status"], task["text"], task["result"]) == (status, "[erased]", None)
            assert "ller" not in f"{task} {list(served.events(id))}"
        assert "Müller" not in served.client.get("/api/tasks").text
        assert served.get(other["task_id"]) == other
        assert served.run("1 + 1")["result"]["value"] == 2


def test_a_task_store_of_the_first_release_loses_the_bytes_and_keeps_its_format(tmp_path):

    path = Path(shutil.copy(Path(__file__).parents[1] / "fixtures" / "v1" / "tasks.sqlite", tmp_path))
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE tasks SET text = 'mail Alice Example' WHERE status = 'done'")
    assert audit("erase", tmp_path, "--containing", "Alice Example").status == 0
    assert not any(b"Alice Example" in each.read_bytes() for each in tmp_path.iterdir())
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        assert database.execute("SELECT 1 FROM tasks WHERE text = ?", [b"[erased]"]).fetchall()
