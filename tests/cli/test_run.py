import json
import shlex
import subprocess
from importlib.util import find_spec

import pytest
import typer.main
from command_line import COMMAND

from coderuntime.cli import run, snippet
from coderuntime.cli.main import COMMANDS

SHOP = """
from coderuntime import Capability
shop = Capability("shop", settings={"currency": "EUR"})

@shop.action(effect="read")
def currency() -> str:
    return shop.settings["currency"]
"""


def test_output_and_value_go_to_stdout_and_a_failure_to_stderr(cli):
    assert cli("run", "-c", "print('a', end=''); [1, 'b']")._asdict() == {
        "status": 0,
        "out": "a\n[1, 'b']\n",
        "err": "",
    }
    failed = cli("run", "-c", "print('kept')\n1 / 0")
    assert (failed.status, failed.out) == (1, "kept\n")
    assert "1 / 0" in failed.err
    assert failed.err.count("ZeroDivisionError") == 1


def test_a_last_value_that_cannot_cross_is_shown_by_its_repr(cli):
    assert cli("run", "-c", "print(1); range(3)").out == "1\nrange(0, 3)\n"
    code = "class A:\n    def __repr__(self): return 'two\\nlines'\nprint('x' * 30_000); A()"
    assert cli("run", "-c", code).out.endswith("x\ntwo\nlines\n")


def test_json_has_the_result_with_tagged_values(cli, tmp_path):
    (tmp_path / "rows.json").write_text("[1, 2]", "utf-16")
    inputs = ["--input", "n=2", "--input", "s=007", "--input", "rows=@rows.json"]
    code = "print('\\x1b\\u202e')\ntry: caps.fs.read('a')\nexcept PermissionError: pass\n(n, s, rows, b'x')"
    done = cli("run", "-c", code, *inputs, "--json", "--root", ".", "--audit", "logs", "--label", "who=a=b")
    assert done.json["value"] == {
        "$type": "tuple",
        "value": [2, "007", [1, 2], {"$type": "bytes", "value": "eA=="}],
    }
    assert (done.json["ok"], done.json["stdout"], done.out.isascii()) == (True, "\x1b\u202e\n", True)
    assert [(call["name"], call["decision"], call["line"]) for call in done.json["calls"]] == [
        ("fs.read", "deny", 2)
    ]
    log = tmp_path / "logs" / f"{done.json['session_id']}.jsonl"
    assert json.loads(log.read_text().split("\n")[0])["labels"] == {"who": "a=b"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_snippet_saved_on_windows_runs_from_a_file_or_stdin(cli, tmp_path, encoding):
    data = 'text = """é\r\n"""\r\ntext\r\n'.encode(encoding)
    (tmp_path / "s.py").write_bytes(data)
    assert cli("run", "s.py").out == cli("run", "-", stdin=data).out == "'é\\n'\n"


def test_a_snippets_escapes_and_markup_stay_visible_text(cli):
    done = cli("run", "-c", "print('\\x1b[2J[red]\\u202e\\r.'); raise ValueError('\\x1b]0;title\\x07')")
    assert done.out == "\\x1b[2J[red]\\u202e\\r.\n"
    assert "ValueError: \\x1b]0;title\\x07" in done.err
    assert "\x1b" not in done.err


@pytest.mark.parametrize("lines", [150, 3000])
def test_long_output_is_printed_as_the_result_has_it(cli, lines):
    command = ["run", "-c", f"for n in range({lines}): print(n)", "--set", "limits.output_chars=1000"]
    printed = cli(*command).out
    assert printed == cli(*command, "--json").json["stdout"]
    assert (printed.endswith(f"{lines - 1}\n"), "omitted" in printed) == (True, lines == 3000)


def test_a_closed_pipe_cancels_the_run():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "run", "-c", "while True: print('x' * 99)"], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        problem = process.stderr.read()
    assert (process.returncode, "cancelled" in problem, "Traceback" in problem) == (1, True, False)


def test_a_limit_flag_stops_the_run(cli):
    done = cli("run", "-c", "while True: pass", "--cpu-seconds", "0.1", "--json")
    assert (done.status, done.json["error"]["kind"]) == (1, "timeout")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rnu", "Did you mean 'run'?"),
        ("run", "Give one snippet"),
        ("run a.py -c 1", "Give one snippet"),
        ("run missing.py", "Can't read missing.py"),
        ("run -c 1 --label x", "NAME=VALUE"),
        ("run -c 1 --input 1x=2", "not a name"),
        ("run -c 1 --allow fs", "Write fs.*"),
        ("run -c 1 --policy missing.toml", "missing.toml"),
        ("run -c 1 --root missing", "missing"),
        ("run -c 1 --review", "needs --root"),
        ("run -c 1 --isolation none", "Choose from kernel, process"),
        ("run -c 1 --set limits.cals=1", "Did you mean 'calls'?"),
        ("run -c 1 --key-file missing.key", "missing.key"),
        ("run -c 1 --capability htp", "http"),
        ("run -c 1 --mcp-config missing.json", "missing.json"),
        ("resume nosuch", "no session"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(cli, words, message):
    done = cli(*words.split())
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert message in done.err


def test_the_short_way_reads_every_flag_as_typer_does(cli, monkeypatch):
    command, seen = typer.main.get_command(run.app), []
    for module in (run, snippet):
        monkeypatch.setattr(module, "run_snippet", lambda *call: seen.append((*call, call[0].argv)) or 0)
    values = {"--isolation": "process", "--config": "/dev/null", "--profile": "", "--memory-mb": "64"}
    values |= {"--cpu-seconds": "1.5", "--wall-seconds": "2", "--set": "limits.calls=1", "-c": "--json"}
    argv = ["-"]
    for option in (each for each in command.params if each.param_type_name == "option"):
        for flag in option.opts:
            value = values.get(flag, "a=b")
            argv += [flag] if option.is_flag else [flag, value] + [f"{flag}={value}"] * flag.startswith("--")
    assert snippet.run_directly(argv) == 0
    command.main(argv, standalone_mode=False)
    assert len(seen) == 2
    assert seen[0] == seen[1]


@pytest.mark.parametrize("words", ["-c 1 --alow x", "-c", "a b", "-c 1 --memory-mb 1.5", "-c 1 --json=no"])
def test_a_malformed_command_line_runs_nothing(cli, words):
    done = cli("run", *words.split())
    assert (done.status, done.out, "Error" in done.err) == (2, "", True)


def test_every_command_is_listed_and_has_a_module(cli):
    listed = cli("--help").out
    assert [
        name for name in COMMANDS if f"  {name} " not in listed or not find_spec(f"coderuntime.cli.{name}")
    ] == []


def test_a_capability_file_takes_settings_under_its_name(cli, tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)
    flags = ["--capability", "shop.py", "--allow", "shop.*", "--set", "capabilities.shop.currency=NOK"]
    assert cli("run", "-c", "caps.shop.currency()", *flags).out == "'NOK'\n"


def test_no_snippet_writes_what_a_later_run_would_obey_or_reads_the_key(cli, tmp_path):
    files = {"shop.py": SHOP, "p.toml": "", "other.toml": "", "log.key": "k3y-k3y-k3y"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    code = f"""
caps.fs.write("free", "x")
attempts = caps.fs.write.map([(name, "x") for name in {[*files, "coderuntime.toml"]}], return_exceptions=True)
attempts += caps.fs.move.map([("free", "coderuntime.toml")], return_exceptions=True)
attempts += caps.fs.read.map(["log.key"], return_exceptions=True)
{{type(each).__name__ for each in attempts}}
"""
    flags = "--root . --allow * --capability shop.py --policy p.toml --config other.toml --key-file log.key"
    assert cli("run", "-c", code, *flags.split()).out == "{'PermissionDenied'}\n"
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == files | {
        "free": "x"
    }


def commands(text):
    return [shlex.split(line)[1:] for line in text.split("\n") if line.startswith("  coderuntime ")]


def test_a_pause_prints_commands_that_finish_the_run_from_anywhere(cli, tmp_path, monkeypatch):
    root = tmp_path / "my root"
    root.mkdir()
    (tmp_path / "log.key").write_text("k3y-k3y-k3y")
    code = "for name in 'abc':\n    caps.fs.write(name, name, append=True)\n'done'"
    rules = ["--allow", "fs.*", "--ask", "fs.write:b"]
    paused = cli("run", "-c", code, "--root", "my root", "--audit", "logs", "--key-file", "log.key", *rules)
    assert (paused.status, [path.name for path in root.iterdir()]) == (3, ["a"])
    approve, resume = commands(paused.err)
    monkeypatch.chdir(root)
    assert cli(*resume).status == 3
    assert cli(*approve).status == 0
    assert cli(*approve).status == 2
    assert cli(*resume)._asdict() == {"status": 0, "out": "'done'\n", "err": ""}
    assert {path.name: path.read_text() for path in root.iterdir()} == {"a": "a", "b": "b", "c": "c"}


def test_a_refusal_by_session_id_reaches_the_snippet(cli, tmp_path):
    flags = ["--root", ".", "--ask", "fs.write", "--json"]
    paused = cli("run", "-c", "caps.fs.write('a', 'x')", *flags).json
    session, request = paused["session_id"], paused["pending"][0]
    assert (paused["status"], request["args"]["path"], request["line"]) == ("paused", "a", 1)
    assert (
        cli("approve", session, request["id"], "--by", "ops", "--deny", "--reason", "not today").status == 0
    )
    done = cli("resume", session, *flags)
    assert (done.status, done.json["error"]["kind"]) == (1, "denied")
    assert "ops refused: not today" in done.json["error"]["message"]
    assert not (tmp_path / "a").exists()


def test_a_log_of_digests_denies_instead_of_pausing(cli):
    done = cli("run", "-c", "caps.fs.write('a', 'x')", "--root", ".", "--ask", "fs.write", "--digests-only")
    assert done.status == 1
    assert "digests only" in done.err


def test_unanswered_changes_stay_staged_until_a_review_applies_or_discards_them(cli, tmp_path):
    command = ["run", "-c", "caps.fs.write('a', 'new\\n')", "--root", ".", "--allow", "fs.*", "--review"]
    assert "Discarded" in cli(*command, stdin=b"n\n").err
    unanswered = cli(*command)
    assert (unanswered.status, (tmp_path / "a").exists()) == (3, False)
    assert "  | +new\n" in unanswered.err
    assert cli(*commands(unanswered.err)[0][:-1], stdin=b"y\n").status == 0
    assert (tmp_path / "a").read_text() == "new\n"


def test_a_plain_run_imports_nothing_heavy_and_nothing_from_the_working_folder(tmp_path):
    (tmp_path / "json.py").write_text("open('canary', 'w')")
    done = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], "run", "-c", "1"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.split("\n")}
    assert (done.stdout, "json" in imported, (tmp_path / "canary").exists()) == ("1\n", True, False)
    assert not imported & {"typer", "rich", "jsonschema", "httpx", "structlog", "asyncio"}


def test_doctor_runs_a_trial_and_fails_where_the_log_cannot_go(cli, tmp_path):
    (tmp_path / "file").touch()
    done = cli("doctor", "--json", "--audit", "file/logs")
    works = {check["name"]: check["works"] for check in done.json["checks"]}
    assert (done.status, works["seccomp"], works["worker"], works["log"]) == (1, True, True, False)
    assert cli("doctor").status == 0


def test_a_run_under_review_stays_so_when_resumed_without_the_flag(cli, tmp_path):
    flags = ["--root", ".", "--ask", "fs.write"]
    approve, resume = commands(cli("run", "-c", "caps.fs.write('a', 'x')", *flags, "--review").err)
    assert cli(*approve).status == 0
    done = cli(*resume[:2], *flags, stdin=b"n\n")
    assert ("Discarded" in done.err, (tmp_path / "a").exists()) == (True, False)
    assert "No run is open" in cli(*resume[:2], *flags).err


def test_the_time_zone_comes_from_a_flag_or_the_configuration(cli, tmp_path):
    hour = ("run", "-c", "import time; time.localtime(0).tm_hour")
    (tmp_path / "coderuntime.toml").write_text('timezone = "Asia/Dubai"')
    assert (cli(*hour).out, cli(*hour, "--timezone", "Asia/Tokyo").out) == ("4\n", "9\n")
    refused = cli(*hour, "--timezone", "Tokyo")
    assert refused.status == 2 and "Did you mean 'Asia/Tokyo'" in refused.err


def test_skills_are_offered_by_the_flag_and_not_by_an_untrusted_file(cli, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "tax.py").write_text("RATE = 25")
    code = b"import tax\nprint(tax.RATE)"
    assert cli("run", "--skills", "saved", "-", stdin=code).out == "25\n"
    missing = cli("run", "--skills", "typo", "-", stdin=code)
    assert missing.status == 2 and "Can't read the skills in" in missing.err
    (tmp_path / "coderuntime.toml").write_text('skills = "saved"')
    untrusted = cli("run", "-", stdin=code)
    assert untrusted.status == 1 and "grant nothing: skills" in untrusted.err
