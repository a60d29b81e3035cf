import asyncio
import json
import socket
from datetime import date
from decimal import Decimal

import pytest

from coderuntime import Capability, ConfigError, Context, InvalidCall, Resource

WEATHER = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "default": 3, "maximum": 9},
        "city": {"type": "string", "description": "The town."},
    },
    "required": ["city"],
}
ABOUT = {"name": "get-weather", "description": "Météo."}
SHAPES = {
    "chat": {"type": "function", "function": {**ABOUT, "parameters": WEATHER}},
    "responses": {"type": "function", **ABOUT, "parameters": WEATHER, "strict": False},
    "anthropic": {**ABOUT, "input_schema": WEATHER},
    "mcp": {**ABOUT, "inputSchema": WEATHER, "annotations": {"readOnlyHint": True}},
}
STUB = "caps.api.get_weather(city: str, days: int = 3)\n  Météo.\n  city: The town.\n  days: <= 9"


def echo(name, args):
    return name, args


def tool(schema):
    return Capability.from_tools("api", [{"name": "t", "parameters": schema}], echo).actions["t"]


def call(action, *args, **kwargs):
    return action.invoke(action.bind(args, kwargs), None)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_action_and_the_handler_the_original_name(shape):
    action = Capability.from_tools("api", [SHAPES[shape]], echo).actions["get_weather"]
    assert call(action, "Oslo") == ("get-weather", {"city": "Oslo", "days": 3})
    assert (action.stub, action.schema) == (STUB, WEATHER)
    assert action.effect == "external"  # An MCP annotation grants nothing.


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_file_gives_the_same_tools_however_it_was_saved(tmp_path, encoding):
    text = json.dumps({"tools": [SHAPES["mcp"]]}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "tools.json").write_bytes(text.encode(encoding))
    assert Capability.from_tools("api", tmp_path / "tools.json", echo).actions["get_weather"].stub == STUB


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'[\n{"name": "a",}]', "line 2, column"),
        (b'["\xe9"]', "Save the file as UTF-8"),
        (b"5", "must be a list"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, words):
    (tmp_path / "tools.json").write_bytes(content)
    with pytest.raises(ConfigError, match=words):
        Capability.from_tools("api", str(tmp_path / "tools.json"), echo)


def test_awkward_tool_names_become_identifiers():
    names = {"getWeather": "getWeather", "import": "import_", "a.b/c": "a_b_c", "2fa": "tool_2fa", "_x": "x"}
    actions = Capability.from_tools("api", [{"name": name} for name in names], echo).actions
    assert {call(action)[0]: short for short, action in actions.items()} == names


def test_clashing_names_are_refused_with_the_way_out():
    tools = [{"name": "get-weather"}, {"name": "get_weather"}]
    with pytest.raises(ConfigError, match=r"'get_weather'.*taken by the tool 'get-weather'.*options="):
        Capability.from_tools("api", tools, echo)
    renamed = Capability.from_tools("api", tools, echo, options={"get-weather": {"name": "old"}})
    assert call(renamed.actions["old"])[0] == "get-weather"


def test_awkward_argument_names_are_spelled_for_python_and_delivered_as_they_were():
    action = tool({"properties": {"from": {}, "user-id": {}, "user_id": {}}})
    assert action.signature == "caps.api.t(from_ = ..., user_id_ = ..., user_id = ...)"
    assert call(action, from_=1, user_id_=2, user_id=3)[1] == {"from": 1, "user-id": 2, "user_id": 3}
    assert call(action, **{"from": 1})[1] == {"from": 1}
    with pytest.raises(InvalidCall, match="given twice"):
        call(action, from_=1, **{"from": 2})


def test_local_references_are_followed_for_checks_defaults_and_the_stub():
    node = {
        "type": "object",
        "properties": {"n": {"type": "integer", "default": 0}, "next": {"$ref": "#/definitions/Node"}},
    }
    root = {"type": "object", "properties": {"head": {"$ref": "#/definitions/Node"}}, "required": ["head"]}
    action = tool({"$ref": "#/definitions/Root", "definitions": {"Node": node, "Root": root}})
    assert call(action, {"next": {"n": "1"}})[1] == {"head": {"n": 0, "next": {"n": 1}}}
    assert action.stub == 'caps.api.t(head: Node)\n  Node = {"n"?: int = 0, "next"?: Node}'
    with pytest.raises(InvalidCall, match=r"\['next'\]\['n'\] must be int"):
        call(action, {"next": {"n": "x"}})


def test_a_remote_reference_is_refused_and_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        with pytest.raises(ConfigError, match=r"tool 't'.*never fetched"):
            tool({"properties": {"a": {"not": {"items": [{"$ref": url}]}}}})
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"$ref": "#/$defs/gone"}}}, "points at nothing"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "without end"),
        ({"x": {"$ref": "file:///schema.json"}, "properties": {"a": {"$ref": "#/x"}}}, "never fetched"),
        ({"x": 1, "properties": {"a": {"$ref": "#/x"}}}, "points at no schema"),
        ({"properties": {"a": {"pattern": "(?R)"}}}, "can't call a group"),
        ({"properties": {"a": {"maxLength": 1.5}}}, "maxLength: 1.5"),
        ({"properties": {"a": {"type": "str"}}}, "Did you mean 'string'?"),
        ({"properties": {"a": {"pattern": "("}}}, "pattern"),
        ({"properties": {"a": {"required": True}}}, "required: True"),
        ({"type": "array"}, "must be of type 'object'"),
    ],
)
def test_a_broken_schema_is_refused_naming_the_tool(schema, words):
    with pytest.raises(ConfigError, match="tool 't'") as refusal:
        tool(schema)
    assert words in str(refusal.value)


def test_older_drafts_keep_their_meaning():
    action = tool(
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "properties": {
                "pair": {"type": "array", "items": [{"type": "integer"}], "additionalItems": False},
                "n": {"type": "number", "minimum": 0, "exclusiveMinimum": True, "nullable": True},
            },
            "dependencies": {"pair": ["n"]},
        }
    )
    assert call(action, ["1"], None)[1] == {"pair": [1], "n": None}
    for wrong in ({"n": 0}, {"pair": [1, 2], "n": 1}, {"pair": [1]}):
        with pytest.raises(InvalidCall):
            call(action, **wrong)


def test_rules_across_arguments_hold():
    action = tool({"oneOf": [{"properties": {key: {"type": "integer"}}, "required": [key]} for key in "ab"]})
    assert call(action, b="1")[1] == {"b": 1}
    with pytest.raises(InvalidCall, match="oneOf"):
        call(action, a=1, b=2)


def test_a_union_with_a_branch_that_admits_nothing_is_explained():
    with pytest.raises(InvalidCall, match="must be"):
        call(tool({"properties": {"a": {"anyOf": [False, {"type": "integer"}]}}}), "x")


def test_a_tool_gets_nothing_but_json():
    action = tool({"properties": {"x": {}}})
    assert call(action, (date(2026, 1, 2), {2, 1}, Decimal("0.5")))[1] == {"x": ["2026-01-02", [1, 2], 0.5]}
    for value in (b"a", float("nan"), {1: 2}, Decimal("0.12345678901234567890123")):
        with pytest.raises(InvalidCall, match="must be JSON data"):
            call(action, value)


def test_null_for_an_optional_argument_and_a_default_that_does_not_fit_both_mean_absent():
    action = tool({"properties": {"a": {"type": "string", "default": None}}})
    assert call(action)[1] == call(action, None)[1] == {}
    assert action.signature == "caps.api.t(a: str = ...)"


def test_defaults_that_never_end_make_the_call_invalid():
    with pytest.raises(InvalidCall, match="nested too deep"):
        call(tool({"properties": {"a": {"$ref": "#", "default": {}}}}))


def test_unlisted_arguments_pass_only_where_the_tool_asks_for_them():
    with pytest.raises(InvalidCall, match="Did you mean 'days'"):
        call(tool(WEATHER), "Oslo", dayz=1)
    assert call(tool({**WEATHER, "additionalProperties": {"type": "integer"}}), "Oslo", x="1")[1]["x"] == 1
    assert call(tool({"type": "object"}), x=1)[1] == {"x": 1}


def test_options_go_by_original_name_and_the_handler_may_be_async_and_take_a_context():
    async def handler(name, args, ctx: Context):
        return name, ctx

    actions = Capability.from_tools(
        "api",
        [SHAPES["chat"], {"name": "drop"}],
        handler,
        include=["get-weather"],
        effects={"get-weather": "read"},
        options={"get-weather": {"resource": "city", "retries": 2}},
    ).actions
    (action,) = actions.values()
    bound = action.bind(["Oslo"], {})
    assert (action.effect, action.retries, action.is_async) == ("read", 2, True)
    assert action.resolve(bound, None) == (Resource("Oslo"),)
    assert asyncio.run(action.invoke(bound, "the context")) == ("get-weather", "the context")


@pytest.mark.parametrize(
    ("tools", "handler", "options", "words"),
    [
        ([{"type": "web_search"}], echo, {}, "type 'web_search'"),
        ([{"description": "Nameless."}], echo, {}, 'tool 1 has no "name"'),
        ([{"name": "a"}, {"name": "a"}], echo, {}, "two tools are named 'a'"),
        ([{"name": "a"}], lambda args: args, {}, r"\(tool_name, args\)"),
        ([{"name": "a-b"}], echo, {"effects": {"a_b": "read"}}, "Did you mean 'a-b'"),
    ],
)
def test_a_mistake_in_the_list_is_refused(tools, handler, options, words):
    with pytest.raises(ConfigError, match=words):
        Capability.from_tools("api", tools, handler, **options)


def test_an_output_schema_shows_in_the_stub():
    listed = {"name": "t", "outputSchema": {"properties": {"temp": {"type": "number"}}, "required": ["temp"]}}
    assert Capability.from_tools("api", [listed], echo).actions["t"].stub == 'caps.api.t() -> {"temp": float}'
