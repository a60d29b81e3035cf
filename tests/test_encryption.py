"""With a secret, nothing that a user or a tool said is stored in clear, and sessions lose nothing by it."""

import base64
import hashlib
import json
import os
import re
import runpy
import shutil
import tempfile
import zlib
from importlib.resources import files
from pathlib import Path

import pytest
from drawn import png
from inline_command import command
from jsonschema import Draft202012Validator

from coderuntime import (
    Agent,
    Approval,
    AuditError,
    Capability,
    CapabilityError,
    ConfigError,
    Context,
    Limits,
    Output,
    Policy,
    ReplayError,
    Resource,
    Runtime,
)
from coderuntime.agent import RecordedModel, ScriptedModel, ToolCall
from coderuntime.audit.report import render_report
from coderuntime.capabilities import Files
from coderuntime.core.journal.cipher import Secret
from coderuntime.core.journal.reader import read
from coderuntime.stores.opening import open_store

CANARY, PIN, TOKEN, KEY = "canary", "canary-pin-4711", "canary-token-0815", "canary-key-2342"
POLICY = Policy(allow=["shop.*", "fs.*"], ask=["shop.pay"], deny=["fs.write:*denied*"])
EVERYTHING = """
token, echoed = caps.shop.token(), caps.shop.echo(given)
caps.shop.echo("canary large " * 3000), caps.shop.photo()
for failing in (
    lambda: caps.shop.fail("canary error"),
    lambda: caps.shop.echo(canary_keyword="canary cut " * 3000),
    lambda: caps.fs.write("canary denied", "canary"),
):
    try:
        failing()
    except Exception as error:
        print(error)
open("canary.txt", "w").write("canary staged " + token)
open("canary.bin", "wb").write(b"canary lent " * 100_000)
caps.fs.write("canary.txt", " canary appended", append=True)
size = len(open("canary.bin", "rb").read())
open("/tmp/canary", "w").write("canary scratch " * 100_000)
"""
PAYS = f"print(token, size)\ncaps.shop.pay('canary payee', pin={PIN!r})"


def shop(paid):
    cap = Capability("shop", "A shop.")

    @cap.action(effect="read", sensitive=["return"])
    def token() -> str:
        return TOKEN

    @cap.action(effect="read")
    def leak(ctx: Context) -> str:
        ctx.conceal(KEY, "canary-never-seen")
        return f"it is {KEY}"

    @cap.action(effect="read", resource=lambda text: [Resource(text[:50])])
    def echo(ctx: Context, text: str) -> str:
        ctx.note(said=text)
        ctx.check("shop.token", text[:50])
        return text

    @cap.action(effect="read")
    def photo() -> Output:
        return Output("image/png", png() + b"canary picture")

    @cap.action
    def fail(text: str) -> None:
        raise CapabilityError(text) from ValueError("canary cause")

    @cap.action(effect="external", sensitive=["pin"], preview=lambda to: f"canary preview of {to}")
    def pay(to: str, pin: str) -> str:
        paid.append((to, pin))
        return "canary receipt"

    return cap


@pytest.fixture
def secret(tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdef" * 4 + "\r\n")
    (tmp_path / "wrong").write_text("fedcba9876543210" * 4)
    return tmp_path / "secret"


@pytest.fixture
def start(make_runtime, secret, tmp_path):
    """Makes runtimes that encrypt, over one staged folder. `start.paid` has their effects."""

    def start(**options):
        capabilities = [shop(start.paid), Files(tmp_path / "root", staged=True)]
        usual = {"policy": POLICY, "approver": "pause", "audit_values": "encrypted", "audit_secret": secret}
        return make_runtime(capabilities, **usual | options)

    start.paid = []
    (tmp_path / "root").mkdir()
    return start


def ok(result):
    assert result.ok, result.error
    return result


def stored_bytes(request, store, *folders):
    """Every name and byte in the folders, and in the database if the store is one."""
    paths = [each for folder in folders for each in Path(folder).rglob("*")]
    found = [os.fsencode(each.name) + (each.read_bytes() if each.is_file() else b"") for each in paths]
    if isinstance(store, str):
        sql = request.getfixturevalue("postgres_server").sql
        for (table,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", store):
            cells = (cell for row in sql(f"SELECT * FROM {table}", store) for cell in row)
            found += [cell if isinstance(cell, bytes) else str(cell).encode() for cell in cells]
    return b"\n".join(found)


def canaries_in(data):
    """In clear, or in base64 as a log writes bytes, or as a folder packs values."""
    packed = b"".join(base64.b64decode(each) for each in re.findall(rb"(?m)[0-9a-f]{64} ([\w+/=]+)$", data))
    return re.findall(rb"(?:canary|Y2FuYXJ5).{0,40}", data + packed)


def records(store, session, secret=None):
    return list(read(open_store(store, Secret.read(secret)).log(session)))


@pytest.mark.parametrize("values", ["encrypted", "full"])
def test_nothing_that_was_said_is_stored_in_clear(
    request, start, either_store, tmp_path, monkeypatch, values
):
    (scratch := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    if values == "full":  # The control: the same search finds what is there.
        ok(start(audit=either_store, audit_values="full", audit_secret=None).run("caps.shop.echo('canary')"))
        assert canaries_in(stored_bytes(request, either_store, tmp_path / "logs"))
        return
    runtime, places = start(audit=either_store), [tmp_path / "logs", scratch, os.environ["XDG_STATE_HOME"]]
    with runtime.session(id="s") as session:
        ok(session.run(EVERYTHING, inputs={"given": "canary input"}))
        assert not session.run("raise ValueError('canary raised')").ok
        assert session.call("canary_tool", {"canary": 1}).error.kind == "invalid_call"
        session.record("agent.notice", text="canary notice")
        assert not canaries_in(stored_bytes(request, either_store, *places))
        (asked,) = session.run(PAYS).pending
    runtime.decide("s", asked.id, Approval(True, "ann", "canary reason"))
    lease = open_store(either_store).log("s").lease()
    lease.append(bytearray(b'{"v":1,"seq":99,"canary torn'))
    lease.release()
    with start(audit=either_store).resume("s") as session:
        assert ok(session.proceed()).stdout == f"{TOKEN} 1200000\n"
        assert f"+canary staged {TOKEN} canary appended" in session.changes()
        everything = stored_bytes(request, either_store, *places)
        session.commit()
    everything += stored_bytes(request, either_store, *places)
    assert not canaries_in(everything)
    schema = Draft202012Validator(json.loads((files("coderuntime.audit") / "log.schema.json").read_text()))
    for record in (logged := records(either_store, "s")):
        schema.validate(record.fields)
    assert {"torn", "data", "outputs", "args_cut", "traceback"} <= {n for each in logged for n in each.fields}
    guessable = [b'"canary receipt"', b'{"text":"canary input"}', b"canary lent " * 100_000]
    guessable.append(b'{"canary_keyword":"%b"}' % (b"canary cut " * 3000))
    assert not [each for each in guessable if hashlib.sha256(each).hexdigest().encode() in everything]
    assert b'"%08x"' % zlib.crc32(b'[["canary input"],{}]') not in everything
    assert start.paid == [("canary payee", PIN)]
    assert (tmp_path / "root/canary.bin").read_bytes() == b"canary lent " * 100_000
    assert command("audit", "verify", either_store, "--json").json["logs"][0]["status"] == "intact"
    assert command("audit", "replay", either_store, "--secret-file", tmp_path / "secret").status == 0


@pytest.mark.parametrize("checkpoint_mb", [0, 1])
def test_views_hide_sensitive_values_before_and_after_a_resume(start, secret, tmp_path, checkpoint_mb):
    logs, runtime = tmp_path / "logs", start()
    with runtime.session(id="s", limits=Limits(checkpoint_mb=checkpoint_mb)) as session:
        ok(session.run("token, key, size = caps.shop.token(), caps.shop.leak(), 0"))
    with runtime.resume("s") as session:
        assert bool(session.recovery.checkpoint) == bool(checkpoint_mb)
        session.run(PAYS)
    other = start()
    with other.resume("s") as session:
        (again,) = session.proceed().pending
    (asked,) = other.pending()
    assert asked.args == again.args == {"to": "canary payee", "pin": "[redacted]"}
    assert PIN not in asked.source + again.source
    other.decide("s", asked.id, True)
    with start().resume("s") as session:
        calls = ok(session.proceed()).calls
        assert ok(session.run("print(key, caps.shop.echo(token))")).stdout == f"it is {KEY} {TOKEN}\n"
    assert start.paid == [("canary payee", PIN)] and calls[0].args["pin"] == "[redacted]"
    views = [("show", "-v"), ("show", "--json"), ("calls", "--json"), ("report",), ("export", "--records")]
    for view in views:
        shown = command("audit", *view, logs, "--secret-file", secret)
        assert (shown.status, shown.err) == (0, "")
        assert "canary payee" in shown.out and "[redacted]" in shown.out
        assert not [each for each in (PIN, TOKEN, KEY) if each in shown.out], view
    assert command("audit", "replay", logs, "--secret-file", secret).status == 0
    whole = [each.unredacted() for each in records(logs, "s", secret)]
    assert "never-seen" not in str([each.json(name) for each in whole for name in each.fields])


def test_a_tool_call_with_sensitive_arguments_pauses_and_goes_on(start):
    runtime = start()
    with runtime.session(id="s") as session:
        (asked,) = session.call("shop.pay", {"to": "bob", "pin": PIN}).pending
    runtime.decide("s", asked.id, True)
    with start().resume("s") as session:
        ok(session.proceed())
    assert start.paid == [("bob", PIN)]


def test_an_agents_task_is_encrypted_and_resumes(request, start, secret, tmp_path):
    runtime, pays = start(), ToolCall("run_python", json.dumps({"code": PAYS.split("\n")[1]}))
    paused = Agent(runtime, ScriptedModel([pays])).run("canary task")
    assert paused.stop_reason == "paused", paused.error
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    model = ScriptedModel(["canary answer"])
    assert Agent(start(), model).resume(paused.session_id).answer == "canary answer"
    assert start.paid == [("canary payee", PIN)] and PIN in repr(model.requests[0].messages)
    assert not canaries_in(stored_bytes(request, None, tmp_path / "logs"))
    log = tmp_path / "logs" / f"{paused.session_id}.jsonl"
    assert "canary answer" in render_report(log, secret=secret) and CANARY not in render_report(log)
    with pytest.raises(AuditError, match="Give their secret"):
        RecordedModel(log)
    assert RecordedModel(log, secret=secret).complete(model.requests[0]).text == "canary answer"


@pytest.fixture
def paused(start, tmp_path):
    """A paused session `s`. Gives the id of its request."""
    with start().session(id="s") as session:
        ok(session.run("kept = caps.shop.echo('canary kept')"))
        return session.run("caps.shop.pay('bob', pin='1234')").pending[0].id


@pytest.mark.parametrize(("name", "message"), [("wrong", "another secret"), (None, "Give their secret")])
def test_a_wrong_or_missing_secret_is_named_and_changes_nothing(start, paused, tmp_path, name, message):
    logs, flag = tmp_path / "logs", ["--secret-file", tmp_path / name] if name else []
    before = (logs / "s.jsonl").read_bytes()
    runtime = start(audit_secret=tmp_path / name) if name else start(audit_secret=None, audit_values="full")
    for attempt in (
        runtime.pending,
        lambda: runtime.decide("s", paused, True),
        lambda: runtime.resume("s"),
        lambda: runtime.resume("s", variables=False),
    ):
        with pytest.raises(AuditError, match=message):
            attempt()
    (tmp_path / "policy.toml").write_text("")
    needing = [
        ("approve", "s", paused, "--by", "ann"),
        ("resume", "s"),
        ("policy", "suggest"),
        ("audit", "replay", "--json"),
        ("audit", "replay", "--policy", tmp_path / "policy.toml"),
        ("audit", "calls", "--resource", "canary*"),
    ]
    views = [("audit", view) for view in ("list", "show", "calls", "report", "export")]
    for words in needing + views:
        ran = command(*words, "--audit", logs, *flag)
        assert message in ran.out + ran.err and CANARY not in ran.out, words
        assert (ran.status == 0) == (words in views and not name), words
    assert command("audit", "verify", logs, *(flag or ["--secret-file", tmp_path / "absent"])).status == 0
    assert (logs / "s.jsonl").read_bytes() == before and start.paid == []


def test_without_the_secret_a_view_shows_what_is_in_clear(paused, tmp_path):
    rows = command("audit", "calls", tmp_path / "logs", "--json").json
    assert [(row["name"], row["status"]) for row in rows] == [("shop.echo", "ok"), ("shop.pay", "pending")]
    assert "<encrypted>" in command("audit", "show", tmp_path / "logs").out


def test_an_erased_value_is_named_and_the_chain_still_verifies(start, secret, either_store):
    runtime = start(audit=either_store, limits=Limits(checkpoint_mb=0))
    with runtime.session(id="s") as session:
        ok(session.run("kept = caps.shop.echo('canary ' + 'kept'); len(caps.shop.echo('large' * 9000))"))
    ends = [each for each in records(either_store, "s") if each.event == "call.end"]
    lease = open_store(either_store).log("s").lease()
    assert all(lease.drop_value(end.fields["result"]["$sha256"]) for end in ends)
    lease.release()
    (verdict,) = command("audit", "verify", either_store, "--json").json["logs"]
    assert (verdict["status"], verdict["erased"]) == ("intact", 2) and "erased or missing" in verdict[
        "detail"
    ]
    shown = command("audit", "show", either_store, "-v", "--secret-file", secret).out
    assert shown.count("<erased or missing>") == 2 and "canary kept" in shown  # The arguments remain.
    with pytest.raises(ReplayError, match=r"result in record .* was erased"):
        runtime.resume("s")
    with runtime.resume("s", variables=False) as session:
        assert ok(session.run("1")).state_lost


def test_an_altered_value_fails_verification_without_the_secret(paused, tmp_path):
    pack = tmp_path / "logs/s/values"
    data = bytearray(pack.read_bytes())
    data[70:74] = b"AAAA"
    pack.write_bytes(data)
    assert command("audit", "verify", tmp_path / "logs", "--json").json["logs"][0]["status"] == "tampered"


def test_a_value_is_bound_to_its_session(paused, secret, tmp_path):
    logs = tmp_path / "logs"
    shutil.copytree(logs / "s", logs / "t")
    (logs / "t.jsonl").write_text((logs / "s.jsonl").read_text().replace('"session":"s"', '"session":"t"'))
    assert "canary kept" in records(logs, "s", secret)[1].value("code")
    with pytest.raises(AuditError, match="another secret"):
        records(logs, "t", secret)[1].value("code")


def test_a_torn_line_of_values_is_cut_off(start, paused, tmp_path):
    with (tmp_path / "logs/s/values").open("ab") as pack:
        pack.write(b"0123 torn")
    (runtime := start()).decide("s", paused, Approval(True, "ann", "fine"))
    with runtime.resume("s") as session:
        ok(session.proceed())
    assert command("audit", "verify", tmp_path / "logs", "--json").json["logs"][0]["erased"] == 0


def test_an_effect_waits_for_two_syncs_however_much_was_read_before(start, monkeypatch):
    synced, sync = [], os.fsync
    with start(policy=Policy(allow=["shop.*"])).session() as session:
        ok(session.run("caps.shop.pay('first', pin='1234')"))
        for name in ("os.fsync", "coderuntime.core.journal.folder._sync"):
            monkeypatch.setattr(
                name, lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")) or sync(fd)
            )
        ok(session.run("for n in range(20): caps.shop.echo(str(n))\ncaps.shop.pay('second', pin='1234')"))
        assert [Path(each).name for each in synced] == ["values", session.log.name]


def test_values_that_cannot_be_written_stop_the_effect(start, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with start(policy=Policy(allow=["shop.*"])).session() as session:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", full)
            assert session.run("caps.shop.pay('bob', pin='1234')").error.kind == "audit"
        assert start.paid == []
        ok(session.run("1"))
    assert command("audit", "verify", session.log, "--json").json["logs"][0]["erased"] == 0


def test_the_log_keeps_to_its_limit_and_stores_a_large_value_once(start, tmp_path):
    with start().session(limits=Limits(log_mb=1)) as session:
        ok(session.run("for n in range(9): caps.shop.echo('x' * 200_000)"))
        assert session.run("for n in range(900): caps.shop.echo(f'{n:999}')").error.kind == "budget"
    size = sum(each.stat().st_size for each in (tmp_path / "logs").rglob("*") if each.is_file())
    assert 1_000_000 < size < (1 << 20) + 20_000


def test_the_secret_file_is_protected(make_runtime, secret, tmp_path):
    options = {"policy": Policy(allow=["fs.*"]), "audit_values": "encrypted", "audit_secret": secret}
    runtime = make_runtime([Files(tmp_path)], **options)
    ok(runtime.run("caps.fs.read('wrong')"))
    assert runtime.run("caps.fs.read('secret')").error.kind == "denied"


@pytest.mark.parametrize("values", ["full", "digests", "encrypted"])
def test_encryption_and_a_secret_go_together(secret, tmp_path, values):
    with pytest.raises(ConfigError, match="audit_secret"):
        Runtime(audit=tmp_path, audit_values=values, audit_secret=None if values == "encrypted" else secret)


def test_the_command_line_pauses_and_resumes_with_a_secret_file(request, secret, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "logs"))
    (tmp_path / "root").mkdir()
    code = f"display({png()!r} + b'canary')\ncaps.fs.write('a', 'canary')"
    flags = ["--root", "root", "--ask", "fs.write", "--audit", "logs", "--secret-file", "secret"]
    ran = command("run", "-c", code, *flags)
    assert ran.status == 3, ran.err
    for line in ran.err.splitlines():
        if line.strip().startswith("coderuntime "):
            assert command(*line.split()[1:]).status == 0
    assert (tmp_path / "root/a").read_text() == "canary"
    assert not canaries_in(stored_bytes(request, None, tmp_path / "logs"))
    assert "no values to encrypt" in command("run", "-c", "1", "--digests-only", *flags).err
    assert "in clear" in command("agent", "task", "--debug", *flags).err


def test_a_project_file_that_asks_for_encryption_is_never_ignored(secret, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "coderuntime.toml").write_text('audit = "logs"\naudit_secret_file = "secret"\n')
    assert "asks for encryption" in command("run", "-c", "'canary'").err
    assert command("run", "-c", "'canary'", "--config", "coderuntime.toml").status == 0
    assert '"values":"encrypted"' in next((tmp_path / "logs").glob("*.jsonl")).read_text()


def test_the_stored_session_verifies_replays_and_resumes(tmp_path):
    stored = Path(__file__).with_name("fixtures") / "encrypted"
    app, logs = runpy.run_path(str(stored / "record.py")), shutil.copytree(stored / "logs", tmp_path / "logs")
    (verdict,) = command("audit", "verify", logs, "--json").json["logs"]
    assert (verdict["status"], verdict["erased"]) == ("paused", 0)
    assert command("audit", "replay", logs, "--secret-file", stored / "secret").status == 0
    (checkpoint,) = [each for each in records(logs, "paused", stored / "secret") if "data" in each.fields]
    assert b"code-2468" in checkpoint.blob("data")
    (root := tmp_path / "root").mkdir()
    with app["start"](logs, root) as runtime:
        (asked,) = runtime.pending()
        runtime.decide("paused", asked.id, True)
        with runtime.resume("paused") as session:
            ok(session.proceed())
            session.commit()
    assert app["SENT"] == [(400, "code-2468")] and (root / "note.txt").read_text() == "first code-2468"


def test_a_replay_that_differs_does_not_quote_a_sensitive_value(start):
    runtime = start(limits=Limits(checkpoint_mb=0))
    with runtime.session(id="s") as session:
        ok(session.run("print(caps.shop.token(), id(caps) % 999_983)"))
    with pytest.raises(ReplayError, match="its stdout") as refusal:
        start(limits=Limits(checkpoint_mb=0)).resume("s")
    assert "0815" not in str(refusal.value)


def test_a_conversation_keeps_its_restrictions_and_does_not_resume_once_they_are_erased(start, tmp_path):
    after = {"decision": "deny", "calls": ["shop.pay"], "after": [f"shop.echo:{TOKEN}"]}
    terms = {"policy": Policy(allow=["shop.*"], rules=[after])}
    with (first := start(**terms)).conversation("c") as session:
        ok(session.run("caps.shop.pay('bob', pin='1234'); caps.shop.echo(caps.shop.token())"))
    with (second := start(**terms)).conversation("c") as session:
        assert session.run("caps.shop.pay('eve', pin='1234')").error.kind == "denied"
    first.close(), second.close()
    (echo,) = [each for each in records(tmp_path / "logs", session.id) if each.text("name") == "shop.echo"]
    lease = echo.log.lease()
    lease.drop_value(echo.fields["resources"]["whole"])
    lease.release()
    with pytest.raises(AuditError, match=r"resources in .* was erased"), start(**terms).conversation("c"):
        pass
    assert start.paid == [("bob", "1234")]


def test_a_session_that_began_in_clear_does_not_go_on_under_a_secret(start, tmp_path):
    clear = start(audit_values="full", audit_secret=None)
    with clear.conversation("c") as session:
        ok(session.run("caps.fs.write('a', 'staged in clear')"))
    before = session.log.read_bytes()
    for options in ({}, {"variables": False}, {"accept_changes": True}):
        with pytest.raises(AuditError, match="began without encryption"):
            start().resume(session.id, **options)
    with pytest.raises(AuditError, match="began without encryption"), start().conversation("c"):
        pass
    assert session.log.read_bytes() == before
    with clear.conversation("c") as session:
        assert "+staged in clear" in session.changes()


def test_a_request_in_clear_does_not_hide_that_the_secret_is_wrong(start, tmp_path):
    asking = {"policy": Policy(ask=["*"])}
    clear, right = start(audit_values="full", audit_secret=None, **asking), start(**asking)
    other = start(audit_secret=tmp_path / "wrong", **asking)
    in_clear, ours = (each.session().call("shop.photo", {}).pending for each in (clear, right))
    with pytest.raises(AuditError, match="another secret"):
        other.pending()
    theirs = other.session().call("shop.photo", {}).pending
    for runtime, requests in ((clear, in_clear), (right, in_clear + ours), (other, in_clear + theirs)):
        assert {each.id for each in runtime.pending()} == {each.id for each in requests}


def test_a_review_shows_what_would_be_committed_and_changes_no_file(start):
    with start().session() as session:
        ok(session.run("caps.fs.write('a', 'harmless'); caps.fs.write('b', 'ruinous!')"))
        one, other = session.log.with_suffix("").rglob("*.blob")
        stored = one.read_bytes(), other.read_bytes()
        one.write_bytes(stored[1]), other.write_bytes(stored[0])
        assert session.changes().count("damaged") == 2

        one.write_bytes(stored[0][:-1]), other.write_bytes(stored[1][:-1])
        assert "damaged" in session.run("caps.fs.read('a')").error.message

        one.write_bytes(stored[0] * 2), other.write_bytes(stored[1])  # As while another process appends.
        assert "+harmless" in session.changes() and "+ruinous!" in session.changes()
        assert one.read_bytes() == stored[0] * 2
