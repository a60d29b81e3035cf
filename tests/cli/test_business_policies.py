"""The commands, on rules with labels, totals and vouched values."""

import shutil
import warnings
from decimal import Decimal

import pytest

from coderuntime import Capability, Context, Policy
from coderuntime.authoring.dead_guards import warnings_at_start
from coderuntime.authoring.loading import load

COMPANY = """
from coderuntime import Capability
hr, mail, files, shop = (Capability(name) for name in ("hr", "mail", "files", "shop"))
@hr.action(effect="read", sensitive="return")
def boss() -> dict: return {"email": "boss@corp.test"}
@hr.action(effect="read")
def staff() -> list: return [{"email": "ann@corp.test"}]
@hr.action
def hire(email: str) -> dict: return {"email": email}
@mail.action(resource="to")
def send(to: str) -> None: pass
@files.action(effect="read", resource="path")
def read_text_file(path: str) -> str: return ""
@files.action(effect="read")
def read_file(path: str) -> str: return ""
@shop.action(resource="order")
def refund(order: str, amount: float) -> None: pass
@shop.action(effect="read")
def status() -> None: pass
"""
POLICY = """
[[rule]]
id = "budget"
decision = "allow"
calls = "shop.refund"
labels.role = "support"
resources = "${labels.customer}/*"
except_resources = "*/disputed-*"
max_total.amount = 500
per = "labels.customer"
window = "24h"

[[rule]]
decision = "allow"
calls = "mail.send"
vouched.to = ["user", "hr.staff:email"]

[[rule]]
decision = "allow"
calls = "hr.*"
"""
SUPPORT = "--label role=support --label customer=acme"


@pytest.fixture
def company(tmp_path):
    (tmp_path / "co.py").write_text(COMPANY)
    (tmp_path / "p.toml").write_text(POLICY)
    return load(str(tmp_path / "co.py"))


DENY, ALLOW = 'decision = "deny", calls = ', 'decision = "allow", calls = '
DEAD = {
    DENY + '"mail.send", after = "hr.staff:**"': "misses hr.staff, which names no resource",
    DENY + '"mail.send", after = "hr.stuff"': "Did you mean 'hr.staff'?",
    DENY + '"mail.sned"': "Did you mean 'mail.send'?",
    DENY + '"mail.send", resources = "!*@corp.test"': "does not negate",
    DENY + '"mail.send", after = "files.read_text_file:!public/**"': "does not negate",
    DENY + '"mail.send", resources = ".*@evil.test"': "no regular expression",
    DENY + '"mail.send", resources = "*@a.test, *@b.test"': "a comma does not separate",
    DENY + '"shop.refund", resources = "${label.customer}/*"': "only ${labels.NAME}",
    DENY + '"files.*", resources = "hr/**"': "miss files.read_file,",
    DENY + '"*", resources = "hr/**"': "miss files.read_file, which",
    DENY + '"hr.staff", resources = "ceo"': "name no resource",
    DENY + '"mail.send", effects = "write"': "have the effect external",
    DENY + '"mail.send", except_resources = "**"': "take in all",
    DENY + '"mail.send", vouched.to = "user"': "denies the values that are vouched for",
    DENY + '"fs.read", resources = "secrets/*"': "* stops at a slash",
    DENY + '"http.*", resources = "https://evil.test/**"': "on http://evil.test/ through",
    ALLOW + '"files.read_file", except_resources = "hr/**"': "miss files.read_file,",
    ALLOW + '"shop.refund", args.amount.maximum = 100': '"allow *" allows these calls without its args',
    ALLOW + '"shop.refund", labels.role = "support"': "without its labels",
    ALLOW + '"shop.refund", resources = "${labels.customer}/*"': "without its labels",
    ALLOW + '"mail.send", vouched.to = "user", max_calls = 3': "without its vouched",
    ALLOW + '"mail.send", vouched.to = "hr.hire:email"': "may vouch for any value",
    ALLOW + '"shop.refund", max_total.order = 5': "applies to the type number",
    ALLOW + '"shop.*", max_total.amount = 5': "can't add up shop.status",
    ALLOW + '"hr.staff", max_calls = 1, per = "resource"': "one count for all",
    DENY + '"mail.send", except_resources = "*@corp.test", after = "hr.staff"': None,
    DENY + '"fs.*", resources = ["**/.*", ".*", "secrets/**", "c++/**", "a, b.txt"]': None,
    DENY + '"http.*", resources = "evil.test"': None,
    ALLOW + '"shop.refund", args.amount.minimum = 100, max_calls = 2': None,
}


@pytest.mark.parametrize(("rule", "problem"), DEAD.items())
def test_check_and_a_starting_runtime_find_guards_that_protect_less_than_they_say(
    cli, tmp_path, company, make_runtime, rule, problem
):
    (tmp_path / "p.toml").write_text(f'rule = [{{ {ALLOW}"*" }}, {{ {rule} }}]')
    done = cli("policy", "check", "p.toml", "--capability", "co.py")
    assert (done.status, (problem or "No problems") in done.out) == (1 if problem else 0, True), done.out
    built_in = [each for name in ("fs", "http") if f'"{name}.' in rule for each in load(name, root=tmp_path)]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        make_runtime([*company, *built_in], policy=Policy.load(tmp_path / "p.toml"))
    said = [str(each.message) for each in warned if each.category is UserWarning]
    assert any(problem in each for each in said) if problem else not said


def orders():
    shop, docs = Capability("shop"), Capability("docs")

    @shop.action(resource="order")
    def refund(order: str, amount: float) -> None: ...
    @shop.action(resource="order")
    def credit(order: str, amount: Decimal) -> None: ...
    @shop.action(resource="order")
    def cancel(order: str, amount: float | None = None) -> None: ...
    @shop.action(effect="read")
    def search(words: str, ctx: Context) -> None: ...
    @shop.action(effect="read")
    def hours() -> None: ...
    @docs.action(effect="read", resource="path")
    def read(path: str) -> None: ...
    @docs.action(effect="read")
    def find(words: str) -> None: ...

    return {action.name: action for each in (shop, docs) for action in each.actions.values()}


def said_at_start(*rules):
    policy = Policy(allow=["*"], rules=[{"decision": "deny", **each} for each in rules])
    return " ".join(warnings_at_start(policy, orders()))


@pytest.mark.parametrize(
    "rules",
    [
        [{"calls": "shop.*", "resources": "vip/*"}],
        [{"calls": "docs.*", "resources": "hr/**"}, {"decision": "ask", "calls": "docs.find"}],
        [{"decision": "ask", "calls": "*", "effects": "write"}],
        [{"calls": "docs.*", "effects": ["write", "external"]}],
        [{"calls": ["docs.write", "docs.delete", "mail.send"]}],
        [{"calls": "docs.read", "resources": [".*rc", ".*_history", "Acme, Inc/**", "clients/Lee, Ann/**"]}],
        [{"decision": "allow", "calls": ["shop.refund", "shop.credit"], "max_total": {"amount": 5}}],
    ],
    ids=str,
)
def test_a_starting_runtime_says_nothing_of_a_sound_guard(rules):
    assert said_at_start(*rules) == ""


@pytest.mark.parametrize(
    ("rule", "problem"),
    [
        ({"calls": "docs.*", "resources": "hr/**"}, "miss docs.find"),
        ({"calls": "docs.raed"}, "Did you mean 'docs.read'?"),
        ({"calls": "shop.pay_back"}, "unknown action"),
        ({"calls": "docs.read", "resources": ".*secret.*"}, "no regular expression"),
        ({"calls": "docs.read", "resources": ".env, secrets/**"}, "a comma"),
        ({"decision": "allow", "calls": "shop.cancel", "max_total": {"amount": 5}}, "uncounted"),
    ],
    ids=str,
)
def test_a_starting_runtime_still_warns_of_its_dead_neighbour(rule, problem):
    assert problem in said_at_start(rule)


def test_a_sound_policy_passes_and_one_roles_denial_shadows_no_other(cli, tmp_path, company):
    guests = '[[rule]]\ndecision = "deny"\ncalls = "*"\nlabels.role = "guest"\n'
    (tmp_path / "p.toml").write_text(POLICY + guests)
    assert cli("policy", "check", "p.toml", "--capability", "co.py").out == "No problems in 4 rules.\n"


@pytest.mark.parametrize(
    ("call", "decision", "words"),
    [
        (f"shop.refund acme/1 --arg amount=50 {SUPPORT}", "allow", "matches, max_total = 500 of amount for"),
        (f"shop.refund acme/1 --arg amount=51 --used amount=450 {SUPPORT}", "deny", "and 50 is left"),
        (f"shop.refund acme/1 {SUPPORT}", "deny", '"budget": adds up amount, which must be a finite number'),
        (f"shop.refund rival/1 {SUPPORT}", "deny", "only for acme/*"),
        (f"shop.refund acme/disputed-1 {SUPPORT}", "deny", "not for */disputed-*"),
        ("shop.refund acme/1 --label customer=acme", "deny", "needs the label role"),
        ("shop.refund acme/1 --label customer=acme --label role=guest", "deny", "only for role = support"),
        ("mail.send a@b --arg to=a@b", "deny", "(see --vouch)"),
        ("mail.send a@b --arg to=a@b --vouch hr.staff:email=a@b", "allow", "matches"),
    ],
)
def test_explain_knows_every_key(cli, company, call, decision, words):
    done = cli("policy", "explain", *call.split(), "--policy", "p.toml", "--capability", "co.py")
    assert (done.out.partition(":")[0], words in done.out) == (decision, True), done


@pytest.fixture
def logs(tmp_path, company, make_runtime):
    """Session b refunds before a does, although it starts later and its name sorts later."""
    runtime = make_runtime(company, policy=Policy.load(tmp_path / "p.toml"))
    a, b = (runtime.session(id=id, labels={"role": "support", "customer": "acme"}) for id in "ab")
    refunds = [each.call("shop.refund", {"order": "acme/1", "amount": 200}).ok for each in (b, a, a)]
    a.vouch("typed@corp.test")
    assert a.call("hr.staff").ok and a.call("hr.boss").ok
    sent = [a.call("mail.send", {"to": f"{to}@corp.test"}).ok for to in ("typed", "ann", "eve")]
    assert refunds == sent == [True, True, False]
    runtime.close()
    return tmp_path / "logs"


def changes(cli, logs, policy):
    (logs.parent / "new.toml").write_text(policy)
    found = cli("audit", "replay", logs, "--policy", "new.toml", "--json").json["changes"]
    return [(each["session"], each["name"], each["now"]) for each in found]


def test_a_replay_counts_across_sessions_in_the_order_of_time_and_spends_nothing(cli, logs):
    counts = (logs / ".counts/counts.sqlite").read_bytes()
    assert changes(cli, logs, POLICY) == []
    assert changes(cli, logs, POLICY.replace("500", "300")) == [("a", "shop.refund", "deny")]
    assert changes(cli, logs, POLICY.replace("500", "600")) == [("a", "shop.refund", "allow")]
    assert (logs / ".counts/counts.sqlite").read_bytes() == counts


def test_a_replay_vouches_from_logged_results_and_says_where_it_cannot(cli, logs):
    assert changes(cli, logs, POLICY.replace("hr.staff:email", "hr.staff:*")) == []
    assert changes(cli, logs, POLICY.replace('"user", ', "")) == [("a", "mail.send", "deny")]
    assert changes(cli, logs, POLICY.replace("hr.staff", "hr.*")) == [("a", "mail.send", "unknown")]
    shutil.rmtree(logs / "a")
    assert changes(cli, logs, POLICY) == [("a", "mail.send", "unknown")] * 2


def test_a_suggestion_keeps_the_rules_that_no_list_of_resources_can_replace(cli, logs):
    suggested = cli("policy", "suggest", logs).out
    assert changes(cli, logs, suggested) == []
    (new,), (old,) = (Policy.load(logs.parent / each).to_data()["layers"] for each in ("new.toml", "p.toml"))
    assert new[:2] == old[:2]
    assert [each["calls"] for each in new[2:]] == [["hr.boss"], ["hr.staff"]]
