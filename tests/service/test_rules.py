"""Labels grant rights, and a request brings rules of its own."""

import pytest
from service import serving
from service.serving import Served

from coderuntime import Policy

RULES = [
    {"decision": "allow", "calls": "shop.wipe", "labels": {"role": "admin"}},
    {"decision": "allow", "calls": "fs.*", "resources": "${labels.tenant}/**"},
    {"decision": "allow", "calls": "shop.refund", "max_calls": 99, "per": "labels.payer"},
]
WRITE = "caps.fs.write({!r}, {!r})".format


def serve(folder, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serving, "POLICY", Policy(rules=RULES))
        return Served(folder, model=False, **options)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("rules"), allow_labels=["tenant"]) as server:
        yield server


def test_a_request_sets_no_label_that_the_rules_use_unless_the_operator_allows_it(server):
    for name in ("role", "payer"):
        for path, body in (("/api/tasks", {"code": "caps.shop.wipe()"}), ("/api/sessions", {})):
            refused = server.client.post(path, json={**body, "labels": {name: "admin"}})
            assert (refused.status_code, f"--allow-label {name}" in refused.text) == (422, True)
    assert server.run(WRITE("a/x", ""), labels={"tenant": "a", "ticket": "7"})["result"]["status"] == "ok"
    assert server.run(WRITE("b/x", ""), labels={"tenant": "a"})["result"]["error"]["kind"] == "denied"
    assert (server.effects, (server.root / "b").exists()) == ([], False)


def test_a_label_from_an_earlier_request_grants_nothing_once_the_rules_use_it(tmp_path):
    with Served(tmp_path, model=False) as before:
        session = before.session(labels={"role": "admin"})
    with serve(tmp_path) as now:
        assert "a request set it" in str(now.run("caps.shop.wipe()", session_id=session))
        assert now.effects == []


def test_a_request_narrows_with_whole_rules(server):
    short = {"decision": "allow", "calls": ["fs.write"], "args": {"content": {"maxLength": 2}}}
    terms = {"labels": {"tenant": "a"}, "policy": {"rules": [short]}}
    assert server.run(WRITE("a/short", "ab"), **terms)["result"]["status"] == "ok"
    for refused in (WRITE("a/long", "abc"), WRITE("b/short", "ab")):
        assert server.run(refused, **terms)["result"]["error"]["kind"] == "denied"
    assert [path.name for path in server.root.rglob("*") if path.name in ("short", "long")] == ["short"]
    terms["policy"] = {"rules": [{**short, "decision": "deny"}]}
    assert server.run(WRITE("a/other", "abc"), **terms)["result"]["status"] == "ok"


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"max_calls": 1, "per": "all"}, "can't use per"),
        ({"args": {"path": {"pattern": "(a+)+$"}}}, "can't use pattern"),
        ({"args": {"path": {"not": {"anyOf": [{"items": {"pattern": "a"}}]}}}}, "can't use pattern"),
        ({"args": {"path": {"propertyNames": {"pattern": "a"}}}}, "can't use pattern"),
        ({"args": {"path": {"patternProperties": {"a": True}}}}, "can't use patternProperties"),
        ({"args": {"path": {"anyOf": 1}}}, "JSON Schema"),
        ({"args": [1]}, "JSON Schema"),
        ({"resources": ["a" * 5000]}, "4,096 bytes"),
        ({"vouched": {"path": [f"fs.[!{n}]*:*" for n in range(9)]}}, "8 results under vouched"),
        ({"windo": "1h"}, "Did you mean 'window'?"),
    ],
)
def test_a_requests_rule_runs_no_regular_expression_and_touches_no_shared_count(server, keys, problem):
    rule = {"decision": "allow", "calls": "fs.write", **keys}
    refused = server.client.post("/api/sessions", json={"policy": {"rules": [rule]}})
    assert (refused.status_code, problem in refused.text) == (422, True), refused.text
