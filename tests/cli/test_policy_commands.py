from pathlib import Path

import pytest
from audit_support import Script

from coderuntime import Capability, Policy
from coderuntime.capabilities import Files

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "policy.toml"


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ('calls = "fs.raed"', "Did you mean 'fs.read'?"),
        ('calls = "git.comit"', "Did you mean 'git.commit'?"),
        ('calls = "htp.get"', "Did you mean 'http.get'?"),
        ('cals = "fs.read"', "Did you mean 'calls'?"),
        ('calls = "fs.read", after = "fs.rite:a"', "unknown action 'fs.rite'"),
        ('calls = "fs.read", resources = "/etc/*"', "relative to the root"),
        ('calls = "http.get", resources = "/v1/**"', "starts with its host"),
        ('calls = "fs.read", effects = "write"', "have the effect read"),
        ('calls = "fs.read", args.pth.const = "a"', "Did you mean 'path'?"),
        ('calls = "fs.read", args.path.maximum = 1', "applies to the type number"),
        ('calls = "fs.read", args.path = { minLength = 2, maxLength = 1 }', "no value of path fits"),
        ('calls = "fs.edit", resources = "secrets/**/*.txt"', '"deny fs.write:secrets/**" covers all'),
        ('calls = "fs.write", resources = "**/*.txt"', None),
        ('calls = "fs.*", resources = "secrets/**"', None),
        ('calls = "shop.refund"', None),
    ],
)
def test_check_finds_typos_and_rules_that_can_never_apply(cli, tmp_path, rule, problem):
    (tmp_path / "p.toml").write_text(f'rule = [{{ decision = "allow", {rule} }}]')
    done = cli("policy", "check", "p.toml", "--deny", "fs.write:secrets/**")
    assert done.status == (1 if problem else 0)
    assert (problem or "No problems in 2 rules") in done.out


def test_check_says_what_it_could_not_check_until_capabilities_are_given(cli):
    assert cli("policy", "check", FIXTURE, "--json").json["unchecked"] == ["shop"]
    assert "unknown action 'shop.refund'" in cli("policy", "check", FIXTURE, "--root", ".").out


@pytest.mark.parametrize(
    ("call", "decision", "rule", "words"),
    [
        ("fs.edit reports/a", "ask", "reports", '"no-env": only for **/.env'),
        ("fs.read_bytes ./docs/../src/.env", "deny", "no-env", '"read-source": matches'),
        ("fs.list .", "allow", "read-source", "allow: fs.list"),
        ("fs.write src/a", "deny", None, "only for the effect read"),
        ("fs.read src/link", "deny", "no-env", "on .env"),
        ("fs.read src/.git/config", "deny", None, "protected"),
        ("fs.read ../a", "deny", None, "outside the root"),
        ("shop.refund orders/1", "deny", None, "needs the argument amount"),
        ("shop.refund orders/1 --arg amount=5", "allow", "small-refunds", "matches"),
        ("http.get https://a.example.com/v1/x", "allow", "api", "only after fs.read:secrets/**"),
        (
            "http.get https://a.example.com/v1/x --after fs.stat:secrets/a",
            "deny",
            "no-send-after-secrets",
            "",
        ),
    ],
)
def test_explain_gives_the_decision_and_what_each_rule_made_of_it(cli, tmp_path, call, decision, rule, words):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "link").symlink_to("../.env")
    command = ["policy", "explain", *call.split(), "--policy", FIXTURE, "--root", "."]
    answer = cli(*command, "--json").json
    assert (answer["decision"], answer["rule"]) == (decision, rule)
    assert words in cli(*command).out


shop = Capability("shop")


@shop.action(resource="order")
def refund(order: str, amount: int) -> None: ...


@shop.action
def ping() -> None: ...


@shop.action
def send() -> None: ...


@shop.action(resource="url")
def fetch(url: str) -> None: ...


def attempts(*calls):
    return "\n".join(f"try: caps.{call}\nexcept PermissionError: pass" for call in calls)


def test_a_suggested_policy_gives_every_logged_call_its_outcome_again(cli, tmp_path, make_runtime):
    root = tmp_path / "root"
    (root / "src").mkdir(parents=True)
    for name in ("src/a.py", "src/*", "src/[x]", 'src/"{a,b}\n\x1b😀', "src/.env", "secret"):
        (root / name).write_text("text")
    original = Policy(
        allow=["fs.read:src/**", "fs.read:secret", "shop.send", "shop.fetch"],
        ask=["fs.write:out/*"],
        deny=["fs.*:**/.env", "fs.read_bytes:src/a.py", "shop.fetch:https://a.test/x?all=*"],
        rules=[
            {"decision": "allow", "calls": "shop.refund", "args": {"amount": {"maximum": 100}}},
            {"decision": "allow", "calls": "shop.ping", "max_calls": 2},
            {"id": "quiet", "decision": "deny", "calls": "shop.send", "after": "fs.read:secret"},
        ],
    )
    code = attempts(
        *("fs.read('src/*')", "fs.read('src/.env')", "fs.read('src/a.py')", "fs.read_bytes('src/a.py')"),
        *("fs.search('text', 'src/**')", "fs.write('out/yes', '')", "fs.write('out/no', '')"),
        *("shop.refund('o1', 20)", "shop.refund('o1', 500)", "shop.refund('o2', 60)", *["shop.ping()"] * 3),
        *("shop.fetch('https://a.test/x')", "shop.fetch('https://a.test/x?all=1')"),
        *("shop.send()", "fs.read('secret')", "shop.send()"),
    )

    def outcomes(policy, code):
        runtime = make_runtime(
            [Files(root), shop], policy=policy, approver=lambda ask: "out/yes" in ask.resources
        )
        return [(call.name, call.status) for call in runtime.run(code).calls]

    before = outcomes(original, code)
    assert [status for _, status in before].count("denied") == 7
    done = cli("policy", "suggest", tmp_path / "logs")
    assert (done.status, done.err, "\x1b" in done.out) == (0, "", False)
    (tmp_path / "least.toml").write_text(done.out, "utf-8")
    least = Policy.load(tmp_path / "least.toml")
    assert outcomes(least, code) == before
    untried = attempts("fs.read('src/b.py')", "fs.read('src/[x]')", "shop.refund('o3', 20)")
    assert {status for _, status in outcomes(least, untried)} == {"denied"}


def test_a_call_that_was_both_allowed_and_refused_is_suggested_as_a_question(cli, tmp_path, make_runtime):
    runtime = make_runtime([shop], policy=Policy(allow=["shop.ping"]))
    runtime.run("caps.shop.ping()")
    with runtime.session(policy=Policy()) as session:
        session.run("caps.shop.ping()")
    done = cli("policy", "suggest", "--audit", "logs", "--json")
    ledger = Policy(rules=done.json["rule"]).ledger()
    assert ledger.decide("shop.ping", "external", {}, [("shop.ping", None)]).verdict == "ask"
    assert "no rule tells them" in done.err


@pytest.mark.parametrize(
    ("call", "given", "seen", "rule"),
    [
        ("shell.run", "/bin/rm -r x", "rm -r x", "shell.run:rm"),
        ("caps.http.get", "HTTP://0x7f.1:80/a/../b", "http://127.0.0.1/b", "http.get:127.0.0.1/b"),
    ],
)
def test_explain_resolves_a_command_or_url_as_a_run_would(cli, call, given, seen, rule):
    answer = cli("policy", "explain", call, given, "--allow", rule, "--json").json
    assert (answer["decision"], answer["resource"]) == ("allow", seen)


def test_explain_says_why_a_url_could_not_be_used(cli):
    done = cli("policy", "explain", "http.get", "example.com", "--allow", "http.*")
    assert (done.status, "must start with http://" in done.err) == (2, True)


def test_a_suggestion_counts_a_child_with_its_parent(cli, tmp_path):
    logs = tmp_path / "logs"
    Script(logs, "child", parent={"session": "parent", "call": 1}).call().call(status="denied").finish()
    Script(logs, "parent").call().add("session.child", child="child", call=1).finish()
    for named in (logs, logs / "parent.jsonl"):
        (rule,) = cli("policy", "suggest", named, "--json").json["rule"]
        assert (rule["decision"], rule["max_calls"]) == ("allow", 2)
    (logs / "child.jsonl").unlink()
    assert cli("policy", "suggest", logs).status == 0


def test_a_suggestion_leaves_to_a_sessions_own_policy_what_that_refused(cli, tmp_path, make_runtime):
    runtime = make_runtime([shop], policy=Policy(allow=["shop.ping"]))
    own = Policy(rules=[{"decision": "allow", "calls": "shop.ping", "max_calls": 1}])
    assert runtime.run(attempts("shop.ping()", "shop.ping()"), policy=own).calls[1].status == "denied"
    runtime.run("caps.shop.refund('o1', 1)")
    done = cli("policy", "suggest", "logs")
    assert "max_calls" not in done.out
    (tmp_path / "least.toml").write_text(done.out)
    assert cli("audit", "replay", "logs", "--policy", "least.toml", "--json").json["changes"] == []


def test_a_replay_names_each_file_of_a_move_once(cli, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a.txt").write_text("x")
    move = "caps.fs.move('a.txt', 'b.txt')"
    cli("run", "-c", move, "--root", "work", "--allow", "fs.*", "--audit", "logs")
    (tmp_path / "reads.toml").write_text('[[rule]]\ndecision = "allow"\ncalls = ["fs.read"]')
    shown = cli("audit", "replay", "logs", "--policy", "reads.toml").out
    assert "fs.move  a.txt, b.txt  " in shown
