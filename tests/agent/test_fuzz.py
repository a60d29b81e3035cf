"""Whatever a server or model sends, the outcome is a reply or a typed error, and nothing cut off runs."""

import contextlib
import copy
import json

import pytest
from agent.model_server import PROTOCOLS, RENDER, Turn, sse
from hypothesis import given
from hypothesis import strategies as st

from coderuntime.agent import Agent, Message, Reply, Request, ScriptedModel, ToolCall
from coderuntime.agent.arguments import Unreadable, read_arguments, replayable
from coderuntime.agent.endpoint import chat, messages, responses, wire
from coderuntime.agent.endpoint.body import NotJson, ResponseBody
from coderuntime.agent.endpoint.events import EventStream
from coderuntime.agent.endpoint.failures import RequestFacts
from coderuntime.agent.markup import CutOff
from coderuntime.agent.modes import Mode

pytestmark = pytest.mark.stress

WIRES = {"chat": chat.WIRE, "responses": responses.WIRE, "messages": messages.WIRE}
TYPED = (wire.MalformedReply, wire.Unfinished, wire.Reported, NotJson)
TURN = Turn("Let me é.", (("run_python", '{"code": "a()\\nb()"}'), ("f", "{}")), reasoning="hm")
MODES = [Mode("code"), Mode("code", fenced=True), Mode("json"), Mode("tags")]
PIECES = [
    "```", "```python", "~~~", "\n", "\r\n", "`", '"""', "'", '"', "\\", "{", "}", "[", ",", ":", " ", "1",
    "<tool_call>", "</tool_call>", '"name"', '"arguments"', "<function=f>", "</function>", "<parameter=a>",
    "</parameter>", "<think>", "</think>", "\ud800", "NaN", "True",
]  # fmt: skip

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
soup = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)
protocols = st.sampled_from(PROTOCOLS)


def read(protocol, *chunks):
    body = ResponseBody(WIRES[protocol].reader(lambda *_: None))
    for chunk in chunks:
        body.feed(chunk)
    return body.reply()


def places(tree):
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(child, dict | list):
            yield from places(child)


@given(protocols, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.integers(1, 300))
def test_chunking_and_line_ends_change_nothing(protocol, line_end, size):
    data = sse(RENDER[protocol](TURN, "a")[1])
    sent = b"\xef\xbb\xbf" + (b": hello\n\n" + data).replace(b"\n", line_end)
    assert read(protocol, *(sent[at : at + size] for at in range(0, len(sent), size))) == read(protocol, data)


@given(protocols, st.booleans(), st.floats(0, 1))
def test_a_body_cut_anywhere_is_whole_or_refused(protocol, stream, share):
    whole, events = RENDER[protocol](TURN, "a")
    data = sse(events) if stream else json.dumps(whole).encode()
    with contextlib.suppress(wire.Unfinished, NotJson):
        assert read(protocol, data[: int(len(data) * share)]).calls == read(protocol, data).calls


@given(protocols, st.booleans(), st.integers(0, 10_000), values)
def test_any_value_in_any_field_gives_a_reply_that_can_go_back_or_a_typed_error(protocol, stream, at, value):
    whole, events = copy.deepcopy(RENDER[protocol](TURN, "a"))
    spots = [spot for part in (events if stream else [whole]) if part != "[DONE]" for spot in places(part)]
    holder, key = spots[at % len(spots)]
    holder[key] = value
    try:
        reply = read(protocol, sse(events) if stream else json.dumps(whole).encode())
    except TYPED:
        return
    calls = tuple(ToolCall(call.name, replayable(call.arguments), call.id) for call in reply.calls)
    said = Message("assistant", reply.text, calls, reasoning=reply.reasoning, native=reply.native)
    options = wire.RequestOptions("m", "openai", True, None, None, None)
    assert all(json.dumps(each.body(Request("", [said]), options)) for each in WIRES.values())


@given(protocols, st.sampled_from([b"", b"data: ", b"{"]), st.lists(st.binary(max_size=30), max_size=5))
def test_noise_is_a_typed_error(protocol, start, chunks):
    with pytest.raises(TYPED):
        read(protocol, start, *chunks)


@given(st.lists(st.text(st.characters(exclude_characters="\r", codec="utf-8")).filter(str.strip), max_size=4))
def test_event_data_arrives_as_it_was_sent(texts):
    sent = "".join("".join(f"data: {line}\n" for line in text.split("\n")) + "\n" for text in texts)
    assert EventStream().feed(sent.encode()) == texts


@given(
    st.integers(300, 599),
    st.binary(max_size=40) | values.map(lambda v: json.dumps({"error": v}).encode()),
    st.text(),
)
def test_any_error_response_gives_one_printable_line(status, body, header):
    attempt = RequestFacts("http://127.0.0.1/v1", "m", "chat", "", "KEY")
    message = str(attempt.status(status, {"retry-after": header, "location": header}, body))
    assert len(message.splitlines()) == 1
    assert "\x1b" not in message


@given(st.dictionaries(st.text(), values, max_size=3), st.integers(1, 3))
def test_arguments_survive_being_encoded_again(arguments, times):
    text = arguments
    for _ in range(times):
        text = json.dumps(text)
    assert read_arguments(text) == arguments


@given(soup)
def test_any_arguments_are_read_or_refused(text):
    with contextlib.suppress(Unreadable):
        assert isinstance(read_arguments(text), dict)
    assert isinstance(json.loads(replayable(text)), dict)


@given(soup, st.sampled_from(MODES))
def test_only_marked_text_of_the_modes_own_kind_is_an_action(text, mode):
    with contextlib.suppress(CutOff):
        for act in mode.acts(Reply(text), calls_tools=False):
            if act.code is None:
                assert mode.name == "tags" and "</tool_call>" in text
            else:
                assert mode.name == "code" and act.code in text.replace("\r\n", "\n")


calls = st.builds(
    ToolCall,
    st.sampled_from(["run_python", "shop_total", "", "\ud800"]),
    soup | st.dictionaries(st.sampled_from(["code", "order", "$type"]), soup | values).map(json.dumps),
    st.sampled_from(["", "a"]),
)
replies = st.builds(
    Reply, soup, st.lists(calls, max_size=2).map(tuple), st.sampled_from(["end", "end", "length", "pause"])
)


@given(st.lists(replies, max_size=3), st.sampled_from(MODES))
def test_any_replies_end_in_a_result_and_a_log_that_resumes(shared_runtime, script, mode):
    agent = Agent(shared_runtime, ScriptedModel([*script, "done"]), mode=mode.name, fenced=mode.fenced)
    result = agent.run("Go.")
    assert result.stop_reason in ("finished", "repeating"), result.error
    assert agent.resume(result.session_id).stop_reason == "finished"


@pytest.mark.parametrize(
    "piece",
    [
        "```python\n",
        "```python\n'''\n```\n",
        "<tool_call>{",
        "`",
        "'\\",
        ", ",
        "\n",
        "<tool_call>{'</tool_call>\n",
    ],
)
def test_a_model_stuck_on_one_token_is_read_in_linear_time(piece):
    """A quadratic reader would take minutes here, and meet the suite's timeout."""
    text = piece * (300_000 // len(piece))
    for mode in MODES:
        with contextlib.suppress(CutOff):
            assert isinstance(mode.acts(Reply(text), calls_tools=False), list)
    assert replayable("{" + text) == "{}"
