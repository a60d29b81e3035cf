import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from coderuntime import ConfigError, Policy

FIXTURE = Path(__file__).parents[2] / "fixtures" / "v1" / "policy.toml"
RULE = '[[rule]]\ndecision = "allow"\ncalls = ["a.b"]\n'


def test_a_policy_in_format_1_loads_and_decides():
    policy = Policy.load(FIXTURE)
    calls = [
        ("fs.read", "read", "café.txt", "allow", "read-source"),
        ("fs.read", "read", "src/.env", "deny", "no-env"),
        ("fs.write", "write", "src/a", "deny", None),
        ("fs.write", "write", "reports/a", "ask", "reports"),
        ("http.get", "read", "https://a.example.com/v1/x", "allow", "api"),
        ("shop.refund", "external", "orders/7", "allow", "small-refunds"),
    ]
    for name, effect, resource, *expected in calls:
        assert list(policy.ledger().decide(name, effect, {"amount": 5}, [(name, resource)])[:2]) == expected
    assert policy.sources == (FIXTURE.resolve(),)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "p.toml").write_bytes(FIXTURE.read_text("utf-8").replace("\n", newline).encode(encoding))
    assert Policy.load(tmp_path / "p.toml").to_data() == Policy.load(FIXTURE).to_data()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RULE + 'resource = ["x"]', "rule 1: unknown key 'resource'. Did you mean 'resources'?"),
        (RULE.replace("rule", "rules"), "unknown key 'rules'"),
        (RULE.replace("[[rule]]", "[rule]"), "head each with [[rule]]"),
        (RULE.replace("allow", "alow"), "Did you mean 'allow'?"),
        (RULE.replace("a.b", "fs"), "Write fs.*"),
        (RULE.replace("a.b", "caps.fs.read"), "Write fs.read"),
        (RULE.replace("a.b", "fs.read,fs.write"), "is not one capability.action"),
        (RULE.replace("a.b", "fs.read:src/**"), "under resources"),
        (RULE.replace('"', "\u201c"), "curly quotes"),
        (RULE + "resources = []", "resources is empty"),
        (RULE + "resources = [1]", "1 is not one"),
        (RULE + 'effects = ["reads"]', "Did you mean 'read'?"),
        (RULE + "max_calls = true", "whole number"),
        (RULE.replace("allow", "deny") + "max_calls = 1", "belongs on an allow or ask"),
        (RULE + "args = { n = 5 }", "must be a JSON Schema"),
        (RULE + "args = { n = { maximun = 5 } }", "Did you mean 'maximum'?"),
        (RULE + "args = { n = { items = { not = { max = 5 } } } }", "unknown schema keyword 'max'"),
        (RULE + 'args = { n = { "$ref" = "http://127.0.0.1/" } }', "unknown schema keyword '$ref'"),
        (RULE + 'args = { n = { maximum = "5" } }', "is not of type 'number'"),
        (RULE + "args = { n = { maximum = nan } }", "not a JSON value"),
        (RULE + 'args = { n = { pattern = "(" } }', "not a regular expression"),
        (RULE + 'args = { n = { format = "emale" } }', "unknown format"),
        ((RULE + 'id = "x"\n') * 2, "an earlier rule has this id"),
        (RULE + "reason = 'caf\udce9'", "line 4: byte 0xe9 is not UTF-8"),
    ],
)
def test_a_mistake_fails_at_start_up_naming_the_file_and_the_fix(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text, "utf-8", "surrogateescape")
    with pytest.raises(ConfigError) as caught:
        Policy.load(tmp_path / "p.toml")
    assert "p.toml" in str(caught.value)
    assert message in str(caught.value)


def test_an_unknown_argument_fails_but_an_unknown_action_does_not():
    policy = Policy(rules=[{"decision": "deny", "calls": "shop.*", "args": {"amout": {"minimum": 1}}}])
    with pytest.raises(ConfigError, match="Did you mean 'amount'"):
        policy.validate({"shop.refund": ["amount"], "shop.list": []})
    policy.validate({"shop.refund": None})
    policy.validate({"fs.read": ["path"]})


def test_a_bare_string_is_one_pattern():
    assert Policy(allow="fs.*").to_data() == Policy(allow=["fs.*"]).to_data()
    table = {"decision": "allow", "calls": "a.b", "resources": "src/*", "after": "c.*"}
    (rule,) = Policy(rules=[table]).to_data()["layers"][0]
    assert (rule["calls"], rule["resources"], rule["after"]) == (["a.b"], ["src/*"], ["c.*"])


def test_a_policy_survives_json_and_pickle_with_its_layers():
    never = Policy(rules=[{"decision": "allow", "calls": "a.b", "max_calls": 0}])
    policy = (Policy.load(FIXTURE) | never).narrow(Policy(allow=["*"], ask=["fs.read"]))
    for copy in (
        Policy.from_data(json.loads(json.dumps(policy.to_data()))),
        pickle.loads(pickle.dumps(policy)),
    ):
        assert copy.to_data() == policy.to_data()
        assert copy.ledger().decide("fs.read", "read", {}, [("fs.read", "src/a")]).verdict == "ask"
        assert copy.ledger().decide("a.b", "read", {}, [("a.b", None)]).verdict == "deny"


def test_changing_a_rules_table_later_changes_no_policy():
    schema = {"maximum": 1}
    policy = Policy(rules=[{"decision": "allow", "calls": "a.b", "args": {"n": schema}}])
    schema["maximum"] = 100
    assert policy.ledger().decide("a.b", "read", {"n": 50}, [("a.b", None)]).verdict == "deny"


def test_jsonschema_is_not_imported_without_conditions():
    code = "import sys, coderuntime; coderuntime.Policy(['a.b:c']); sys.exit('jsonschema' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "rule",
    [
        {"decision": "deny", "calls": ["fs.*"], "resources": ["a", "/srv/app/.env"]},
        {"decision": "ask", "calls": ["fs.write"], "resources": ["~/app/**"]},
        {"decision": "deny", "calls": ["http.*"], "after": ["fs.read:/secrets/**"]},
    ],
)
def test_a_restriction_on_an_absolute_path_fails_at_start_up(rule):
    with pytest.raises(ConfigError, match="would protect nothing"):
        Policy(allow=["*"], rules=[rule]).validate({"fs.read": ["path"]})
    Policy(rules=[{**rule, "decision": "allow"}]).validate({"fs.read": ["path"]})
