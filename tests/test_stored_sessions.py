"""What commit 7105336 stored still verifies, replays, shows and resumes. See fixtures/v1/released."""

import json
import runpy
import shutil
import subprocess
import sys
from collections import Counter
from datetime import date
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
from inline_command import command

from coderuntime import Agent, Approval, AuditError, Capability, Policy, ReplayError, Runtime
from coderuntime.agent import ScriptedModel
from coderuntime.capabilities import Database, Files, Git, Http, Shell

STORED = Path(__file__).resolve().parent / "fixtures" / "v1" / "released"
SCENES = sorted(logs.parent.name for logs in STORED.glob("*/logs"))
PAUSED = ["agent_paused", "answered", "hooked", "paused", "service", "signed", "write"]
POLICY = STORED / "policy.toml"
APP = SimpleNamespace(**runpy.run_path(str(STORED / "app.py")))
APP_FLAGS = ["--audit", "logs", "--capability", "app.py", "--policy", "policy.toml"]
YES = Approval(True, "alice")
GLOBS = pytest.mark.xfail(
    sys.version_info >= (3, 13), reason="Path.glob makes other calls than on 3.11, which wrote the log"
)


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Work in a copy of a stored folder."""

    def enter(scene):
        monkeypatch.chdir(shutil.copytree(STORED / scene, tmp_path / scene))
        shutil.copy(STORED / "app.py", ".")
        shutil.copy(POLICY, ".")

    return enter


def runtime(*capabilities, **options):
    capabilities = capabilities or [APP.shop, APP.crm]
    return Runtime(capabilities, policy=Policy.load(POLICY), audit="logs", approver="pause", **options)


def audit(*words):
    key = ["--key-file", "audit.key"] if Path("audit.key").exists() else []
    return command("audit", *words, "--audit", "logs", *key)


def records(pattern="*"):
    """The whole lines of the logs, read without the product."""
    logs = sorted(Path("logs").glob(f"{pattern}.jsonl"))
    return [json.loads(line) for log in logs for line in log.read_bytes().split(b"\n")[:-1]]


def effects():
    """What the application has done since the session was stored."""
    return Path("effects.txt").read_text().splitlines() if Path("effects.txt").exists() else []


def value(session, code):
    result = session.run(code)
    assert result.ok, result.observation
    return result.value


def refusing_rule(session, code):
    """The rule that refuses the call, or None if it goes through."""
    result = session.run(code)
    assert result.ok or result.error.kind == "denied", result.observation
    return None if result.ok else result.calls[-1].rule or "no rule"


def calls_left(session, code):
    return [refusing_rule(session, code) for _ in range(5)].count(None)


def refunds_left(session):
    return calls_left(session, "caps.shop.refund('more', 1)")


def approve(host):
    (request,) = host.pending()
    host.decide(request.session_id, request.id, YES)
    return request


def assert_still_sound(*, replays=True):
    """Old records and new ones make one log, which verifies and replays."""
    assert {each["status"] for each in audit("verify", "--json").json["logs"]} == {"intact"}
    if replays:
        assert (ran := audit("replay")).status == 0, ran.out


def test_no_stored_folder_is_missing():
    assert len(SCENES) == 29 and set(PAUSED) < set(SCENES)


@pytest.mark.parametrize("scene", SCENES)
def test_a_stored_log_verifies_and_an_edit_to_it_shows(enter, scene):
    enter(scene)
    expected = "paused" if scene in PAUSED else {"crashed": "unfinished", "torn": "torn"}.get(scene, "intact")
    ran = audit("verify", "--json")
    assert ran.status == 0
    assert {each["status"] for each in ran.json["logs"] if each["session"] != "prune.log"} == {expected}
    log = min(Path("logs").glob("*.jsonl"))
    log.write_bytes(log.read_bytes().replace(b'"calls":', b'"calls": ', 1))
    ran = audit("verify", log, "--json")
    assert (ran.status, ran.json["logs"][0]["status"]) == (1, "tampered")


@pytest.mark.parametrize(
    "scene", [*sorted(set(SCENES) - {"digests", "redacted", "opened"}), pytest.param("opened", marks=GLOBS)]
)
def test_a_stored_log_replays_with_no_effect(enter, scene):
    enter(scene)
    ran = audit("replay", "--json")
    assert {each["status"] for each in ran.json} == {"ok"}, ran.out
    assert sum(each["runs"] for each in ran.json) == sum("code" in each for each in records())
    assert effects() == []


@pytest.mark.parametrize(("scene", "cause"), [("digests", "digest"), ("redacted", "redacted")])
def test_a_log_that_withholds_values_says_why_it_cannot_replay(enter, scene, cause):
    enter(scene)
    (row,) = audit("replay", "--json").json
    assert row["status"] == "failed" and cause in row["detail"].replace(f"{scene}.jsonl", "")


@pytest.mark.parametrize("scene", sorted(set(SCENES) - {"digests", "counted"}))
def test_the_same_policy_changes_no_stored_decision(enter, scene):
    enter(scene)
    assert audit("replay", "--policy", POLICY, "--json").json["changes"] == []


@pytest.mark.parametrize("scene", SCENES)
def test_a_stored_log_shows_in_every_view(enter, scene):
    enter(scene)
    stored = records()
    sessions = {each["session"] for each in stored}
    made = {
        (each["session"], each["call"], each["name"]) for each in stored if "call" in each and "name" in each
    }
    assert {each["session"] for each in audit("list", "--json").json} == sessions
    exported = [json.loads(line) for line in audit("export").out.splitlines()]
    for rows in (audit("calls", "--json").json, exported):
        assert Counter((each["session"], each["call"], each["name"]) for each in rows) == Counter(made)
    for session in sessions:
        shown = audit("show", session, "--verbose", "--diff")
        assert (shown.status, audit("report", session, "-o", f"{session}.html").status) == (0, 0)
        for text in (shown.out, Path(f"{session}.html").read_text("utf-8")):
            assert all(name in text for owner, _, name in made if owner == session)
    suggested = command("policy", "suggest", "logs")
    assert suggested.status == 0 and "[[rule]]" in suggested.out


def test_a_finished_session_comes_back_with_its_variables_and_counts(enter):
    enter("finished")
    (printed,) = [each["stdout"] for each in records() if each.get("stdout")]
    with runtime() as host, host.resume("finished") as session:
        assert (session.labels, session.open_run, session.state_lost) == ({"customer": "c42"}, False, False)
        assert value(session, "paid, names, double(4), before_error") == ([10], ["ann", "bob"], 8, "kept")
        assert value(session, "refused") == ["PermissionDenied", "InvalidCall", "CapabilityError"]
        assert session.run("print('drew', drawn[:4])").stdout == printed
        assert session.run("forgotten").error.type == "NameError"
        assert effects() == []
        assert refunds_left(session) == 1
    assert_still_sound()


@pytest.mark.parametrize("scene", ["paused", "signed"])
def test_a_paused_session_goes_on_once_approved(enter, scene):
    enter(scene)
    with runtime(audit_key=Path("audit.key") if scene == "signed" else None) as host:
        with host.resume(scene) as session:
            assert session.proceed().status == "paused"
        request = approve(host)
        assert (request.name, request.args) == ("shop.refund", {"order": "o3", "amount": 300})
        assert (request.rule, request.line) == ("large-refunds", 2) and "'o3'" in request.source
        with host.resume(scene) as session:
            assert session.proceed().value == [10, 20, 300]
            assert effects() == ["refund o3"]
            assert refunds_left(session) == 1
    assert_still_sound()


@pytest.mark.parametrize(("flags", "status", "done"), [([], 0, ["refund o3"]), (["--deny"], 1, [])])
def test_a_paused_session_is_answered_and_resumed_from_the_command_line(enter, flags, status, done):
    enter("paused")
    (request,) = records()[-1]["requests"]
    assert command("approve", "paused", request, "--audit", "logs", "--by", "alice", *flags).status == 0
    ran = command("resume", "paused", *APP_FLAGS)
    assert (ran.status, effects()) == (status, done)
    assert "PermissionDenied" in ran.err if flags else ran.out == "[10, 20, 300]\n"


def test_a_stored_approval_covers_its_own_call_and_no_other(enter):
    enter("answered")
    with runtime() as host:
        with host.resume("answered") as session:
            assert [each.args["order"] for each in session.proceed().pending] == ["o3"]
        assert "refund o3" not in effects()
        approve(host)
        with host.resume("answered") as session:
            assert session.proceed().value == [10, 200, 300]
    assert sorted(effects()) == ["refund o2", "refund o3"]
    assert_still_sound()


@pytest.mark.parametrize(
    ("scene", "paid", "left"),
    [("crashed", [10, 20, "OutcomeUnknown"], 1), ("torn", [10, "OutcomeUnknown"], 2)],
)
def test_a_call_cut_off_by_a_crash_is_counted_and_never_made_again(enter, scene, paid, left):
    enter(scene)
    with runtime() as host, host.resume(scene) as session:
        assert session.open_run
        assert session.proceed().value == paid
        assert effects() == []
        assert refunds_left(session) == left
    assert len(audit("calls", "--status", "unknown", "--json").json) == 1
    assert_still_sound()


def test_an_interrupted_session_comes_back_with_its_counts_alone(enter):
    enter("interrupted")
    with runtime() as host, host.resume("interrupted") as session:
        assert session.state_lost and session.run("paid").error.type == "NameError"
        assert refunds_left(session) == 3


def test_a_redacted_session_comes_back_only_without_its_variables(enter):
    enter("redacted")
    with runtime() as host:
        with pytest.raises(ReplayError):
            host.resume("redacted")
        with host.resume("redacted", variables=False) as session:
            assert refunds_left(session) == 3
    assert_still_sound(replays=False)


def test_a_digests_only_session_does_not_resume(enter):
    enter("digests")
    stored = records()
    with runtime() as host, pytest.raises(ReplayError, match="digest"):
        host.resume("digests")
    assert records() == stored


@pytest.mark.parametrize("key", [None, b"another key of enough length"])
def test_a_signed_session_does_not_resume_without_its_key(enter, key):
    enter("signed")
    stored = records()
    with runtime(audit_key=key) as host, pytest.raises((AuditError, ReplayError), match=r"key|MAC"):
        host.resume("signed")
    assert records() == stored


@pytest.mark.parametrize("seal", ["seal.txt", "seal.json"])
def test_a_seal_accepts_a_signed_removal_and_shows_a_cut_tail(enter, seal):
    def verify():
        ran = audit("verify", "--seal", seal, "--json")
        return ran.status, {each["session"]: each["status"] for each in ran.json["logs"]}

    enter("signed")
    assert verify() == (0, {"signed": "paused", "old": "pruned", "prune.log": "intact"})
    log = Path("logs/signed.jsonl")
    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:-1]))
    assert verify() == (1, {"signed": "tampered", "old": "pruned", "prune.log": "intact"})


def test_a_stored_prune_log_is_carried_on(enter):
    enter("pruned")
    assert audit("verify", "--seal", "seal.txt").status == 1
    assert audit("prune", "--older-than", "2999-01-01").status == 0
    ran = audit("verify", "--seal", "seal.txt", "--accept-pruned", "--json")
    found = {each["session"]: each["status"] for each in ran.json["logs"]}
    assert (ran.status, found) == (0, {"old": "pruned", "pruned": "pruned", "prune.log": "intact"})


def test_large_values_come_back_from_their_files_which_are_verified(enter):
    enter("large")
    Path("workspace/large.txt").unlink()
    with runtime(Files("workspace")) as host, host.resume("large") as session:
        assert value(session, "text") == "a line of text\n" * 1200
    assert_still_sound()
    min(Path("logs/large").glob("?" * 64)).write_text('"swapped"')
    assert audit("verify", "--json").json["logs"][0]["status"] == "tampered"


@pytest.mark.parametrize("variables", [True, False])
def test_partly_spent_rules_come_back_with_what_handlers_checked(enter, variables):
    enter("counted")
    with runtime() as host, host.resume("counted", variables=variables) as session:
        assert refunds_left(session) == 2
        assert calls_left(session, "caps.shop.notify('bob')") == 1
        assert refusing_rule(session, "caps.shop.send()") == "no-send-after-vip"
        assert refusing_rule(session, "caps.shop.ship()") is None


def test_a_rule_on_effects_that_a_handler_drew_on_comes_back(enter):
    enter("counted")
    with runtime() as host, host.resume("counted") as session:
        assert calls_left(session, "caps.shop.bill('bob')") == 1


def test_the_same_policy_changes_no_stored_check(enter):
    enter("counted")
    assert audit("replay", "--policy", POLICY, "--json").json["changes"] == []


def test_a_session_keeps_its_own_policy_and_limits(enter):
    enter("narrowed")
    with runtime() as host, host.resume("narrowed") as session:
        assert session.limits.calls == 7
        assert calls_left(session, "caps.shop.pack()") == 1
        assert refusing_rule(session, "caps.shop.send()") == "deny shop.send"


def test_a_session_with_hooks_goes_on_under_them_with_its_earlier_calls(enter):
    enter("hooked")
    with runtime(hooks=APP.HOOKS) as host:
        assert approve(host).reason == "Refunds would total 120."
        with host.resume("hooked") as session:
            assert session.proceed().ok
            assert value(session, "paid, card") == ([60, 60], "hidden")
            (request,) = session.run("caps.shop.refund('o3', 1)").pending
            assert request.reason == "Refunds would total 121."
    assert effects() == ["refund o2"]


def test_a_parent_comes_back_with_what_its_child_spent(enter):
    enter("parent")
    with runtime() as host, host.resume("parent") as session:
        assert (value(session, "paid"), effects()) == ([10, 20], [])
        assert refunds_left(session) == 2
        assert refusing_rule(session, "caps.shop.send()") == "no-send-after-vip"
    assert_still_sound()


def test_staged_changes_come_back_and_commit(enter):
    def on_disk():
        files = (each for each in Path("workspace").rglob("*") if each.is_file())
        return {each.relative_to("workspace").as_posix(): each.read_bytes() for each in files}

    enter("staged")
    before = on_disk()
    with runtime(Files("workspace", staged=True)) as host, host.resume("staged") as session:
        assert value(session, "seen, caps.fs.read('to.txt')") == ("new\n", "moved\n")
        changes = session.changes()
        changed = {"from.txt", "made/data.bin", "notes.md", "stale.txt", "to.txt"}
        assert {each.path for each in changes.files} == changed and "-old\n+new" in str(changes)
        assert on_disk() == before
        session.commit()
    made = {"made/data.bin": bytes(range(8)), "notes.md": b"new\n", "to.txt": b"moved\n"}
    assert on_disk() == {"first.txt": b"committed", **made}
    assert_still_sound()


def test_a_paused_write_is_made_once_approved(enter):
    enter("write")
    with runtime(Files("workspace")) as host:
        assert "-old\n+new" in approve(host).preview
        with host.resume("write") as session:
            assert session.proceed().value == "old\n"
    assert Path("workspace/reports/week.md").read_text() == "new\n"
    assert_still_sound()


def test_a_paused_write_is_asked_about_again_if_the_file_has_changed(enter):
    enter("write")
    report = Path("workspace/reports/week.md")
    with runtime(Files("workspace")) as host:
        approve(host)
        report.write_text("newer\n")
        with host.resume("write") as session:
            result = session.proceed()
    assert report.read_text() == "newer\n"
    assert "-newer\n+new" in result.pending[0].preview


def test_a_finished_agent_keeps_its_answer_and_what_its_sub_agent_spent(enter):
    enter("agent")
    with runtime() as host:
        agent = Agent(host, ScriptedModel([]))
        with host.resume("agent", capabilities=agent.capabilities) as session:
            assert value(session, "paid, word, said") == ([10], "Word.", "Refunded o2.")
            assert refunds_left(session) == 2
    assert "Refunded 30." in audit("show", "agent").out
    assert_still_sound()


def test_a_paused_agent_goes_on_with_its_history(enter):
    def answer(request):
        assert "Refund o1 to o3." in request.messages[0].content
        assert [each.role for each in request.messages] == ["user", "assistant", "tool", "assistant", "tool"]
        return f"Paid {request.messages[-1].content}"

    enter("agent_paused")
    with runtime() as host:
        approve(host)
        result = Agent(host, ScriptedModel([answer])).resume("agent_paused")
    assert (result.stop_reason, result.steps, result.usage.requests) == ("finished", 3, 3)
    assert "[10, 20, 300]" in result.answer and effects() == ["refund o3"]
    assert_still_sound()


def git():
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    subprocess.run(["git", "init", "-q", "workspace"], check=True)
    return Git("workspace")


HIT = {"path": "src/client.py", "line": 1, "text": "timeout = 5"}
ROWS = [1, [{"name": "tea", "cents": 250}], "orders"]
BUILT_IN = {
    "fs": (
        lambda: Files("workspace"),
        ["three\ntwo\n", b"three\ntwo\n", 10, ["out", "src"], [HIT["path"]], [HIT]],
    ),
    "db": (lambda: Database("workspace/shop.db"), ROWS),
    "db_root": (lambda: Database(root="workspace"), ROWS),
    "git": (git, [[{"path": "a.txt", "status": "untracked"}], ["a.txt"], "", "Start", True]),
    "shell": (lambda: Shell("workspace"), "one\n"),
    "web": (Http, [204] * 7),
}


@pytest.mark.parametrize("scene", BUILT_IN)
def test_every_built_in_action_accepts_its_released_fingerprint(enter, scene):
    enter(scene)
    make, got = BUILT_IN[scene]
    stored = records()
    assert {each["name"] for each in stored if each["event"] == "call.start"} == set(stored[0]["signatures"])
    with runtime(make()) as host, host.resume(scene) as session:
        assert value(session, "got") == got
    assert_still_sound()


def test_a_session_that_used_open_and_pathlib_resumes(enter):
    enter("streams")
    with runtime(Files("workspace")) as host, host.resume("streams") as session:
        assert value(session, "got") == [["one\n"], b"two", False]


@GLOBS
def test_a_session_that_listed_folders_with_os_and_pathlib_resumes(enter):
    enter("opened")
    with runtime(Files("workspace")) as host, host.resume("opened") as session:
        listed = [["a.txt", "b.txt", "src"], ["src/client.py"]]
        assert value(session, "got") == [["one\n", "two\n"], "three\n", True, False, *listed]
        assert value(session, "Path('a.txt').read_text()") == "one\ntwo\n"


def test_an_unchanged_action_keeps_its_fingerprint_whatever_its_type_hints(enter):
    enter("kinds")
    with runtime(APP.kinds, APP.rail) as host:
        with host.session(id="new") as session:
            session.run("1")
        assert records("new")[0]["signatures"] == records("kinds")[0]["signatures"]
        with host.resume("kinds") as session:
            scalars, times, containers, parts, train = value(session, "got")
    assert scalars == ["a", 1, 2.0, True, Decimal("19.99"), b"\xff", "x"]
    assert (times[0], times[1].isoformat()) == (date(2026, 3, 1), "2026-03-01T09:30:00+01:00")
    assert containers == [[1, 2], (1, "b"), {"c"}, {"d": 1.0}, None, {2**70: frozenset([1.5])}]
    assert parts == [{"kilos": 2.0, "speed": "normal"}, {"city": "Oslo"}, (1, 2), 1]
    assert train == {"from": "Oslo", "seats": 1}


def test_a_changed_action_is_not_taken_for_the_stored_one(enter):
    enter("paused")
    shop = Capability("shop", "Orders.")

    @shop.action(resource="order")
    def refund(order: str, amount: float) -> int: ...

    with runtime(shop) as host, pytest.raises(ReplayError, match=r"shop\.refund.*signature"):
        host.resume("paused")


def test_a_stored_task_that_waits_for_approval_goes_on_and_lets_the_next_one_run(enter):
    from service.serving import Process

    enter("service")
    with Process(Path.cwd(), *APP_FLAGS[2:]) as server:
        queued, paused, done = server.client.get("/api/tasks").json()["tasks"]
        assert [each["status"] for each in (queued, paused, done)] == ["queued", "paused", "done"]
        body = {"code": server.get(done["task_id"])["text"], "session_id": done["session_id"]}
        again = server.client.post("/api/tasks", json=body, headers={"Idempotency-Key": "done"})
        assert again.json() == {"task_id": done["task_id"]}
        server.decide(server.get(paused["task_id"])).raise_for_status()
        assert server.wait(queued["task_id"])["result"]["value"] == 330
        assert server.get(paused["task_id"])["result"]["value"] == [10, 20, 300]
        last = server.run("for n in 'ab': caps.shop.refund(n, 1)", session_id=done["session_id"])
        assert last["result"]["error"]["kind"] == "denied"
    assert effects() == ["refund o3", "refund a"]
