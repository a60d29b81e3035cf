"""Task stores with paused, staged, applied and discarded tasks, as each format has them, open whole."""

import shutil
from pathlib import Path

import pytest
from service.serving import Process

FIXTURES = Path(__file__).parents[1] / "fixtures"
OUTCOMES = {
    "applied": ("committed", "alice"),
    "discarded": ("discarded", "bob"),
    "staged": ("waiting", None),
    "early-discarded": ("discarded", "bob"),
    "undone": ("undone", None),
    "undoing": ("committed", "alice"),
    "late-applied": ("committed", "alice"),
    "early-applied": ("committed", "alice"),
    "late-staged": ("waiting", None),
}
# Formats 1 and 2 kept the name for a session's last review only, and only until more was staged.
NAMELESS = {"early-discarded": ("discarded", None), "early-applied": ("committed", None)}
STORED = [
    f"{each.parent.name} on {each.name.partition('-')[2] or 'sqlite'}"
    for each in sorted(FIXTURES.glob("*/reviews*"))
]


def start(folder, audit="logs"):
    flags = ["--root", "workspace", "--review", "--allow", "fs.*", "--ask", "fs.write:asked*"]
    return Process(folder, *flags, *["--secret-file", "secret"] * (folder / "secret").exists(), audit=audit)


def by_name(server, **params):
    tasks = server.client.get("/api/tasks", params=params).json()["tasks"]
    return {each["summary"].split()[1]: each for each in tasks}


def outcomes(tasks):
    return {name: (r["outcome"], r["by"]) for name, each in tasks.items() if (r := each["review"])}


@pytest.mark.parametrize("stored", STORED)
def test_each_stored_task_has_its_own_outcome_diffs_and_history_and_goes_on(request, tmp_path, stored):
    (version, store), audit = stored.split(" on "), "logs"
    name = "reviews" if store == "sqlite" else f"reviews-{store}"
    folder = shutil.copytree(FIXTURES / version / name, tmp_path / "copy")
    if store == "postgres":
        audit = request.getfixturevalue("postgres")
        request.getfixturevalue("postgres_server").sql((folder / "dump.sql").read_text(), audit)
    expected = OUTCOMES | (NAMELESS if version in ("v1", "v2") else {})
    with start(folder, audit) as server:
        tasks = by_name(server)
        assert outcomes(tasks) == expected and len(tasks) == 14
        assert list(by_name(server, waiting=True)) == ["asked", "late-staged", "staged"]
        assert tasks["queued"]["behind"] == {"task_id": tasks["asked"]["task_id"], "status": "paused"}
        for name in ("discarded", "early-applied", "late-staged"):
            path = f"/api/tasks/{tasks[name]['task_id']}"
            (file,) = server.client.get(f"{path}/changes").json()["files"]
            call, output = server.client.get(f"{path}/history").json()["entries"]
            assert f"+{name}\n" in file["diff"] and output["text"] == f"{name}\n"
            assert call["call"]["resources"] == [file["path"]] == [f"{name}.txt"]

        server.decide(server.get(tasks["asked"]["task_id"])).raise_for_status()
        path = f"/api/sessions/{server.wait(tasks['queued']['task_id'])['session_id']}"
        digest = server.alice.get(f"{path}/changes").json()["digest"]
        server.alice.post(f"{path}/commit", json={"digest": digest}).raise_for_status()
        applied = dict.fromkeys(["late-staged", "asked", "queued"], ("committed", "alice"))
        assert outcomes(by_name(server)) == expected | applied
        assert all((folder / f"workspace/{name}.txt").read_text() == f"{name}\n" for name in applied)


@pytest.mark.slow
def test_without_its_log_an_old_task_has_only_the_outcome_that_the_store_can_tell(tmp_path):
    folder = shutil.copytree(FIXTURES / "v1/reviews", tmp_path / "copy")
    for number, log in enumerate(sorted(folder.glob("logs/*.jsonl"))):
        if "# asked" not in log.read_text():
            log.write_text("damaged\n" * (number % 2))
    with start(folder) as server:
        told = outcomes(by_name(server))
    for name in ("applied", "discarded", "staged"):
        assert told[name] == OUTCOMES[name]
    for name in ("early-discarded", "undone", "idle", "undoing", "late-applied"):
        assert told[name] == ("unknown", None)
