import itertools
import math
from decimal import Decimal

import pytest

from coderuntime import Policy
from coderuntime.authoring.advice import explained
from coderuntime.core.policy import Check, CountedCall


def decide(ledger, name, resource=None, effect="external", operation=None, **args):
    ledger = ledger.ledger() if isinstance(ledger, Policy) else ledger
    decision = ledger.decide(name, effect, args, [(operation or name, resource)])
    return decision._replace(reason=explained(decision))


def rule(decision, calls="shop.refund", **more):
    return {"decision": decision, "calls": calls, **more}


def test_deny_beats_ask_beats_allow_in_any_order_and_no_match_denies():
    for size in range(4):
        for decisions in itertools.permutations(("allow", "ask", "deny"), size):
            strictest = max(decisions, key=("allow", "ask", "deny").index, default="deny")
            assert (
                decide(Policy(rules=[rule(each) for each in decisions]), "shop.refund").verdict == strictest
            )


@pytest.mark.parametrize("pattern", ["*", "*.*", "**", "shop.*", "*.refund"])
def test_wildcards_name_calls(pattern):
    assert decide(Policy(allow=pattern), "shop.refund").rule == f"allow {pattern}"


def test_a_rule_with_resources_does_not_apply_to_a_call_without_one():
    assert decide(Policy(allow=["shop.*:**"]), "shop.refund").verdict == "deny"
    assert decide(Policy(allow=["*"], deny=["*:**/.env"]), "shop.refund").verdict == "allow"


def test_a_refusal_names_the_rule_and_what_is_allowed_instead():
    policy = Policy(allow=["fs.write:reports/**"], deny=["fs.*:**/.env"])
    assert (
        decide(policy, "fs.write", "notes.md").reason
        == "no rule allows fs.write on notes.md. Allowed: fs.write on reports/**."
    )
    refusal = decide(policy, "fs.write", "reports/.env")
    assert refusal.rule == "deny fs.*:**/.env"
    assert refusal.rule in refusal.reason


def test_every_resource_must_be_allowed_under_the_action_or_its_operation():
    needs = [("fs.read", "a"), ("fs.delete", "a"), ("fs.write", "b")]

    def move(**rules):
        return Policy(**rules).ledger().decide("fs.move", "write", {}, needs).verdict

    assert move(allow=["fs.read", "fs.delete", "fs.write"]) == move(allow=["fs.move"]) == "allow"
    assert move(allow=["fs.read", "fs.write"]) == move(allow=["fs.move"], deny=["fs.read:a"]) == "deny"
    assert move(allow=["fs.*"], ask=["fs.write:b"]) == "ask"


def test_rules_on_another_capabilitys_operation_restrict_an_action_but_do_not_grant_it():
    def send(*needs, **rules):
        return (
            Policy(**rules).ledger().decide("mail.send", "external", {}, [("fs.read", "a"), *needs]).verdict
        )

    assert send(allow=["mail.send"]) == send(("mail.send", "bob"), allow=["mail.*:bob", "fs.read"]) == "allow"
    assert send(allow=["fs.*"]) == send(ask=["fs.*"]) == send(allow=["mail.*"], deny=["fs.read:a"]) == "deny"
    assert not Policy(allow=["fs.*"]).might_allow("mail.send", "external", ["fs.read"])


def test_effects_narrow_a_rule():
    policy = Policy(rules=[rule("allow", "*", effects="read")])
    assert [decide(policy, "a.b", effect=each).verdict for each in ("read", "write")] == ["allow", "deny"]


def test_an_ask_read_broadly_does_not_open_what_no_rule_permits():
    assert decide(Policy(ask=["http.get:a.test"]), "http.get", "https://a.test:81/").verdict == "deny"
    assert decide(Policy(["*"], ["http.get:a.test"]), "http.get", "https://a.test:81/").verdict == "ask"


@pytest.mark.parametrize(
    ("schema", "fits", "fails", "doubtful"),
    [
        (
            {"maximum": 100.1},
            [100, 100.1, Decimal("100.10"), -(10**30)],
            [101, Decimal("100.11"), 10**400],
            [None, math.nan, -math.inf, Decimal("NaN"), Decimal("sNaN"), "5", True, [5], b"5"],
        ),
        ({"type": "integer"}, [1, 1.0, Decimal(2)], [1.5, "1", True], [None]),
        ({"multipleOf": 0.01}, [0.07, Decimal("19.99")], [0.001], ["1"]),
        ({"enum": [1, "a", 0.1]}, [1, "a", Decimal("0.1")], [True, "b"], [None]),
        ({"pattern": "^[a-z]+$"}, ["abc"], ["ABC"], ["abc\n", 5, b"abc"]),
        ({"items": {"maximum": 5}}, [[], (1, 2), {3}], [[6]], [[1, "9"], [math.nan], 3]),
        ({"properties": {"n": {"maximum": 5}}}, [{"n": 5}], [{"n": 6}], [{}, {"n": "6"}, []]),
        ({"additionalProperties": {"maximum": 5}}, [{"a": 1}], [{"a": 6}], [{"a": "6"}]),
        ({"not": {"minimum": 5}}, [4], [5], ["9"]),
        ({"anyOf": [{"const": "all"}, {"maximum": 5}]}, ["all", 5], [6], ["most"]),
        ({"format": "email"}, ["a@b.test"], ["a"], [5]),
    ],
)
def test_a_doubtful_argument_fails_an_allow_and_matches_a_deny_or_ask(schema, fits, fails, doubtful):
    for decision in ("allow", "ask", "deny"):
        policy = Policy(rules=[rule(decision, id="it", args={"amount": schema})])
        matches = [
            decide(policy, "shop.refund", amount=each).rule == "it" for each in fits + fails + doubtful
        ]
        in_doubt = decision != "allow"
        assert matches == [True] * len(fits) + [False] * len(fails) + [in_doubt] * len(doubtful)
        assert (decide(policy, "shop.refund").rule == "it") == in_doubt


def test_an_error_while_deciding_denies_without_quoting_it():
    class Hostile(dict):
        def items(self):
            raise RuntimeError("s3cret")

    policy = Policy(allow=["*"], rules=[rule("deny", args={"amount": {"minimum": 5}})])
    decision = decide(policy, "shop.refund", amount=Hostile())
    assert decision.verdict == "deny"
    assert "RuntimeError" in decision.reason
    assert "s3cret" not in decision.reason


def ended(name, resource=None, status="ok", operation=None, args=None, **more):
    return CountedCall(
        name, "read", args or {}, [(operation or name, resource)], went_ahead=True, status=status, **more
    )


def go_ahead(ledger, name, resource=None):
    decision = decide(ledger, name, resource)
    if decision.verdict != "deny":
        ledger.apply(ended(name, resource))
    return decision.verdict


def test_a_spent_rule_denies_whatever_else_allows_and_only_in_its_session():
    policy = Policy(allow=["*"], rules=[rule("allow", id="twice", max_calls=2)])
    ledger = policy.ledger()
    assert [go_ahead(ledger, "shop.refund") for _ in range(3)] == ["allow", "allow", "deny"]
    assert decide(ledger, "shop.refund").rule == "twice"
    assert go_ahead(ledger, "shop.list") == go_ahead(policy.ledger(), "shop.refund") == "allow"


def test_a_call_draws_once_on_a_rule_however_many_things_it_touches():
    ledger = Policy(rules=[rule("allow", "fs.read", max_calls=2)]).ledger()
    call = CountedCall("fs.search", "read", {}, [("fs.read", "a"), ("fs.read", "b")], went_ahead=True)
    for name in "cde":
        call.checks.append(call.check("fs.read", name, "read"))
        ledger.apply(call)
    assert [go_ahead(ledger, "fs.read", "a") for _ in range(2)] == ["allow", "deny"]


def test_a_rule_on_one_capability_grants_no_check_of_another():
    def check(*allow):
        name, effect, need = ended("git.diff").check("fs.read", "a", "read")
        return Policy(allow).ledger().decide(name, effect, {}, [need]).verdict

    assert (check("git.*"), check("fs.read")) == ("deny", "allow")


@pytest.mark.parametrize(
    ("after", "call", "denies", "allows"),
    [
        ("fs.read:secrets/**", ended("fs.search", "secrets/a", operation="fs.read"), True, True),
        ("fs.read:secrets/**", ended("fs.read", "src/a"), False, False),
        ("fs.read:secrets/**", ended("fs.read", "secrets/a", "error"), True, False),
        ("fs.read:secrets/**", ended("fs.read", "secrets/a", "unknown"), True, False),
        ("fs.read:secrets/**", ended("fs.read", "secrets/a", None), False, False),
        ("fs.read:secrets/**", ended("zip.pack", "secrets/", operation="fs.read"), True, True),
        (
            "fs.read:secrets/**",
            ended("fs.search", checks=[Check("", "", ("fs.read", "secrets/"))]),
            False,
            False,
        ),
        ("fs.*", ended("fs.list", "secrets/a", operation="fs.read", names_only=True), False, False),
        ("fs.list:secrets", ended("fs.list", "secrets/", operation="fs.read", names_only=True), True, True),
    ],
)
def test_after_needs_a_success_to_allow_and_only_an_attempt_to_deny(after, call, denies, allows):
    rules = [rule("deny", "a.x", after=after), rule("allow", "b.x", after=after)]
    ledger = Policy(allow=["a.*"], rules=rules).ledger()
    ledger.apply(call)
    assert (decide(ledger, "a.x").verdict == "deny", decide(ledger, "b.x").verdict == "allow") == (
        denies,
        allows,
    )


def test_a_narrowed_ledger_never_widens_and_shares_its_parents_state():
    parent = Policy(allow=["a.*"], rules=[rule("allow", max_calls=1)]).ledger()
    child = parent.narrow(Policy(allow=["shop.*", "b.*"], ask=["a.one"]))
    assert [go_ahead(child, name) for name in ("a.one", "a.two", "b.one")] == ["ask", "deny", "deny"]
    assert (go_ahead(child, "shop.refund"), go_ahead(parent, "shop.refund")) == ("allow", "deny")


@pytest.mark.parametrize("amount", [5, "[redacted]"])
def test_apply_counts_a_logged_call_that_todays_policy_would_deny(amount):
    rules = [rule("allow", max_calls=1, args={"amount": {"maximum": 9}}), rule("deny", "b.*", after="shop.*")]
    ledger = Policy(allow=["b.*"], deny=["shop.*:old"], rules=rules).ledger()
    ledger.apply(ended("shop.refund", "old", args={"amount": amount}, shown=None if amount == 5 else ()))
    assert "max_calls" in decide(ledger, "shop.refund", "new", amount=1).reason
    assert decide(ledger, "b.send").verdict == "deny"


def test_only_the_outer_policy_can_name_a_private_host():
    def named(policy):
        return policy.ledger().named("http.get", "http://127.0.0.1:81/a")

    exact, wide = Policy(allow=["http.*:http://127.0.0.1:*/**"]), Policy(allow=["http.*"])
    assert named(exact)
    assert named(exact.narrow(wide))
    assert not named(wide.narrow(exact))
    assert not any(named(Policy(allow=[f"http.*:{each}"])) for each in ("**", "http://**", "127.0.0.*:81"))


def test_might_allow_leaves_out_only_what_can_never_go_ahead():
    move = ("fs.move", "write", ("fs.read", "fs.delete", "fs.write"))
    assert Policy(ask=["fs.*:a"], deny=["fs.write:b"]).might_allow(*move)
    assert not Policy(allow=["fs.read"]).might_allow(*move)
    assert not Policy(allow=["*"], deny=["fs.write"]).might_allow("fs.edit", "write", ["fs.write"])
    assert not Policy(allow=["*"]).narrow(Policy()).might_allow("a.b", "read")
    assert Policy(allow=["git.*"], deny=["fs.read"]).might_allow("git.diff", "read", ["fs.read"])
