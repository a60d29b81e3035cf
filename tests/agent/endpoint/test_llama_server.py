"""The three protocols against a real llama.cpp server. Its model may be noise: this tests the wire."""

import asyncio
import json
import os
import socket
import subprocess
import time

import httpx
import pytest
from agent.model_server import PROTOCOLS

from coderuntime.agent import Agent, Endpoint, Message, ModelError, Request

SERVER, MODEL = os.environ.get("CODERUNTIME_LLAMA_SERVER"), os.environ.get("CODERUNTIME_LLAMA_MODEL")
pytestmark = pytest.mark.skipif(
    not (SERVER and MODEL),
    reason="set CODERUNTIME_LLAMA_SERVER to llama-server, and CODERUNTIME_LLAMA_MODEL to a GGUF",
)
# With one value allowed, the server's grammar fixes the argument whatever the model is.
PICK = {
    "name": "pick",
    "description": "Pick.",
    "parameters": {"type": "object", "properties": {"word": {"enum": ["yes"]}}, "required": ["word"]},
}


@pytest.fixture(scope="module")
def url():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --jinja -c 8192 -np 1 -t 1 -n 512 --seed 1".split()
    with subprocess.Popen(
        [SERVER, "-m", MODEL, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not healthy(port):
                assert server.poll() is None, "llama-server exited"
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def healthy(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_tool_call_and_its_result_make_the_round_trip(url, protocol, stream):
    model = Endpoint(url, "stub", protocol=protocol, stream=stream, retries=0)
    asked = [Message("user", "Pick.")]
    reply = asyncio.run(model.complete(Request("Be brief.", asked, [PICK], force_tool=True)))
    assert {(call.name, json.loads(call.arguments)["word"]) for call in reply.calls} == {("pick", "yes")}
    said = Message("assistant", reply.text, reply.calls, native=reply.native)
    results = [Message("tool", "picked", call_id=call.id) for call in reply.calls]
    after = asyncio.run(model.complete(Request("Be brief.", [*asked, said, *results], [PICK])))
    assert after.usage.input_tokens > reply.usage.input_tokens > 0


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_overflow_is_recognised(url, protocol):
    with pytest.raises(ModelError) as caught:
        asyncio.run(
            Endpoint(url, "stub", protocol=protocol).complete(Request("", [Message("user", "word " * 9000)]))
        )
    assert caught.value.overflow


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_server_accepts_an_agents_history(url, runtime, protocol):
    model = Endpoint(url, "stub", protocol=protocol, effort="low", retries=0)
    result = Agent(runtime, model, max_steps=3, force_tool=True, verify={"no": lambda _: False}).run("Go.")
    assert result.stop_reason in ("max_steps", "repeating"), result.error
    assert not result.usage.estimated
