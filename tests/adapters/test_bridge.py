"""What the adapters share. None of this needs a framework."""

import asyncio
import gc
import importlib
import json
import subprocess
import sys
import threading

import pytest
from adapters.contract import ANYTHING, documented, last_events, shop
from sessions import eventually, is_gone, records, server_pid

from coderuntime import Capability, ConfigError, Context, Limits, Policy
from coderuntime.adapters._bridge import Bridge
from coderuntime.adapters._handles import Handles
from coderuntime.adapters._steps import Step
from coderuntime.adapters._tools import Tool, function_tool


@pytest.fixture
def make_bridge(tmp_path):
    made = []

    def make(*capabilities, **options):
        own = {} if "runtime" in options else {"policy": ANYTHING, "audit": tmp_path / "logs"}
        made.append(Bridge("test", capabilities, **{**own, **options}))
        return made[-1]

    yield make
    for bridge in made:
        bridge.close()


def step(bridge, key, code, *functions, **more):
    tools = [function_tool(each.__name__, each) for each in functions]
    return bridge.run(Step(key, code, tools, bridge.bare_names(tools), **more))


def test_sessions_are_bounded_and_a_conversation_comes_back_without_repeating_effects(make_bridge, tmp_path):
    (_, refund), done = shop()
    once = Policy(rules=[{"decision": "allow", "calls": ["tools.refund"], "max_calls": 1}])
    bridge = make_bridge(policy=once, max_sessions=2)
    for n in range(4):
        assert step(bridge, n, f"mine = refund({n})", refund).ok
    assert sorted(last_events(tmp_path / "logs")) == ["run.end"] * 2 + ["session.end"] * 2
    back = step(bridge, 0, "mine", refund)
    assert (back.value, back.state_lost) == ("refunded 0", False)
    assert step(bridge, 0, "refund(9)", refund).error.kind == "denied"
    assert done == [0, 1, 2, 3]


def test_the_model_is_told_when_a_conversation_cannot_be_rebuilt(make_bridge):
    (price, _), _ = shop()
    bridge = make_bridge(max_sessions=1, audit_values="digests")
    step(bridge, "a", "n = 1", price)
    step(bridge, "b", "n = 2", price)
    back = step(bridge, "a", "print(price('tea'), 'n' in globals())", price)
    assert back.stdout == "4 False\n" and "variables are gone" in back.observation
    assert not step(bridge, "a", "1", price).state_lost


@pytest.mark.parametrize("borrowed", [False, True])
def test_the_policy_remembers_a_conversation_that_cannot_be_replayed(make_bridge, make_runtime, borrowed):
    (price, refund), done = shop()
    rules = [
        {"decision": "allow", "calls": ["tools.refund"], "max_calls": 1},
        {"decision": "allow", "calls": ["tools.price"]},
        {"decision": "deny", "calls": ["tools.price"], "after": ["tools.refund"]},
    ]
    options = {"audit_values": "digests"}
    if borrowed:
        options = {"runtime": make_runtime(policy=ANYTHING, **options)}
    bridge = make_bridge(policy=Policy(rules=rules), max_sessions=1, **options)
    assert step(bridge, "a", "price('tea'), refund(1)", price, refund).ok
    for code in ("refund(2)", "price('tea')"):
        step(bridge, "b", "1")
        assert step(bridge, "a", code, price, refund).error.kind == "denied"
    assert done == [1]


def test_a_conversation_is_refused_for_as_long_as_its_log_is_missing(make_bridge, tmp_path, caplog):
    (_, refund), done = shop()
    bridge = make_bridge(max_sessions=1)
    step(bridge, "a", "n = 1", refund)
    (log,) = (tmp_path / "logs").glob("*.jsonl")
    step(bridge, "b", "1")
    log.rename(tmp_path / "away")
    for _ in range(2):
        refused = step(bridge, "a", "refund(1)", refund)
        assert refused.error.kind == "audit" and "can't be resumed" in refused.observation
        assert step(bridge, "b", "1").ok
    assert done == [] and log.stem in caplog.text and str(tmp_path) not in refused.observation
    (tmp_path / "away").rename(log)
    assert step(bridge, "a", "n", refund).value == 1


def test_the_model_is_told_of_a_variable_that_did_not_come_back(make_bridge):
    (price, _), _ = shop()
    bridge = make_bridge(max_sessions=1, limits=Limits(cpu_seconds=0.3))
    step(bridge, "a", "n = 1\nrows = (each for each in 'abc')", price)
    step(bridge, "a", "while True: pass", price)
    step(bridge, "b", "1")
    back = step(bridge, "a", "n", price)
    assert back.value == 1 and "were lost: rows" in back.observation


def test_a_running_conversation_is_never_closed_to_make_room(make_bridge):
    bridge, began, go_on, results = make_bridge(max_sessions=1), threading.Event(), threading.Event(), []

    def wait():
        began.set()
        return go_on.wait(30)

    thread = threading.Thread(target=lambda: results.append(step(bridge, "a", "wait()", wait)))
    thread.start()
    assert began.wait(30)
    refused = step(bridge, "b", "1")
    go_on.set()
    thread.join()
    assert refused.error.retryable and "max_sessions" in refused.observation
    assert results[0].value is True


def test_a_snippet_from_a_tool_of_the_same_conversation_is_refused_at_once(make_bridge):
    bridge = make_bridge()

    def again():
        return step(bridge, "a", "1").observation

    assert "waiting for the tool" in step(bridge, "a", "again()", again).value


def test_an_idle_session_is_closed(make_bridge, tmp_path):
    step(make_bridge(idle_seconds=0.05), "a", "1")
    assert eventually(lambda: last_events(tmp_path / "logs") == ["session.end"])


@pytest.mark.own_servers
def test_an_adapter_that_is_dropped_closes_its_runtime(make_bridge, tmp_path):
    class Adapter:
        pass

    bridge, adapter = make_bridge(), Adapter()
    bridge.close_with(adapter)
    step(bridge, "a", "1")
    pid = server_pid(bridge.runtime)
    del adapter
    gc.collect()
    assert eventually(lambda: is_gone(pid))
    assert last_events(tmp_path / "logs") == ["session.end"]


def test_a_program_that_never_closes_still_ends_its_logs(tmp_path):
    program = (
        "import sys, coderuntime\nfrom coderuntime.adapters._bridge import Bridge, Step\n"
        "Bridge('test', policy=coderuntime.Policy(), audit=sys.argv[1]).run(Step('a', '1'))"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert last_events(tmp_path) == ["session.end"]


def test_a_key_is_not_passed_on_with_an_address(make_bridge):
    class Run:
        pass

    conversations = make_bridge().conversations
    keys = [conversations.key_for(Run()) for _ in range(50)]
    assert len(set(keys)) == 50


def test_handlers_get_each_steps_context_and_the_log_its_labels(make_bridge, tmp_path):
    me = Capability("me")

    @me.action
    def name(ctx: Context) -> str:
        return ctx.context

    bridge = make_bridge(me, policy=Policy(allow=["me.*"]), labels={"team": "t"})
    assert [step(bridge, "a", "caps.me.name()", context=token).value for token in "xy"] == ["x", "y"]
    (log,) = (tmp_path / "logs").glob("*.jsonl")
    assert records(log)[0]["labels"] == {"adapter": "test", "team": "t"}


def test_a_borrowed_runtime_that_pauses_denies_here(make_bridge, make_runtime):
    (_, refund), done = shop()
    bridge = make_bridge(runtime=make_runtime(policy=Policy(ask=["tools.*"]), approver="pause"))
    assert step(bridge, "a", "refund(1)", refund).error.kind == "denied"
    assert done == []


def test_wrong_options_name_the_fix(make_bridge, make_runtime):
    runtime = make_runtime()
    for options, message in [
        ({"approver": "pause"}, "Pass a function"),
        ({"max_sessions": 0}, "above zero"),
        ({"idle_seconds": float("nan")}, "above zero"),
        ({"policy": ["tools.*"]}, "must be a Policy"),
        ({"runtime": runtime, "policy": ["tools.*"]}, "must be a Policy"),
        ({"runtime": "runtime"}, "must be a Runtime"),
        ({"runtime": runtime, "audit": "logs"}, "give audit to that Runtime"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make_bridge(**options)
    with pytest.raises(ConfigError, match="Rename your capability"):
        step(make_bridge(Capability("tools")), "a", "1", *shop()[0])


def test_a_schema_that_the_gate_cannot_read_is_left_to_the_tool(make_bridge):
    schema = {"properties": {"word": {"type": "string", "pattern": r"\p{L}+"}}, "required": ["word"]}
    bridge, tools = make_bridge(), [Tool("say", "", schema, lambda args: args)]
    assert bridge.run(Step("a", "caps.tools.say('é')", tools)).value == {"word": "é"}
    assert bridge.run(Step("a", "caps.tools.say(other=1)", tools)).error.kind == "invalid_call"


def test_a_handle_can_be_passed_on_and_is_no_text(make_bridge):
    handles, thing, bridge = Handles(lambda value: False), object(), make_bridge()
    tools = [
        Tool("make", "", [], lambda args: {"a": [thing, (thing, b"x")]}, convert=handles.for_result),
        function_tool("is_it", lambda value: handles.receive(value) == [thing]),
    ]

    def run(code):
        return bridge.run(Step("a", code, tools, bridge.bare_names(tools)))

    assert run("it, (same, data) = make()['a']\nit == same, data, is_it([it])").value == (True, b"x", True)
    for use in ("len(it)", "list(it)", "it[:3]", "'#' in it"):
        assert run(use).error.type == "TypeError"
    assert "object #1 can't cross" in run("len(it)").observation
    assert run("it.upper()").error.type == "AttributeError"
    for _ in range(1000):
        handles.for_result(object())
    assert "no longer kept" in run("is_it(it)").observation


def test_an_endless_async_generator_is_stopped_and_closed(make_bridge):
    closed = []

    async def endless():
        try:
            while True:
                yield "x" * 100
        finally:
            closed.append(True)

    result = step(make_bridge(limits=Limits(value_bytes=100_000)), "a", "endless()", endless)
    assert (result.error.kind, closed) == ("budget", [True]) and "value_bytes" in result.observation


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("dspy", "dspy", "dspy"),
        ("fastmcp", "fastmcp", "fastmcp"),
        ("langchain", "langchain", "langchain"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("smolagents", "smolagents", "smolagents"),
    ],
)
def test_a_missing_framework_names_its_extra(module, package, extra, monkeypatch):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"coderuntime.adapters.{module}", raising=False)
    with pytest.raises(ImportError, match=rf"pip install 'coderuntime\[{extra}\]'"):
        importlib.import_module(f"coderuntime.adapters.{module}")


def test_the_documented_mcp_block_runs(tmp_path):
    mcp = pytest.importorskip("mcp", reason="needs the extra mcp")
    entry = json.loads(documented("Any MCP client", "json"))["mcpServers"]["code"]
    (tmp_path / "a.txt").write_text("hello")
    args = [str(tmp_path) if each == "/home/me/project" else each for each in entry["args"]]
    server = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-m", entry["command"], *args],
        env={"XDG_STATE_HOME": str(tmp_path / "state"), "XDG_CONFIG_HOME": str(tmp_path / "config")},
        cwd=tmp_path,
    )

    async def main():
        async with mcp.Client(server) as client:
            return await client.call_tool("run_python", {"code": "print(caps.fs.read('a.txt'))"})

    assert asyncio.run(main()).content[0].text == "hello"


def test_a_run_keeps_its_context_while_another_step_waits(make_bridge):
    me, began, seen = Capability("me"), threading.Event(), []

    @me.action
    def name(ctx: Context) -> str:
        began.set()
        return ctx.context

    bridge = make_bridge(me, policy=Policy(allow=["me.*"]))
    code = "import time\nfirst = caps.me.name(); time.sleep(0.3); [first, caps.me.name()]"
    thread = threading.Thread(target=lambda: seen.append(step(bridge, "a", code, context="ada").value))
    thread.start()
    assert began.wait(30)
    assert step(bridge, "a", "caps.me.name()", context="bob").value == "bob"
    thread.join()
    assert seen == [["ada", "ada"]]


def test_steps_at_once_each_get_their_own_tools(make_bridge):
    def tools(word):
        return [Tool(word, "", [], lambda args: word)]

    async def main():
        steps = [Step("a", f"{w}()", tools(w), bridge.bare_names(tools(w))) for w in ("tea", "jam") * 3]
        return [each.value for each in await asyncio.gather(*map(bridge.arun, steps))]

    bridge = make_bridge()
    assert asyncio.run(main()) == ["tea", "jam"] * 3


def test_an_idle_conversation_gives_its_place_to_the_runtime_that_it_borrowed(make_bridge, make_runtime):
    runtime = make_runtime(policy=ANYTHING, max_sessions=1)
    bridge = make_bridge(runtime=runtime)
    step(bridge, "a", "n = 1")
    runtime.session().close()
    assert step(bridge, "a", "n").value == 1


def test_an_adapter_has_a_time_zone_of_its_own_on_a_borrowed_runtime(make_bridge, make_runtime):
    bridge = make_bridge(runtime=make_runtime(timezone="Asia/Dubai"), timezone="Asia/Tokyo")
    assert step(bridge, "a", "import time; time.localtime(0).tm_hour").value == 9
    assert "Asia/Tokyo" in bridge.describe([])
