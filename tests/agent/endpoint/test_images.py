"""Pictures reach a scripted model behind loopback HTTP, in each protocol."""

import json

import pytest
from agent.model_server import PROTOCOLS, Raw, Turn, python
from agent.scripts import code, fence
from drawn import dot, encoded, showing

from coderuntime.agent import Agent, Endpoint, ScriptedModel, prompts

URL = f"data:image/png;base64,{encoded(1)}"
IMAGE = {
    "chat": {"type": "image_url", "image_url": {"url": URL}},
    "responses": {"type": "input_image", "image_url": URL, "detail": "auto"},
    "messages": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(1)},
    },
}


def agent(runtime, server, protocol, **options):
    return Agent(runtime, Endpoint(server.url, "m", protocol=protocol), **options)


def turns(request):
    return request.get("messages") or request["input"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_picture_follows_its_call_also_after_a_resume(runtime, serve, protocol):
    calls = python(showing(1) + "\n1 / 0").calls + python("caps.shop.refund('big1')").calls
    server = serve(Turn(calls=calls), Turn("done"))
    paused = agent(runtime, server, protocol).run("Go.")
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    assert agent(runtime, server, protocol).resume(paused.session_id).answer == "done"
    sent = turns(server.requests[-1])
    if protocol == "chat":
        assert [each["role"] for each in sent[-3:]] == ["tool", "tool", "user"]
        parts = sent[-1]["content"]
    elif protocol == "responses":
        parts = sent[-2]["output"]
    else:
        assert not sent[-1]["content"][0]["is_error"]
        parts = sent[-1]["content"][0]["content"]
    assert parts[1:] == [IMAGE[protocol]] and parts[0]["text"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_model_without_tools_gets_pictures_too(runtime, serve, protocol):
    server = serve(Turn(f"{fence(showing(1))}\n{fence('2')}"), Turn("done"))
    assert agent(runtime, server, protocol, fenced=True).run("Go.").answer == "done"
    last = turns(server.requests[-1])[-1]
    assert (last["role"], last["content"][1:]) == ("user", [IMAGE[protocol]])


@pytest.mark.parametrize("refusal", [Raw("unknown variant", 400), Raw("image input is not supported", 500)])
def test_a_refused_picture_is_left_out_and_later_ones_are_not(runtime, serve, refusal):
    server = serve(python(showing(1)), refusal, python(showing(2)), Turn("done"))
    assert agent(runtime, server, "chat").run("Go.").answer == "done"
    sent = [json.dumps(each) for each in server.requests]
    assert [(encoded(1) in each, encoded(2) in each) for each in sent] == [(0, 0), (1, 0), (0, 0), (0, 1)]
    assert prompts.IMAGES_REFUSED in sent[2]


def test_another_fault_is_still_reported(runtime, serve):
    server = serve(python(showing(1)), Raw("bad effort", 400), Raw("bad effort", 400))
    result = agent(runtime, server, "chat").run("Go.")
    assert (result.stop_reason, len(server.requests)) == ("model_error", 3) and "bad effort" in result.error


def shown(request):
    return [each for message in request.messages for each in message.outputs]


def test_a_long_conversation_keeps_only_the_newest_pictures(runtime, records):
    model = ScriptedModel([*(code(showing(*range(n, n + 4))) for n in range(0, 32, 4)), "done"])
    result = Agent(runtime, model).run("Go.")
    assert [len(shown(each)) for each in model.requests] == [0, 4, 8, 12, 16, 20, 8, 12, 16]
    assert shown(model.requests[-1]) == [dot(shade) for shade in range(16, 32)]
    assert model.requests[-1].messages[2].content.endswith(prompts.IMAGES_DROPPED)
    assert records(runtime, result.session_id, "model.request")[-1]["messages"][0]["outputs"] == 4


def test_pictures_count_against_the_context_window(runtime):
    model = ScriptedModel([*(code(showing(n, n + 1)) for n in (0, 2, 4)), "done"])
    Agent(runtime, model, context_tokens=8000).run("Go.")
    assert shown(model.requests[-1]) == [dot(4), dot(5)]
