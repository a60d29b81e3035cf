"""How the views draw what format 1 has gained since the first release."""

import base64
import csv
import io
import json

import pytest
from audit_scenarios import record_additions, workspace
from audit_support import Script, audit

from coderuntime.audit.masking import mask_json
from coderuntime.audit.report import render_report


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    record_additions(logs, workspace(tmp_path_factory.mktemp("work")))
    return logs / "additions.jsonl"


@pytest.mark.parametrize("draw", [lambda log: audit("show", log, "-v").out, render_report])
def test_the_timeline_and_the_report_say_it_all(log, draw):
    text = draw(log)
    wanted = [
        "before no_drafts",
        "log_mb",
        "read, names only",
        "command",
        "crm.lookup ann",
        "35,029 bytes in all",
    ]
    wanted += ["3,000 in all", "asked again", "no longer counts", "2 times", "Changed after approval"]
    assert [each for each in wanted if each not in text] == []
    assert [each for each in ("hunter2" * 2, "call.check") if each in text] == []


def test_exports_have_the_start_and_size_of_what_was_cut(log):
    *_, hook, large, many = audit("calls", log, "--json").json
    assert (hook["refused_by"], large["refused_by"], many["resources_cut"]) == ("hook", "policy", 3000)
    assert large["args_cut"] == {"start": '{"pages":["home"],"token":"[masked]', "size": 35_029}
    *_, large_row, many_row = csv.DictReader(io.StringIO(audit("export", log, "--format", "csv").out))
    assert json.loads(large_row["args"]) == large["args_cut"]
    assert json.loads(many_row["resources"])["count"] == 3000
    assert "hunter2" * 2 not in audit("export", log, "--records").out


def test_a_key_in_bytes_that_were_cut_short_is_masked():
    encoded = base64.b64encode(b"ghp_" + b"a" * 36 + b" and more").decode()[:-1]
    cut = {"start": f'{{"data":{{"$type":"bytes","value":"{encoded}', "size": 99_999}
    assert mask_json(cut)["start"].endswith('"value":"[masked]')


def test_checks_of_a_call_that_never_ended_are_shown_and_found(tmp_path):
    check = {"name": "fs.read", "resource": "met.txt", "decision": "allow", "rule": "r"}
    log = Script(tmp_path).call(status=None).add("call.check", call=1, checks=[check]).stop()
    assert "fs.read met.txt" in audit("show", log, "-v").out
    assert [each["status"] for each in audit("calls", log, "--resource", "met.txt", "--json").json] == [
        "unknown"
    ]


def test_a_call_that_waits_for_a_second_answer_is_not_shown_as_approved(tmp_path):
    script = Script(tmp_path).add("approval.request", call=1, id="one")
    script.add("approval.decision", call=1, id="one", approved=True, by="lead")
    log = script.add("approval.request", call=1, id="two").stop()
    assert [(each["status"], each["approved"]) for each in audit("calls", log, "--json").json] == [
        ("pending", None)
    ]


def test_who_refused_a_call_is_told_by_its_field_and_not_its_words(tmp_path):
    script = Script(tmp_path).call(
        status="denied", rule=None, reason="no rule allows it", refused_by="capability"
    )
    log = script.call(status="denied", rule=None, reason="in other words", refused_by="policy").finish()
    _, first, second = audit("calls", log).out.splitlines()
    assert ("by the capability" in first, "by the capability" in second) == (True, False)


def test_a_request_shows_the_start_and_size_of_arguments_that_were_cut(tmp_path):
    cut = {"start": '{"body":"Dear', "size": 20_000}
    log = Script(tmp_path).add("approval.request", call=1, args={"$type": "digest"}, args_cut=cut).stop()
    assert 'args │ {"body":"Dear … [cut; 20,000 bytes in all]' in audit("show", log).out
