import asyncio
import base64
import gzip
import json
import socket
import threading
import tracemalloc
import zlib
from types import SimpleNamespace
from urllib.parse import quote, urlsplit

import pytest
from web_server import certified

from coderuntime import ConfigError, Policy
from coderuntime.capabilities import Http

SECRET = "s3cr3t/t0ken+value"


def get(session, url, **args):
    return session.call("http.get", {"url": url, **args})


def test_every_method_sends_what_it_was_given(local, site):
    session = local()
    result = session.run(
        "caps.http.post(url + '/a/../b?x=1', params={'q': 'a&b', 'n': [1, 2], 'no': None, 't': True},"
        " json={'k': 'é'}, headers={'X-Trace': '7'})",
        inputs={"url": site.url},
    )
    seen = result.value["json"]
    assert (result.value["status"], seen["path"]) == (200, "/b?x=1&q=a%26b&n=1&n=2&t=true")
    assert result.calls[0].resources == (site.url + seen["path"],) and result.calls[0].effect == "external"
    assert json.loads(seen["body"]) == {"k": "é"} and seen["headers"]["x-trace"] == "7"
    assert session.call("http.put", {"url": site.url, "data": {"a": "b c"}}).value["json"]["body"] == "a=b+c"
    for method in ("get", "head", "options", "patch", "delete"):
        assert session.call(f"http.{method}", {"url": site.url}).value["status"] == 200
        assert site.seen[-1]["method"] == method.upper()


def test_async_callers_and_map_work(local, site):
    code = f"[r['json']['path'] for r in caps.http.get.map([f'{site.url}/{{n}}' for n in range(4)])]"
    assert asyncio.run(local().arun(code)).value == ["/0", "/1", "/2", "/3"]


def test_bad_requests_are_invalid_and_unsent(local, site):
    session = local()
    for args in (
        {"url": "example.com"},
        {"url": site.url.replace("//", "//user@")},
        {"headers": {"Host": "other"}},
        {"headers": {"X-HTTP-Method-Override": "DELETE"}},
        {"headers": {"X": "a\r\nY: b"}},
        {"json": 1, "data": "x"},
        {"json": {1, 2}},
    ):
        assert session.call("http.post", {"url": site.url, **args}).error.kind == "invalid_call", args
    assert site.seen == []


def test_rules_see_the_normalised_url_and_every_redirect(make_runtime, serve):
    site, other = serve(), serve()
    policy = Policy(allow=[f"http.*:{site.url}/open/**"], deny=[f"http.*:{site.url}/open/secret"])
    with make_runtime([Http()], policy=policy).session() as session:
        for path in (
            "/open/../shut",
            "/open/%2e%2e/shut",
            "/open/..%2Fshut",
            "/open/%73ecret",
            "/open//secret",
        ):
            assert get(session, site.url + path).error.kind == "denied", path
        assert site.seen == []
        for target in ("/shut", "secret", other.url + "/open/x"):
            assert get(session, f"{site.url}/open/go", params={"to": target}).error.kind == "denied"
        assert {urlsplit(seen["path"]).path for seen in site.seen} == {"/open/go"} and other.seen == []
        assert get(session, f"{site.url}/open/go?to=there").value["url"] == f"{site.url}/open/there"
        refused = session.call("http.post", {"url": f"{site.url}/open/go?to=/shut"})
        assert "POST itself was answered with 302" in refused.error.message
        assert f"{other.url}/open/x" in session.log.read_text()


def test_redirects_change_the_method_as_browsers_do(local, site):
    session = local(max_redirects=2)
    for status, expected in ((302, ("GET", "")), (303, ("GET", "")), (307, ("POST", "x"))):
        seen = session.call("http.post", {"url": f"{site.url}/?to=/b&status={status}", "data": "x"}).value[
            "json"
        ]
        assert (seen["method"], seen["body"]) == expected
    site.canned["/loop"] = 302, {"location": "/loop"}, b""
    assert "more than 2 times" in get(session, f"{site.url}/loop").error.message
    assert "can't be used" in get(session, f"{site.url}/?to=file:///x").error.message
    assert get(local(max_redirects=0), f"{site.url}/loop").value["status"] == 302


def test_a_wildcard_does_not_reach_loopback(runtime, site, names):
    with runtime.session() as session:
        for host in ("127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]", "inside.test"):
            error = get(session, f"http://{host}:{site.server_port}/").error
            assert error.kind == "denied" and "not at a public address" in error.message
    assert site.seen == []


def test_naming_a_host_in_a_rule_does_not_trust_its_dns(make_runtime, serve, names):
    site, other = serve(), serve()
    named = [f"http.get:http://{host}:{site.server_port}/**" for host in ("localhost", "api.test")]
    with make_runtime([Http()], policy=Policy(allow=["http.*", *named])).session() as session:
        assert "private_hosts" in get(session, f"http://api.test:{site.server_port}/").error.message
        assert site.seen == []
        assert get(session, f"http://localhost:{site.server_port}/").ok
        assert get(session, f"http://localhost:{site.server_port}/?to={other.url}").error.kind == "denied"
    assert other.seen == []


def test_the_address_checked_is_the_one_connected_to(local, serve, names, monkeypatch):
    site, proxy = serve(), serve()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    result = get(local(private_hosts=["api.test"]), f"http://api.test:{site.server_port}/")
    assert result.value["json"]["headers"]["host"] == f"api.test:{site.server_port}"
    assert names == ["api.test"] and proxy.seen == []


def test_the_certificate_is_checked_against_the_name(local, serve, names, tmp_path):
    site = serve(certified(tmp_path, "api.test"))
    session = local(ca_file=tmp_path / "cert")
    assert get(session, f"https://api.test:{site.server_port}/").value["status"] == 200
    assert (
        "CERTIFICATE_VERIFY_FAILED" in get(session, f"https://other.test:{site.server_port}/").error.message
    )
    assert "CERTIFICATE_VERIFY_FAILED" in get(local(), f"https://api.test:{site.server_port}/").error.message
    assert len(site.seen) == 1


def test_bodies_are_text_json_or_bytes(local, site):
    session = local()
    for headers, body, expected in (
        ({"content-type": "text/plain; charset=cp1252"}, b"caf\xe9", ("café", None, None)),
        ({}, "[1]".encode("utf-16"), ("[1]", [1], None)),
        ({"content-type": "text/plain"}, b"caf\xe9", (None, None, b"caf\xe9")),
        ({"content-type": "application/json"}, b"{oops", ("{oops", None, None)),
        ({"content-encoding": "gzip"}, gzip.compress(b"a") + gzip.compress(b"b"), ("ab", None, None)),
        ({"content-encoding": "deflate"}, zlib.compress(b"ab"), ("ab", None, None)),
        ({"content-encoding": "deflate"}, zlib.compress(b"ab")[2:-4], ("ab", None, None)),
    ):
        site.canned["/"] = 404, headers, body
        value = get(session, site.url).value
        assert (value["status"], value["text"], value["json"], value["content"]) == (404, *expected)


def test_the_size_cap_counts_after_decompression(local, site):
    session, bomb = local(max_bytes=100_000), gzip.compress(bytes(30 << 20))
    site.canned["/"] = 200, {}, b"x" * 100_000
    assert len(get(session, site.url).value["text"]) == 100_000
    tracemalloc.start()
    try:
        for encoding, body, message in (
            ("identity", b"x" * 100_001, "larger than 100,000"),
            ("gzip", bomb, "larger than 100,000"),
            ("gzip, gzip", gzip.compress(bomb), "not asked for"),
            ("gzip", gzip.compress(b"abc")[:-6], "cut short"),
            ("gzip", b"plain", "not valid"),
        ):
            site.canned["/"] = 200, {"content-encoding": encoding}, body
            assert message in get(session, site.url).error.message
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_one_deadline_covers_a_dripping_server(local, site):
    error = get(local(timeout=0.4), f"{site.url}/drip").error
    assert error.kind == "capability" and "within 0.4 s" in error.message


def test_a_failure_says_whether_the_request_may_have_acted(local, site):
    session = local()
    assert session.call("http.post", {"url": f"{site.url}/drop"}).calls[0].status == "unknown"
    assert len(site.seen) == 1 and get(session, f"{site.url}/drop").error.retryable
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refused = session.call("http.post", {"url": f"http://127.0.0.1:{deaf.getsockname()[1]}/"})
    assert refused.calls[0].status == "error" and refused.error.retryable


@pytest.mark.parametrize(
    "source",
    [
        f"Bearer {SECRET}",
        {"env": "TEST_TOKEN", "prefix": "Bearer "},
        {"context": "token", "prefix": "Bearer "},
        lambda context: f"Bearer {context.token}",
    ],
    ids=["fixed", "env", "context", "function"],
)
def test_credentials_reach_their_origin_and_nothing_else(local, serve, monkeypatch, source):
    monkeypatch.setenv("TEST_TOKEN", SECRET)
    site, other = serve(), serve()
    session = local(SimpleNamespace(token=SECRET), credentials={site.url: {"X-Api-Key": source}})
    spellings = [
        SECRET,
        quote(SECRET, safe=""),
        SECRET.replace("/", "\\/"),
        base64.b64encode(SECRET.encode()).decode(),
    ]
    site.canned["/text"] = 200, {"x-echo": SECRET, "set-cookie": "id=minted"}, " ".join(spellings).encode()
    site.canned["/json"] = 200, {}, f'["\\u0073{SECRET[1:]}"]'.encode()
    site.canned["/wide"] = 200, {}, SECRET.encode("utf-16")
    site.canned["/leak"] = 302, {"location": f"{other.url}/?k={quote(SECRET, safe='')}"}, b""
    paths = ("/", "/text", "/json", "/wide", "/leak")
    results = [get(session, site.url + path, headers={"x-api-key": "mine", "x-own": "1"}) for path in paths]
    assert all("redacted" in result.value["text"] for result in results)
    assert {seen["headers"]["x-api-key"] for seen in site.seen} == {f"Bearer {SECRET}"}
    assert not {"x-api-key", "x-own"} & other.seen[0]["headers"].keys()
    everything = repr((results, other.seen)) + session.log.read_text()
    assert not [text for text in (*spellings, "t0ken", "minted") if text in everything]


def test_a_missing_credential_sends_nothing(local, site):
    session = local({}, credentials={site.url: {"Authorization": {"context": "token"}}})
    assert "no usable authorization credential" in get(session, site.url).error.message and site.seen == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"credentials": {"https://a.test/v1": {"K": "value"}}}, "no path"),
        ({"credentials": {"a.test": {"K": "value"}}}, "https://"),
        ({"credentials": {"https://a.test": {"K": {"env": "UNSET_TEST_TOKEN"}}}}, "UNSET_TEST_TOKEN"),
        ({"credentials": {"https://a.test": {"K": {"file": "x"}}}}, "must be a string"),
        ({"timeout": "5"}, "timeout"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"ca_file": "missing.pem"}, "missing.pem"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Http(**settings)


@pytest.mark.parametrize(
    "body", [json.dumps([{"n": n} for n in range(50_000)]), "[" * 200_000, "x" * 200_000], ids=len
)
def test_a_large_body_is_read_like_a_small_one(local, site, body):
    site.canned["/"] = 200, {"content-encoding": "gzip"}, gzip.compress(body.encode())
    response = get(local(), site.url).value
    assert (response["text"], response["json"]) == (body, json.loads(body) if body.endswith("]") else None)


def test_a_thread_that_cannot_start_costs_only_that_call(local, site, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name.startswith("coderuntime-http"):
            raise RuntimeError("can't start new thread")
        start(thread)

    session, code = local(), f"caps.http.post('{site.url}/', data={{'a': 1}})"
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        assert "can't start a thread" in session.run(code).error.message
    assert site.seen == []
    assert session.run(code).ok


def test_sessions_from_before_timeout_and_raw_still_resume():
    released = {"read": "641167fb854daf9a", "external": "d7f86f9b2f2aaa29"}
    assert all(action.accepts(released[action.effect]) for action in Http().actions.values())


def test_the_result_is_described_once(runtime):
    prompt = runtime.describe()
    assert (prompt.count('"status": int'), prompt.count(") -> HttpResult")) == (1, 7)
    assert '"status": int' in runtime.run("help(caps.http.get)").stdout
