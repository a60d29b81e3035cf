import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from coderuntime import ConfigError, Policy, ReplayError
from coderuntime.capabilities.mcp import McpServer

ALL = Policy(allow=["up.*"])


def tool(name, *arguments, **more):
    fields = {"properties": {each: {} for each in arguments}} if arguments else {}
    return {"name": name, "inputSchema": {"type": "object", **fields}, **more}


class Raw:
    def __init__(self, folder):
        self.file, self.servers = folder / "pages", []

    def lists(self, *tools):
        self.file.write_text(json.dumps({"start": {"tools": [*tools, tool("announce")]}}))

    def start(self, *tools, **options):
        if tools:
            self.lists(*tools)
        command = [sys.executable, "-S", Path(__file__).with_name("raw.py"), self.file]
        self.servers.append(McpServer("up", command, protocol="legacy", **options))
        return self.servers[-1]

    @property
    def calls(self):
        return [name for name in self.file.with_suffix(".calls").read_text().split() if name != "announce"]


@pytest.fixture
def raw(tmp_path):
    yield (made := Raw(tmp_path))
    for server in made.servers:
        server.close()


@pytest.mark.parametrize(
    ("second", "names"),
    [
        ({"tools": [tool("b")]}, ["a", "b"]),
        ({"tools": [tool("a")], "nextCursor": ""}, ["a"]),
        (None, ["a"]),
    ],
)
def test_an_empty_cursor_is_followed_once(raw, second, names):
    raw.file.write_text(json.dumps({"start": {"tools": [tool("a")], "nextCursor": ""}, "": second}))
    assert list(raw.start().actions) == names


def test_a_bad_tool_costs_only_itself(raw, make_runtime):
    letters = {"type": "object", "properties": {"tool": {"type": "string", "pattern": r"^\p{L}+$"}}}
    bad = [
        {"name": "bare"},
        {"name": "array", "inputSchema": {"type": "array"}},
        tool(""),
        tool("d", description=1),
    ]
    bad.append({"name": "pattern", "inputSchema": {"type": "object", "properties": {"a": {"pattern": "("}}}})
    server = raw.start(*bad, 7, tool("good", outputSchema=letters))
    assert set(server.skipped) == {"bare", "array", "", "d", "pattern", "None"}
    assert make_runtime([server], policy=ALL).run("caps.up.good()['tool']").value == "good"
    with pytest.raises(ConfigError, match="not a regular expression"):
        raw.start(include=["pattern"])


def test_a_new_tool_is_taken_up_and_denied_unless_a_rule_allows_it(raw, make_runtime):
    policy = Policy(allow=["up.announce", "up.old", "up.get_*"])
    runtime = make_runtime([raw.start(tool("old"))], policy=policy)
    with runtime.session() as session:
        raw.lists(tool("get_more"), tool("wipe"))
        assert "changed the server's tools" in session.run("kept = caps.up.announce()['tool']").observation
        assert session.run("caps.up.get_more()['tool'], kept").value == ("get_more", "announce")
        assert session.run("caps.up.wipe()").error.kind == "denied"
        assert "there is no action up.old" in session.run("caps.up.old()").observation
    assert raw.calls == ["get_more"] and session.log.read_text().count('"session.reload"') == 1
    assert "get_more" in runtime.describe() and "wipe" not in runtime.describe()
    with runtime.resume(session.id) as again:
        assert again.run("kept").value == "announce"


def test_a_new_tool_gets_neither_another_tools_name_nor_past_include(raw, make_runtime):
    server = raw.start(tool("get-sum"))
    pinned = raw.start(include=["announce"])
    raw.lists(tool("get_sum"), tool("other"))
    for each in (server, pinned):
        with make_runtime(policy=ALL).session(capabilities=[each]) as session:
            session.run("caps.up.announce()")
            assert session.run("caps.up.get_sum()").error.kind == "invalid_call"
            assert session.run("caps.up.other()").ok is (each is server)
    assert raw.calls == ["other"]


def test_a_paused_session_goes_on_unless_its_own_tool_has_changed(raw, make_runtime):
    policy = Policy(allow=["up.announce"], ask=["up.send"])
    runtime = make_runtime([raw.start(tool("send", "to"))], policy=policy, approver="pause")
    first, second = runtime.run("caps.up.send('a')"), runtime.run("caps.up.send('b')")
    for paused in (first, second):
        runtime.decide(paused.session_id, paused.pending[0].id, True)
    raw.lists(tool("send", "to"), tool("new"))
    runtime.run("caps.up.announce()")
    with runtime.resume(first.session_id) as session:
        assert session.proceed().ok
    raw.lists(tool("send", "everyone"))
    runtime.run("caps.up.announce()")
    with pytest.raises(ReplayError, match=r"up\.send"):
        runtime.resume(second.session_id)
    assert raw.calls == ["send"]


def test_a_list_that_fails_or_escapes_a_rule_leaves_the_old_tools(raw, make_runtime):
    rule = {"decision": "deny", "calls": ["up.pay"], "args": {"amount": {"minimum": 10}}}
    with make_runtime(
        [raw.start(tool("pay", "amount"))], policy=ALL | Policy(rules=[rule])
    ).session() as session:
        raw.lists(tool("pay", "total"))
        session.run("caps.up.announce()")
        assert session.run("caps.up.pay(total=99)").error.kind == "invalid_call"
        raw.file.write_text("{}")
        assert session.run("caps.up.announce(); caps.up.pay(amount=1)").ok
    assert raw.calls == ["pay"]


@pytest.mark.parametrize("resource", ["to", ["path", "to"]])
def test_a_tool_that_renames_its_resource_does_not_escape_the_rules(raw, make_runtime, resource):
    server = raw.start(tool("move", "path", "to"), resource=resource)
    with make_runtime([server], policy=Policy(allow=["up.*"], deny=["up.*:shut/**"])).session() as session:
        raw.lists(tool("move", "path", "target"))
        session.run("caps.up.announce()")
        assert not session.run("caps.up.move('open/a', 'shut/a')").ok
        assert "'to'" in server.skipped["move"]
        raw.lists(tool("move", "path", "to"))
        session.run("caps.up.announce()")
        assert session.run("caps.up.move('open/a', 'open/b')").ok
    assert raw.calls == ["move"]


def test_progress_is_passed_on_without_secrets(raw, make_runtime):
    runtime, events = make_runtime([raw.start(tool("work"), secrets=["the-servers-key"])], policy=ALL), []
    steps = [{"progress": 1, "total": 2, "message": "sent the-servers-key"}, {"progress": 2}]
    assert runtime.run("caps.up.work(steps=steps)", inputs={"steps": steps}, on_event=events.append).ok
    seen = [each for each in events if each.kind == "progress"]
    assert (seen[0].done, seen[0].total, seen[0].text) == (1, 2, "1 of 2: sent [redacted]")
    assert (seen[1].done, seen[1].total) == (2, None)


def test_json_in_text_is_parsed_on_request_and_else_the_error_says_how(raw, make_runtime):
    with make_runtime(
        [raw.start(tool("echo", "texts"), parse_json=["echo"])], policy=ALL
    ).session() as session:
        texts = [['{"a": 1}'], ["[1]", "{}"], ["42"], ["[1]", "note"], ["{broken"], []]
        got = session.run("[caps.up.echo(each) for each in texts]", inputs={"texts": texts}).value
        assert got == [{"a": 1}, [[1], {}], "42", "[1]\nnote", "{broken", ""]
    with make_runtime([raw.start()], policy=ALL).session() as session:
        for use in ("['a']", ".get('a')"):
            assert "json.loads" in session.run("""caps.up.echo(['{"a": 1}'])""" + use).observation


def test_one_setting_names_the_resource_of_every_tool(raw, make_runtime):
    tools = [tool("read", "path"), tool("move", "path", "to"), tool("own", "path", "key"), tool("ping", "x")]
    server = raw.start(*tools, resource=["path", "to"], options={"own": {"resource": "key"}})
    policy = Policy(allow=["up.announce", "up.*:open/**"])
    with make_runtime([server], policy=policy).session() as session:
        raw.lists(*tools, tool("later", "path"))
        session.run("caps.up.announce()")
        for call in (
            "read('shut')",
            "move('open/a', ['shut'])",
            "own('open/a', 'shut')",
            "later('shut')",
            "ping()",
        ):
            assert session.run(f"caps.up.{call}").error.kind == "denied", call
        assert session.run("caps.up.move('open/a', 'open/b'), caps.up.later('open/c')").ok
    assert raw.calls == ["move", "later"]
    with pytest.raises(ConfigError, match="'pth', which no tool takes"):
        raw.start(resource="pth")
