import contextlib
import itertools
import shlex
from collections import defaultdict
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coderuntime import ConfigError, Policy
from coderuntime.cli.policy.toml_text import toml_value
from coderuntime.core.policy import CountedCall
from coderuntime.core.policy.commands import split_words
from coderuntime.core.policy.counts import Counts
from coderuntime.core.policy.globs import compile_glob
from coderuntime.core.policy.rules import _KEYS as RULE_KEYS
from coderuntime.core.tomlfile import parse_toml

pytestmark = pytest.mark.stress

SAMPLE = (Path(__file__).parents[2] / "fixtures" / "v1" / "policy.toml").read_bytes()


def joined(*parts, size=6):
    return st.lists(st.sampled_from(parts), min_size=1, max_size=size).map("".join)


def fits(pattern, name, boundary=True):
    """A glob by brute force."""
    rest = pattern.lstrip("*")
    stars = len(pattern) - len(rest)
    if stars > 1 and boundary and rest.startswith("/"):
        return any(fits(rest[1:], name[i:]) for i in range(len(name) + 1) if not i or name[i - 1] == "/")
    if stars:
        return any(
            fits(rest, name[i:], False) for i in range(len(name) + 1) if stars > 1 or "/" not in name[:i]
        )
    if not name:
        return not pattern.replace("/**", "")
    same = pattern[:1] == name[0] or (pattern[:1] == "?" and name[0] != "/")
    return same and fits(pattern[1:], name[1:], name[0] == "/")


NAMES = ["".join(each) for size in range(1, 6) for each in itertools.product("a\n/", repeat=size)]
NAMES = [name for name in NAMES if all(name.split("/"))]
SEGMENT = joined("a", "\n", "*", "**", "?", size=3).filter(lambda each: "***" not in each)


@given(st.lists(SEGMENT, min_size=1, max_size=4).map("/".join))
def test_globs_agree_with_brute_force(pattern):
    assert list(filter(compile_glob(pattern), NAMES)) == [name for name in NAMES if fits(pattern, name)]


def met(after, done):
    call, _, pattern = after.partition(":")
    return any(
        (fits(call, past["name"]) or fits(call, operation))
        and (not pattern or (name and fits(pattern, name)))
        for past in done
        for operation, name in past["needs"]
    )


def within(patterns, resource, labels):
    """The brute force has no escapes, so a literal `*` is swapped for a letter."""
    own = labels.get("t", "").replace("*", "S")
    return resource and any(fits(each.replace(LABEL, own), resource.replace("*", "S")) for each in patterns)


def applies(rule, call, operation, resource, session):
    amount, most = call["args"].get("n"), rule.get("args", {}).get("n", {}).get("maximum")
    labels, in_doubt = session["labels"], rule["decision"] != "allow"
    patterns, excepted = rule.get("resources", ()), rule.get("except_resources", ())
    if "t" not in labels:
        if not in_doubt and ("labels" in rule or LABEL in str(rule)):
            return False
        patterns = ["**"] if LABEL in str(patterns) else patterns
        excepted = () if LABEL in str(excepted) else excepted
    unlabelled = rule.get("per") == "labels.t" and "t" not in labels
    if not in_doubt and (unlabelled or ("max_total" in rule and not (type(amount) is int and amount >= 0))):
        return False
    vouched = {value for source in rule.get("vouched", {}).get("n", ()) for value in session["seen"][source]}
    return (
        any(fits(each, call["name"]) or fits(each, operation) for each in rule["calls"])
        and ("labels" not in rule or "t" not in labels or labels["t"] in rule["labels"]["t"])
        and (not patterns or within(patterns, resource, labels))
        and not within(excepted, resource, labels)
        and call["effect"] in rule.get("effects", [call["effect"]])
        and (most is None or (amount <= most if type(amount) is int else in_doubt))
        and ("vouched" not in rule or (in_doubt if amount is None else amount in vouched))
        and ("after" not in rule or any(met(each, session["done"]) for each in rule["after"]))
    )


def reference(rules, call, session, spent, now):
    """The contract, with a list of every call for each count."""
    amount, draws, decisions = call["args"].get("n"), {}, set()
    sure = type(amount) is int and amount >= 0
    for need in call["needs"]:
        matched = [rule for rule in rules if applies(rule, call, *need, session)]
        decisions |= {rule["decision"] for rule in matched} or {"deny"}
        for rule in (each for each in matched if {"max_calls", "max_total"} & each.keys()):
            per = rule.get("per")
            whose = {
                "labels.t": session["labels"].get("t"),
                "resource": need[1],
                "all": None,
                None: id(session),
            }
            draws[rule["id"], whose[per]] = rule
    for key, rule in draws.items():
        since = now - int(rule.get("window", "999s")[:-1])
        amounts = [each for at, each in spent[key] if at > since] + [amount if sure else 0]
        if len(amounts) > rule.get("max_calls", 999) or sum(amounts) > rule.get("max_total", {"n": 999})["n"]:
            return "deny"
    if "deny" in decisions:
        return "deny"
    for key in draws:
        spent[key].append((now, amount if sure else 0))
    session["done"].append(call)
    session["seen"]["a.x:k"] |= {3} if call["name"] == "a.x" else set()
    return "ask" if "ask" in decisions else "allow"


def few(*choices):
    return st.lists(st.sampled_from(choices), min_size=1, max_size=2)


def valid(rule):
    counts = rule["decision"] != "deny" and {"max_calls", "max_total"} & rule.keys()
    return {k: v for k, v in rule.items() if counts or k not in ("max_calls", "max_total", "per", "window")}


LABEL = "${labels.t}"
RULES = st.fixed_dictionaries(
    {"decision": st.sampled_from(["allow", "allow", "ask", "deny"]), "calls": few("*", "a.*", "*.x", "a.y")},
    optional={
        "labels": st.fixed_dictionaries({"t": few("p", "*")}),
        "resources": few("**", "p/**", "*", "**/q", "p/q", f"{LABEL}/**"),
        "except_resources": few("**/q", "p", f"{LABEL}/*"),
        "effects": few("read", "write"),
        "args": st.integers(0, 2).map(lambda most: {"n": {"maximum": most}}),
        "vouched": st.fixed_dictionaries({"n": few("user", "a.x:k")}),
        "max_calls": st.integers(0, 3),
        "max_total": st.fixed_dictionaries({"n": st.integers(0, 7)}),
        "per": st.sampled_from(["labels.t", "resource", "all"]),
        "window": st.sampled_from(["3s", "20s"]),
        "after": few("a.x", "b.*:p/*", "*:**/q"),
    },
).map(valid)
CALLS = [
    {"name": name, "effect": effect, "args": args, "needs": needs}
    for name, effect in (("a.x", "read"), ("a.y", "write"), ("b.x", "write"))
    for args in ({}, {"n": 1}, {"n": 3}, {"n": "1"}, {"n": -1})
    for needs in ([(name, None)], [(name, "p")], [(name[0] + ".x", "p/q")], [("a.y", "q"), (name, "*/r/s")])
]


@given(st.lists(RULES, max_size=6), st.booleans(), st.permutations(CALLS))
def test_the_engine_agrees_with_the_reference(rules, open_by_default, calls):
    rules = rules + [{"decision": "allow", "calls": ["*"]}] * open_by_default
    # A pattern that matches no action keeps each rule's meaning, and so its counts, apart from the others'.
    rules = [{**rule, "id": str(at), "calls": [*rule["calls"], f"no.n{at}"]} for at, rule in enumerate(rules)]
    policy, counts, spent = Policy(rules=rules), Counts(), defaultdict(list)
    sessions = []
    for labels in ({"t": "p"}, {"t": "p"}, {"t": "*"}, {}):
        ledger = policy.ledger(labels, counts)
        ledger.vouched.add({"user": ledger.vouched.digests([1])})
        sessions.append((ledger, {"labels": labels, "done": [], "seen": {"user": {1}, "a.x:k": set()}}))
    for now, call in enumerate(calls, 1):
        for ledger, session in sessions:
            usage = CountedCall(**call, at=now)
            decision = ledger.decide(**call, at=now)
            if decision.verdict != "deny":
                decision = ledger.reserve(usage, usage.own_checks()) or decision
            assert decision.verdict == reference(rules, call, session, spent, now)
            if decision.verdict != "deny":
                usage.went_ahead, usage.status = True, "ok"
                usage.vouches = ledger.vouched.in_result(ledger.sources(usage.name), [{"k": 3, "other": -1}])
                ledger.apply(usage)


EDITS = st.tuples(
    st.integers(0, len(SAMPLE)),
    st.integers(0, 12),
    st.binary(max_size=4) | joined(*"[]{}\"'*=\\\n#:,.", "1e999", "nan", "[[rule]]", "://").map(str.encode),
)


@given(st.lists(EDITS, min_size=1, max_size=3))
def test_a_damaged_file_loads_or_fails_with_a_typed_error(tmp_path, edits):
    data = SAMPLE
    for place, cut, added in edits:
        data = data[:place] + added + data[place + cut :]
    (tmp_path / "p.toml").write_bytes(data)
    with contextlib.suppress(ConfigError):
        ledger = Policy.load(tmp_path / "p.toml").ledger()
        assert ledger.decide("mail.send", "external", {}, [("mail.send", None)]).verdict == "deny"


PATTERN = joined(*"ab./*?[]!-\\:@%{},'\n 1é", "**", "..", "https://", "[::1]", LABEL, size=10)
KEYWORDS = st.sampled_from(["n", "maximum", "pattern", "items", "not", "anyOf", "properties", "type", "if"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | PATTERN,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=2),
    max_leaves=5,
)
KEYS = st.sampled_from(RULE_KEYS)


@given(st.dictionaries(KEYS, JUNK, max_size=2), PATTERN, PATTERN, JUNK)
def test_any_table_is_a_rule_or_a_typed_error_and_a_deny_never_grants(junk, pattern, resource, value):
    for more in (junk, {"resources": pattern}, {"args": {"n": junk.get("args")}}):
        try:
            policy = Policy(rules=[{"decision": "deny", "calls": "*", **more}])
        except ConfigError:
            continue
        assert Policy.from_data(policy.to_data()).to_data() == policy.to_data()
        for name in ("fs.read", "shell.run"):
            assert (
                policy.ledger({"t": resource}).decide(name, "read", {"n": value}, [(name, resource)]).verdict
                == "deny"
            )


@given(st.lists(joined("a.example.com", "evil.test", *"@/\\?#:.%\t", "443", "%2f", "。"), min_size=20))
def test_an_allowed_url_is_one_that_httpx_sends_to_the_allowed_host(tails):
    ledger = Policy(allow=["http.get:https://*.example.com/**"]).ledger()
    for url in (f"https://{tail}" for tail in tails):
        if ledger.decide("http.get", "read", {}, [("http.get", url)]).verdict == "allow":
            with contextlib.suppress(httpx.InvalidURL):
                assert httpx.URL(url).host.rstrip(".").endswith(".example.com")
                assert httpx.URL(url).port is None


@given(st.dictionaries(st.text(), st.lists(st.text() | st.booleans() | st.floats(allow_nan=False))))
def test_written_toml_reads_back(value):
    assert parse_toml(f"x = {toml_value(value)}", "test") == {"x": value}


def test_a_command_splits_into_the_words_that_shlex_finds():
    def words(split, text):
        with contextlib.suppress(ValueError):
            return split(text)

    for length in range(6):
        for text in map("".join, itertools.product("a '\"\\\n#\v", repeat=length)):
            assert words(split_words, text) == words(shlex.split, text), text
