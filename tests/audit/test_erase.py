import base64
import json
import os
from pathlib import Path

import pytest
from audit_support import audit
from jsonschema import Draft202012Validator

import coderuntime.audit
from coderuntime import AuditError, Capability, ConfigError, Policy, ReplayError, Runtime
from coderuntime.audit.needles import Needles
from coderuntime.capabilities.fs import Files
from coderuntime.core.journal.cipher import Secret, session_cipher
from coderuntime.core.journal.reader import read
from coderuntime.core.journal.storage import SessionStorage
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.wire.values import encode
from coderuntime.stores.opening import open_store

NAME, SECRET = "Zoë O'Müller", b"s" * 32
MAIL = b"Content-Transfer-Encoding: base64\n\n" + base64.encodebytes(f"{'-' * 50}{NAME}".encode())
crm = Capability("crm", "Customers.")
sent = []


@crm.action(effect="external", resource="to")
def send(to: str) -> None:
    sent.append(to)


@crm.action(sensitive=["holder"])
def charge(holder: str) -> None: ...


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret").write_bytes(SECRET)
    Path("key").write_bytes(b"key")
    Path("work").mkdir()
    audit("keygen", "ours")
    sent.clear()


@pytest.fixture
def store(either_store, monkeypatch):
    monkeypatch.setenv("CODERUNTIME_AUDIT", str(either_store))  # `store.where` prints without its password.
    (store := open_store(either_store, Secret.read(SECRET))).make()
    return store


def start(store, *more, policy=None, **options):
    encrypted = {"audit": store.where, "audit_values": "encrypted", "audit_secret": SECRET}
    return Runtime([crm, *more], policy=policy or Policy(allow=["*"]), **encrypted, **options)


def write(store, session, *results, labels=None, key=None, encrypted=True, saved=b"variables"):
    """A session as a runtime would log it, which is still open."""
    log = LogWriter.create(store.log(session), key)
    record = {"event": "session.start", "labels": labels or {}, "keyed": bool(key)}
    if encrypted:
        log.encrypt()
        record |= {"values": "encrypted", "secret": log.cipher.mark}
    log.append(record)
    for result in results:
        log.append({"event": "run.end", "status": "ok"}, {"value": encode(result)})
    log.append({"event": "session.checkpoint", "data": log.put_blob(saved)})
    log.append({"event": "session.end"})
    log.commit(durable=True)
    return log


def erase(store, *flags, text=NAME):
    ran = audit("erase", store.where, "--containing", text, "--secret-file", "secret", *flags, "--json")
    assert ran.status == any(each["action"] == "kept" for each in ran.json), ran.err
    return [(each["session"], each["action"], each["detail"]) for each in ran.json]


def everything(store, session):
    """All that the secret still opens, read without the code that erases."""
    log, cipher, found = store.log(session), session_cipher(store.secret, session), []
    blobs = {each.fields["data"]["value"]: each for each in read(log) if each.event == "session.checkpoint"}
    for digest in log.values():
        with log.open_value(digest) as file:
            found.append(blobs[digest].blob("data") if digest in blobs else cipher.decrypt(file.read()))
    for name in log.state_files().names():
        capability, _, leaf = name.partition("/")
        with SessionStorage(capability, log.state_files, cipher).open(leaf) as file:
            found.append(file.read())
    return b"\n".join(found).decode(errors="replace")


@pytest.mark.parametrize(
    "value",
    [
        {"to": ["Dear ZOË O'MÜLLER,"]},
        {NAME: 1},
        {(1, NAME): 1},
        "Zoe\u0308 O'Mu\u0308ller",
        "\uff3aoë\u00a0O'Mül\u00adler",
        "Zoë\r\n  O'Müller",
        json.dumps(json.dumps({"name": NAME})),
        repr((NAME + '"').encode()),
        ascii(NAME),
        "https://example.com/?q=Zo%C3%AB+O%27M%C3%BCller",
        "<b>Zo&euml; O&#39;M&uuml;ller</b>",
        NAME + "\ud800",
        base64.b64encode(NAME.encode()).decode(),
        *(
            f"/files/{'x' * n}" + base64.urlsafe_b64encode(f"{'?' * n}{NAME}".encode()).decode()
            for n in range(4)
        ),
        MAIL,
        json.dumps({"raw": base64.b64encode(MAIL).decode()}),
        base64.b64encode(b"\xff\0" + json.dumps(NAME).encode()).decode().replace("=", "%3D"),
        "0x" + NAME.encode().hex(),
        *(b"\x01" + NAME.encode(each) for each in ("utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32")),
        pytest.param(b"x" * ((1 << 20) - 5) + NAME.encode(), id="across two blocks"),
    ],
)
def test_the_text_is_found_however_it_is_spelled(value):
    assert Needles([NAME]).in_json(encode(value))
    assert not Needles(["Zoë Miller"]).in_json(encode(value))


def test_the_text_is_found_in_tables_and_as_a_number():
    pd, np = pytest.importorskip("pandas"), pytest.importorskip("numpy")
    frame = pd.DataFrame({"name": pd.Categorical(["x", NAME]), "id": [1, 4711004]})
    for text, value in [
        (NAME, frame),
        (NAME, np.array(["x", NAME])),
        ("4711004", frame),
        ("4711004", {"id": 4711004}),
        ("1" * 25, int("1" * 25)),
        ("\U00020bb7田", json.dumps("\U00020bb7田")),
    ]:
        assert Needles([text]).in_json(encode(value, rich=True))


def test_the_encoding_itself_is_no_match_and_a_tiny_text_is_refused():
    assert not Needles(["anna", "bytes", "tuple"]).in_json(encode((base64.b64decode("anna"),)))
    assert not Needles(["Jose"]).in_text("Jos\u00e9 " + "\u0301\u0316" * 200_000)
    assert not Needles(["Ann"]).in_text(base64.b64encode(b"\xff\x01Ann\xfe" * 9).decode())
    assert Needles(["Alice"]).in_text("user=QWxpY2U=")
    for text in ("", "  ", "a"):
        with pytest.raises(ConfigError, match="at least"):
            Needles([text])


def test_erasing_leaves_no_copy_and_the_chain_and_an_earlier_seal_still_verify(store):
    with start(store, Files("work", staged=True), audit_key=b"key") as runtime:
        with runtime.session(id="hers") as session:
            session.run("print('Bob stays')\ncaps.fs.write('bob.txt', 'Bob is staged')")
            code = "caps.crm.send(who)\ncaps.crm.charge(who + '!')\ncaps.fs.write('a.txt', who * 5000)"
            assert session.run(code, inputs={"who": NAME}).ok
        runtime.run("caps.crm.send('Bob')", id="his")
    keyed = ("--key-file", "key")
    audit("seal", store.where, "--sign-key", "ours", "-o", "seal")
    lines, before = {name: [*store.log(name).lines()] for name in ("hers", "his")}, everything(store, "hers")
    listed = audit("list", store.where, "--json").json

    (would,) = erase(store, "--dry-run", *keyed)
    assert (would[:2], everything(store, "hers")) == (("hers", "would erase"), before)
    assert "give --key-file" in erase(store)[0][2]
    assert erase(store, "--sign-key", "ours", *keyed) == [("hers", "erased", would[2])]

    after = everything(store, "hers")
    assert ("Müller" in before, "Müller" in after) == (True, False)
    assert "Bob stays" in after
    assert [*store.log("his").lines()] == lines["his"]
    *kept, record = store.log("hers").lines()
    assert (kept, b"ller" in record.partition(b'"signature"')[0]) == (lines["hers"], False)
    schema = json.loads(Path(coderuntime.audit.__file__).with_name("log.schema.json").read_text())
    Draft202012Validator(schema).validate(json.loads(record))
    assert (
        json.loads(record).keys()
        <= (schema["properties"] | schema["$defs"]["session.erase"]["properties"]).keys()
    )
    ran = audit("verify", store.where, "--seal", "seal", "--public-key", "ours.pub", *keyed)
    assert (ran.status, "erased, as it records" in ran.out) == (0, True)
    assert audit("list", store.where, "--json").json == listed
    assert audit("show", store.where, "--secret-file", "secret").status == 0
    assert erase(store, *keyed) == []


def test_the_ciphertext_leaves_the_disk_and_a_second_copy_follows():
    store = open_store("logs", Secret.read(SECRET))
    store.make()
    write(store, "a", NAME, NAME * 5000, "Bob").release()
    audit("copy", "logs", "backup")
    ciphertexts = []
    for record in list(read(store.log("a")))[1:3]:
        with store.log("a").open_value(record.fields["value"]["$sha256"]) as file:
            ciphertexts += [(data := file.read())[-30:], base64.b64encode(data)[-30:]]

    def left(folder):
        stored = b"".join(each.read_bytes() for each in Path(folder).rglob("*") if each.is_file())
        return sum(each in stored for each in ciphertexts)

    assert erase(store) == [("a", "erased", "2 values, 1 checkpoint")]
    assert (left("logs"), left("backup"), everything(store, "a")) == (0, 2, '"Bob"')
    audit("copy", "logs", "backup")
    assert left("backup") == 0


def test_copies_that_no_value_of_a_record_shows_are_erased(store):
    write(store, "saved", saved=NAME.encode()).release()
    log = write(store, "orphan")
    log._put_encrypted({}, log.cipher.encrypt(encode(NAME)))
    log.append({"event": "session.end"})
    log.commit()
    log.release()
    log = write(store, "named")
    files = SessionStorage("fs", log.state_files, log.cipher)
    files.write("staged.jsonl", [json.dumps({f"{NAME}.txt": []}).encode()])
    files.write("1.blob", [b"her address"])
    log.release()
    write(store, "own").release()
    (own := store.log("own").state_folder / "crm" / "deep" / "notes").parent.mkdir(parents=True)
    own.write_text(NAME)
    assert {each[:2] for each in erase(store)} == {
        (name, "erased") for name in ("saved", "orphan", "named", "own")
    }
    assert ([everything(store, name) for name in ("saved", "orphan", "named")], own.exists()) == (
        [""] * 3,
        False,
    )


def test_what_cannot_be_erased_is_listed_and_left(store):
    write(store, "label", NAME, labels={"customer": NAME}).release()
    write(store, "clear", NAME * 5000, encrypted=False).release()
    write(open_store(store.where, Secret.read(b"o" * 32)), "other", "Bob").release()
    live, idle = write(store, "live", NAME), write(store, "idle", "Bob")
    kept = {session: detail for session, action, detail in erase(store) if action == "kept"}
    says = {
        "label": "`labels` is in clear",
        "clear": "not encrypted",
        "other": "another secret",
        "live": "is live",
    }
    assert {session: says[session] in detail for session, detail in kept.items()} == dict.fromkeys(says, True)
    assert ("Müller" in everything(store, "label"), "Müller" in everything(store, "live")) == (False, True)
    live.release()
    idle.release()


@pytest.mark.parametrize("steps", range(4))
def test_an_erasure_that_was_killed_is_finished_by_the_next(store, monkeypatch, steps):
    log = write(store, "a", NAME, "Bob")
    log.append(
        {"event": "call.end", "redacted": ["result"]},
        {"result": encode("her card")},
        {"result": encode(NAME)},
    )
    log.commit()
    kind, left = type(log._lease), iter(range(steps))
    log.release()
    drop = kind.drop_value
    with monkeypatch.context() as patch:
        patch.setattr(
            kind, "drop_value", lambda *given: drop(*given) if next(left, None) is not None else os.close(-1)
        )
        assert erase(store, "--sign-key", "ours")[0][1] == "kept"
    assert audit("verify", store.where, "--public-key", "ours.pub").status == 0
    assert erase(store, "--sign-key", "ours")[0][1] == "erased"
    assert everything(store, "a") == '"Bob"'


@pytest.mark.parametrize("how", ["unsigned", "by hand"])
def test_a_value_that_left_without_a_signed_record_fails_for_the_public_key(store, how):
    log = write(store, "a", NAME)
    if how == "by hand":
        log._lease.drop_value(list(read(log.log))[1].fields["value"]["$sha256"])
    log.release()
    erase(store)
    assert audit("verify", store.where).status == 0
    ran = audit("verify", store.where, "--public-key", "ours.pub", "--json")
    assert (ran.status, ran.json["logs"][0]["status"]) == (1, "unsigned")


def test_an_erased_session_never_goes_on_with_weaker_counts_or_with_its_warm_variables(store):
    policy, ids = Policy(rules=[{"decision": "allow", "calls": ["crm.send"], "max_calls": 1}]), {}
    with start(store, policy=policy) as runtime:
        for name, code in (("counted", "caps.crm.send(who)"), ("warm", "caps.crm.send('Bob')")):
            with runtime.conversation(name) as session:
                assert session.run(code, inputs={"who": NAME}).ok
                ids[name] = session.id
        assert [each[1] for each in erase(store)] == ["erased"] * 2
        with (
            pytest.raises((AuditError, ReplayError), match="erased"),
            runtime.conversation("counted") as session,
        ):
            session.run("caps.crm.send('Eve')")
        with pytest.raises((AuditError, ReplayError), match="erased"):
            runtime.resume(ids["counted"], variables=False)
        with runtime.conversation("warm") as session:
            assert session.run("who").error.type == "NameError"
            assert session.run("caps.crm.send('Eve')").error.kind == "denied"
    assert sent == [NAME, "Bob"]
