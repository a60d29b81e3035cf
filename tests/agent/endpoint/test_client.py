import asyncio
import gzip
import json
import socket
import stat
import time
from email.utils import formatdate

import pytest
from agent.model_server import PROTOCOLS, Raw, Turn, chat, python, sse

from coderuntime import ConfigError
from coderuntime.agent import Endpoint, Message, ModelError, Request, ToolCall, Usage
from coderuntime.agent.endpoint import transport
from coderuntime.agent.endpoint.failures import retry_after
from coderuntime.agent.endpoint.keys import key_variables

KEY = "sk-canary-0123456789"
NOW = {"retry-after": "0"}
TOOLS = [{"name": "f", "parameters": {"type": "object"}}]


def ask(url, request=None, **options):
    request = request or Request("system", [Message("user", "hi")])
    return asyncio.run(Endpoint(url, "m", **options).complete(request))


def fails(url, **options):
    with pytest.raises(ModelError) as caught:
        ask(url, **{"retries": 0} | options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def dead_url():
    """A port that this test holds, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_protocol_gives_the_same_reply(serve, protocol, stream):
    text = "line\u2028and\x85 😀"
    server = serve(Turn(text, (("f", '{"a": 1}'), ("g", "{}")), reasoning="hm"))
    deltas = []
    request = Request("system", [Message("user", "hi")], on_delta=lambda *delta: deltas.append(delta))
    reply = ask(server.url, request, protocol=protocol, stream=stream)
    assert (reply.text, reply.reasoning, reply.stop) == (text, "hm", "end")
    assert reply.calls == (ToolCall("f", '{"a": 1}', "id1_0"), ToolCall("g", "{}", "id1_1"))
    assert reply.usage == Usage(100, 10, 60, 4 if protocol == "responses" else 0)
    pieces = [piece for kind, piece in deltas if kind == "text" and piece]
    assert ("".join(pieces), len(pieces)) == (text, 2 if stream else 1)


@pytest.mark.parametrize(("protocol", "lost"), [("chat", 3), ("responses", 1), ("messages", 2)])
def test_a_dropped_stream_is_asked_for_again(serve, protocol, lost, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0)
    server = serve(python("first()", drop_last=lost), Turn("second"))
    reply = ask(server.url, protocol=protocol)
    assert (reply.text, reply.calls) == ("second", ())
    assert server.requests[0] == server.requests[1]


def test_a_stream_may_end_without_done(serve):
    assert ask(serve(Turn("whole", drop_last=1)).url).text == "whole"


def test_a_server_that_ignores_stream_or_compresses_is_understood(serve):
    whole = json.dumps(chat(Turn("plain"), "a")[0]).encode()
    server = serve(Raw(b"\n\n" + whole), Raw(gzip.compress(whole), headers={"content-encoding": "gzip"}))
    assert ask(server.url).text == ask(server.url).text == "plain"


def test_a_body_over_the_cap_is_refused_even_when_compressed(serve, monkeypatch):
    monkeypatch.setattr(transport, "MAX_BYTES", 1 << 20)
    server = serve(Raw(gzip.compress(b"{" + b" " * (2 << 20)), headers={"content-encoding": "gzip"}))
    assert "over 1 MiB" in fails(server.url)


def test_legacy_and_object_arguments_are_calls(serve):
    message = {"function_call": {"name": "f", "arguments": {"a": 1}}}
    server = serve(Raw({"choices": [{"message": message, "finish_reason": "function_call"}]}))
    assert ask(server.url).calls == (ToolCall("f", '{"a": 1}'),)


def test_ollamas_calls_with_one_index_stay_apart(serve):
    calls = [{"index": 0, "id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    server = serve(
        Raw(sse([{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls] + ["[DONE]"]))
    )
    assert ask(server.url).calls == (ToolCall("f", "{}", "a"), ToolCall("f", "{}", "b"))


def test_a_response_that_filled_its_limit_is_cut_whatever_it_claims(serve):
    assert ask(serve(python("x")).url, protocol="responses", max_tokens=10).stop == "length"


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"effort": "xhigh", "max_tokens": 9}, {"reasoning_effort": "xhigh", "max_tokens": 9}),
        ({"dialect": "openai", "max_tokens": 9}, {"max_completion_tokens": 9, "max_tokens": None}),
        ({"effort": "minimal"}, {"reasoning_effort": "minimal"}),
        ({"dialect": "ollama", "effort": "minimal"}, {"reasoning_effort": "low"}),
        ({"dialect": "deepseek", "effort": "minimal"}, {"reasoning_effort": "low"}),
        ({"protocol": "messages", "effort": "minimal"}, {"output_config": {"effort": "low"}}),
        (
            {"dialect": "deepseek", "effort": "none"},
            {"thinking": {"type": "disabled"}, "reasoning_effort": None},
        ),
        ({"dialect": "deepseek", "effort": "medium"}, {"reasoning_effort": "high", "tool_choice": None}),
        (
            {"dialect": "ollama", "effort": "max", "max_tokens": 9},
            {"reasoning_effort": "high", "max_tokens": 9},
        ),
        ({"dialect": "vllm", "effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}),
        ({"dialect": "llama.cpp", "effort": "low"}, {"reasoning_effort": "low", "tool_choice": "required"}),
        ({"protocol": "responses", "effort": "max"}, {"reasoning": {"effort": "max"}, "store": False}),
        (
            {"protocol": "messages", "effort": "low"},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
        ),
        (
            {"protocol": "messages", "effort": "none"},
            {"thinking": {"type": "disabled"}, "output_config": None},
        ),
        ({"extra": {"seed": 1, "stream_options": None}}, {"seed": 1, "stream_options": None}),
    ],
)
def test_settings_map_to_each_api(serve, options, fields):
    server = serve(Turn("ok"))
    ask(server.url, Request("system", [Message("user", "hi")], TOOLS, force_tool=True), **options)
    assert {name: server.requests[0].get(name) for name in fields} == fields


def test_deepseek_gets_reasoning_on_every_assistant_turn(serve):
    server = serve(Turn("ok"))
    ask(server.url, Request("", [Message("user", "a"), Message("assistant", "b")]), dialect="deepseek")
    assert server.requests[0]["messages"][1] == {"role": "assistant", "content": "b", "reasoning_content": ""}


@pytest.mark.parametrize(
    ("protocol", "given", "path"),
    [
        ("chat", "", "/v1/chat/completions"),
        ("chat", "/v1/", "/v1/chat/completions"),
        ("chat", "/openai/chat/completions?api-version=1", "/openai/chat/completions?api-version=1"),
        ("messages", "/anthropic", "/anthropic/v1/messages"),
    ],
)
def test_the_base_url_is_taken_as_people_write_it(serve, protocol, given, path):
    server = serve(Turn("ok"))
    ask(server.url.removesuffix("/v1") + given, protocol=protocol)
    assert server.paths == [path]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (Raw({"error": {"message": "bad key"}}, 401), ["401", "bad key", "set OPENAI_API_KEY"]),
        (Raw({"error": {"message": "The model `m` does not exist"}}, 404), ["no model 'm'", "--model"]),
        (Raw({"detail": "Not Found"}, 404), ["404", "/v1/chat/completions", "--base-url"]),
        (
            Raw("<html>\n<title>Bad gateway</title>\n</html>", 502),
            ['HTML page titled "Bad gateway"', "proxy"],
        ),
        (Raw("<!DOCTYPE html><title>Sign in</title>"), ["HTML page", "not JSON", "--base-url"]),
        (Raw({"id": "x"}), ["no `choices`", "--protocol"]),
        (Raw({"choices": [{"message": {"content": 7}}]}), ["`content` is int"]),
        (Raw({"error": {"message": "upstream \x1b[2J down"}}), ["upstream \\x1b[2J down"]),
        (Raw({"error": "m does not support tools"}, 400), ["--fenced"]),
        (Raw("", 307, {"location": "/elsewhere"}), ["no redirect", "/elsewhere"]),
        (Raw("data: {torn\n\ndata: [DONE]\n\n"), ["not JSON"]),
    ],
)
def test_a_bad_response_gives_one_line_with_cause_and_fix(serve, answer, words):
    server = serve(answer)
    message = fails(server.url)
    assert [word for word in words if word not in message] == []
    assert len(server.requests) == 1


def test_a_refused_connection_says_so_at_once(dead_url):
    retries = []
    request = Request("", [Message("user", "hi")], on_delta=lambda *delta: retries.append(delta))
    assert "connection refused. Start the server" in fails(dead_url, request=request, retries=3)
    assert retries == []


def test_a_dead_proxy_is_named_without_its_password(serve, dead_url):
    message = fails(serve().url, proxy=dead_url.replace("//", "//user:hunter22@"))
    assert f"through the proxy {dead_url}" in message
    assert "hunter22" not in message


def test_proxy_variables_apply_but_not_to_this_machine_or_what_no_proxy_names(serve, monkeypatch):
    def loopback(host, port, *_, **__):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    proxy, near, far = serve(Turn("proxied")), serve(Turn("near")), serve(Turn("direct"))
    monkeypatch.setattr(socket, "getaddrinfo", loopback)
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("no_proxy", f"gpu.test:{near.server_port}")
    urls = [near.url.replace("127.0.0.1", "gpu.test"), far.url.replace("127.0.0.1", "gpu.test"), far.url]
    assert [ask(url).text for url in urls] == ["near", "proxied", "direct"]
    monkeypatch.setenv("http_proxy", "ftp://user:hunter22@127.0.0.1")
    assert "HTTP_PROXY" in (message := fails(urls[1])) and "hunter22" not in message


@pytest.mark.parametrize("drip", [b"", b"\n", b": keep-alive\n\n", b'data: {"type": "ping"}\n\n'])
def test_keep_alives_do_not_hold_off_the_idle_timeout(serve, drip):
    assert "no output for 0.2 s" in fails(serve(Raw("", drip=drip)).url, timeout=0.2, protocol="messages")


def test_retries_wait_as_long_as_the_server_asks(serve):
    overloaded = Raw({"error": {"type": "overloaded_error"}}, 529, NOW)
    server = serve(Raw("", 429, {"retry-after": "0.3"}), overloaded, Turn("ok"))
    started = time.monotonic()
    assert ask(server.url).text == "ok"
    assert time.monotonic() - started >= 0.3


def test_retry_after_takes_milliseconds_and_dates():
    assert retry_after({"retry-after-ms": "250", "retry-after": "9"}) == 0.25
    assert 50 < retry_after({"retry-after": formatdate(time.time() + 60, usegmt=True)}) <= 60
    assert retry_after({"retry-after": "nan"}) is None


@pytest.mark.parametrize(
    ("answer", "attempts"),
    [
        (Raw("", 503, NOW), 3),
        (Raw("", 400, NOW), 1),
        (Raw("", 503, {"x-should-retry": "false"}), 1),
        (Raw("", 429, {"retry-after": "3600"}), 1),
        (Raw({"error": {"code": "insufficient_quota"}}, 429, NOW), 1),
    ],
)
def test_only_what_may_pass_is_retried(serve, answer, attempts):
    server = serve(*[answer] * 5)
    fails(server.url, retries=2)
    assert len(server.requests) == attempts


def test_an_error_event_after_200_is_retried(serve, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0)
    server = serve(Raw(sse([{"type": "error", "error": {"type": "overloaded_error"}}])), Turn("ok"))
    assert ask(server.url, protocol="messages").text == "ok"


def test_the_key_comes_from_the_environment_a_file_or_a_function(serve, monkeypatch, tmp_path):
    server = serve(*[Turn("ok")] * 5)
    ask(server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "one")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "two")
    (tmp_path / "key").write_text("three\r\n", encoding="utf-16")
    ask(server.url)
    ask(server.url, protocol="messages")
    ask(server.url, key_file=tmp_path / "key")
    ask(server.url, key=lambda: "four")
    sent = [headers.get("authorization") for headers in server.headers]
    assert sent == [None, "Bearer one", "Bearer two", "Bearer three", "Bearer four"]


def test_a_credentials_file_may_name_its_keys(serve, tmp_path):
    server = serve(Turn("ok"))
    (tmp_path / "env").write_text("# Keys\nOTHER_KEY=no\nexport OPENAI_API_KEY='yes' # mine\n")
    ask(server.url, key_file=tmp_path / "env")
    assert "sets no ANTHROPIC_API_KEY" in fails(server.url, key_file=tmp_path / "env", protocol="messages")
    assert [headers["authorization"] for headers in server.headers] == ["Bearer yes"]


def test_a_provider_is_never_sent_anothers_key():
    assert key_variables("api.deepseek.com", "messages", "deepseek") == ("DEEPSEEK_API_KEY",)


def test_a_refused_key_is_refreshed_once(serve):
    server = serve(Raw("", 401), Turn("ok"))
    assert ask(server.url, key=iter(["old", "new"]).__next__).text == "ok"
    assert [headers["authorization"] for headers in server.headers] == ["Bearer old", "Bearer new"]


def test_a_key_that_is_no_header_is_refused_unseen(serve):
    server = serve()
    assert KEY not in fails(server.url, key=f"{KEY}\nx-other: 1")
    assert server.requests == []


def test_debug_saves_the_exchange_and_nothing_shows_the_key(serve, tmp_path):
    server = serve(Raw({"error": {"message": f"Incorrect key {KEY}"}}, 401))
    message = fails(f"{server.url}?token=other-canary", key=KEY, debug=tmp_path / "debug.jsonl")
    saved = (tmp_path / "debug.jsonl").read_text()
    assert "canary" not in message + saved + repr(Endpoint(server.url, "m", key=KEY))
    assert json.loads(saved)["request"] == server.requests[0]
    assert "Incorrect key [redacted]" in json.loads(saved)["response"]
    assert stat.S_IMODE((tmp_path / "debug.jsonl").stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_url": "localhost:8080"}, "must look like"),
        ({"base_url": "http://me:secret@127.0.0.1"}, "holds credentials"),
        ({"protocol": "grpc"}, "chat, responses, messages"),
        ({"effort": "ultra"}, "xhigh"),
        ({"protocol": "messages", "temperature": 0}, "no temperature"),
        ({"timeout": 0}, "above zero"),
        ({"key_env": "sk-pasted"}, "name of an environment variable"),
    ],
)
def test_bad_settings_fail_at_once(options, words):
    with pytest.raises(ConfigError, match=words):
        Endpoint(**{"base_url": "http://127.0.0.1/v1", "model": "m"} | options)
