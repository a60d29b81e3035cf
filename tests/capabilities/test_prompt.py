"""What a model is told of the built-in capabilities."""

import itertools
import json
import sqlite3
import subprocess

import pytest

from coderuntime import Capability, ConfigError, InvalidCall
from coderuntime.authoring.describe import describe
from coderuntime.authoring.dialects import tool_list
from coderuntime.capabilities import Database, Files, Git, Http, Shell

# The lengths in the first release, which every turn of every session pays for.
INTRODUCTION = 472
SECTIONS = {"db": 502, "fs": 1489, "git": 1065, "http": 1830, "shell": 345}
NONE_AVAILABLE = len("\n\nNo capabilities are available.")


@pytest.fixture(scope="module")
def menu(tmp_path_factory):
    root, database = tmp_path_factory.mktemp("root"), tmp_path_factory.mktemp("data") / "a.db"
    subprocess.run(["git", "init", "-q", root], check=True)
    sqlite3.connect(database).close()
    built_in = [Files(root), Git(root), Http(), Shell(root), Database(database)]
    return {each.name: (each.description, [*each.actions.values()]) for each in built_in}


def test_the_prompt_is_no_longer_than_the_first_release_s(menu):
    assert len(describe({})) <= INTRODUCTION
    for count in range(1, len(menu) + 1):
        for names in itertools.combinations(menu, count):
            prompt = describe({name: menu[name] for name in names})
            assert len(prompt) <= INTRODUCTION - NONE_AVAILABLE + sum(map(SECTIONS.get, names)), names
            assert all(f"caps.{each.name}(" in prompt for name in names for each in menu[name][1])


def test_every_action_is_described_in_help_and_in_tool_lists(menu):
    for action in (each for _, actions in menu.values() for each in actions):
        (tool,) = tool_list([action], "mcp")
        assert len(tool["description"].split()) >= 3, action.name
        assert tool["description"].partition("\n")[0] in action.stub
        assert '"raw"' not in json.dumps(tool) and "raw" not in action.signature


def test_a_brief_and_unlisted_parameters_change_only_what_is_shown():
    def find(name: str, trace: bool = False, most: int = 5) -> str:
        """Find a customer by name."""

    plain, short = Capability("crm"), Capability("crm")
    plain.action(find)
    short.action(find, brief="By name.", unlisted="trace")
    action = short.actions["find"]
    signature = "caps.crm.find(name: str, *, most: int = 5) -> str"
    assert describe({"crm": ("", [action])}).endswith(f"{signature}\n  By name.")
    assert action.stub == f"{signature}\n  Find a customer by name."
    assert [*tool_list([action], "anthropic")[0]["input_schema"]["properties"]] == ["name", "most"]
    assert action.bind(["a"], {"trace": True})["trace"] is True
    with pytest.raises(InvalidCall) as refusal:
        action.bind(["a"], {"zzz": 1})
    assert "trace" not in str(refusal.value)
    assert action.fingerprint == plain.actions["find"].fingerprint
    for options, problem in [
        ({"unlisted": "name"}, "every call must pass"),
        ({"unlisted": "trce"}, "names no argument"),
        ({"brief": False}, "brief must be text"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            Capability("crm").action(find, **options)
