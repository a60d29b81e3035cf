import pickle
import shlex
import shutil
import sys

import pytest
from audit_support import FIXTURES

from coderuntime import Deny
from coderuntime.config import load_settings

SHOP = """
from coderuntime import Capability
shop = Capability("shop", "Orders.")

@shop.action(resource="order")
def refund(order: str, amount: int) -> int:
    return amount
"""
GUARDS = """
from ceiling import MOST
from coderuntime import Ask, Deny, Hook, Redact

def cap(call):
    if call.name == "shop.refund":
        total = call.args["amount"] + sum(c.args["amount"] for c in call.earlier if c.status == "ok")
        return Ask(f"would total {total}") if total > MOST else None

def closed(call):
    return Deny("closed")

async def later(call): ...

hide = Hook(after=lambda call, result: Redact("hidden"))
both, nothing, empty = [cap, hide], None, []
"""
RIGHTS = ["--audit", "logs", "--capability", "shop.py", "--allow", "shop.refund"]
REFUND = "caps.shop.refund('o1', 1)"


@pytest.fixture(autouse=True)
def files(tmp_path):
    for name, text in {"shop.py": SHOP, "guards.py": GUARDS, "ceiling.py": "MOST = 100"}.items():
        (tmp_path / name).write_text(text)
    yield
    for name in ("guards", "ceiling"):
        sys.modules.pop(name, None)


def test_a_resume_needs_the_hook_which_then_sees_the_earlier_calls(cli, monkeypatch, tmp_path_factory):
    code = "sum(caps.shop.refund('o1', 99) for _ in range(30))"
    paused = cli("run", "-c", code, *RIGHTS, "--hook", "guards.py:cap", "--json")
    session, (request,) = paused.json["session_id"], paused.json["pending"]
    assert (paused.status, request["reason"]) == (3, "would total 198")
    assert cli("approve", session, request["id"], "--by", "boss", "--audit", "logs").status == 0
    bare = cli("resume", session, *RIGHTS)
    assert (bare.status, "before cap" in bare.err, "--hook" in bare.err) == (1, True, True)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    again = cli(*shlex.split(paused.err.splitlines()[-1])[1:], "--json")
    assert (again.status, again.json["pending"][0]["reason"]) == (3, "would total 297")


@pytest.mark.parametrize("spec", ["guards.py:hide", "guards.py:both", "guards:both"])
def test_a_name_may_stand_for_a_hook_or_a_list(cli, spec, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("run", "-c", REFUND, *RIGHTS, "--hook", spec).out == "'hidden'\n"


def test_the_repl_has_hooks_too(cli):
    assert "closed" in cli("repl", *RIGHTS, "--hook", "guards.py:closed", stdin=REFUND.encode()).err


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("guards.py", "FILE.py:NAME"),
        ("cap", "FILE.py:NAME"),
        ("guards.py:", "FILE.py:NAME"),
        ("guards.py:cpa", "it has no 'cpa'"),
        ("guards.py:nothing", "got None"),
        ("guards.py:empty", "got []"),
        ("guards.py:later", "plain function"),
        ("absent.py:cap", "absent.py"),
    ],
)
def test_a_hook_that_does_not_load_stops_the_run(cli, spec, words):
    done = cli("run", "-c", REFUND, *RIGHTS, "--hook", spec)
    assert (done.status, done.out, words in done.err) == (2, "", True), done.err


@pytest.mark.parametrize("command", ["mcp", "serve --port 0", "agent task --recorded agent.jsonl"])
def test_every_command_that_makes_a_runtime_loads_hooks_first(cli, command, tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    done = cli(*command.split(), *RIGHTS, "--hook", "guards.py:nothing")
    assert (done.status, "Can't load the hook" in done.err) == (2, True), done.err


@pytest.mark.parametrize("name", ["guards.py", "ceiling.py"])
def test_a_snippet_cannot_rewrite_a_hook_or_what_it_imports(cli, tmp_path, name):
    before = (tmp_path / name).read_text()
    flags = ["--root", ".", "--allow", "fs.*", "--hook", "guards.py:cap", "--json"]
    done = cli("run", "-c", f"caps.fs.write('free', ''); caps.fs.write({name!r}, '')", *RIGHTS, *flags)
    assert [call["status"] for call in done.json["calls"]] == ["ok", "denied"]
    assert (tmp_path / name).read_text() == before


def test_nothing_runs_while_a_project_that_names_hooks_is_not_trusted(cli, tmp_path):
    (tmp_path / "coderuntime.toml").write_text('hooks = ["guards.py:closed"]')

    def state():
        done = cli("run", "-c", REFUND, *RIGHTS)
        return done.status, "names hooks, but is not trusted" in done.err

    assert state() == (2, True)
    cli("config", "trust")
    assert state() == (1, False)
    (tmp_path / "guards.py").write_text(GUARDS + "\nraise SystemExit")
    assert state() == (2, True)


def test_layers_add_hooks_and_none_drops_one(tmp_path):
    config = tmp_path / "own.toml"
    config.write_text('audit = "logs"\nhooks = ["guards.py:cap"]\n[profiles.lax]\nhooks = []')
    flags = [(("hooks",), []), (("hooks",), "guards.py:cap")]
    environ = {"CODERUNTIME_HOOKS": "guards.py:closed", "XDG_CONFIG_HOME": str(tmp_path / "home")}
    settings = load_settings(flags, config=config, profile="lax", folder=tmp_path, environ=environ)

    def own(call):
        return Deny("no")

    with pickle.loads(pickle.dumps(settings)).make_runtime(hooks=[own]) as runtime:
        log = tmp_path / "logs" / f"{runtime.run('1').session_id}.jsonl"
    assert '"hooks":["before cap","before closed","before own"]' in log.read_text()


@pytest.mark.parametrize("flags", [["--config", "small.toml"], ["--set", "limits.log_mb=1"]])
def test_the_limit_on_the_log_can_be_set(cli, flags, tmp_path):
    (tmp_path / "small.toml").write_text("limits.log_mb = 1")
    code = "for n in range(9): caps.shop.refund('o' * 8000, n)\n" * 20
    assert cli("run", "-c", code, *RIGHTS, *flags, "--json").json["error"]["kind"] == "budget"
