import json
import re
from datetime import date
from decimal import Decimal

import pydantic
import pytest
from jsonschema import Draft202012Validator

from coderuntime import Capability, ConfigError
from coderuntime.authoring.dialects import tool_list, tool_names


def from_names(capability, *names):
    tools = [{"name": name} for name in names]
    return list(Capability.from_tools(capability, tools, lambda *_: None).actions.values())


@pytest.fixture
def actions():
    shop = Capability("shop")

    @shop.action(effect="read")
    def find(
        on: date, data: str | bytes, rest: list, pair: tuple[int, str], most: Decimal = Decimal("1.5"),
        by: dict[int, set[str]] | None = None, cap: float = float("inf"),
    ):  # fmt: skip
        """Find orders."""

    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {"type": "array"}}}
    tools = Capability.from_tools("api", [{"name": "get-it", "inputSchema": either}], lambda *_: None)
    return [*shop.actions.values(), *tools.actions.values()]


def official_type(dialect):
    if dialect == "chat":
        return pytest.importorskip("openai.types.chat").ChatCompletionFunctionToolParam
    if dialect == "responses":
        return pytest.importorskip("openai.types.responses").FunctionToolParam
    if dialect == "anthropic":
        return pytest.importorskip("anthropic.types").ToolParam
    return pytest.importorskip("mcp.types").Tool


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "mcp"])
def test_each_dialect_fits_its_official_sdk_and_can_be_read_back(actions, dialect):
    tools = json.loads(json.dumps(tool_list(actions, dialect), allow_nan=False))
    for tool in tools:
        parsed = pydantic.TypeAdapter(official_type(dialect)).validate_python(tool)
        kept = parsed.model_dump(by_alias=True, exclude_unset=True) if dialect == "mcp" else parsed
        assert kept.keys() == tool.keys()
    again = Capability.from_tools("again", tools, lambda *_: None).actions
    assert [action.tool_name for action in again.values()] == ["get-it", "shop_find"]
    for action in again.values():
        Draft202012Validator.check_schema(action.schema)
    assert ("anyOf" in again["get_it"].schema) == (dialect == "mcp")


def test_json_that_fits_the_published_schema_is_accepted(actions):
    arguments = {
        "on": "2026-01-02",
        "data": "a",
        "rest": [],
        "pair": [1, "a"],
        "most": "2",
        "by": {"1": ["a"]},
    }
    Draft202012Validator(actions[0].schema).validate(arguments)
    assert actions[0].bind([], arguments)["on"] == date(2026, 1, 2)


def test_names_are_kept_where_they_can_be_and_always_valid_and_distinct():
    actions = [
        *from_names("one", "getWeather", "same", "dotted.name", "x" * 70, "météo", "two_same"),
        *from_names("two", "same"),
        *from_names("a_b", "c."),
        *from_names("a", "b_c."),
    ]
    names = tool_names(actions)
    assert sorted(names.values()) == sorted(action.name for action in actions)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert names["getWeather"] == "one.getWeather"
    assert names["one_same"] == "one.same"
    assert names["one_dotted_name"] == "one.dotted_name"
    assert [tool["name"] for tool in tool_list(actions[::-1], "mcp")] == list(names)


def test_a_caller_may_edit_the_list_without_changing_the_action(actions):
    before = tool_list(actions, "messages")
    tool_list(actions, "anthropic")[0]["input_schema"]["properties"].clear()
    assert tool_list(actions, "anthropic") == before


def test_an_unknown_dialect_lists_the_known(actions):
    with pytest.raises(ConfigError, match="chat, responses, anthropic, mcp"):
        tool_list(actions, "gemini")


@pytest.mark.parametrize(
    ("spelling", "dialect"),
    [("openai-chat", "chat"), ("openai_responses", "responses"), ("Anthropic", "anthropic"), ("MCP", "mcp")],
)
def test_a_dialect_may_be_spelled_with_its_vendor_or_in_capitals(actions, spelling, dialect):
    assert tool_list(actions, spelling) == tool_list(actions, dialect)
