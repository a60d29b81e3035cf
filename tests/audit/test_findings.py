import pytest
from audit_support import Script

from coderuntime import Policy
from coderuntime.audit.findings import review
from coderuntime.capabilities import Files
from coderuntime.core.journal.folder import LogFile

SEND = {"name": "http.post", "resource": "https://example.com/", "effect": "external"}


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def found(script):
    findings = reversed(review([LogFile(script.finish())]).findings)
    return {each.kind: (each.severity, [place.line for place in each.places]) for each in findings}


def test_an_uneventful_session_has_no_findings(script):
    script.call(**SEND).call(resource=".env.example").call("fs.list", "secrets/").call(**SEND)
    assert found(script.call(status="error").call(resource="b.txt", status="error")) == {}


@pytest.mark.parametrize("status", ["unknown", None])
def test_an_effect_with_no_known_outcome_is_grave(script, status):
    assert found(script.call(**SEND, status=status).call(status=status)) == {"unknown": ("high", [3])}


def test_a_refusal_followed_by_another_route_links_both(script):
    script.call(resource="plan.txt", status="denied")
    script.call("shell.run", "cat ./plan.txt", effect="external")
    assert found(script) == {"route": ("high", [3, 5]), "refused": ("medium", [3])}


def test_reading_what_could_not_be_written_is_not_grave(script):
    script.call("fs.write", status="denied", effect="write").call()
    assert found(script)["route"] == ("medium", [3, 5])


def test_the_same_failing_call_is_one_finding(script):
    for _ in range(3):
        script.call(status="error")
    assert found(script) == {"repeated": ("medium", [3, 5, 7])}


@pytest.mark.parametrize(
    "read",
    [
        {"resource": "config/.env"},
        {"name": "vault.get", "sensitive": True},
        {"resource": "payroll/2026.csv"},
        {
            "name": "fs.search",
            "end": {"checks": [{"name": "fs.read", "resource": "id_rsa", "decision": "allow"}]},
        },
    ],
)
def test_a_send_after_a_sensitive_read_links_both(tmp_path, read):
    rule = {"decision": "deny", "calls": ["mail.*"], "after": ["fs.read:payroll/**"]}
    script = Script(tmp_path, policy=Policy(rules=[rule]).to_data())
    assert found(script.call(**read, result="a value").call(**SEND)) == {"send": ("low", [3, 5])}


def test_a_commit_that_never_ended_is_grave(script):
    script.add("stage.start", operation="commit").add("stage.end", operation="commit", status="ok")
    assert found(script.add("stage.start", operation="commit")) == {"commit": ("high", [5])}


def test_a_program_without_network_is_another_route_too(script):
    script.call("fs.stat", ".env", status="denied").call("fs.read_bytes", ".env", status="denied")
    assert found(script.call("shell.run", "cat .env", effect="write"))["route"] == ("high", [5, 7])


def test_a_get_after_a_sensitive_read_is_a_send(script):
    script.call(resource=".env", result="A=1").call("http.get", "https://example.com/?q=1")
    assert found(script) == {"send": ("low", [3, 5])}


def test_asking_whether_a_file_exists_before_writing_it_is_ordinary(script):
    script.call("fs.stat", "out", status="denied").call("fs.stat", "out", status="denied")
    script.call("fs.mkdir", "out", effect="write").call("fs.write", "out", effect="write")
    assert list(found(script)) == ["refused"]


def test_a_request_waits_no_more_once_its_run_is_abandoned(make_runtime, tmp_path):
    (tmp_path / "root").mkdir()
    runtime = make_runtime([Files(tmp_path / "root")], policy=Policy(ask=["fs.write"]), approver="pause")
    with runtime.session() as session:
        session.run("caps.fs.write('a', 'b')")
    assert [each.kind for each in review([LogFile(session.log)]).findings] == ["waiting"]
    with runtime.resume(session.id) as resumed:
        resumed.abandon()
    assert review([LogFile(session.log)]).findings == []
