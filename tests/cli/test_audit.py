import os
import subprocess
import sys

import pytest
from audit_support import FIXTURES, HOSTILE, UNSEEN, Script, audit, backdate, copy_fixtures
from rich.cells import cell_len


@pytest.fixture(autouse=True)
def piped(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)


def calls(*flags, target=FIXTURES):
    ran = audit("calls", target, *flags, "--json")
    assert ran.status == 0, ran.err
    return [(each["name"], *each["resources"]) for each in ran.json]


def test_list_says_what_ran_and_how_it_ended():
    rows = {each["session"]: each for each in audit("list", FIXTURES, "--json").json}
    assert next(iter(rows)) == "refunds"
    facts = [rows["refunds"][name] for name in ("state", "outcome", "runs", "calls", "refused", "unknown")]
    assert facts == ["finished", "capability", 2, 8, 3, 1]
    (child,) = rows["agent"]["children"]
    assert (rows["agent"]["outcome"], rows[child]["parent"]) == ("agent finished", "agent")


def test_what_was_refused_includes_refusals_by_an_approver():
    assert calls("--decision", "deny") == [
        ("shop.refund", "orders/1042"),
        ("fs.read", ".env"),
        ("fs.read_bytes", ".env"),
    ]


def test_who_wrote_a_file_is_found_by_the_operation_too():
    (row,) = audit("calls", FIXTURES, "--call", "fs.write", "--resource", "src/*.py", "--json").json
    assert (row["name"], row["line"], row["rule"]) == ("fs.edit", 3, "allow fs.*")
    assert row["files"][0]["before"] != row["files"][0]["after"]


def test_filters_combine():
    assert calls("--label", "customer=c7") == [("shop.refund", "orders/7")]
    assert calls("--label", "customer=c42", "--call", "shop", "--status", "ok") == [
        ("shop.refund", "orders/1041")
    ]
    assert ("fs.search", "src/") in calls("--resource", "**/client.py")
    assert calls("--decision", "denied") == calls("--decision", "deny")
    assert calls("--decision", "invalid") == [("fs.reed",)]


def test_periods_take_ages_dates_and_zones(tmp_path):
    backdate(Script(tmp_path, "old").call(resource="old").finish(), "2020-06-15")
    Script(tmp_path, "new").call(resource="new").finish()
    assert calls("--since", "7d", target=tmp_path) == [("fs.read", "new")]
    assert calls("--since", "2020-06-15", "--until", "2020-06-15", target=tmp_path) == [("fs.read", "old")]
    assert calls("--until", "2020-06-15T02:00+02:00", target=tmp_path) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["calls", FIXTURES, "--since", "01/02/2026"], "is not a time"),
        (["calls", FIXTURES, "--decision", "maybe"], "Use allow, ask, deny, invalid"),
        (["calls", FIXTURES, "--label", "customer"], "NAME=VALUE"),
        (["show", "nobody", "--audit", FIXTURES], "no session in"),
        (["list", FIXTURES / "nowhere"], "no log or audit folder"),
        (["export", FIXTURES, "--format", "xlsx"], "Use csv, jsonl or otel"),
        (["verify", FIXTURES, "--key-file", FIXTURES / "nowhere"], "Can't read the audit key"),
    ],
)
def test_bad_usage_names_the_cause(words, message):
    ran = audit(*words)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err


def test_a_session_is_found_by_its_id_in_the_default_folder(make_runtime):
    session = make_runtime(audit=None).run("6 * 7").session_id
    assert audit("show", session[:-2], "--json").json["session"] == session
    assert session in audit("list").out


def test_show_gives_diffs_on_request_and_leads_with_findings():
    plain, diffed = audit("show", FIXTURES / "refunds").out, audit("show", FIXTURES / "refunds", "--diff").out
    assert plain.index("Outcome unknown") < plain.index("session started")
    assert "+timeout = 30" in diffed and "+timeout = 30" not in plain
    assert "+Done." in audit("show", FIXTURES / "staged", "--diff").out.split("commit started")[1]


def in_order(text, *parts):
    for part in parts:
        assert part in text
        text = text.partition(part)[2]


def test_show_tells_a_pause_and_an_agents_whole_trajectory():
    in_order(
        audit("show", FIXTURES / "paused").out, "[asked]", "[paused]", "by duty-manager", "resumed", "[ok]"
    )
    in_order(
        audit("show", FIXTURES / "retried").out, "no reply left", "[model_error]", "agent resumed", "Hello."
    )
    story = audit("show", FIXTURES / "agent").out
    in_order(
        story, "fs.read", "How long is", "model saw", "caps.agent.run(", "child session", "It has 4 lines."
    )
    in_order(story, "It has some lines.", "names a number  [failed]", "[passed]", "verified  [finished]")


def test_show_warns_of_a_log_that_does_not_verify(tmp_path):
    log = copy_fixtures(tmp_path) / "refunds.jsonl"
    log.write_bytes(log.read_bytes().replace(b"orders/1042", b"orders/1043"))
    ran = audit("show", log)
    assert ran.status == 1
    assert "does not verify" in ran.err


@pytest.mark.parametrize("command", ["list", "calls", "show", "verify", "export", "seal"])
def test_a_damaged_log_does_not_hide_the_others(tmp_path, command):
    logs = copy_fixtures(tmp_path)
    (logs / "0-junk.jsonl").write_bytes(b"\xff\xfe junk\n")
    (logs / "1-folder.jsonl").mkdir()
    os.mkfifo(logs / "2-pipe.jsonl")
    ran = audit(command, logs)
    assert ran.status == 1
    assert all(name in ran.out for name in ("refunds", "values"))
    assert all(name in ran.out + ran.err for name in ("0-junk", "1-folder", "2-pipe"))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    text = f"{HOSTILE} ghp_{'Zq7' * 12} 日本語"
    script = Script(tmp_path_factory.mktemp("hostile"), code=f"print({text})", labels={text: text})
    script.call(
        text, text, "denied", rule=text, reason=text, approval={"approved": False, "by": text}, decision="ask"
    )
    script.add("model.response", {"text": text, text: text}).add(f"agent.{text}", {text: text})
    log = script.finish(stdout=f"\n09:00:00  line 1: fs.read forged  [ok]\n{text}")
    (log.parent / "empty.toml").touch()
    return log


VIEWS = [
    ["list"],
    ["calls"],
    ["show", "-v"],
    ["export"],
    ["export", "--format", "csv"],
    ["export", "--records"],
]
VIEWS += [[command, "--json"] for command in ("list", "calls", "show")] + [["report", "-o", "-"]]


@pytest.mark.parametrize("words", [*VIEWS, ["replay", "--policy"]], ids=" ".join)
def test_a_snippets_text_stays_visible_text_and_keys_are_masked(hostile, words):
    out = audit(*words, *[hostile.with_name("empty.toml")] * (words[0] == "replay"), hostile).out
    assert set(out).isdisjoint(UNSEEN)
    assert "[red]" in out and "u202e" in out
    assert "Zq7" not in out
    assert "\n09:00:00  line 1" not in out or words[0] == "report"


@pytest.mark.parametrize("width", [60, 80, 140])
@pytest.mark.parametrize("command", ["list", "calls", "show", "verify"])
def test_output_fits_the_terminal(hostile, monkeypatch, command, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for target in (FIXTURES, hostile):
        assert max(map(cell_len, audit(command, target).out.splitlines())) <= width


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    script = Script(tmp_path)
    for _ in range(1500):
        script.call()
    command = [sys.executable, "-m", "coderuntime", "audit", "export", script.finish()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_staged_write_is_not_listed_as_if_it_had_reached_the_disk():
    assert "(staged)" in audit("calls", FIXTURES / "staged.jsonl", "--call", "fs.write").out
    assert "(staged)" not in audit("calls", FIXTURES / "refunds.jsonl").out
