import asyncio
import threading
from ipaddress import ip_address

import pytest
from sessions import eventually
from web_server import certified

from coderuntime import Policy
from coderuntime.capabilities import Http
from coderuntime.capabilities.http import connections, exchange


def ports(site):
    """The connections that requests came on, numbered in order."""
    found = [seen["port"] for seen in site.seen]
    return [[*dict.fromkeys(found)].index(port) for port in found]


def get(session, url):
    return session.call("http.get", {"url": url})


@pytest.fixture
def patient(monkeypatch):
    """However slow this machine is, a connection stays fresh."""
    monkeypatch.setattr(connections, "FRESH_SECONDS", 60)


def test_a_connection_serves_one_session_and_keeps_no_cookie(make_runtime, site, patient):
    site.canned["/login"] = 200, {"set-cookie": "id=7"}, b""
    runtime = make_runtime([Http()], policy=Policy(allow=[f"http.*:{site.url}/**"]))
    with runtime.session() as first, runtime.session() as second:
        code = "caps.http.get(url + '/login'); caps.http.post(url + '/?to=/next'); n = 1"
        assert first.run(code, inputs={"url": site.url}).ok
        assert get(second, site.url).ok and get(first, site.url).ok
        assert ports(site) == [0, 0, 0, 1, 0]
        assert not any("cookie" in seen["headers"] for seen in site.seen)
        first.close()
        assert eventually(lambda: len(site.open) == 1)
    assert eventually(lambda: not site.open) and "stateful" not in first.log.read_text()
    with runtime.resume(first.id) as again:
        assert again.run("n, caps.http.get(url)['status']").value == (1, 200)
    assert ports(site)[5:] == [2]


def test_a_kept_connection_gets_round_no_check(local, site, monkeypatch):
    answers = ["127.0.0.1", "127.0.0.1", "127.0.0.2", "127.0.0.3"]

    async def resolve(host, port):
        return [ip_address(answers.pop(0))]

    monkeypatch.setattr(exchange, "resolve", resolve)
    session, url = local(private_hosts=["127.0.0.1", "127.0.0.3"]), f"http://api.test:{site.server_port}/"
    assert get(session, url).ok and get(session, url).ok
    assert get(session, url).error.kind == "denied"
    with type(site)(address=("127.0.0.3", site.server_port)) as moved:
        assert get(session, url).ok and len(moved.seen) == 1
    assert ports(site) == [0, 0]


def test_a_connection_is_not_lent_to_another_name(local, serve, names, tmp_path):
    site = serve(certified(tmp_path, "api.test"))
    good, other = (f"https://{name}.test:{site.server_port}" for name in ("api", "other"))
    tokens = iter(["first-token", "second-token"])
    session = local(ca_file=tmp_path / "cert", credentials={good: {"x-key": lambda context: next(tokens)}})
    assert get(session, good).ok
    assert "CERTIFICATE_VERIFY_FAILED" in get(session, other).error.message
    assert get(session, good).ok and ports(site) == [0, 0]
    assert [seen["headers"]["x-key"] for seen in site.seen] == ["first-token", "second-token"]


def test_only_a_read_is_sent_again_when_a_kept_connection_dies(local, site, patient):
    session = local()
    site.canned = {"/read": ["drop"], "/pay": ["drop"]}
    assert get(session, site.url).ok and get(session, f"{site.url}/read").ok
    assert session.call("http.post", {"url": f"{site.url}/pay"}).calls[0].status == "unknown"
    assert not get(session, f"{site.url}/drop").ok  # On a new connection, that is the server's answer.
    assert [seen["path"] for seen in site.seen] == ["/", "/read", "/read", "/pay", "/drop"]


def test_an_effect_avoids_a_connection_that_is_closed_or_may_soon_be(local, site, patient, monkeypatch):
    session = local()
    assert get(session, site.url).ok
    site.hang_up()
    assert eventually(lambda: not site.open) and session.call("http.post", {"url": site.url}).ok
    monkeypatch.setattr(connections, "FRESH_SECONDS", 0)
    assert session.call("http.post", {"url": site.url}).ok and ports(site) == [0, 1, 2]


def test_a_reply_that_was_cut_short_leaves_nothing_for_the_next(local, site):
    session = local(max_bytes=1000)
    site.canned["/large"] = 200, {}, b"x" * 1_000_000
    assert not get(session, f"{site.url}/large").ok
    assert get(session, f"{site.url}/next").value["json"]["path"] == "/next" and ports(site) == [0, 1]


def test_idle_connections_are_bounded_in_number_and_time(local, site, monkeypatch):
    monkeypatch.setattr(connections, "MOST_IDLE", 3)
    code = f"caps.http.get.map(['{site.url}/drip?bytes=20'] * 12)"
    with local() as session:
        assert session.run(code).ok and max(ports(site)) > 3
        assert eventually(lambda: len(site.open) == 3)
    assert eventually(lambda: not site.open)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.01)
    assert get(local(), site.url).ok and eventually(lambda: not site.open)


def test_all_sessions_together_keep_only_so_many(local, site, monkeypatch):
    monkeypatch.setattr(connections, "_room", room := threading.Semaphore(2))
    sessions = [local() for _ in range(4)]
    assert all(get(each, site.url).ok for each in sessions) and eventually(lambda: len(site.open) == 2)
    for each in sessions:
        each.close()
    assert eventually(lambda: not site.open and room._value == 2)


def test_connections_end_with_the_callers_event_loop(local, site):
    session, code = local(), f"[caps.http.get('{site.url}')['status'] for _ in 'ab']"
    for _ in range(2):
        assert asyncio.run(session.arun(code)).value == [200, 200] and eventually(lambda: not site.open)
    assert ports(site) == [0, 0, 1, 1]


@pytest.mark.parametrize("path", ["/silent", "/drip"])
def test_a_call_that_times_out_closes_its_connection(local, site, path):
    session = local()
    assert get(session, site.url).ok
    assert not session.call("http.get", {"url": site.url + path, "timeout": 0.2}).ok
    assert eventually(lambda: not site.open) and ports(site) == [0, 0]
