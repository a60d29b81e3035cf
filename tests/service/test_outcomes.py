"""Each task says what became of its own staged changes, and the list says what needs an approver."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from service.serving import Api, Process, Served, until

from coderuntime.core.errors import StoreUnavailable
from coderuntime.core.journal.cipher import Secret
from coderuntime.service.rows import SessionRow, TaskRow
from coderuntime.service.scopes import EVERYTHING, Scope
from coderuntime.service.sqlite import SqliteDatabase
from coderuntime.service.store import TaskStore


def changes(server, session_id):
    return server.client.get(f"/api/sessions/{session_id}/changes").json()


def review(server, session_id, verb, seen=None):
    digest = (seen or changes(server, session_id))["digest"]
    return server.alice.post(f"/api/sessions/{session_id}/{verb}", json={"digest": digest})


def run_all(server, *snippets):
    session_id = server.session()
    tasks = [server.run(each, session_id=session_id) for each in snippets]
    assert all(each["status"] == "done" for each in tasks), tasks
    return session_id, [each["task_id"] for each in tasks]


def own(server, task_id):
    return server.client.get(f"/api/tasks/{task_id}/changes").raise_for_status().json()


def outcomes(server, ids):
    return [(server.get(id)["review"] or {}).get("outcome") for id in ids]


def waiting(server, **params):
    return server.alice.get("/api/tasks", params={"waiting": True, **params}).raise_for_status().json()


def test_a_discard_drops_only_the_changes_that_were_seen(staging):
    session_id, ids = run_all(staging, "caps.fs.write('seen.txt', 'a')")
    seen = changes(staging, session_id)
    ids.append(staging.run("caps.fs.write('unseen.txt', 'b')", session_id=session_id)["task_id"])
    assert review(staging, session_id, "discard", seen).status_code == 409
    now = changes(staging, session_id)
    assert (len(now["files"]), now["tasks"], outcomes(staging, ids)) == (2, ids, ["waiting"] * 2)
    assert review(staging, session_id, "discard").json()["files"] == []
    assert outcomes(staging, ids) == ["discarded"] * 2


@pytest.mark.parametrize("body", [b"", b"null", b"{}", b'{"reason": "not needed"}'])
def test_a_discard_without_a_digest_drops_what_is_staged(staging, body):
    session_id, ids = run_all(staging, "caps.fs.write('unread.txt', 'a')")
    staging.client.post(f"/api/sessions/{session_id}/discard", content=body).raise_for_status()
    assert outcomes(staging, ids) == ["discarded"]


def test_each_task_keeps_its_own_outcome_and_diffs(staging):
    session_id, (dropped,) = run_all(staging, "caps.fs.write('own.txt', 'dropped\\n')")
    staging.client.post(f"/api/sessions/{session_id}/discard").raise_for_status()
    snippets = "caps.fs.write('own.txt', 'one\\n')", "1 + 1", "open('own.txt', 'a').write('two\\n')"
    first, idle, second = (staging.run(each, session_id=session_id)["task_id"] for each in snippets)
    applied = review(staging, session_id, "commit").json()["review"]
    assert outcomes(staging, [dropped, first, idle, second]) == ["discarded", "committed", None, "committed"]
    assert staging.get(first)["review"] == applied | {"undone_by": None}
    assert staging.get(dropped)["review"]["by"] == "client"
    told = [own(staging, id)["files"] for id in (dropped, first, second)]
    added = [[line for line in each["diff"].splitlines()[2:] if line[0] == "+"] for (each,) in told]
    assert added == [["+dropped"], ["+one"], ["+two"]]
    assert [each["superseded"] for (each,) in told] == [False, True, False]
    assert own(staging, idle) == {"review": None, "files": [], "omitted": 0}


@pytest.mark.parametrize(
    ("do", "undo"),
    [
        ("caps.fs.write('new.txt', 'x')", "caps.fs.delete('new.txt')"),
        ("caps.fs.write('kept.txt', 'changed')", "caps.fs.write('kept.txt', 'as it was')"),
        ("caps.fs.move('kept.txt', 'moved.txt')", "caps.fs.move('moved.txt', 'kept.txt')"),
        (
            "caps.fs.move('kept.txt', 'kept.txt'); caps.fs.delete('kept.txt')",
            "caps.fs.write('kept.txt', 'as it was')",
        ),
        ("caps.fs.move('kept.txt', 'kept.txt'); caps.fs.write('new.txt', 'x')", "caps.fs.delete('new.txt')"),
        ("caps.fs.mkdir('empty')", "caps.fs.delete('empty')"),
    ],
)
def test_a_change_that_a_later_task_took_back_is_never_called_applied(staging, do, undo):
    (staging.root / "kept.txt").write_text("as it was")
    other = f"caps.fs.write('other.txt', {do!r})"
    session_id, (first, second) = run_all(staging, do, f"{undo}\n{other}")
    assert waiting(staging, session_id=session_id)["total"] == 1
    review(staging, session_id, "commit").raise_for_status()
    assert outcomes(staging, [first, second]) == ["undone", "committed"]
    assert staging.get(first)["review"]["undone_by"] == second


def test_tasks_that_cancel_out_wait_for_nobody_and_a_folder_that_was_filled_is_not_undone(staging):
    session_id, ids = run_all(staging, "caps.fs.write('gone.txt', 'x')", "caps.fs.delete('gone.txt')")
    assert outcomes(staging, ids) == ["undone"] * 2 and waiting(staging, session_id=session_id)["total"] == 0
    session_id, ids = run_all(staging, "caps.fs.mkdir('filled')", "caps.fs.write('filled/a.txt', 'x')")
    review(staging, session_id, "commit").raise_for_status()
    assert outcomes(staging, ids) == ["committed"] * 2


def test_what_an_undone_task_had_staged_is_not_taken_for_the_workspaces_own(staging):
    write = "caps.fs.write('again.txt', 'x')"
    snippets = write, "caps.fs.move('again.txt', 'away.txt')", write, "caps.fs.write('last.txt', 'x')"
    session_id, ids = run_all(staging, *snippets)
    review(staging, session_id, "commit").raise_for_status()
    assert outcomes(staging, ids) == ["undone", "committed", "committed", "committed"]


def test_a_folder_that_was_left_empty_is_applied_under_the_reviewers_name(staging):
    session_id, ids = run_all(staging, "caps.fs.write('left/in/a', 'x')", "caps.fs.delete('left/in/a')")
    review(staging, session_id, "commit").raise_for_status()
    assert outcomes(staging, ids) == ["undone", "committed"] and (staging.root / "left/in").is_dir()
    assert staging.get(ids[1])["review"]["by"] == "alice"


def test_a_task_whose_file_is_named_after_a_sensitive_value_has_its_outcome(tmp_path):
    with Served(tmp_path, staged=True, runtime={"audit_values": "digests"}) as server:
        snippets = "caps.fs.write('plain.txt', 'x')", "caps.fs.write(caps.shop.password(), 'x')"
        session_id, ids = run_all(server, *snippets)
        assert outcomes(server, ids) == ["waiting"] * 2
        review(server, session_id, "commit").raise_for_status()
        assert outcomes(server, ids) == ["committed"] * 2


def test_a_file_that_changed_on_disk_is_not_laid_to_a_task_that_wrote_nothing(staging):
    (staging.root / "shared.txt").write_text("old")
    session_id, ids = run_all(staging, "caps.fs.write('shared.txt', 'ours')")
    (staging.root / "shared.txt").write_text("theirs")
    ids.append(staging.run("1", session_id=session_id)["task_id"])
    assert review(staging, session_id, "commit").status_code == 409
    assert outcomes(staging, ids) == ["waiting", None]


def test_of_a_commit_and_a_discard_at_once_one_wins_and_the_task_names_it(staging):
    session_id, (task_id,) = run_all(staging, "caps.fs.write('raced.txt', 'x')")
    seen = changes(staging, session_id)
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda verb: review(staging, session_id, verb, seen), ("commit", "discard"))
    told = [each.status_code for each in replies], outcomes(staging, [task_id])
    applied = (staging.root / "raced.txt").exists()
    assert told == (([200, 409], ["committed"]) if applied else ([409, 200], ["discarded"]))


@pytest.mark.parametrize(("verb", "outcome"), [("commit", "committed"), ("discard", "discarded")])
def test_a_review_that_the_store_missed_is_stored_before_the_next_task_runs(
    staging, monkeypatch, verb, outcome
):
    def fail(*_):
        raise StoreUnavailable("The store is away.")

    write = f"caps.fs.write('missed-{verb}.txt', '{{}}')".format
    session_id, (first,) = run_all(staging, write("x"))
    with monkeypatch.context() as patch:
        patch.setattr(type(staging.service), "_store_changes", fail)
        assert review(staging, session_id, verb).status_code == 503
        second = staging.submit(write("y" if verb == "commit" else "x"), session_id=session_id)
        assert staging.get(second, wait=0.3)["status"] == "queued"
    assert staging.wait(second)["review"]["outcome"] == "waiting"
    assert changes(staging, session_id)["tasks"] == [second]
    review(staging, session_id, "commit").raise_for_status()
    assert [staging.get(first)["review"][name] for name in ("outcome", "by")] == [outcome, "alice"]


DIES = """
import os, runpy, sys
from coderuntime import Session
commit, applies = Session.commit, sys.argv.pop(1) == "after"
Session.commit = lambda self: (applies and commit(self), os._exit(9))
runpy.run_module("coderuntime", run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_server_that_dies_around_a_commit_leaves_the_truth_to_the_next(tmp_path, new_database, when):
    flags, url = ["--root", "workspace", "--allow", "fs.*", "--review"], new_database()
    audit = f"{url}?lease_seconds=3" if url else "logs"
    (tmp_path / "workspace").mkdir()
    with Process(tmp_path, *flags, audit=audit, entry=["-c", DIES, when]) as server:
        session_id, ids = run_all(server, "caps.fs.write('a.txt', 'x')", "caps.fs.write('b.txt', 'x')")
        with pytest.raises(httpx.TransportError):
            review(server, session_id, "commit")
    with Process(tmp_path, *flags, audit=audit) as server:
        if when == "before":
            assert server.run("1", session_id=session_id)["status"] == "done"
            assert outcomes(server, ids) == ["waiting"] * 2 and not (tmp_path / "workspace/a.txt").exists()
            review(server, session_id, "commit").raise_for_status()
        until(lambda: waiting(server)["total"] == 0)
        told = [server.get(id)["review"] for id in ids] + [changes(server, session_id)["review"]]
        assert [(each["outcome"], each["by"]) for each in told] == [("committed", "alice")] * 3
        assert (tmp_path / "workspace/a.txt").read_text() == "x"


def test_a_watcher_on_any_server_hears_of_the_outcome(staging):
    watcher, approver = Api(staging.replicas[0].url), Api(staging.replicas[-1].url)
    task_id, heard = staging.submit("caps.fs.write('watched.txt', 'x')"), []
    with watcher.client.stream("GET", f"/api/tasks/{task_id}/events?review=true") as response:
        for line in response.iter_lines():
            if '"outcome"' in line:
                heard.append(json.loads(line.removeprefix("data: ")))
                if len(heard) == 1:
                    review(approver, task_id, "commit").raise_for_status()
    watcher.close(), approver.close()
    assert [(each["outcome"], each["by"]) for each in heard] == [("waiting", None), ("committed", "alice")]


@pytest.mark.parametrize("values", ["digests", "encrypted"])
def test_outcomes_are_told_whatever_the_log_keeps(tmp_path, values):
    secret = b"s" * 32
    runtime = {"audit_values": values, "audit_secret": secret if values == "encrypted" else None}
    options = {"secret": Secret.read(secret)} if values == "encrypted" else {}
    with Served(tmp_path, staged=True, runtime=runtime, **options) as server:
        write = "caps.fs.write('{}.txt', 'x')".format
        session_id, ids = run_all(server, write("a"), "1", write("b"), "caps.fs.delete('a.txt')")
        review(server, session_id, "commit").raise_for_status()
        assert outcomes(server, ids[:3]) == ["undone", None, "committed"]
        assert [each["path"] for each in own(server, ids[2])["files"]] == ["b.txt"]


def test_the_waiting_list_has_paused_and_staged_tasks_and_a_queued_one_says_why(staging):
    before = waiting(staging)["total"]
    session_id, (staged, _) = run_all(staging, "caps.fs.write('waits.txt', 'x')", "1")
    paused = staging.run("caps.shop.refund('tea')", session_id=session_id)["task_id"]
    queued = staging.submit("1", session_id=session_id)
    first = waiting(staging, limit=1)
    rows = first["tasks"] + waiting(staging, limit=1, cursor=first["next_cursor"])["tasks"]
    assert [(each["task_id"], each["waits_for"]) for each in rows] == [
        (paused, "approval"),
        (staged, "review"),
    ]
    assert first["total"] == before + 2 and waiting(staging, session_id="\0")["total"] == 0
    (listed,) = staging.client.get("/api/tasks?limit=1").json()["tasks"]
    assert listed["behind"] == staging.get(queued)["behind"] == {"task_id": paused, "status": "paused"}
    staging.cancel(paused)
    assert staging.wait(queued)["behind"] is None
    review(staging, session_id, "discard").raise_for_status()
    assert waiting(staging)["total"] == before


@pytest.mark.parametrize("scope", [EVERYTHING, Scope(""), Scope(marks=(("",),))])
def test_the_waiting_list_costs_no_more_as_finished_tasks_pile_up(tmp_path, scope):
    def add(ids, **fields):
        with store.transaction():
            for id in ids:
                store.add(SessionRow(id=id, lasting=False, terms="{}", created_at=""))
                store.add(TaskRow(id=id, session_id=id, kind="code", text="1", created_at="", **fields))

    def steps():
        """Of SQLite's virtual machine."""
        taken = []
        database._reader.set_progress_handler(lambda: taken.append(1), 1)
        store.page(50, None, scope=scope, waiting=True), store.count_waiting(scope=scope)
        return len(taken)

    with closing(SqliteDatabase(tmp_path)) as database:
        store = TaskStore(database)
        add("ab", status="paused"), add("c", status="done", unreviewed=True)
        few = steps()
        add(map(str, range(500)), status="done")
        assert store.count_waiting() == 3 and steps() <= few
