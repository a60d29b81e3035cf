import json
from importlib.resources import files
from pathlib import Path

import pytest
from audit_scenarios import record
from audit_support import FIXTURES, KEY, audit
from jsonschema import Draft202012Validator

from coderuntime.audit.verify import verify_log
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.journal.reader import read

SCHEMA = json.loads((files("coderuntime.audit") / "log.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
EVENTS = {each["if"]["properties"]["event"]["const"] for each in SCHEMA["allOf"]}


def records_in(folder):
    return [
        each
        for log in folder.rglob("*.jsonl")
        if "state" not in log.relative_to(folder).parts
        for each in read(LogFile(log))
    ]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    record(logs, tmp_path_factory.mktemp("work"))
    return logs


def test_todays_logs_and_the_stored_ones_fit_the_schema(fresh):
    Draft202012Validator.check_schema(SCHEMA)
    for folder in (fresh, FIXTURES):
        records = records_in(folder)
        # Whether a fresh recording has agent.resume turns on a race between a cancellation and a reply.
        # The first release had no call.check and no checkpoints.
        absent = (
            {"agent.resume"} if folder is fresh else {"call.check", "session.checkpoint", "session.vouch"}
        )
        absent.add("session.erase")  # The tests of `audit erase` check it.
        absent.add("agent.snippet")  # Only adapters write it, and their tests check it.
        assert {each.event for each in records} | absent == EVENTS
        for each in records:
            VALIDATOR.validate(each.fields)
            described = SCHEMA["properties"] | SCHEMA["$defs"][each.event]["properties"]
            assert each.fields.keys() <= described.keys(), each.event


def test_todays_logs_fit_the_schema_of_the_first_release(fresh):
    released = Draft202012Validator(json.loads(Path(__file__).with_name("released.schema.json").read_text()))
    for each in records_in(fresh):
        released.validate(each.fields)


def test_the_recording_has_each_added_field(fresh):
    fields = {name for each in records_in(fresh / "additions") for name in each.fields}
    assert fields >= {
        "hooks",
        "refused_by",
        "kinds",
        "names_only",
        "args_cut",
        "resources_cut",
        "checks_logged",
    }


@pytest.mark.parametrize(
    "wrong", [{"v": 2}, {"prev": "0"}, {"decision": "maybe"}, {"args": {"$sha256": "../x"}}]
)
def test_the_schema_refuses_a_wrong_record(wrong):
    start = next(each for each in read(LogFile(FIXTURES / "refunds.jsonl")) if each.event == "call.start")
    assert not VALIDATOR.is_valid(start.fields | wrong)


def test_the_format_page_names_every_event():
    page = (FIXTURES.parents[3] / "docs" / "log-format.md").read_text()
    assert [event for event in EVENTS if f"`{event}`" not in page] == []


def test_stored_logs_of_format_1_verify_and_open():
    for log in FIXTURES.glob("*.jsonl"):
        assert verify_log(LogFile(log), KEY).status == "intact"
    assert verify_log(LogFile(FIXTURES / "digests" / "digests.jsonl")).status == "intact"
    end = next(each for each in read(LogFile(FIXTURES / "values.jsonl")) if each.event == "call.end")
    assert "$sha256" in end.fields["result"]
    assert end.value("result") == "a line of text\n" * 1200


def test_real_sessions_replay_from_the_log_alone(fresh, tmp_path):
    (tmp_path / "key").write_bytes(KEY)
    ran = audit("replay", "refunds", "--audit", fresh, "--key-file", tmp_path / "key", "--json")
    assert ran.json == [{"session": "refunds", "runs": 2, "calls": 8, "status": "ok", "detail": ""}]
    ran = audit("replay", fresh / "digests")
    assert ran.status == 1
    assert "digest" in ran.out.split("failed")[1]
