import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from service.serving import Served

from coderuntime import ConfigError
from coderuntime.core.journal.cipher import Secret
from coderuntime.service.attempts import MOST_CRASHES
from coderuntime.service.sqlite import SqliteDatabase

FIXTURE = Path(__file__).parents[1] / "fixtures/v1/tasks.sqlite"


def change(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)


@pytest.fixture
def old(tmp_path):
    (tmp_path / "logs").mkdir()
    return Path(shutil.copyfile(FIXTURE, tmp_path / "logs/tasks.sqlite"))


def test_a_store_of_format_1_opens_with_its_results_events_keys_and_queue(tmp_path, old):
    with Served(tmp_path) as server:
        queued, done = (each["task_id"] for each in server.client.get("/api/tasks").json()["tasks"])
        task = server.get(done)
        assert (task["result"]["value"], task["labels"]) == (42, {"customer": "c42"})
        assert [data for _, _, data in server.events(done)] == [{"text": "hello\n"}, {"status": "done"}]
        body = {"code": task["text"], "labels": task["labels"]}
        again = server.client.post("/api/tasks", json=body, headers={"Idempotency-Key": "first"})
        assert again.json() == {"task_id": done}
        assert server.wait(queued)["result"]["error"]["kind"] == "denied"
        assert server.effects == ["order tea"]
        assert server.client.get("/api/tasks").json()["tasks"][1]["summary"] == task["text"]


def test_an_encrypted_store_of_format_2_opens_with_its_results_events_and_keys(tmp_path, old):
    shutil.copyfile(FIXTURE.parents[1] / "v2/tasks-encrypted.sqlite", old)
    with Served(tmp_path, secret=Secret.read(b"the-secret-of-the-fixture-of-format-2")) as server:
        (listed,) = server.client.get("/api/tasks").json()["tasks"]
        body = {"code": listed["summary"], "labels": {"customer": "c42"}}
        again = server.client.post("/api/tasks", json=body, headers={"Idempotency-Key": "first"})
        assert again.json() == {"task_id": listed["task_id"]}
        assert server.get(listed["task_id"])["result"]["value"] == 42
        assert next(server.events(listed["task_id"]))[2] == {"text": "hello\n"}


def test_a_task_that_the_server_keeps_dying_in_is_given_up(tmp_path, old):
    change(old, f"UPDATE tasks SET status = 'running', crashes = {MOST_CRASHES - 1} WHERE status = 'queued'")
    with Served(tmp_path) as server:
        task = server.wait(server.client.get("/api/tasks").json()["tasks"][0]["task_id"])
        assert task["status"] == "failed" and "given up" in task["error"] and not server.effects


def test_a_newer_format_is_refused_and_left_as_it_is(old):
    change(old, "PRAGMA user_version = 99")
    before = old.read_bytes()
    with pytest.raises(ConfigError, match="format 99"):
        SqliteDatabase(old.parent)
    assert old.read_bytes() == before


def test_a_file_that_is_no_store_is_named(old):
    old.write_text("not a database" * 100)
    with pytest.raises(ConfigError, match="Can't open the task store"):
        SqliteDatabase(old.parent)


def test_one_server_at_a_time_has_the_store(tmp_path):
    with closing(SqliteDatabase(tmp_path)), pytest.raises(ConfigError, match="Another server"):
        SqliteDatabase(tmp_path)
    SqliteDatabase(tmp_path).close()
