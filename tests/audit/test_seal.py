import pytest
from audit_support import KEY, Script, audit, rechain


@pytest.fixture
def logs(tmp_path):
    for name in ("a", "b"):
        Script(tmp_path / "logs", name).call().finish()
    return tmp_path / "logs"


def seal(logs, *flags):
    ran = audit("seal", logs, *flags)
    assert ran.status == 0, ran.err
    (logs.parent / "seal").write_text(ran.out)
    return logs.parent / "seal"


def verdicts(*words):
    ran = audit("verify", *words, "--json")
    assert ran.status == (0 if ran.json["ok"] else 1)
    return {each["session"]: (each["status"], each["line"]) for each in ran.json["logs"] if not each["ok"]}


@pytest.mark.parametrize("flags", [(), ("--json",)])
@pytest.mark.parametrize(
    ("harm", "found"),
    [
        (lambda log: rechain(log, lambda records: records[:2]), ("tampered", 3)),
        (lambda log: rechain(log, lambda rs: [*rs[:2], {**rs[2], "name": "x.y"}, *rs[3:]]), ("tampered", 6)),
        (
            lambda log: log.write_bytes(log.read_bytes().replace(b"session.end", b"session.odd")),
            ("tampered", 6),
        ),
        (lambda log: log.write_bytes(log.read_bytes()[:-9]), ("tampered", 6)),
        (lambda log: log.write_bytes(b""), ("tampered", 1)),
        (lambda log: log.write_bytes(log.with_stem("b").read_bytes()), ("tampered", 6)),
        (lambda log: log.unlink(), ("missing", None)),
    ],
)
def test_a_seal_shows_what_a_bare_chain_cannot(logs, flags, harm, found):
    kept = seal(logs, *flags)
    assert verdicts(logs, "--seal", kept) == {}
    harm(logs / "a.jsonl")
    assert verdicts(logs) == {}
    assert verdicts(logs, "--seal", kept) == verdicts(logs / "a.jsonl", "--seal", kept) == {"a": found}


def test_logs_may_grow_and_be_added_after_a_seal(logs):
    script = Script(logs, "c")
    kept = seal(logs)
    script.call().finish()
    Script(logs, "d").finish()
    ran = audit("verify", logs, "--seal", kept)
    assert ran.status == 0
    assert "no entry for 1 log" in ran.out


def test_a_seal_misses_every_log_of_an_emptied_folder(logs):
    kept = seal(logs)
    for log in logs.iterdir():
        log.unlink()
    assert verdicts(logs, "--seal", kept) == dict.fromkeys("ab", ("missing", None))
    assert audit("verify", logs).status == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_seal_survives_being_saved_on_windows(logs, encoding):
    kept = seal(logs)
    kept.write_text(kept.read_text() + "\n", encoding=encoding, newline="\r\n")
    assert verdicts(logs, "--seal", kept) == {}


@pytest.mark.parametrize("harm", [lambda text: "", lambda text: "{}", lambda text: text.rsplit("\n", 2)[0]])
def test_an_empty_or_shortened_seal_is_refused(logs, harm):
    kept = seal(logs)
    kept.write_text(harm(kept.read_text()))
    ran = audit("verify", logs, "--seal", kept)
    assert ran.status == 2
    assert "is not a seal" in ran.err


def test_sealing_a_tampered_log_fails_but_seals_the_others(logs):
    (logs / "a.jsonl").write_bytes(b"junk\n")
    ran = audit("seal", logs)
    assert ran.status == 1
    assert "a does not verify" in ran.err
    assert "6 b.jsonl" in ran.out


def test_verify_says_what_it_could_not_see(tmp_path):
    log = Script(tmp_path / "logs", key=KEY).finish()
    (tmp_path / "key").write_bytes(KEY + b"\n")
    bare, keyed = audit("verify", log).out, audit("verify", log, "--key-file", tmp_path / "key").out
    assert "wholesale rewrite" in bare and "were not checked" in bare
    assert "cut tail" in keyed and "were not checked" not in keyed
