import json
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
from agent.model_server import ModelServer, Raw, Turn, python
from drawn import png, showing

from coderuntime.cli.main import main

KEY = "sk-canary-0123456789"
COMMAND = [sys.executable, "-c", "from coderuntime.cli.main import main; main()"]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def cli(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as caught:
            main(words)
        return caught.value.code, *capsys.readouterr()

    return run


def flags(server):
    return ["--root", ".", "--audit", "../logs", "--base-url", server.url, "--model", "m"]


def test_a_job_is_done_verified_and_shown_in_the_audit_views(cli, tmp_path):
    script = [Turn("done"), python("open('out.txt', 'w').write('42')"), Turn("Wrote \x1b[2J it.")]
    with ModelServer(script) as server:
        more = ["--allow", "fs.*", "--verify", "grep 42 out.txt", "--debug"]
        status, out, err = cli("agent", "Write 42.", *flags(server), *more)
    assert (status, out) == (0, "Wrote \\x1b[2J it.\n")
    assert "finished after 3 steps, verified" in err
    assert server.headers[0]["authorization"] == f"Bearer {KEY}"
    [log], [debug] = (list((tmp_path / "logs").glob(pattern)) for pattern in ("*.jsonl", "*.debug"))
    assert [json.loads(line)["request"] for line in debug.read_text().splitlines()] == server.requests
    assert KEY not in log.read_text() + debug.read_text() + err
    shown = cli("audit", "show", str(log))[1]
    assert [
        words for words in ("Write 42.", "grep 42 out.txt", "fs.write", "finished") if words not in shown
    ] == []


def test_a_move_is_shown_with_its_source_and_its_destination(cli, tmp_path):
    (tmp_path / "work/a.txt").write_text("x")
    with ModelServer([python("caps.fs.move('a.txt', 'b.txt')"), Turn("done")]) as server:
        assert "fs.move a.txt b.txt: ok" in cli("agent", "Move.", *flags(server), "--allow", "fs.*")[2]


def test_a_steps_picture_is_saved_and_its_path_printed(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ModelServer([python(showing(1)), Turn("done")]) as server:
        status, out, err = cli("agent", "Draw.", *flags(server))
    [saved] = tmp_path.glob("coderuntime-images-*/*")
    assert (status, out, saved.read_bytes()) == (0, "done\n", png(1))
    assert f"Image saved to {saved}" in err


def test_a_failure_is_one_line_and_json_says_why(cli):
    with ModelServer([Raw({"error": {"message": "bad key"}}, 401)]) as server:
        status, out, err = cli("agent", "Go.", *flags(server), "--json")
    result = json.loads(out)
    assert (status, result["stop_reason"], result["answer"], result["verified"]) == (
        1,
        "model_error",
        None,
        None,
    )
    assert err == f"coderuntime: {result['error']}\n"
    assert "OPENAI_API_KEY" in err


def test_a_check_that_could_not_be_made_fails_the_command(cli):
    with ModelServer([Turn("done")]) as server:
        status, out, _ = cli("agent", "Go.", *flags(server), "--verify", "no-such-program", "--json")
    assert (status, json.loads(out)["checks"][0]["outcome"]) == (1, "unchecked")


def test_the_printed_commands_approve_and_resume_a_paused_agent(cli, tmp_path):
    with ModelServer([python("for n in 'ab': caps.fs.write(n, n, append=True)"), Turn("done")]) as server:
        status, _, err = cli("agent", "Go.", *flags(server), "--allow", "fs.*", "--ask", "fs.write:b")
        assert (status, os.listdir()) == (3, ["a"])
        approve, resume = (shlex.split(line)[1:] for line in err.splitlines()[-2:])
        assert cli(*approve)[0] == 0
        assert cli(*resume)[:2] == (0, "done\n")
    assert [(tmp_path / "work" / name).read_text() for name in "ab"] == ["a", "b"]


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_killed_or_interrupted_agent_resumes_with_no_effect_repeated(cli, tmp_path, how, status):
    script = [python("x = 6; caps.fs.write('a', 'once', append=True)"), Raw("", drip=b"\n")]
    with ModelServer([*script, python("x * 7"), Turn("done")]) as server:
        words = [*flags(server), "--allow", "fs.*"]
        with subprocess.Popen([*COMMAND, "agent", "Go.", *words], stdin=subprocess.DEVNULL) as process:
            while len(server.script) > 2 and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(how)
        assert process.returncode == status
        [log] = (tmp_path / "logs").glob("*.jsonl")
        assert cli("agent", "--resume", str(log), *words)[:2] == (0, "done\n")
    assert server.requests[1] == server.requests[2]
    assert server.requests[3]["messages"][-1]["content"] == "42"
    assert (tmp_path / "work/a").read_text() == "once"


def test_the_model_comes_from_the_configuration_and_flags_win(cli, tmp_path):
    (tmp_path / "work/key").write_text("file-canary-key")
    with ModelServer([python("print(len(rows)); caps.fs.read('key')"), Turn("done")]) as server:
        config = (
            f'[model]\nbase_url = "{server.url}"\nname = "a"\nprotocol = "responses"\nkey_file = "work/key"'
        )
        (tmp_path / "my.toml").write_text(config)
        more = ["--root", ".", "--allow", "fs.*", "--model", "b", "--no-stream", "--input", "rows=[1, 2]"]
        assert cli("agent", "Go.", "--config", "../my.toml", *more)[0] == 0
    assert (server.requests[0]["model"], server.requests[0]["stream"]) == ("b", False)
    assert server.headers[0]["authorization"] == "Bearer file-canary-key"
    output = server.requests[1]["input"][-1]["output"]
    assert output.startswith("2\n") and "PermissionDenied" in output


@pytest.mark.parametrize(
    ("words", "said"),
    [([], "Give a TASK"), (["Go."], "--base-url URL and --model NAME"), (["Go.", "--mode", "xml"], "json")],
)
def test_bad_usage_names_the_fix(cli, words, said):
    status, _, err = cli("agent", *words)
    assert (status, said in err) == (2, True)
