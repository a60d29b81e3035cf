"""What hosted providers add to Chat Completions or refuse of it, against mock servers."""

import asyncio
import json

import pytest
from agent.model_server import Raw, Turn, sse

from coderuntime.agent import Agent, Endpoint, Message, ModelError, Request

HELLO = Request("system", [Message("user", "hi")])
SIGNED = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
THOUGHT = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
SEALED = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in ("one", "two")]
DETAILS = [
    THOUGHT | {"text": "Let me see.", "signature": "c2ln"},
    THOUGHT | {"index": 1, "text": "So."},
    *SEALED,
]
PIECES = [
    THOUGHT | {"text": "Let me", "signature": ""},
    THOUGHT | {"text": " see."},
    THOUGHT | {"signature": "c2ln"},
    *DETAILS[1:],
]


def call(code, **more):
    function = {"name": "run_python", "arguments": json.dumps({"code": code})}
    return {"id": "", "type": "function", "function": function, **more}


@pytest.mark.parametrize("stream", [True, False])
def test_opaque_fields_go_back_as_they_came_also_after_a_resume(serve, runtime, stream):
    calls = [call("caps.shop.refund('big')", **SIGNED), call("2")]
    message = {
        "content": None,
        "tool_calls": calls,
        "reasoning_details": DETAILS,
        "annotations": [],
        **SIGNED,
    }
    deltas = [{"reasoning_details": [piece]} for piece in PIECES]
    deltas += [*({"tool_calls": [each]} for each in calls), SIGNED]
    events = [*({"choices": [{"delta": delta}]} for delta in deltas), "[DONE]"]
    server = serve(Raw(sse(events) if stream else {"choices": [{"message": message}]}), Turn("done"))
    paused = Agent(runtime, Endpoint(server.url, "m", stream=stream)).run("Go.")
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    assert Agent(runtime, Endpoint(server.url, "m")).resume(paused.session_id).answer == "done"
    [turn] = [each for each in server.requests[1]["messages"] if each["role"] == "assistant"]
    assert [each | {"id": ""} for each in turn.pop("tool_calls")] == calls
    assert turn == {"role": "assistant", "content": "", "reasoning_details": DETAILS, **SIGNED}


WHY = {"error": {"code": 400, "message": "A signature is missing", "status": "INVALID_ARGUMENT"}}


def routed(raw):
    return {"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}}


@pytest.mark.parametrize(
    "answer",
    [
        Raw(json.dumps([WHY]), 400),
        Raw(routed("A signature is missing"), 400),
        Raw(routed(json.dumps([WHY], indent=40)), 400),
        Raw(sse([routed(WHY)])),
        Raw({"choices": [{"finish_reason": "error", "message": {}, **routed(WHY)}]}),
    ],
)
def test_the_providers_own_error_is_shown(serve, answer):
    with pytest.raises(ModelError, match=r"A signature is missing\)"):
        asyncio.run(Endpoint(serve(answer).url, "m", retries=0).complete(HELLO))


def forbidden(*names):
    detail = [{"type": "extra_forbidden", "loc": ["body", name], "msg": "Not permitted"} for name in names]
    return Raw({"object": "error", "message": {"detail": detail}, "type": "invalid_request_error"}, 422)


@pytest.mark.parametrize(
    ("dialect", "refusal", "fields"),
    [
        ("openai", forbidden("max_completion_tokens", "stream_options"), {"max_tokens"}),
        (None, forbidden("stream_options"), {"max_tokens"}),
        (
            None,
            Raw({"error": {"message": "No 'max_tokens' here. Use 'max_completion_tokens' instead."}}, 400),
            {"max_completion_tokens", "stream_options"},
        ),
    ],
)
def test_a_field_that_the_server_refuses_is_replaced_for_good(serve, dialect, refusal, fields):
    server = serve(refusal, Turn("one"), Turn("two"))
    endpoint = Endpoint(server.url, "m", dialect=dialect, max_tokens=9, retries=0)
    assert [asyncio.run(endpoint.complete(HELLO)).text for _ in range(2)] == ["one", "two"]
    assert [set(body) - {"model", "messages", "stream"} for body in server.requests[1:]] == [fields] * 2


def test_a_server_that_refuses_both_names_of_the_limit_is_asked_twice(serve):
    server = serve(*[forbidden("max_completion_tokens")] * 3)
    with pytest.raises(ModelError, match="422"):
        asyncio.run(Endpoint(server.url, "m", max_tokens=9).complete(HELLO))
    assert len(server.requests) == 2
