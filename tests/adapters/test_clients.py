import asyncio
import json
import runpy
import sys

import pytest
from adapters.contract import ROOT, calls, run_documented
from agent.model_server import RENDER, ModelServer, Raw, Turn, python
from drawn import encoded, showing
from sessions import kit

from coderuntime import ConfigError, Limits, Policy
from coderuntime.adapters.clients import aanswer, answer, tool_definition
from coderuntime.api.runtime import default_audit_dir


@pytest.fixture
def scripted_server(monkeypatch):
    """Point both SDKs at a loopback server that plays a script."""
    started = []

    def start(protocol, *turns):
        bodies = [RENDER[protocol](turn, f"id{n}")[0] for n, turn in enumerate(turns)]
        server = ModelServer(Raw(body, headers={"content-type": "application/json"}) for body in bodies)
        started.append(server)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1"))
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        return server

    yield start
    for server in started:
        server.__exit__()


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_the_example_keeps_state_and_recovers_from_a_refusal(
    sdk, scripted_server, tmp_path, monkeypatch, capsys
):
    pytest.importorskip(sdk, reason=f"needs the extra {sdk}")
    (tmp_path / "n.txt").write_text("41")
    steps = ["n = int(caps.fs.read('n.txt'))", "caps.fs.write('n.txt', '0')", "n + 1"]
    server = scripted_server(
        "chat" if sdk == "openai" else "messages", *map(python, steps), Turn("It is 42.")
    )
    example = ROOT / "examples" / f"{sdk}_client.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(example), "scripted", "Add one."])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(example))
    assert (ended.value.code, capsys.readouterr().out) == (None, "It is 42.\n")
    last = [request["messages"][-1] for request in server.requests]
    seen = [each["content"] if sdk == "openai" else each["content"][0]["content"] for each in last[1:]]
    assert "PermissionDenied" in seen[1] and seen[2] == "42"
    assert "fs.read(" in json.dumps(server.requests[0]["tools"])
    assert (tmp_path / "n.txt").read_text() == "41"
    assert [(name, status) for name, _, status in calls(default_audit_dir())] == [
        ("fs.read", "ok"),
        ("fs.write", "denied"),
    ]
    assert len(example.read_text().splitlines()) <= 20


def test_the_responses_api_and_a_timeout_after_which_nothing_happens(scripted_server, make_runtime):
    openai = pytest.importorskip("openai", reason="needs the extra openai")
    effects, late = [], "import time\ntry:\n    time.sleep(5)\nfinally:\n    caps.kit.act('late')"
    server = scripted_server("responses", python(late), python("1 + 1"), Turn("Done."))
    runtime = make_runtime([kit(effects)], policy=Policy(allow=["kit.*"]), limits=Limits(wall_seconds=1))

    async def main():
        items, tools = [{"role": "user", "content": "Go."}], [tool_definition(runtime, "responses")]
        async with openai.AsyncOpenAI() as client, runtime.session() as session:
            for _ in range(3):
                reply = await client.responses.create(model="scripted", input=items, tools=tools)
                items += reply.output
                items += [await aanswer(session, c) for c in reply.output if c.type == "function_call"]

    asyncio.run(main())
    call, first, _, second = server.requests[-1]["input"][1:]
    assert first["call_id"] == call["call_id"] and "TimeoutError" in first["output"]
    assert second["output"] == "2"
    assert effects == []


def test_a_models_mistakes_are_answered_and_the_programs_raised(make_runtime):
    def chat(name, arguments):
        return {"type": "function", "id": "1", "function": {"name": name, "arguments": arguments}}

    with make_runtime().session() as session:
        for arguments in ("{", "[]", '{"code": 1}', "", None, "[" * 100_000):
            assert "Nothing ran" in answer(session, chat("run_python", arguments))["content"]
        assert "no tool 'search'" in answer(session, chat("search", '{"code": "1"}'))["content"]
        assert answer(session, chat("run_python", '{"code": "n = 1\nn"}'))["content"] == "1"
        block = {"type": "tool_use", "id": "2", "name": "run_python", "input": {"code": "n / 0"}}
        assert answer(session, block)["is_error"] is True
        with pytest.raises(ConfigError, match="one tool call"):
            answer(session, {"type": "text", "text": "Hello."})
        with pytest.raises(ConfigError, match="dialect"):
            tool_definition(session, "gemini")


def test_the_documented_block_runs(scripted_server, capsys):
    pytest.importorskip("openai", reason="needs the extra openai")
    server = scripted_server("chat", python("3 * caps.tools.price('tea')"), Turn("Twelve."))
    run_documented("A bare OpenAI or Anthropic client", model="scripted")
    assert capsys.readouterr().out == "Twelve.\n"
    assert server.requests[1]["messages"][-1]["content"] == "12"


def test_a_picture_goes_where_the_api_has_room_for_one(make_runtime):
    call = {"id": "c", "call_id": "c", "name": "run_python", "input": {"code": showing(1)}}
    call["arguments"] = json.dumps(call["input"])
    with make_runtime().session() as session:
        chat, item, block = (
            answer(session, {**call, "type": t}) for t in ("function", "function_call", "tool_use")
        )
    assert chat["content"].startswith("[Showed 1 image.]\n[The images can't reach you.")
    assert item["output"][1]["image_url"] == f"data:image/png;base64,{encoded(1)}"
    assert block["content"][1]["source"]["data"] == encoded(1)
