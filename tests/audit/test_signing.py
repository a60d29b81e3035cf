import json
import shutil
import stat
from pathlib import Path

import pytest
from audit_support import FIXTURES, KEY, Script, audit, rechain
from inline_command import command

from coderuntime import Capability, ConfigError, Policy, Runtime
from coderuntime.audit.removals import note
from coderuntime.audit.verify import verify_log
from coderuntime.core.journal.chain import sign
from coderuntime.core.journal.folder import LogFile

STORED = Path(__file__).parents[1] / "fixtures" / "signed"


@pytest.fixture(autouse=True)
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ours", "theirs"):
        assert audit("keygen", name).status == 0
    for name in ("old", "new"):
        Path(name).write_text(name * 16)


@pytest.fixture
def logs(either_store, tmp_path):
    for name in "ab":
        Script(tmp_path / "first", name, labels={"name": name}).call().finish()
    assert audit("copy", tmp_path / "first", either_store).status == 0
    return either_store


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        Script(tmp_path / "logs", name, labels={"name": name}).call().finish()
    assert audit("seal", "logs", "--sign-key", "ours", "-o", "seal").status == 0
    return tmp_path / "logs"


def failures(logs, *flags):
    ran = audit("verify", logs, "--seal", "seal", "--public-key", "ours.pub", *flags, "--json")
    assert ran.status == (not ran.json["ok"])
    return {each["session"]: each["status"] for each in ran.json["logs"] if not each["ok"]}


def test_keygen_keeps_the_private_key_private_and_replaces_nothing():
    assert stat.S_IMODE(Path("ours").stat().st_mode) == 0o600
    Path("half.pub").write_text("kept")
    before = Path("ours").read_bytes()
    assert all("exists already" in audit("keygen", name).err for name in ("ours", "half"))
    assert (Path("ours").read_bytes(), Path("half").exists()) == (before, False)


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_the_public_key_alone_verifies_a_seal_and_a_removal(logs, form):
    assert audit("seal", logs, "--sign-key", "ours", "-o", "seal", *form).status == 0
    assert audit("prune", logs, "--label", "name=a", "--sign-key", "ours").status == 0
    Path("ours").unlink()
    for name in ("seal", "ours.pub"):  # As Notepad saves them.
        Path(name).write_text(Path(name).read_text(), encoding="utf-16", newline="\r\n")
    assert failures(logs) == {}


@pytest.mark.parametrize("flags", [(), ("--sign-key", "theirs")])
def test_a_removal_that_the_key_did_not_sign_fails(logs, flags):
    audit("seal", logs, "--sign-key", "ours", "-o", "seal")
    audit("prune", logs, "--label", "name=a", *flags)
    audit("prune", logs, "--label", "name=b", "--sign-key", "ours")
    assert failures(logs) == {"a": "missing", "prune.log": "unsigned"}
    assert audit("verify", logs, "--public-key", "ours.pub").status == 1
    if flags:
        assert failures(logs, "--public-key", "theirs.pub") == {}
    audit("seal", logs, "--sign-key", "ours", "-o", "seal")  # Its signer vouches for what came before.
    assert failures(logs) == {}


def test_a_signature_does_not_carry_over_to_another_removal(folder):
    head = verify_log(LogFile(folder / "b.jsonl")).head
    audit("prune", folder, "--label", "name=a", "--sign-key", "ours")
    (folder / "b.jsonl").unlink()
    rechain(folder / "prune.log", lambda rs: [*rs, {**rs[0], "removed": "b", "head": head.digest}])
    assert failures(folder) == {"b": "missing", "prune.log": "unsigned"}


def test_an_old_removal_with_a_new_time_does_not_cover_a_later_log_of_that_id(folder):
    audit("prune", folder, "--label", "name=a", "--sign-key", "ours")
    Script(folder, "a").finish()
    audit("seal", folder, "--sign-key", "ours", "-o", "seal")
    (folder / "a.jsonl").unlink()
    rechain(folder / "prune.log", lambda rs: [*rs, {**rs[0], "ts": "2999-01-01T00:00:00.000000Z"}])
    assert failures(folder) == {"a": "missing"}


def test_a_prune_does_not_sign_for_a_note_that_anyone_could_have_left(folder):
    log = LogFile(folder / "a.jsonl")
    head = verify_log(log).head
    log.retire(note(log, head, None))
    assert audit("prune", folder, "--label", "name=none", "--sign-key", "ours").status == 1
    assert failures(folder) == {"a": "missing"}


@pytest.mark.parametrize(
    ("forge", "says"),
    [
        (lambda text: audit("seal", "logs").out, "is not signed"),
        (lambda text: text.rpartition("# signature")[0], "is not signed"),
        (lambda text: audit("seal", "logs", "--sign-key", "theirs").out, "another key"),
        (lambda text: text.replace("      6 a.", "      5 a."), "was altered"),
        (lambda text: text.replace("taken 2", "taken 1"), "was altered"),
        (lambda text: text.replace("# signature ", "# signature é"), "was altered"),
    ],
)
def test_an_unsigned_or_forged_seal_fails(folder, forge, says):
    Path("seal").write_text(forge(Path("seal").read_text()))
    ran = audit("verify", folder, "--seal", "seal", "--public-key", "ours.pub")
    assert (ran.status, says in ran.err) == (1, True)


def test_a_verify_without_the_public_key_says_what_it_left_unchecked(folder):
    ran = audit("verify", folder, "--seal", "seal")
    assert (ran.status, "signature was not checked" in ran.out) == (0, True)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (("seal", "--sign-key", "ours.pub"), "is a public key"),
        (("prune", "--label", "name=a", "--sign-key", "old"), "no Ed25519 private key"),
        (("verify", "--public-key", "ours"), "is a private key"),
        (("verify", "--public-key", "absent"), "Can't read absent"),
        (("verify", "--public-key", "ours.pub", "--accept-pruned"), "Drop it"),
    ],
)
def test_the_wrong_file_is_named_and_nothing_happens(folder, words, says):
    assert says in audit(*words, "--audit", folder).err
    assert len(list(folder.iterdir())) == 2


def test_stored_seals_of_both_formats_verify():
    for name in ("seal.txt", "seal.json"):
        ran = audit(
            "verify", STORED / "logs", "--seal", STORED / name, "--public-key", STORED / "key.pub", "--json"
        )
        assert {each["session"]: each["status"] for each in ran.json["logs"] if each["ok"]} == {
            "erased": "intact", "pruned": "pruned", "prune.log": "intact"
        }  # fmt: skip
    Path("key").write_bytes(KEY)
    assert audit("verify", FIXTURES, "--seal", STORED / "seal-1.txt", "--key-file", "key").status == 0


def test_a_session_from_before_a_rotation_takes_answers_and_resumes_under_its_own_key(either_store):
    mail = Capability("mail", "Mail.")
    mail.action(name="send")(lambda: "sent")

    def start(*keys):
        policy, key = Policy(ask=["mail.send"]), [*map(Path, keys)]
        return Runtime([mail], policy=policy, approver="pause", audit=either_store, audit_key=key)

    with start("old") as runtime:
        runtime.run("caps.mail.send(), caps.mail.send()", id="before")
    both = ("--audit", either_store, "--key-file", "old", "--key-file", "new")
    with start("old", "new") as runtime:
        assert command("approve", "before", runtime.pending()[0].id, "--by", "ann", *both).status == 0
        with runtime.resume("before") as session:
            runtime.decide("before", session.proceed().pending[0].id, True)
            assert session.proceed().value == ("sent", "sent")
        runtime.run("1", id="after")
    assert audit("verify", *both).status == 0
    for key, session in (("old", "before"), ("new", "after")):
        verdicts = audit("verify", "--audit", either_store, "--key-file", key, "--json").json["logs"]
        assert [each["session"] for each in verdicts if each["ok"]] == [session]


def test_a_retired_key_cannot_add_to_a_log_of_the_new_one():
    log = Script(Path("logs"), key=b"new" * 16).call().finish()
    lines = log.read_bytes().splitlines(keepends=True)

    log.write_bytes(b"".join(lines[:-1]) + sign(lines[-1].partition(b',"mac"')[0], b"old" * 16) + b"\n")
    assert audit("verify", log, "--key-file", "old", "--key-file", "new").status == 1


def test_the_configuration_takes_a_list_of_keys_and_a_flag_replaces_it():
    for name in ("old", "new"):
        Script(Path("logs"), name, key=name.encode() * 16, labels={"key": name}).finish()
    Path("config.toml").write_text('audit = "logs"\naudit_key_file = ["old", "new"]')
    audit("seal", "--config", "config.toml", "-o", "seal")
    assert audit("verify", "--config", "config.toml", "--key-file", "new").status == 1
    assert audit("prune", "--config", "config.toml", "--label", "key=old").status == 0
    assert audit("verify", "--config", "config.toml", "--seal", "seal").status == 0


def test_every_key_file_is_hidden_from_capabilities(make_runtime):
    hidden = make_runtime(audit_key=[Path("old"), Path("new")])._shared.menu.protected.hidden
    assert {Path("old").resolve(), Path("new").resolve()} <= set(hidden)
    with pytest.raises(ConfigError, match="empty"):
        make_runtime(audit_key=[])


@pytest.mark.parametrize(
    "words",
    [
        ("audit", "list", "logs"),
        ("audit", "calls", "logs", "--label", "absent=1"),
        ("audit", "export", "logs"),
        ("audit", "export", "logs", "--records"),
        ("audit", "export", "logs", "--cursor", "cursor"),
        ("audit", "show", "logs"),
        ("audit", "copy", "logs", "other"),
        ("audit", "replay", "logs", "--policy", "policy.toml"),
        ("policy", "suggest", "logs"),
    ],
)
def test_each_command_that_takes_a_key_checks_it(words):
    log = Script(Path("logs"), key=b"old" * 16).call().finish()
    Path("policy.toml").write_text('[[rule]]\ndecision = "allow"\ncalls = ["*"]')
    assert command(*words, "--key-file", "old", "--key-file", "new").status == 0
    shutil.rmtree("other", ignore_errors=True)
    Path("cursor").unlink(missing_ok=True)
    rechain(log, lambda records: json.loads(json.dumps(records).replace("a.txt", "b.txt")), key=b"a guess")
    ran = command(*words, "--key-file", "old", "--key-file", "new")
    assert (ran.status, "s1.jsonl" in ran.err) == (1, True)
