import copy
import functools
import operator
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from coderuntime import Capability, ConfigError, InvalidCall
from coderuntime.authoring import foreign
from coderuntime.core.binding.checks import Checker
from coderuntime.core.binding.coercion import Coercer
from coderuntime.core.binding.effort import Effort

pytestmark = pytest.mark.stress

KEYS = st.sampled_from("abc")
JSON_TYPES = ["array", "boolean", "integer", "null", "number", "object", "string"]
# A whole float is left out: JSON Schema calls 1.0 an integer, and we coerce it to 1 before checking.
JSON_SCALARS = st.sampled_from([None, True, False, -1, 0, 1, 2, 2**70, 0.5, -1.5, "", "a", "ab", "1", "0.5"])
OTHER_SCALARS = st.one_of(
    st.sampled_from([float("nan"), float("inf"), 1.0, b"", b"ab", (1,), frozenset("a"), "2026-01-02", "[1]"]),
    st.sampled_from(["1", "0.5", "NaN", "sNaN", "-Infinity"]).map(Decimal),
    st.dates(),
    st.datetimes(),
)


def values(scalars):
    return st.recursive(
        scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=4
    )


RARE = ["not", "if", "then", "else", "contains", "unevaluatedItems", "unevaluatedProperties"]


def schemas(types, more=()):
    def pairs(**rules):
        return st.one_of([st.tuples(st.just(key), rule) for key, rule in rules.items()])

    small = st.integers(0, 2)
    flat = pairs(
        type=st.sampled_from(types) | st.lists(st.sampled_from(types), min_size=1, max_size=3, unique=True),
        enum=st.lists(values(JSON_SCALARS), min_size=1, max_size=3),
        const=JSON_SCALARS,
        multipleOf=st.sampled_from([0.5, 2]),
        dependentRequired=st.dictionaries(KEYS, st.lists(KEYS, unique=True)),
        **dict.fromkeys(["minProperties", "maxProperties", "minContains", "maxContains"], small),
        pattern=st.sampled_from(["^a", "b$"]),
        required=st.lists(KEYS, unique=True),
        uniqueItems=st.booleans(),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], small),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], small),
    )

    def nested(inner):
        deep = pairs(
            **dict.fromkeys(
                ["anyOf", *(more and ["allOf", "oneOf"])], st.lists(inner, min_size=1, max_size=3)
            ),
            **dict.fromkeys(more, inner | st.booleans()),
            **dict.fromkeys(more and ["patternProperties", "dependentSchemas"], st.dictionaries(KEYS, inner)),
            prefixItems=st.lists(inner, min_size=1, max_size=2),
            properties=st.dictionaries(KEYS, inner),
            **dict.fromkeys(["items", "additionalProperties", "propertyNames"], inner | st.booleans()),
        )
        return st.lists(flat | deep, min_size=1, max_size=3).map(dict)

    return st.recursive(st.lists(flat, max_size=2).map(dict), nested, max_leaves=4)


FIXED = [
    None,
    True,
    0,
    1,
    3,
    0.5,
    "",
    "a",
    "ab",
    [],
    [1],
    [1, True],
    [0, 0],
    ["a", 1],
    {},
    {"a": 1},
    {"b": "a"},
]


@given(schemas(JSON_TYPES, RARE), st.lists(values(JSON_SCALARS), max_size=3))
def test_the_check_agrees_with_stock_jsonschema_on_json(schema, drawn):
    checker, stock = Checker(schema), Draft202012Validator(schema)
    for value in [*FIXED, *drawn]:
        assert checker.fits(schema, value, Effort()) == stock.is_valid(value), value


@given(
    schemas([*JSON_TYPES, "bytes", "date", "datetime", "Decimal"], RARE),
    st.lists(values(JSON_SCALARS | OTHER_SCALARS), min_size=3, max_size=6),
)
def test_a_flaw_in_anything_that_crosses_points_at_the_part_that_has_it(schema, drawn):
    for value in drawn:
        flaw = Checker(schema).flaw(schema, value, Effort())
        if flaw and not flaw.of_key:
            assert functools.reduce(operator.getitem, flaw.path, value) is flaw.value
            assert flaw.schema is False or flaw.keyword in flaw.schema


@given(schemas(JSON_TYPES), st.lists(values(JSON_SCALARS), max_size=3))
def test_coercion_leaves_a_valid_value_alone_and_never_edits_its_input(schema, drawn):
    checker = Checker(schema)
    for value in [*FIXED, *drawn]:
        before = copy.deepcopy(value)
        coerced = Coercer(checker).coerce(schema, value, Effort())
        assert repr(value) == repr(before)
        assert not checker.fits(schema, value, Effort()) or repr(coerced) == repr(value)


@given(schemas(JSON_TYPES), st.lists(values(JSON_SCALARS | OTHER_SCALARS), min_size=1, max_size=4))
def test_a_tool_gets_arguments_that_its_own_schema_accepts_or_the_call_is_invalid(inner, drawn):
    schema = {"type": "object", "properties": {"x": inner}, "required": ["x"]}
    action = Capability.from_tools("demo", [{"name": "t", "parameters": schema}], lambda *_: None).actions[
        "t"
    ]
    for value in [*FIXED, *drawn]:
        try:
            bound = action.bind([value], {})
        except InvalidCall as refusal:
            assert action.signature in str(refusal)
        else:
            Draft202012Validator(schema).validate(bound)


WORDS = st.sampled_from([*sorted(foreign._EXPECTED), "a", "const", "default", "nullable"])
JUNK = st.recursive(
    JSON_SCALARS | st.sampled_from(["#", "#/$defs/a", "#/properties/a", "object", "array", "("]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(WORDS, JUNK, max_size=2), st.booleans())
def test_any_schema_gives_a_working_tool_or_a_config_error(junk, nested):
    tool = {"name": "t", "parameters": {"properties": {"a": junk}} if nested else junk}
    try:
        action = Capability.from_tools("demo", [tool], lambda *_: None).actions["t"]
    except ConfigError as refusal:
        assert "tool 't'" in str(refusal)
        return
    assert action.stub.startswith("caps.demo.t(")
    Draft202012Validator.check_schema(action.schema)
    for value in FIXED:
        try:
            Draft202012Validator(action.schema).validate(action.bind([], {"a": value}))
        except InvalidCall as refusal:
            assert action.signature in str(refusal)
