import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from audit_support import audit
from service.serving import ALICE, CLIENT, Served, until

from coderuntime import Capability, Context, Policy, Runtime
from coderuntime.core.journal.cipher import Secret
from coderuntime.service import findings, findings_job
from coderuntime.service.tokens import Tokens

SECRET, REASON = b"s" * 32, "Zeta's intern did it."
ACME, ZETA, ANN = (f"{name}-0123456789abcdef" for name in ("acme", "zeta", "ann"))
REFUSED = "caps.fs.read('private/shared.txt')"


def as_(token):
    return {"Authorization": f"Bearer {token}"}


def listed(served, token, **params):
    """From one server, since each keeps its own."""
    url = f"{served.url}/api/findings"
    return served.client.get(url, params={"wait": 60, **params}, headers=as_(token)).raise_for_status().json()


def run(served, token, code):
    id = served.client.post("/api/tasks", json={"code": code}, headers=as_(token)).json()["task_id"]
    return served.client.get(f"/api/tasks/{id}?wait=60", headers=as_(token)).json()


def report(served, token, place):
    view = served.client.post(f"/api/tasks/{place['task_id']}/views", json={}, headers=as_(token))
    return served.client.get(view.raise_for_status().json()["url"]).text


@pytest.fixture
def started(monkeypatch):
    """The processes that work out findings."""
    processes, start = [], subprocess.Popen

    def noting(command, **options):
        process = start(command, **options)
        processes.extend([process] * (findings_job.__name__ in command))
        return process

    monkeypatch.setattr(subprocess, "Popen", noting)
    return processes


def test_a_caller_gets_the_findings_of_their_own_sessions_and_learns_nothing_of_others(
    tmp_path, new_database, started, monkeypatch
):
    monkeypatch.setattr(findings, "_REST", 1000)
    (secret := tmp_path / "secret").write_bytes(SECRET)
    tokens = Tokens(CLIENT, [("alice", ALICE), ("ann[client=acme]", ANN)], [("acme", ACME), ("zeta", ZETA)])
    database, encrypted = new_database(), {"audit_values": "encrypted", "audit_secret": SECRET}
    options = {"runtime": encrypted, "secret": Secret.read(SECRET), "tokens": tokens}
    with Served(tmp_path, database, replicas=1, **options) as served:
        ours, theirs = run(served, ACME, REFUSED), run(served, ZETA, REFUSED)
        run(served, ZETA, "caps.fs.read('private/zeta.txt')")
        store = ("--audit", database or served.logs, "--secret-file", secret)
        expected = audit("findings", "--json", *store).json
        [shared] = [each["id"] for each in expected if each["times"] == 2]
        assert audit("handle", shared, "--by", "desk", "--reason", REASON, *store).status == 0

        everything = listed(served, ALICE)
        assert [everything[name] for name in ("sessions", "open", "handled", "working")] == [3, 1, 1, False]
        assert {each["id"]: each["text"] for each in everything["findings"]} == {
            each["id"]: each["text"] for each in expected
        }
        assert REASON in everything["findings"][1]["standing"]
        assert listed(served, ALICE, limit=1) == everything | {"findings": everything["findings"][:1]}
        assert len(started) == 1

        for token in (ACME, ANN):
            own = listed(served, token)
            [finding] = own["findings"]
            [place] = finding["places"]
            assert (own["sessions"], finding["times"], finding["handled"]) == (1, 1, True)
            assert "private/shared.txt" in finding["text"] and place["task_id"] == ours["task_id"]
            page = report(served, token, place)
            assert f'id="{place["anchor"]}"' in page
            told = json.dumps(own) + page
            assert not any(each in told for each in (theirs["session_id"], "zeta", "intern did", "by desk"))


def test_viewers_share_one_process_which_holds_up_nothing_and_ends_with_the_server(
    tmp_path, started, monkeypatch
):
    monkeypatch.setattr(findings, "_COMMAND", ("-c", "import time; time.sleep(600)", findings_job.__name__))
    with Served(tmp_path) as served:
        for _ in range(3):
            answer = listed(served, ALICE, wait=0.01)
            assert (answer["working"], answer["as_of"], answer["findings"]) == (True, None, [])
        assert served.run("6 * 7")["result"]["value"] == 42
        [process] = until(lambda: started)
    assert process.wait(30) < 0


def test_a_reply_that_is_held_comes_when_the_server_stops(tmp_path, started, monkeypatch):
    monkeypatch.setattr(findings, "_COMMAND", ("-c", "import time; time.sleep(600)", findings_job.__name__))
    with Served(tmp_path) as served, ThreadPoolExecutor() as pool:
        held = pool.submit(listed, served, ALICE)
        until(lambda: started)
        served.replicas[0].server.should_exit = True
        assert held.result()["working"]


def test_the_process_ends_when_its_server_is_killed():
    """All that the process sees of that is the end of its input."""
    slow = f"import time, {findings_job.__name__} as job; job.findings_of = time.sleep; job._main()"
    done = subprocess.run(
        [sys.executable, "-c", slow], input=pickle.dumps([600]), capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (1, b"")


def test_an_old_answer_is_not_shown_however_long_the_next_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "_REST", 0)
    with Served(tmp_path) as served:
        served.run(REFUSED)
        assert listed(served, ALICE)["open"] == 1
        monkeypatch.setattr(findings, "_COMMAND", ("-c", "import time; time.sleep(600)"))
        assert listed(served, ALICE, wait=0)["open"] == 1
        monkeypatch.setattr(findings, "_SHOWN_SECONDS", 0)
        late = listed(served, ALICE, wait=0)
        assert (late["working"], late["as_of"], late["findings"]) == (True, None, [])


def test_a_failure_is_told_without_its_cause_and_the_next_answer_is_fresh(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(findings, "_REST", 0)
    with Served(tmp_path) as served:
        with monkeypatch.context() as patch:
            patch.setattr(findings, "_COMMAND", ("-c", "raise SystemExit('the private cause')"))
            failed = listed(served, ALICE)
        assert "own log says why" in failed["error"] and "private cause" in caplog.text
        served.run(REFUSED)
        fresh = listed(served, ALICE)
        assert (fresh["error"], fresh["open"]) == (None, 1)


def test_a_finding_in_a_child_session_opens_in_its_parents_report(tmp_path):
    helper = Capability("helper")

    @helper.action
    def ask(ctx: Context) -> bool:
        return runtime.run("caps.helper.forbidden()", parent=ctx).ok

    helper.action(name="forbidden")(lambda: None)
    with Runtime([helper], policy=Policy(allow=["helper.ask"]), audit=tmp_path) as runtime:
        with runtime.session() as parent:
            parent.run("caps.helper.ask()")
        runtime.run("caps.helper.forbidden()")
    found = findings_job.findings_of(tmp_path, None, None, {parent.id: "the-task"}, True, 10)
    [[place]] = [each["places"] for each in found["findings"]]
    assert (found["sessions"], place["task_id"]) == (2, "the-task") and place["session_id"] != parent.id
