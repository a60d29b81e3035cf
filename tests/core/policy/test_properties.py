import contextlib
import itertools
import shlex
from collections import Counter
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coderuntime import ConfigError, Policy
from coderuntime.cli.policy.toml_text import toml_value
from coderuntime.core.policy import CountedCall
from coderuntime.core.policy.commands import split_words
from coderuntime.core.policy.globs import compile_glob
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


def applies(rule, call, operation, resource, done):
    amount, most = call["args"].get("n"), rule.get("args", {}).get("n", {}).get("maximum")
    patterns = rule.get("resources")
    return (
        any(fits(each, call["name"]) or fits(each, operation) for each in rule["calls"])
        and (not patterns or (resource and any(fits(each, resource) for each in patterns)))
        and call["effect"] in rule.get("effects", [call["effect"]])
        and (most is None or (amount <= most if type(amount) is int else rule["decision"] != "allow"))
        and ("after" not in rule or any(met(each, done) for each in rule["after"]))
    )


def reference(rules, call, done, used):
    """The contract in ten lines."""
    matched = [
        [i for i, rule in enumerate(rules) if applies(rule, call, *need, done)] for need in call["needs"]
    ]
    drawn = {i for each in matched for i in each}
    decisions = {rules[i]["decision"] for i in drawn}
    if not all(matched) or "deny" in decisions or any(used[i] == rules[i].get("max_calls") for i in drawn):
        return "deny"
    used.update(drawn)
    done.append(call)
    return "ask" if "ask" in decisions else "allow"


def few(*choices):
    return st.lists(st.sampled_from(choices), min_size=1, max_size=2)


RULES = st.fixed_dictionaries(
    {"decision": st.sampled_from(["allow", "allow", "ask", "deny"]), "calls": few("*", "a.*", "*.x", "a.y")},
    optional={
        "resources": few("**", "p/**", "*", "**/q", "p/q"),
        "effects": few("read", "write"),
        "args": st.integers(0, 2).map(lambda most: {"n": {"maximum": most}}),
        "max_calls": st.integers(0, 3),
        "after": few("a.x", "b.*:p/*", "*:**/q"),
    },
).map(lambda rule: {k: v for k, v in rule.items() if (k, rule["decision"]) != ("max_calls", "deny")})
CALLS = [
    {"name": name, "effect": effect, "args": args, "needs": needs}
    for name, effect in (("a.x", "read"), ("a.y", "write"), ("b.x", "write"))
    for args in ({}, {"n": 1}, {"n": 3}, {"n": "1"})
    for needs in ([(name, None)], [(name, "p")], [(name[0] + ".x", "p/q")], [("a.y", "q"), (name, "p/r/s")])
]


@given(st.lists(RULES, max_size=6), st.booleans(), st.permutations(CALLS))
def test_the_engine_agrees_with_the_reference(rules, open_by_default, calls):
    rules = rules + [{"decision": "allow", "calls": ["*"]}] * open_by_default
    ledger, done, used = Policy(rules=rules).ledger(), [], Counter()
    for call in calls:
        decision = ledger.decide(**call)
        assert decision.verdict == reference(rules, call, done, used)
        if decision.verdict != "deny":
            ledger.apply(CountedCall(**call, went_ahead=True, status="ok"))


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


PATTERN = joined(*"ab./*?[]!-\\:@%{},'\n 1é", "**", "..", "https://", "[::1]", size=10)
KEYWORDS = st.sampled_from(["n", "maximum", "pattern", "items", "not", "anyOf", "properties", "type", "if"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | PATTERN,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=2),
    max_leaves=5,
)
KEYS = st.sampled_from(["id", "decision", "calls", "resources", "effects", "args", "max_calls", "after"])


@given(st.dictionaries(KEYS, JUNK, max_size=2), PATTERN, PATTERN, JUNK)
def test_any_table_is_a_rule_or_a_typed_error_and_a_deny_never_grants(junk, pattern, resource, value):
    for more in (junk, {"resources": pattern}, {"args": {"n": junk.get("args")}}):
        try:
            policy = Policy(rules=[{"decision": "deny", "calls": "*", **more}])
        except ConfigError:
            continue
        assert Policy.from_data(policy.to_data()).to_data() == policy.to_data()
        for name in ("fs.read", "shell.run"):
            assert policy.ledger().decide(name, "read", {"n": value}, [(name, resource)]).verdict == "deny"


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
