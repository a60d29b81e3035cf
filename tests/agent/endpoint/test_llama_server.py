"""The three protocols against a real llama.cpp server. Its model may be noise: this tests the wire."""

import asyncio
import json

import pytest
from agent.llama_server import llama_server
from agent.model_server import PROTOCOLS

from coderuntime.agent import Agent, Endpoint, Message, ModelError, Request

# With one value allowed, the server's grammar fixes the argument whatever the model is.
PICK = {
    "name": "pick",
    "description": "Pick.",
    "parameters": {"type": "object", "properties": {"word": {"enum": ["yes"]}}, "required": ["word"]},
}


@pytest.fixture(scope="module")
def url():
    with llama_server() as url:
        yield url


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
