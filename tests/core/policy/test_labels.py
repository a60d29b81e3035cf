import pytest

from coderuntime import ConfigError, Policy
from coderuntime.audit.findings.sources import _trigger
from coderuntime.core.policy import CountedCall


def verdict(rules, labels, resource=None, name="shop.refund"):
    return Policy(rules=rules).ledger(labels).decide(name, "write", {}, [(name, resource)]).verdict


def rule(decision="allow", **keys):
    return {"decision": decision, "calls": "*", **keys}


@pytest.mark.parametrize(
    ("labels", "matches"),
    [({"role": "support"}, True), ({"role": "admin"}, True), ({"role": "guest"}, False), ({}, None)],
)
def test_a_missing_label_fails_an_allow_and_matches_a_deny_or_an_ask(labels, matches):
    wanted = {"role": ["support", "admin"]}
    assert verdict([rule(labels=wanted)], labels) == ("allow" if matches else "deny")
    for decision in ("ask", "deny"):
        expected = "allow" if matches is False else decision
        assert verdict([rule(), rule(decision, labels=wanted)], labels) == expected


def test_a_label_missing_from_a_pattern_is_doubtful_too():
    own = "${labels.t}/**"
    assert verdict([rule(resources=own)], {}, own) == "deny"
    assert verdict([rule(except_resources=own)], {}, "b/x") == "deny"
    assert verdict([rule(), rule("deny", resources=own)], {}, "b/x") == "deny"
    assert verdict([rule(), rule("deny", except_resources=own)], {}, "b/x") == "deny"
    assert verdict([rule(), rule("deny", except_resources=own)], {"t": "b"}, "b/x") == "allow"


NAME, URL = "t/${labels.c}/*", "https://a.test/t/${labels.c}/*"
HOST, QUERY = "https://${labels.c}.a.test/**", "https://a.test/find?c=${labels.c}"
COMMAND = "report --for ${labels.c} --safe"
LITERAL = [
    (NAME, "*", "t/*/1", "t/b/1"),
    (NAME, "**", "t/**/1", "t/b/c/1"),
    (NAME, "[a-z]", "t/[a-z]/1", "t/b/1"),
    (NAME, "?", "t/?/1", "t/b/1"),
    (NAME, "{a,b}", "t/{a,b}/1", "t/a/1"),
    (NAME, "a/b", "t/a/b/1", "t/a/1"),
    (NAME, "${labels.d}", "t/${labels.d}/1", "t/b/1"),
    ("${labels.c}/**", "/home/a", "/home/a/x", "/home/b/x"),
    (URL, "*", "https://a.test/t/*/1", "https://a.test/t/b/1"),
    (URL, "[a-z]", "https://a.test/t/[a-z]/1", "https://a.test/t/b/1"),
    (URL, "b?", "https://a.test/t/b%3F/1", "https://a.test/t/b?/1"),
    (URL, "b#", "https://a.test/t/b%23/1", "https://a.test/t/b"),
    (URL, "%2e%2e", "https://a.test/t/%252e%252e/1", "https://a.test/1"),
    (URL, "zoë+1@b.test", "https://a.test/t/zo%C3%AB+1@b.test/1", "https://a.test/t/b/1"),
    (HOST, "acme", "https://acme.a.test/x", "https://b.a.test/x"),
    (QUERY, "a&admin=1", "https://a.test/find?c=a%26admin%3D1", "https://a.test/find?c=a&admin=1"),
    ("${labels.c}/**", "https://a.test/*", "https://a.test/*/x", "https://a.test/b/x"),
    (COMMAND, "*", "report --for '*' --safe", "report --for b --safe"),
    (COMMAND, "a b", "report --for 'a b' --safe", "report --for a b --safe"),
    (COMMAND, "it's", 'report --for "it\'s" --safe', "report --for its --safe"),
]


@pytest.mark.parametrize(("pattern", "label", "own", "other"), LITERAL)
def test_a_label_goes_into_a_resource_as_literal_text(pattern, label, own, other):
    labels, name = {"c": label, "d": "b"}, "shell.run" if pattern is COMMAND else "shop.refund"
    allow = [rule(resources=pattern)]
    assert (verdict(allow, labels, own, name), verdict(allow, labels, other, name)) == ("allow", "deny")
    assert verdict([rule(), rule("deny", resources=pattern)], labels, own, name) == "deny"


NOT_LITERAL = [
    *((NAME, label, "t/1") for label in ("", ".", "b/..", "/")),
    (NAME, "..", "1"),
    (NAME, "../t/b", "t/b/1"),
    ("${labels.c}*", "", "b"),
    ("${labels.c}", "t/", "t/b"),
    (URL, "..", "https://a.test/1"),
    *((HOST, label, "https://evil.test/.a.test/") for label in ("evil.test/", "evil.test#", "evil.test/x")),
    (HOST, "*", "https://b.a.test/"),
    (COMMAND, "", "report --for --safe"),
]


@pytest.mark.parametrize(("pattern", "label", "resource"), NOT_LITERAL)
def test_a_label_that_cannot_be_literal_there_is_doubtful(pattern, label, resource):
    labels, name = {"c": label}, "shell.run" if pattern is COMMAND else "shop.refund"
    assert verdict([rule(resources=pattern)], labels, resource, name) == "deny"
    assert verdict([rule(except_resources=pattern)], labels, resource, name) == "deny"
    assert verdict([rule(), rule("deny", resources=pattern)], labels, resource, name) == "deny"


def test_after_takes_a_label_in_the_policy_and_in_the_review():
    after, need = "crm.read:${labels.c}/pay", ("crm.read", "a/pay")
    for labels, expected in (({"c": "a"}, "deny"), ({"c": "b"}, "allow"), ({}, "deny")):
        ledger = Policy(rules=[rule(), rule("deny", after=after)]).ledger(labels)
        ledger.apply(CountedCall("crm.read", "read", {}, [need], went_ahead=True, status="ok"))
        assert ledger.decide("mail.send", "external", {}, [("mail.send", None)]).verdict == expected
    assert _trigger(after)[1].matches(need, True)


def test_an_exception_is_read_against_its_rule():
    allow = [rule(except_resources="https://a.test/admin/**")]
    deny = [rule(), rule("deny", except_resources="https://a.test/public/**")]
    for rules in (allow, deny):
        assert verdict(rules, {}, "https://a.test/public/x") == "allow"
        for url in ("https://a.test//admin/x", "https://a.test/public/..%2Fadmin"):
            assert verdict(rules, {}, url) == "deny"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": "support"}, "labels must give"),
        ({"labels": {"tier": 1}}, "labels must give text"),
        ({"labels": {"role": []}}, "labels must give"),
        ({"resources": "${labels.}/*"}, "misplaces a label"),
        ({"resources": "[${labels.c}]"}, "outside any"),
        ({"except_resources": []}, "is empty"),
        ({"max_total": 500}, "as in { amount = 500 }"),
        *(({"max_total": {"n": bad}}, "zero or more") for bad in (-1, True, "5", float("inf"))),
        ({"per": "all"}, "does nothing without"),
        ({"max_calls": 1, "per": "customer"}, '"labels.NAME"'),
        ({"max_calls": 1, "per": ["all", "resource"]}, "no other entry"),
        *(({"max_calls": 1, "window": bad}, '"24h"') for bad in (24, "0s", "daily", "-1h")),
        ({"decision": "deny", "max_total": {"n": 1}}, "belongs on an allow or ask"),
        ({"vouched": ["to"]}, "vouched must give"),
        ({"vouched": {"to": "crm.contacts"}}, "crm.contacts:email"),
    ],
)
def test_a_malformed_key_is_refused_with_the_fix(keys, message):
    with pytest.raises(ConfigError) as raised:
        Policy(rules=[rule(**keys)])
    assert message in str(raised.value)
