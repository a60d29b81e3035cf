"""The command line on a database, copying between stores, and where the password must not show."""

import asyncio
import json
import logging
import os
import pickle
import re
import shlex
import shutil
import sys
import traceback
from pathlib import Path
from urllib.parse import quote

import paying_host
import pytest
from inline_command import command
from paying_host import make_runtime, paid
from postgres_server import PASSWORD

from coderuntime import AuditError, ConfigError, Policy, Runtime
from coderuntime.agent import Agent, RecordedModel, ScriptedModel, is_agent_log
from coderuntime.cli import main
from coderuntime.config import load_settings
from coderuntime.stores.opening import log_at, open_store

RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "released"
SCENES = sorted(logs.parent.name for logs in RELEASED.glob("*/logs"))
ASKING = {"policy": Policy(ask=["shop.pay"]), "approver": "pause"}
MARK = PASSWORD[:6]
"""It is in every form of the password."""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "_prestart", lambda argv: None)  # An unclaimed server would outlive the test.
    with open(os.devnull) as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        yield


def ok(*words, status=0):
    ran = command(*words)
    assert ran.status == status, ran.out + ran.err
    assert MARK not in ran.out + ran.err
    return ran


def contents(where):
    store = open_store(where)
    logs = [*store.logs(), *[store.prune_log()] * bool(store.prune_log().size())]
    return {
        log.name: (b"".join(log.lines()), {each: value(log, each) for each in log.values()}) for log in logs
    }


def value(log, digest):
    with log.open_value(digest) as file:
        return file.read()


def test_the_manuals_example_runs(postgres, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres)
    page = (Path(__file__).parents[2] / "docs" / "postgres.md").read_text()
    (code,) = re.findall(r"(?s)```python\n(.*?)```", page)
    assert "assert " in code
    exec(code, {})


def test_each_view_says_the_same_of_a_database_as_of_a_folder(postgres):
    for scene in ("finished", "parent", "paused", "crashed", "large"):
        shutil.copytree(RELEASED / scene / "logs", "logs", dirs_exist_ok=True)
    ok("audit", "copy", "logs", postgres)
    for words in (
        ["list"],
        ["calls"],
        ["show"],
        ["export"],
        ["verify"],
        ["list", "--json"],
        ["show", "--json"],
    ):
        assert ok("audit", *words, "--audit", postgres) == ok("audit", *words, "--audit", "logs")
    assert ok("audit", "list", postgres) == ok("audit", "list", "logs")
    (finished,) = (log.stem for log in (RELEASED / "finished" / "logs").glob("*.jsonl"))
    for name in (finished, f"{finished}.jsonl", f"{postgres}/{finished}.jsonl"):
        assert ok("audit", "replay", name, "--audit", postgres) == ok(
            "audit", "replay", finished, "--audit", "logs"
        )
    ok("audit", "report", finished, "--audit", postgres, "-o", "report.html")
    assert finished in Path("report.html").read_text() and MARK not in Path("report.html").read_text()
    assert (
        "no session in postgresql://app@" in ok("audit", "show", "nobody", "--audit", postgres, status=2).err
    )
    assert "There is no log at" in ok("audit", "show", f"{postgres}/nobody.jsonl", status=2).err


def test_the_commands_that_a_pause_prints_finish_the_run(postgres, monkeypatch):
    Path("root").mkdir()
    flags = ["--root", "root", "--ask", "fs.write", "--audit", postgres.replace("postgresql:", "postgres:")]
    printed = ok("run", "-c", "caps.fs.write('a.txt', 'new')", *flags, status=3).err
    approve, resume = map(shlex.split, re.findall(r"(?m)^  coderuntime (.*)", printed))
    assert "PGPASSWORD" in ok(*approve, status=1).err
    monkeypatch.setenv("CODERUNTIME_AUDIT", postgres)
    ok(*approve)
    ok(*resume)
    assert Path("root/a.txt").read_text() == "new"
    assert "a.txt" in ok("policy", "suggest").out


def test_an_agents_task_resumes_from_the_database(postgres):
    shutil.copytree(RELEASED / "agent", "scene")
    ok("audit", "copy", "scene/logs", postgres)
    log = next(log for log in open_store(postgres).logs() if is_agent_log(log))
    assert RecordedModel(f"{postgres}/{log.name}").name == f"recorded:{log.session}"

    with make_runtime(postgres, "book", **ASKING) as runtime:
        with runtime.session() as session:
            paused = Agent(runtime, ScriptedModel(["```python\ncaps.shop.pay(1)\n```"])).run(
                "Pay.", session=session
            )
        runtime.decide(session.id, paused.pending[0].id, True)
        with runtime.resume(session.id) as resumed:
            assert Agent(runtime, ScriptedModel(["Paid."])).resume(resumed).answer == "Paid."
    assert paid("book") == [1]


def test_the_mcp_server_logs_to_the_database(postgres):
    mcp = pytest.importorskip("mcp")
    arguments = ["-c", "from coderuntime.cli.main import main; main()", "mcp", "--audit", postgres]

    async def task():
        server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        async with mcp.Client(server) as client:
            (tool,) = (await client.list_tools()).tools
            return (await client.call_tool(tool.name, {"code": "6 * 7"})).content[0].text

    assert "42" in asyncio.run(task())
    assert [(each["state"], each["runs"]) for each in ok("audit", "list", postgres, "--json").json] == [
        ("finished", 1)
    ]


def test_pruning_and_seals_work_in_a_database_and_hold_for_a_copy(postgres, postgres_server):
    Path("key").write_text("a key for tests only")
    key = ["--key-file", "key"]
    with make_runtime(postgres, "book", audit_key=Path("key"), **ASKING) as runtime:
        old = runtime.run("'x' * 50_000", labels={"user": "ada"}).session_id
        runtime.run("caps.shop.pay(1)", labels={"user": "ada"})
        kept = runtime.run("1").session_id
    ok("audit", "seal", postgres, "-o", "seal", *key)
    pruned = ok("audit", "prune", postgres, "--label", "user=ada", "--json", *key).json
    assert sorted(each["action"] for each in pruned) == ["removed", "spared"]
    assert postgres_server.sql("SELECT count(*) FROM coderuntime_values", postgres) == [(0,)]
    ok("audit", "copy", postgres, "copy")
    for where in (postgres, "copy"):
        verdicts = ok("audit", "verify", where, "--seal", "seal", "--json", *key).json["logs"]
        assert sorted(each["status"] for each in verdicts) == ["intact", "intact", "paused", "pruned"]
    assert "pruned" in ok("audit", "verify", f"{postgres}/{old}.jsonl", "--seal", "seal", *key).out

    ours = f"log = (SELECT id FROM coderuntime_logs WHERE name = '{kept}.jsonl')"
    for change in (
        f"INSERT INTO coderuntime_lines SELECT log, start + 99999, data FROM coderuntime_lines WHERE {ours}",
        f"DELETE FROM coderuntime_lines WHERE {ours} AND start >= 99999",
        f"UPDATE coderuntime_lines SET data = data || data WHERE {ours} AND start = 0",
        f"DELETE FROM coderuntime_lines WHERE {ours} AND start = 0",
    ):
        postgres_server.sql(change, postgres)
        ok("audit", "verify", kept, "--audit", postgres, *key, status=int(">=" not in change))


def test_all_that_the_released_version_stored_goes_there_and_back_unchanged(postgres_server, postgres):
    for scene in SCENES:
        shutil.copytree(RELEASED / scene / "logs", "logs", dirs_exist_ok=True)
    ok("audit", "copy", "logs", postgres)
    ok("audit", "copy", postgres, "back")
    assert contents("logs") == contents(postgres) == contents("back")
    assert {each["action"] for each in ok("audit", "copy", "logs", postgres, "--json").json} == {"unchanged"}
    with Runtime(audit="logs") as before, Runtime(audit=postgres) as there:
        assert before.pending() == there.pending() != []


@pytest.mark.parametrize("to_database", [True, False])
def test_a_paused_session_goes_on_in_its_copy_and_a_second_copy_adds_what_is_new(postgres, to_database):
    source, target = ("logs", postgres) if to_database else (postgres, "logs")
    with make_runtime(source, "book", **ASKING) as runtime:
        with runtime.session(id="s") as session:
            session.run("x = len(text)", inputs={"text": "y" * 50_000})
            assert "it is live" in ok("audit", "copy", source, target, status=1).out
        ok("audit", "copy", source, target)
        with runtime.resume("s") as session:
            session.run("caps.shop.pay(x)")
    ok("audit", "copy", "s", target, "--audit", source)
    assert contents(source) == contents(target)
    with make_runtime(target, "book", **ASKING) as runtime:
        runtime.decide("s", runtime.pending()[0].id, True)
        with runtime.resume("s") as session:
            assert session.proceed().value == 50_000
    assert "it has gone on there" in ok("audit", "copy", source, target).out

    with make_runtime(source, "book", **ASKING) as runtime:
        runtime.decide("s", runtime.pending()[0].id, False)
    before = contents(target)
    assert "another log of this name" in ok("audit", "copy", source, target, status=1).out
    assert contents(target) == before
    ok("audit", "prune", target, "--before", "2999-01-01")
    assert "pruned there" in ok("audit", "copy", source, target).out
    assert "already" in ok("audit", "copy", source, source, status=2).err


@pytest.mark.parametrize("to_database", [True, False])
@pytest.mark.parametrize("secret", [None, b"0123456789abcdef" * 2], ids=["clear", "encrypted"])
def test_a_copy_resumes_from_its_checkpoint_and_has_the_counts_of_rules(postgres, to_database, secret):
    source, target = ("logs", postgres) if to_database else (postgres, "logs")
    rule = {"decision": "allow", "calls": "shop.pay", "max_total": {"item": 10}, "per": "all"}
    terms = {"policy": Policy(rules=[rule]), "audit_values": "encrypted" if secret else "full"}
    old, new = (make_runtime(each, "book", audit_secret=secret, **terms) for each in (source, target))

    def counts():
        (found,) = [
            each for each in ok("audit", "copy", source, target, "--json").json if "(" in each["session"]
        ]
        return found["action"]

    with old, new:
        with old.conversation("c") as session:
            assert session.run("x = caps.shop.pay(4); sum(range(10**7))").ok
        assert counts() == "copied"
        assert old.run("caps.shop.pay(3)").ok
        assert [counts(), counts()] == ["copied", "unchanged"]
        assert new.run("caps.shop.pay(4)").error.kind == "denied"
        with new.resume(session.id) as resumed:
            assert resumed.recovery.checkpoint and not resumed.recovery.fallback
            assert resumed.run("caps.shop.pay(3) + x").value == 7
        assert counts() == "spared"
        assert new.run("caps.shop.pay(1)").error.kind == "denied"
    assert paid("book") == [4, 3, 3]


def test_a_damaged_log_is_copied_as_it_is_and_named(postgres):
    shutil.copytree(RELEASED / "finished" / "logs", "logs")
    (log,) = Path("logs").glob("*.jsonl")
    log.write_bytes(log.read_bytes().replace(b"run.start", b"run.stark", 1))
    assert "does not verify" in ok("audit", "copy", "logs", postgres, status=1).out
    assert contents("logs") == contents(postgres)


def test_reading_creates_no_tables_and_needs_no_right_to_write(postgres, postgres_server):
    assert "Is it the right database?" in ok("audit", "list", postgres, status=2).err
    assert postgres_server.sql("SELECT to_regclass('coderuntime_versions')", postgres) == [(None,)]
    with Runtime(audit=postgres) as runtime:
        runtime.run("1")
    grant = "CREATE USER reviewer PASSWORD 'r'; GRANT SELECT ON ALL TABLES IN SCHEMA public TO reviewer"
    postgres_server.sql(grant, postgres)
    reviewer = re.sub("//.*@", "//reviewer:r@", postgres)
    ok("audit", "verify", reviewer)
    assert ok("audit", "copy", reviewer, "copy", "--json").json[0]["action"] == "copied"
    assert "permission denied" in ok("audit", "prune", reviewer, "--before", "2999-01-01", status=1).err


def forms(url):
    encoded = quote(PASSWORD, safe="")
    return [url, url.replace(encoded, PASSWORD), url.replace(f":{encoded}@", "@") + f"?password={encoded}"]


@pytest.mark.parametrize("form", range(3))
def test_the_password_shows_nowhere(postgres_proxy, form, caplog):
    url = forms(postgres_proxy.url)[form]
    caplog.set_level(logging.DEBUG)
    Path("own.toml").write_text(f"audit = {json.dumps(url)}")
    for flags in (["--audit", url], ["--set", f"audit={url}"], ["--config", "own.toml"]):
        assert "postgresql://app@127.0.0.1" in ok("config", *flags).out + ok("config", "--json", *flags).out
    assert "in postgresql://app@" in ok("doctor", "--audit", url).out
    reading = ["--config", "own.toml", "--root", ".", "--allow", "fs.read"]
    assert "PermissionDenied" in ok("run", "-c", "caps.fs.read('own.toml')", *reading, status=1).err

    with make_runtime(url, "book") as runtime, runtime.session() as session:
        session.run(paying_host.PAY_ALL)
        assert pickle.loads(pickle.dumps(session.log)).read_text() == session.log.read_text()
        settings = load_settings([(("audit",), url)])
        shown = [runtime, runtime.audit, session, session.log, log_at(session.log).store, settings]
        shown += [session.log.read_text()]
        postgres_proxy.go_away()
        shown += [session.run("caps.shop.pay(1)")]
        for attempt in (runtime.pending, lambda: Runtime(audit=url), lambda: Runtime(audit=Path(url))):
            with pytest.raises((AuditError, ConfigError)) as caught:
                attempt()
            shown += traceback.format_exception(caught.value)
    assert "unavailable" in ok("doctor", "--audit", url, status=1).out
    assert "unavailable" in ok("audit", "verify", url, status=1).err
    assert MARK not in "".join(f"{each} {each!r}" for each in shown) + caplog.text
    assert sorted(os.listdir()) == ["book", "own.toml"]


def test_without_psycopg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "coderuntime.stores.database", raising=False)
    with pytest.raises(ConfigError, match=r"coderuntime\[postgres\]"):
        Runtime(audit="postgresql://127.0.0.1:1/none")
