import threading
import time
from email.utils import formatdate

import pytest
from sessions import eventually, records

from coderuntime import CallRecord, Limits, Policy, Result
from coderuntime.api.observation import observe
from coderuntime.capabilities import Http
from coderuntime.capabilities.http.retries import pause

NOW = "Fri, 01 Jan 2027 08:00:00 GMT"


def busy(after="0", status=429):
    return status, {"retry-after": after}, b"busy"


@pytest.mark.parametrize(
    ("after", "seconds"),
    [
        ("0", 0),
        (" 120 ", 120),
        ("1.5", 1.5),
        ("9" * 400, float("inf")),
        ("Fri, 01 Jan 2027 08:00:07 GMT", 7),
        ("Friday, 01-Jan-27 08:00:07 GMT", 7),
        ("Fri Jan  1 08:00:07 2027", 7),
        ("Thu, 31 Dec 2026 08:00:00 GMT", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_retry_after_is_seconds_or_a_date(after, seconds):
    assert pause({"retry-after": after, "date": NOW}, 0) == seconds


def test_without_the_servers_clock_a_date_goes_by_ours():
    assert 900 < pause({"retry-after": formatdate(time.time() + 1000, usegmt=True)}, 0) <= 1000


@pytest.mark.parametrize("after", ["", "-1", "nan", "soon", "٣", "Fri, 99 Jan 99999999999 08:00:00 GMT"])
def test_without_a_usable_one_the_wait_doubles(after):
    assert 0.25 <= pause({"retry-after": after}, 0) < 0.5 <= pause({"retry-after": after}, 1) < 1


@pytest.mark.parametrize("method", ["get", "head", "options"])
def test_a_read_is_retried_and_each_attempt_is_logged(local, site, method):
    session, site.canned["/"] = local(max_redirects=1), [busy("0.05"), busy(status=503)]
    result = session.run(f"caps.http.{method}('{site.url}/go?to=/')['status']")
    assert result.observation == "200" and site.seen[2]["at"] - site.seen[1]["at"] >= 0.05
    session.close()
    (details,) = (end["details"] for end in records(session.log, "call.end"))
    attempts = [(each["status"], each.get("wait")) for each in details["requests"]]
    assert attempts == [(302, None), (429, 0.05), (503, 0), (200, None)] and details["attempts"] == 3


def test_nothing_else_is_retried(local, site):
    session = local()
    for method, status in (("post", 429), ("put", 503), ("patch", 429), ("delete", 503), ("get", 500)):
        site.canned["/"] = busy(status=status)
        assert session.call(f"http.{method}", {"url": site.url}).value["status"] == status
    assert len(site.seen) == 5


@pytest.mark.parametrize(
    ("settings", "args", "replies", "sent"),
    [
        ({}, {}, [busy()] * 9, 4),
        ({"retries": 0}, {}, [busy()], 1),
        ({}, {}, [busy("3600")], 1),
        ({"timeout": 5}, {"timeout": 100}, [busy("6")], 1),
        ({}, {"timeout": 5}, [busy("6")], 1),
        ({}, {"timeout": 5, "raw": True}, [busy("6")], 1),
        ({}, {}, [busy(), "drop", "drop"], 3),
    ],
)
def test_the_last_reply_is_the_result(local, site, settings, args, replies, sent):
    site.canned["/"] = list(replies)
    value = local(**settings).call("http.get", {"url": site.url, **args}).value
    assert (value["status"], value["text"], len(site.seen)) == (429, "busy", sent)


def test_no_wait_passes_the_runs_deadline(runtime, site):
    site.canned["/"] = [busy("20")]
    with runtime.session(
        capabilities=[Http(private_hosts=["127.0.0.1"])], limits=Limits(wall_seconds=15)
    ) as session:
        assert session.run(f"caps.http.get('{site.url}')['status']").value == 429


def test_a_wait_can_be_cancelled(local, site):
    session, site.canned["/"] = local(), busy("25")
    threading.Thread(
        target=lambda: eventually(lambda: site.seen) and (time.sleep(0.3), session.cancel())
    ).start()
    assert session.run(f"caps.http.get('{site.url}')").error.kind == "cancelled"
    session.close()
    assert records(session.log, "call.end")[0]["details"]["requests"][0]["status"] == 429
    assert eventually(lambda: not site.open) and len(site.seen) == 1


def test_a_call_takes_a_timeout(local, site):
    session = local()
    read, write = (
        session.call(f"http.{m}", {"url": f"{site.url}/drip", "timeout": 0.3}) for m in ("get", "put")
    )
    assert "within 0.3 s" in read.error.message and write.calls[0].status == "unknown"
    for timeout in (0, -1, float("nan")):
        assert session.call("http.get", {"url": site.url, "timeout": timeout}).error.kind == "invalid_call"
    assert len(site.seen) == 2


def test_the_observation_mentions_bad_replies_also_when_rebuilt(make_runtime, site):
    site.canned = {"/a": (404, {}, b""), "/b": (404, {}, b""), "/c": (500, {}, b"")}
    runtime = make_runtime([Http()], policy=Policy(allow=[f"http.*:{site.url}/**"]))
    with runtime.session() as session:
        assert session.call("http.get", {"url": f"{site.url}/a"}).observation.startswith('{"status":404')
        code = "caps.http.get.map([url + p for p in ('/a', '/', '/b')]); caps.http.post(url + '/c'); 7"
        observation = session.run(code, inputs={"url": site.url}).observation
    assert observation.splitlines() == [
        f"http.get answered 404, 2 calls: {site.url}/a, {site.url}/b",
        f"http.post answered 500, 1 call: {site.url}/c",
        "7",
    ]
    with runtime.resume(session.id) as again:
        assert again.proceed().observation == observation


def test_the_observation_stays_short_at_ten_thousand_calls():
    calls = [
        CallRecord(n, "http.get", {}, (f"https://a.test/{n}?{'q' * 500}",), "read", 1, "allow", status="ok")
        for n in range(10_000)
    ]
    for call in calls:
        call.remark = f"answered {400 + call.call % 100}"
    text = observe(Result("ok", calls=calls), "7", 8000)
    assert len(text) < 600 and text.startswith("http.get answered 400, 100 calls: https://a.test/0?")
    assert text.endswith("9,500 more calls with other remarks\n7")
