"""The MCP server over HTTP, with the official client. tests/cli/test_mcp_command.py covers stdio."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from drawn import encoded, showing

pytest.importorskip("mcp")

import httpx2
import uvicorn
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from coderuntime import Capability, ConfigError, Limits, Policy, Runtime
from coderuntime.adapters.mcp import http_app
from coderuntime.capabilities import Files

TOKEN, MODERN = "test-token", "2026-07-28"
POLICY = Policy(allow=["shop.note", "many.*"], ask=["shop.refund"])
ASKING = "caps.shop.note('before')\ncaps.shop.refund('o1')\ncaps.shop.note('after')\n'done'"
both = pytest.mark.parametrize("mode", ["auto", MODERN])


@contextlib.contextmanager
def serving(folder, *, more=(), policy=POLICY, runtime_options=None, **options):
    shop, effects = Capability("shop"), []

    @shop.action
    def note(text: str) -> None:
        effects.append(text)

    @shop.action(resource="order")
    def refund(order: str) -> None:
        effects.append(f"refund {order}")

    @shop.action
    def wipe() -> None:
        effects.append("wipe")

    with (
        Runtime([shop, *more], policy=policy, audit=folder, **runtime_options or {}) as runtime,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        config = uvicorn.Config(http_app(runtime, token=TOKEN, **options), log_level="critical", ws="none")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            yield SimpleNamespace(url=url, effects=effects, folder=folder)
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("logs")) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.effects.clear()
    return shared


@contextlib.asynccontextmanager
async def connect(server, mode="auto", answer=None):
    """A client that passes the session handle on, as a model would."""
    asked = []

    async def elicit(context, params):
        asked.append(params.message)
        return answer if isinstance(answer, types.ElicitResult) else await answer()

    async def run(code):
        user.result = await client.call_tool("run_python", {"code": code, **user.handle})
        meta = user.result.meta or {}
        user.handle = (
            {"session": meta["coderuntime/session"]} if "coderuntime/session" in meta else user.handle
        )
        user.log = server.folder / f"{meta.get('coderuntime/log')}.jsonl"
        return user.result.content[0].text

    async with (
        httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, verify=False, timeout=60
        ) as http,
        Client(
            streamable_http_client(server.url, http_client=http),
            mode=mode,
            elicitation_callback=answer and elicit,
        ) as client,
    ):
        user = SimpleNamespace(client=client, run=run, asked=asked, handle={})
        yield user


def says(action, **content):
    return types.ElicitResult(action=action, content=content or None)


def records(log, event):
    return [record for record in map(json.loads, log.read_text().splitlines()) if record["event"] == event]


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@both
async def test_a_task_keeps_state_recovers_from_a_refusal_and_is_logged(server, mode):
    async with connect(server, mode) as user:
        (tool,) = (await user.client.list_tools()).tools
        assert "caps.shop.note(text: str)" in tool.description and "wipe" not in tool.description
        assert ("session" in tool.input_schema["properties"]) == (mode == MODERN)
        await user.run("total = 6 * 7")
        assert "PermissionDenied" in await user.run("caps.shop.wipe()") and user.result.is_error
        assert "43" in await user.run("caps.shop.note(str(total)); total + 1") and not user.result.is_error
    assert server.effects == ["42"]
    calls = [(call["name"], call["decision"]) for call in records(user.log, "call.start")]
    assert calls == [("shop.wipe", "deny"), ("shop.note", "allow")]


@both
async def test_clients_with_one_token_share_no_variables(server, mode):
    async with connect(server, mode) as first, connect(server, mode) as second:
        await first.run("mine = 'tweet'")
        assert "NameError" in await second.run("mine")
        assert "tweet" in await first.run("mine") and first.log != second.log


async def test_bad_calls_say_what_is_wrong(server):
    async with connect(server, MODERN) as user:
        assert "needs the argument code" in (await user.client.call_tool("run_python", {})).content[0].text
        with pytest.raises(MCPError, match="Use run_python"):
            await user.client.call_tool("python", {})
        assert "\\ud800" in await user.run("print(chr(0xD800))")
        user.handle = {"session": "made-up"}
        assert "no such session" in await user.run("caps.shop.note('x')") and server.effects == []


async def test_http_needs_the_token_and_refuses_foreign_pages(server):
    async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
        for headers in (
            {},
            {"Authorization": "Bearer wrong"},
            {"Authorization": TOKEN},
            {"Authorization": b"\xff"},
        ):
            assert (await http.post(server.url, json={}, headers=headers)).status_code == 401
        headers = {"Authorization": f"Bearer {TOKEN}", "Origin": "https://page.example"}
        assert (await http.post(server.url, json={}, headers=headers)).status_code == 403


async def test_a_question_about_a_move_names_each_file_once(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a.txt").write_text("x")
    policy = Policy(allow=["fs.*"], ask=["fs.write"])
    with serving(tmp_path / "logs", more=[Files(tmp_path / "work")], policy=policy) as server:
        async with connect(server, answer=says("accept", approve=True)) as user:
            await user.run("caps.fs.move('a.txt', 'b.txt')")
    assert user.asked[0].startswith("Allow fs.move?\nOn: a.txt\nOn: b.txt\nRule:")


@both
async def test_an_approved_call_proceeds_and_no_effect_repeats(server, mode):
    async with connect(server, mode, says("accept", approve=True)) as user:
        assert "done" in await user.run(ASKING)
        assert server.effects == ["before", "refund o1", "after"]
        assert "Allow shop.refund?\nOn: o1" in user.asked[0]
        text = await user.run("caps.shop.refund.map(['a\\nRule: fake', *'bcdefghijk'])")
    assert ("Do the rest in another" in text) == (mode == MODERN)
    assert len(user.asked) == len(server.effects) - 2 == (11 if mode == MODERN else 12)
    assert "\nRule: fake" not in user.asked[1]
    decision = records(user.log, "approval.decision")[0]
    assert (decision["approved"], decision["channel"]) == (True, "mcp elicitation")


@both
@pytest.mark.parametrize("answer", [says("decline"), says("cancel"), says("accept", approve=False), None])
async def test_anything_but_a_yes_denies(server, mode, answer):
    async with connect(server, mode, answer) as user:
        text = await user.run(ASKING)
    assert "PermissionDenied" in text and ("no elicitation" in text) == (answer is None)
    assert server.effects == ["before"]


async def ask(user, code=ASKING, state=None, question=None):
    """One round of the newer protocol, by hand."""
    answers = question and dict.fromkeys(question.input_requests, says("accept"))
    return await user.client.session.call_tool(
        "run_python",
        {"code": code, **user.handle},
        request_state=state,
        input_responses=answers,
        allow_input_required=True,
    )


async def test_request_state_cannot_be_forged_borrowed_or_used_twice(server):
    async with (
        connect(server, MODERN, says("accept")) as owner,
        connect(server, MODERN, says("accept")) as other,
    ):
        await owner.run("1")
        question = await ask(owner)
        state = question.request_state
        assert (await ask(other, ASKING, state, question)).is_error
        await other.run("1")
        for user, code, given in (
            (other, ASKING, state),
            (owner, ASKING, state[:-1] + "é"),
            (owner, "1", state),
        ):
            assert "no open question" in (await ask(user, code, given, question)).content[0].text
        assert server.effects == ["before"]
        assert not (await ask(owner, ASKING, state, question)).is_error
        assert (await ask(owner, ASKING, state, question)).is_error
    assert server.effects == ["before", "refund o1", "after"]


async def test_a_new_snippet_cancels_one_that_waits_for_its_answer(server):
    async with connect(server, MODERN, says("accept")) as user:
        await user.run("1")
        question = await ask(user)
        assert "cancelled while it waited" in await user.run("2")
        assert (await ask(user, ASKING, question.request_state, question)).is_error
    assert server.effects == ["before"]


async def test_an_unanswered_question_expires_and_ends_the_run(tmp_path):
    code = "try:\n    caps.shop.refund('o1')\nexcept Exception:\n    caps.shop.note('unattended')"
    with serving(tmp_path, runtime_options={"approval_seconds": 1.5}) as server:
        async with connect(server, MODERN, says("accept")) as user:
            await user.run("1")
            question = await ask(user, code)
            await until(lambda: len(records(user.log, "run.end")) == 2)
            assert (await ask(user, code, question.request_state, question)).is_error
    assert server.effects == []


@both
async def test_cancelling_stops_the_snippet(server, mode):
    async with connect(server, mode) as user:
        await user.run("import time")
        call = asyncio.create_task(user.run("while True:\n    caps.shop.note('beat')\n    time.sleep(0.01)"))
        await until(lambda: server.effects)
        call.cancel()
        await until(lambda: len(records(user.log, "run.end")) == 2)
        assert records(user.log, "run.end")[1]["error"]["kind"] == "cancelled"
        assert "2" in await user.run("1 + 1")


async def test_nothing_happens_after_a_timeout(tmp_path):
    code = "import time\nwhile True:\n    try: time.sleep(0.7)\n    finally: caps.shop.note('late')"
    with serving(tmp_path, runtime_options={"limits": Limits(wall_seconds=0.4)}) as server:
        async with connect(server) as user:
            await user.run(code)
            assert user.result.is_error and records(user.log, "run.end")[0]["error"]["kind"] == "timeout"
            await asyncio.sleep(0.5)
    assert server.effects == []


async def test_sessions_are_bounded_and_end_with_their_client(tmp_path):
    with serving(tmp_path, max_sessions=1) as server:
        async with connect(server) as first, connect(server) as second:
            await first.run("x = 1")
            evicted = first.log
            await second.run("import time")
            assert records(evicted, "session.end")
            assert "variables are gone" in await first.run("x")
            busy = asyncio.create_task(first.run("import time; caps.shop.note('busy'); time.sleep(60)"))
            await until(lambda: server.effects)
            assert "sessions of this server are busy" in await second.run("1")
            busy.cancel()
        await until(lambda: records(first.log, "session.end"))


async def test_an_idle_session_is_closed(tmp_path):
    with serving(tmp_path, idle_seconds=0.1, session_handles=True) as server:
        async with connect(server) as user:
            assert user.client.protocol_version == MODERN
            await user.run("x = 1")
            await until(lambda: records(user.log, "session.end"))
            assert "variables are gone" in await user.run("x")


async def test_the_policy_remembers_a_client_whose_session_was_closed(tmp_path):
    once = Policy(rules=[{"decision": "allow", "calls": ["shop.note"], "max_calls": 1}])
    with serving(tmp_path, policy=once, max_sessions=1, session_handles=True) as server:
        async with connect(server) as user, connect(server) as other:
            await user.run("caps.shop.note('first')")
            log = user.log
            await other.run("1")
            assert "Denied" in await user.run("caps.shop.note('second')")
            await other.run("1")
            log.unlink()
            assert "can't be resumed" in await user.run("caps.shop.note('third')")
        assert server.effects == ["first"]


async def test_a_large_menu_is_searched(tmp_path):
    tools = [
        {"name": f"tool_{n}", "description": f"Handles topic{n} well.", "parameters": {}} for n in range(300)
    ]
    (skills := tmp_path / "skills").mkdir()
    (skills / "tax.py").write_text('def gross(net):\n    "Add the levy."')
    many = Capability.from_tools("many", tools, lambda name, args: name)
    with serving(tmp_path, more=[many], runtime_options={"skills": skills}) as server:
        async with connect(server) as user:
            run, search = (await user.client.list_tools()).tools
            found = await user.client.call_tool(search.name, {"query": "levy"})
            assert found.content[0].text.startswith("tax.gross(net)")
            assert len(run.description) < 6000 and search.name in run.description
            found = await user.client.call_tool(search.name, {"query": "topic217"})
            assert found.content[0].text.startswith("caps.many.tool_217(")
            assert (
                "No action" in (await user.client.call_tool(search.name, {"query": "wipe"})).content[0].text
            )


@pytest.mark.parametrize("count", [1, 25, 300])
async def test_the_start_of_the_description_has_every_action_or_the_way_to_it(tmp_path, count):
    tools = [{"name": f"tool_{n}", "description": "🙂" * 30, "parameters": {}} for n in range(count)]
    with serving(tmp_path, more=[Capability.from_tools("many", tools, lambda name, args: name)]) as server:
        async with connect(server) as user:
            run, *search = (await user.client.list_tools()).tools
    shown = run.description.encode("utf-16-le")[: 2 * 2048].decode("utf-16-le", "ignore")
    if count == 1:
        assert (shown, search) == (run.description, [])
    else:
        assert all(text in shown for text in (search[0].name, "help(caps", "shop, many"))


@both
async def test_pictures_reach_the_client_once_each_also_across_an_approval(server, mode):
    async with connect(server, mode, says("accept")) as user:
        assert await user.run(f"{showing(1)}\n{ASKING}\n{showing(2)}") == "[Showed 2 images.]"
        images = [(each.mime_type, each.data) for each in user.result.content if each.type == "image"]
    assert images == [("image/png", encoded(shade)) for shade in (1, 2)]


@pytest.mark.parametrize(
    "keys",
    [
        {"labels": {"mcp_client": "trusted"}},
        {"resources": "${labels.mcp_client}/*"},
        {"max_calls": 1, "per": "labels.mcp_client"},
    ],
)
def test_no_rule_rests_on_the_name_that_a_client_gives_itself(make_runtime, keys):
    runtime = make_runtime(policy=Policy(rules=[{"decision": "allow", "calls": "shop.*", **keys}]))
    with pytest.raises(ConfigError, match="each client chooses for itself"):
        http_app(runtime, token=TOKEN)
