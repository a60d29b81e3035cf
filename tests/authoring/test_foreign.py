import pytest

from coderuntime import Capability, ConfigError, InvalidCall
from coderuntime.core.policy.conditions import Condition


def accepts(rule, value, **root):
    schema = {"type": "object", "properties": {"v": rule}, "required": ["v"], **root}
    action = Capability.from_tools("t", [{"name": "f", "inputSchema": schema}], lambda name, args: 0).actions[
        "f"
    ]
    assert "f(v" in action.signature
    try:
        return action.bind([value], {}) == {"v": value}
    except InvalidCall:
        return False


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Ελλάδα", "a1"),
        (r"^[\p{Script=Greek}\P{L}]+$", "λ 1", "a"),
        (r"^(?<year>\d{4})-\k<year>$", "2020-2020", "2020-2021"),
        (r"^(?<$a>x)?\k<$a>y$", "y", "xy"),
        (r"^(a)?\1b$", "b", "ab"),
        (r"(?<=^a+)b", "aab", "cb"),
        (r"^[^]{2}$", "a\n", "a"),
        (r"^a[]?$", "a", "a]"),
        (r"^\u{1F600}[\u{61}-\u{63}]$", "😀b", "😀d"),
        (r"^[\uD83D\uDE00-\uD83D\uDE4F]$", "😁", "a"),
        (r"^\cJ\0$", "\n\0", "cJ0"),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[+-\d]+$", "-1+", "1.5"),
        (r"^\d+$", "12", "\u0661\u0662"),
        (r"^[a-z$]+$", "a$", "a\n"),
        (r"^a.b$", "a b", "a\rb"),
        (r"^x{e}\p{Lu}$", "x{e}A", "yA"),
        # Tools that were written in Python
        (r"^(?P<a>[^]]+)\Z", "a", "a]"),
        (r"(?is)^a.b$", "A\nB", "ab"),
        (r"^\w+$", "José", "a b"),
    ],
)
def test_a_pattern_means_what_its_author_meant(pattern, good, bad):
    assert accepts({"type": "string", "pattern": pattern}, good)
    assert not accepts({"type": "string", "pattern": pattern}, bad)
    keyed = {"patternProperties": {pattern: True}, "additionalProperties": False}
    assert accepts(keyed, {good: 1}) and not accepts(keyed, {bad: 1})


SHORT = {"type": "string", "maxLength": 2}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("rule", "root"),
    [
        ({"type": "string", "minLength": 1.0, "maxLength": 2.0}, {"maxProperties": 1e1}),
        (SHORT, {"type": ["object", "null"]}),
        ({"$ref": "#short"}, {"$defs": {"a": {"$anchor": "short", **SHORT}}}),
        ({"$ref": "#short"}, {"$schema": DRAFT_7, "definitions": {"a": {"$id": "#short", **SHORT}}}),
        ({"$ref": "a.json"}, {"$id": "https://x.test/t", "$defs": {"a": {"$id": "a.json", **SHORT}}}),
        ({"$id": "urn:v", "$ref": "#/$defs/a", "$defs": {"a": SHORT}}, {}),
        ({"$ref": "#/components/schemas/a"}, {"components": {"schemas": {"a": SHORT}}}),
        ({"$ref": "#/definitions/a/items/0"}, {"$schema": DRAFT_7, "definitions": {"a": {"items": [SHORT]}}}),
        ({"$dynamicRef": "#a"}, {"$defs": {"a": {"$dynamicAnchor": "a", **SHORT}}}),
    ],
)
def test_a_valid_schema_loads_and_is_enforced(rule, root):
    assert accepts(rule, "ab", **root) and not accepts(rule, "abc", **root)


def test_an_argument_may_itself_be_a_schema():
    assert accepts({"$ref": DRAFT_7}, {"type": "string"}) and not accepts({"$ref": DRAFT_7}, [1])


def test_a_dynamic_reference_with_two_meanings_is_refused():
    twice = {name: {"$id": f"urn:{name}", "$dynamicAnchor": "a"} for name in "xy"}
    with pytest.raises(ConfigError, match="several meanings"):
        accepts({"$dynamicRef": "urn:x#a"}, 1, **{"$defs": twice})


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("rule", "value", "holds"),
    [
        ({"pattern": r"^(?<word>\p{L}+)$"}, "é", True),
        ({"pattern": r"^\d$"}, "\u0661", True),  # As in Python, which is what stored policies mean.
        ({"maxLength": 2.0}, "abc", False),
        ({"multipleOf": 0.01}, 1e30, True),
        ({"format": "date-time"}, "2020-01-02T03:04:05Z", True),
        ({"format": "date-time"}, "x", False),
        ({"format": "uri"}, "https://x.test/a", True),
        ({"format": "uri"}, "x", False),
        ({"format": "uri"}, "https://x.test/a\n", None),
        ({"format": "regex"}, "a{99999999999}", None),
        ({"patternProperties": {"^a": False}}, {1: 2}, None),
        ({"uniqueItems": True}, nested(5000), None),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_valid_condition_gives_an_answer(rule, value, holds):
    assert Condition(rule).holds(value) is holds
