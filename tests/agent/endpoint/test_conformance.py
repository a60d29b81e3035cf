"""What we send, and what the test server answers, against the official SDKs' types."""

import functools
from collections.abc import Iterator

import pytest
from agent.model_server import PROTOCOLS, RENDER, Raw, Turn, python

from coderuntime.agent import Agent, Endpoint

pydantic = pytest.importorskip("pydantic")
anthropic = pytest.importorskip("anthropic.types")
chat = pytest.importorskip("openai.types.chat")
responses = pytest.importorskip("openai.types.responses")

REQUESTS = {
    "chat": chat.completion_create_params.CompletionCreateParamsStreaming,
    "responses": responses.response_create_params.ResponseCreateParamsStreaming,
    "messages": anthropic.message_create_params.MessageCreateParamsStreaming,
}
REPLIES = {
    "chat": (chat.ChatCompletion, chat.ChatCompletionChunk),
    "responses": (responses.Response, responses.ResponseStreamEvent),
    "messages": (anthropic.Message, anthropic.RawMessageStreamEvent),
}
HISTORY = {"chat": "messages", "responses": "input", "messages": "messages"}
adapter = functools.cache(pydantic.TypeAdapter)


def drained(value):
    """Pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict):
        return {key: drained(each) for key, each in value.items()}
    return [drained(each) for each in value] if isinstance(value, list | Iterator) else value


def conforms(protocol, body):
    """Validation drops unknown keys, so a body that comes back equal has none."""
    body = body | {"stream": True}
    return drained(adapter(REQUESTS[protocol]).validate_python(body)) == body


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_fixtures_are_what_the_apis_send(protocol):
    for turn in (Turn("hi", (("f", '{"a": 1}'),), reasoning="hm"), Turn("hi", cut=True)):
        whole, events = RENDER[protocol](turn, "a")
        assert adapter(REPLIES[protocol][0]).validate_python(whole).id
        assert all(adapter(REPLIES[protocol][1]).validate_python(e) for e in events if e != "[DONE]")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_whole_task_sends_only_valid_requests_that_extend_each_other(
    runtime, serve, refunded, protocol, stream
):
    thought = "" if protocol == "chat" else "hm"  # OpenAI's chat has no field for it.
    several = (("run_python", "{'code': '1 / 0'}"), ("run_python", '{"code": "x'))
    server = serve(
        python("caps.shop.refund('a')", text="Paying.", reasoning=thought),
        python("caps.shop.refund('cut')", cut=True),
        Turn(calls=several),
        Turn("done"),
    )
    model = Endpoint(server.url, "m", protocol=protocol, stream=stream, effort="high", max_tokens=999)
    assert Agent(runtime, model, force_tool=stream).run("Go.").answer == "done"
    assert refunded == ["a"]
    assert all(conforms(protocol, body) for body in server.requests)
    assert not conforms(protocol, server.requests[0] | {"made_up": 1})
    key, final = HISTORY[protocol], server.requests[-1]
    assert all(body == final | {key: final[key][: len(body[key])]} for body in server.requests)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_flat_tools_are_valid(runtime, serve, protocol):
    server = serve(Turn(calls=(("shop_total", '{"order": "a"}'),)), Turn("done"))
    assert Agent(runtime, Endpoint(server.url, "m", protocol=protocol), mode="json").run("Go.").ok
    assert conforms(protocol, server.requests[-1])
    assert len(server.requests[-1]["tools"]) == 3


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_reasoning_goes_back_as_it_came(runtime, serve, protocol, stream):
    turn = python("1", text="Looking.", reasoning="hm")
    server = serve(turn, Turn("done"))
    Agent(runtime, Endpoint(server.url, "m", protocol=protocol, stream=stream)).run("Go.")
    whole, history = RENDER[protocol](turn, "id1")[0], server.requests[1][HISTORY[protocol]]
    if protocol == "chat":
        assert history[2] == whole["choices"][0]["message"]
    elif protocol == "responses":
        assert history[1:-1] == whole["output"]
    else:
        assert history[1]["content"] == whole["content"]


def test_signed_thinking_is_dropped_once_the_history_before_it_is_edited(runtime, serve):
    full = Raw({"error": {"type": "invalid_request_error", "message": "prompt is too long"}}, 400)
    server = serve(python("'x' * 999", reasoning="old"), full, python("1", reasoning="new"), Turn("done"))
    Agent(runtime, Endpoint(server.url, "m", protocol="messages")).run("Go.")
    blocks = [block for turn in server.requests[-1]["messages"] for block in turn["content"]]
    assert [block["thinking"] for block in blocks if block["type"] == "thinking"] == ["new"]
