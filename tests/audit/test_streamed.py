"""How the audit commands treat native calls, and files that the log has only the size and digest of."""

import csv
import hashlib
import io

import pytest
from inline_command import command

from coderuntime import Limits, Policy, Runtime
from coderuntime.audit.redecide import redecide
from coderuntime.capabilities import Files
from coderuntime.core.journal.folder import LogFile

DATA = b"x" * (5 << 20)
FILE = {"size": len(DATA), "sha256": hashlib.sha256(DATA).hexdigest()}
ALL = {"decision": "allow", "calls": ["fs.*"]}
NO_CANARY = {"decision": "deny", "calls": ["fs.write"], "args": {"content": {"pattern": "CANARY"}}}
COPY = "with open('out', 'wb') as file:\n    file.write(open('in', 'rb').read())"
PROBE = "import os\ntry:\n    os.open('absent', os.O_RDONLY)\nexcept OSError:\n    pass"


def play(folder, policy, *snippets, **limits):
    (folder / "root").mkdir()
    (folder / "root/in").write_bytes(DATA)
    with Runtime([Files(folder / "root")], policy=policy, audit=folder / "logs") as runtime:
        if runtime._shared.pool.facts["native"] is not True:
            pytest.skip("this machine can't hand files to a worker")
        with runtime.session(limits=Limits(**limits)) as session:
            for code in snippets:
                session.run(code)
    return session.log


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return play(tmp_path_factory.mktemp("streamed"), Policy(rules=[ALL]), COPY, PROBE, PROBE)


def test_the_list_of_calls_marks_them(log):
    lines = command("audit", "calls", log).out
    for subject in ("in (5.0 MiB streamed)", "out (5.0 MiB streamed)", "absent (native, not there)"):
        assert subject in lines
    rows = command("audit", "calls", log, "--json").json
    assert [(row["native"], row["streamed"]) for row in rows[:3]] == [(False, FILE)] * 2 + [(True, None)]


def test_the_timeline_the_report_and_the_export_give_the_digest(log, tmp_path):
    shown = command("audit", "show", log).out
    assert shown.count(f"5,242,880 bytes, not in the log. SHA-256 {FILE['sha256']}") == 2
    assert "Needs a look" not in shown
    command("audit", "report", log, "-o", tmp_path / "report.html")
    assert "in (5.0 MiB streamed)" in (tmp_path / "report.html").read_text()
    rows = list(csv.DictReader(io.StringIO(command("audit", "export", log, "--format", "csv").out)))
    assert FILE["sha256"] in rows[0]["streamed"]
    assert (rows[0]["native"], rows[-1]["native"]) == ("false", "true")


def test_a_replay_opens_the_file_again_and_names_it_if_it_has_gone(log):
    assert command("audit", "replay", log).status == 0
    path = log.parents[1] / "root/in"
    path.rename(path.with_name("aside"))
    ran = command("audit", "replay", log)
    assert (ran.status, "in has changed or gone" in ran.out + ran.err) == (1, True)


def writes(log, *rules):
    rulings = redecide([LogFile(log)], Policy(rules=rules), pytest.fail)
    return [(each.was, each.now) for each in rulings if each.name == "fs.write"]


def test_a_new_rule_on_content_that_the_log_lacks_has_no_verdict(log):
    assert writes(log, ALL) == [("allow", "allow")]
    assert writes(log, ALL, NO_CANARY) == [("allow", "unknown")]


def test_a_rule_on_content_that_was_in_force_decides_as_it_did(tmp_path):
    small = "with open('out', 'w') as file:\n    file.write('x' * 2**20)"
    log = play(tmp_path, Policy(rules=[ALL, NO_CANARY]), small, COPY, value_bytes=3 << 20)
    assert writes(log, ALL, NO_CANARY) == [("allow", "allow"), ("deny", "deny")]
