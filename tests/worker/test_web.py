"""requests, httpx, urllib and pandas over `caps.http`."""

import asyncio
import gzip
import importlib.metadata
import io
import json
import socket
from urllib.parse import urlsplit

import pytest
from sessions import records
from stored_logs import replay
from web_server import Site, certified

from coderuntime import Hook, Policy, Redact, Runtime
from coderuntime.capabilities import Files, Http
from coderuntime.core.wire import frames

IMPORTS = "import httpx, requests, urllib.error, urllib.request, urllib3\n"
FETCHES = {
    "requests": "requests.request(method, url, timeout=timeout).content",
    "httpx": "httpx.request(method, url, timeout=timeout).content",
    "async httpx": "(await httpx.AsyncClient().request(method, url, timeout=timeout)).content",
    "urllib": "urllib.request.urlopen(urllib.request.Request(url, method=method), timeout=timeout).read()",
    "urllib3": "urllib3.PoolManager(retries=False).request(method, url, timeout=timeout).data",
}
each_library = pytest.mark.parametrize("library", FETCHES)


@pytest.fixture(scope="module")
def server():
    with Site() as site:
        yield site


@pytest.fixture
def site(server):
    server.seen.clear()
    server.canned.clear()
    return server


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    http = Http(private_hosts=["127.0.0.1", "localhost"], max_bytes=1 << 20)
    policy = Policy(allow=["fs.*", "http.*"], deny=["http.*:http://127.0.0.1:*/shut"])
    files = Files(tmp_path_factory.mktemp("work"))
    with Runtime([http, files], policy=policy, imports=[], audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def session(runtime):
    with runtime.session() as session:
        assert session.run(IMPORTS).calls == []
        yield session


@pytest.fixture
def run(session, site):
    def run(code, **inputs):
        return session.run(code, inputs={"url": site.url, "method": "GET", "timeout": 30, **inputs})

    return run


def value(result):
    assert result.ok, result.observation
    return result.value


@each_library
def test_each_request_is_one_call(run, site, library):
    for method in ("GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"):
        result = run(FETCHES[library], method=method, url=f"{site.url}/a?b=c%26d#part")
        assert [(call.name, call.resources) for call in result.calls] == [
            (f"http.{method.lower()}", (f"{site.url}/a?b=c%26d",))
        ]
        assert value(result) == b"" if method == "HEAD" else json.loads(value(result))["method"] == method
    assert "no action http.purge" in run(FETCHES[library], method="PURGE").error.message


@each_library
def test_a_refusal_is_not_disguised(run, runtime, site, library):
    result = run(FETCHES[library], url=f"{site.url}/shut")
    assert (result.error.kind, result.error.type, len(result.calls)) == ("denied", "PermissionDenied", 1)
    assert f"denies http.get on {site.url}/shut" in result.observation and site.seen == []


def test_without_the_capability_the_refusal_names_it(make_runtime, site):
    with make_runtime(policy=Policy(allow=["*"])).session() as session:
        for fetch in FETCHES.values():
            error = session.run(
                IMPORTS + fetch, inputs={"url": site.url, "method": "GET", "timeout": 5}
            ).error
            assert error.kind == "denied" and "this session has no caps.http" in error.message
    assert site.seen == []


@pytest.mark.parametrize(
    ("library", "types"),
    [
        ("requests", "ConnectionError ReadTimeout ConnectionError ConnectionError"),
        ("httpx", "ConnectError ReadTimeout ReadError ReadError"),
        ("async httpx", "ConnectError ReadTimeout ReadError ReadError"),
        ("urllib", "URLError TimeoutError ConnectionError ConnectionError"),
        ("urllib3", "NewConnectionError ReadTimeoutError ProtocolError ProtocolError"),
    ],
)
def test_a_failure_is_the_librarys_own(run, site, library, types):
    site.canned["/large"] = 200, {}, bytes(2 << 20)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        errors = [
            run(FETCHES[library], url=f"http://127.0.0.1:{deaf.getsockname()[1]}").error,
            run(FETCHES[library], url=f"{site.url}/silent", method="POST", timeout=0.1).error,
            run(FETCHES[library], url=f"{site.url}/drop", method="POST").error,
            run(FETCHES[library], url=f"{site.url}/large").error,
        ]
    assert [error.type for error in errors] == types.split()
    assert all("may have acted" in error.message for error in errors[1:3]) and len(site.seen) == 3
    assert "larger than 1,048,576" in errors[3].message


def test_a_timeout_is_for_each_wait_as_the_libraries_mean_it(run, site):
    assert value(run("requests.get(url + '/drip?bytes=120', timeout=(3, 1)).text")) == "x" * 120


@pytest.mark.parametrize("client", ["requests.Session()", "httpx.Client(follow_redirects=True)"])
def test_sessions_work(run, site, client):
    cookies = ["id=7; Expires=Wed, 21 Oct 2099 07:28:00 GMT", "theme=dark"]
    site.canned["/login"] = 303, {"Set-Cookie": cookies, "Location": "/home"}, b""
    site.canned["/gone"] = (404, "No Such Order"), {"X-RateLimit-Left": "3"}, b"{}"
    code = f"""
with {client} as client:
    client.headers["X-Trace"], client.auth = "on", ("ann", "secret")
    home = client.post(url + "/login", data={{"name": "Åsa"}})
    client.put(url, params={{"q": "a b"}}, json={{"k": "é"}})
    client.post(url, files={{"f": ("f.bin", b"\\xff\\x00")}}, data={{"n": "1"}})
    gone = client.get(url + "/gone")
left = gone.headers["x-ratelimit-left"]
[each.status_code for each in home.history], str(home.url), dict(client.cookies), left
"""
    assert value(result := run(code)) == ([303], f"{site.url}/home", {"id": "7", "theme": "dark"}, "3")
    assert "http.get answered 404, 1 call" in result.observation
    login, home, put, upload, _ = site.seen
    assert (login["body"], home["method"], put["path"]) == ("name=%C3%85sa", "GET", "/?q=a+b")
    assert json.loads(put["body"].encode("latin-1")) == {"k": "é"}
    assert upload["headers"]["content-type"].partition("boundary=")[2] + "--" in upload["body"]
    assert "\r\n\xff\x00\r\n" in upload["body"] and "id=7" in upload["headers"]["cookie"]
    assert (put["headers"]["x-trace"], put["headers"]["authorization"]) == ("on", "Basic YW5uOnNlY3JldA==")
    assert "404 No Such Order" in run("gone.raise_for_status()").error.message.replace("Client Error: ", "")
    assert "cookie" not in value(run("caps.http.get(url)['json']['headers']"))


def test_each_redirect_is_decided(run, site):
    assert (
        value(run("requests.get(url + '/?to=/shut', allow_redirects=False).headers['Location']")) == "/shut"
    )
    for fetch in (
        "requests.get(url)",
        "httpx.get(url, follow_redirects=True)",
        "urllib.request.urlopen(url)",
    ):
        result = run(fetch, url=f"{site.url}/?to=/shut")
        assert result.error.kind == "denied" and [call.status for call in result.calls] == ["ok", "denied"]
    assert "/shut" not in [seen["path"] for seen in site.seen]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("text/csv", "né,1\r\n".encode()),
        ("text/csv", "né,1\r\n".encode("utf-8-sig")),
        ("text/csv", "né,1\r\n".encode("cp1252")),
        ("text/csv; charset=cp1252", "né,€".encode("cp1252")),
        ("text/csv; charset=shift_jis", "表".encode("shift_jis")),
        ("text/csv; charset=UTF-16", "né".encode("utf-16-le")),
        ("text/csv; charset=nonsense", b"a"),
        *(("text/csv", "\ufeffné".encode(each)) for each in ("utf-16-le", "utf-16-be", "utf-32-le")),
        ("image/png", bytes(range(256))),
        ("application/json", b'{"a":  [1.0, 1e999, "\\ud800"]}'),
        ("text/plain", b""),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_a_body_arrives_byte_for_byte(run, site, kind, body):
    site.canned["/"] = 200, {"Content-Type": kind}, body
    assert [value(run(fetch)) for fetch in FETCHES.values()] == [body] * len(FETCHES)


def test_compression_and_streams(run, site):
    site.canned["/"] = 200, {"Content-Encoding": "gzip"}, gzip.compress(b"a\nb\n" * 999)
    code = """
import gzip
with requests.get(url, stream=True) as response, httpx.stream("GET", url) as other:
    found = [len(list(response.iter_content(1000))), len(list(other.iter_lines()))]
found + [len(gzip.decompress(urllib.request.urlopen(url).read())), dict(response.headers)["Content-Encoding"]]
"""
    assert value(run(code)) == [4, 1998, 3996, "gzip"]
    assert [seen["headers"]["accept-encoding"] for seen in site.seen] == ["gzip, deflate"] * 2 + ["identity"]
    for library, name in (("requests", "data"), ("httpx", "content")):
        assert (
            value(run(f"{library}.post(url + '/up', {name}=iter([b'a', b'b' * 20])).json()['body']"))
            == "a" + "b" * 20
        )


def test_a_mounted_adapter_retries_as_it_was_told(run, site):
    code = """
from requests.adapters import HTTPAdapter
from requests.packages.urllib3.util.retry import Retry
client = requests.Session()
client.mount("http://", HTTPAdapter(max_retries=Retry(total=2, status_forcelist=[502])))
client.get(url).status_code
"""
    site.canned["/"] = [(502, {}, b"")] * 5
    assert run(code).error.type == "RetryError" and value(run(code)) == 200 and len(site.seen) == 6
    refused = run(code, url=f"{site.url}/shut")
    assert (refused.error.kind, len(refused.calls)) == ("denied", 1)


def test_urllib_has_its_errors_cookies_and_downloads(run, site):
    site.canned |= {"/gone": (404, {"Set-Cookie": "id=7"}, b"why"), "/file": (200, {}, b"\x00\xff")}
    code = """
import http.cookiejar
opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar()))
try:
    opener.open(url + "/gone")
except urllib.error.HTTPError as error:
    found = error.code, error.reason, error.read()
opener.open(url, data=b"a=1")
urllib.request.urlretrieve(url + "/file", "saved.bin")
found, caps.fs.read_bytes("saved.bin"), open(urllib.request.urlretrieve(url + "/file")[0], "rb").read()
"""
    assert value(run(code)) == ((404, "Not Found", b"why"), b"\x00\xff", b"\x00\xff")
    assert (site.seen[1]["headers"]["cookie"], site.seen[1]["body"]) == ("id=7", "a=1")


def test_async_requests_overlap(run, site):
    code = """
import asyncio
async with httpx.AsyncClient(base_url=url) as client:
    replies = await asyncio.gather(*[client.get("/drip?bytes=30") for _ in range(4)])
[len(reply.text) for reply in replies]
"""
    assert value(run(code)) == [30] * 4 and len({seen["port"] for seen in site.seen}) > 1


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("requests.get(url, proxies={'http': url})", "no proxy"),
        ("requests.get(url.replace('http', 'https'), proxies={'https': url})", "no proxy"),
        ("httpx.get(url, proxy=url)", "no proxy"),
        ("urllib.request.build_opener(urllib.request.ProxyHandler({'http': url})).open(url)", "no proxy"),
        ("requests.get(url, cert='client.pem')", "Leave cert= out"),
        ("httpx.Client(cert='client.pem')", "Leave cert= out"),
        ("requests.get(url, headers={'Host': 'other.test'})", "the host's to set"),
    ],
)
def test_what_the_host_will_not_do_gets_advice(run, site, code, words):
    error = run(code).error
    assert error.kind in ("restricted", "invalid_call") and words in error.message and site.seen == []


def test_the_host_checks_certificates_whatever_verify_says(runtime, session, tmp_path):
    fetches = (
        "requests.get(url, verify=False)",
        "httpx.get(url, verify=False)",
        "urllib.request.urlopen(url)",
    )
    tls = certified(tmp_path, "localhost")
    trusting = Http(private_hosts=["localhost"], ca_file=tmp_path / "cert")
    with Site(tls) as site, runtime.session(capabilities=[trusting]) as other:
        inputs = {"url": f"https://localhost:{site.server_port}"}
        errors = [session.run(fetch, inputs=inputs).error for fetch in fetches]
        assert [error.type for error in errors] == ["SSLError", "ConnectError", "URLError"] and not site.seen
        assert all("ca_file" in error.message for error in errors)
        result = other.run(IMPORTS + "\n".join(fetches), inputs=inputs)
    assert ([call.name for call in result.calls], result.error, result.stderr) == (["http.get"] * 3, None, "")


def test_credentials_and_hooks_hold(make_runtime, site):
    def hide(call, result):
        if call.resources[0].endswith("/all"):
            return Redact("withheld by the auditor")
        return Redact({**result, "text": result["text"].replace("salary", "hidden"), "json": None})

    http = Http(credentials={site.url: {"Authorization": "Bearer s3cr3t-token"}})
    runtime = make_runtime([http], policy=Policy(allow=[f"http.*:{site.url}/**"]), hooks=[Hook(after=hide)])
    site.canned["/go"] = 302, {"Location": "/salary?k=%733cr3t-token", "Set-Cookie": "id=minted"}, b""
    code = (
        "import requests\nr = requests.get(url + '/go')\nr.json(), dict(r.history[0].headers), len(r.cookies)"
    )
    result = runtime.run(code, inputs={"url": site.url})
    assert value(result) and site.seen[1]["headers"]["authorization"] == "Bearer s3cr3t-token"
    assert value(result)[0]["path"].startswith("/hidden") and "3cr3t" not in result.observation
    assert "minted" not in result.observation
    assert "by the auditor" in runtime.run(f"import httpx\nhttpx.get('{site.url}/all')").error.message


def test_a_session_pauses_resumes_and_replays(make_runtime, site):
    policy = Policy(allow=[f"http.*:{site.url}/**"], ask=[f"http.delete:{site.url}/**"])
    runtime = make_runtime([Http()], policy=policy, approver="pause")
    site.canned["/login"] = 200, {"Set-Cookie": "id=7; Max-Age=600"}, b""
    code = """
client = requests.Session()
client.post(url + "/login", files={"f": b"1"})
httpx.post(url, files={"f": b"2"})
urllib.request.urlopen(url)
"""
    with runtime.session() as session:
        assert session.run(IMPORTS + code, inputs={"url": site.url}).ok
        (request,) = session.run(
            "client.put(url, files={'f': b'3'})\nclient.delete(url).json()['headers']"
        ).pending
    runtime.decide(session.id, request.id, True)
    with runtime.resume(session.id) as again:
        headers = value(asyncio.run(again.aproceed()))
    assert headers["cookie"] == "id=7" and "python" not in headers["user-agent"].lower()
    assert [seen["method"] for seen in site.seen] == ["POST", "POST", "GET", "PUT", "DELETE"]
    assert replay(session.log).calls == 5 and len(site.seen) == 5


@pytest.mark.parametrize("level", [1, 2])
def test_a_log_from_when_they_were_refused_still_replays(runtime, site, monkeypatch, level):
    code = """
import importlib
for name in ("requests", "httpx", "urllib.request", "http.client", "ssl"):
    try:
        importlib.import_module(name)
    except ImportError as error:
        caps.http.post(url, data=str(error))
"""
    with monkeypatch.context() as patch, runtime.session() as session:
        patch.setattr(frames, "LEVEL", level)
        patch.setattr(
            frames, "RunHead", lambda *a, head=frames.RunHead, **k: head(*a, **{"level": level} | k)
        )
        assert session.run(code, inputs={"url": site.url}).ok
    assert ["no direct network access" in seen["body"] for seen in site.seen] == [True] * 5
    assert records(session.log, "run.start")[0]["level"] == level and replay(session.log).calls == 5
    with runtime.resume(session.id) as again:
        assert value(again.run("import requests\nrequests.get(url).status_code")) == 200


def test_a_session_that_does_not_ask_loads_none_of_them(make_runtime):
    code = "import sys\nassert not {'requests', 'httpx', 'urllib3', 'http.client'} & set(sys.modules)"
    assert make_runtime(_language=False).run(code).ok


@pytest.mark.parametrize(
    "options",
    [{"_layers": ("rlimits", "seccomp")}, {"isolation": "process", "imports": ["httpx", "requests"]}],
    ids=str,
)
def test_they_go_through_the_gate_on_any_machine(make_runtime, site, options):
    site.canned["/"] = 200, {}, "né à Orléans".encode("cp1252")
    runtime = make_runtime([Http()], policy=Policy(allow=[f"http.get:{site.url}/**"]), **options)
    code = IMPORTS + "\n".join([*FETCHES.values(), "requests.get(url).text"])
    result = runtime.run(code, inputs={"url": site.url, "method": "GET", "timeout": 30})
    assert "Orl" in value(result) and len(result.calls) == len(site.seen) == len(FETCHES) + 1


def test_pandas_reads_urls(make_runtime, site):
    pytest.importorskip("pyarrow")
    pandas = pytest.importorskip("pandas")
    frame, workbook = pandas.DataFrame({"name": ["é"], "n": [1]}), io.BytesIO()
    frame.to_excel(workbook, index=False)
    table = frame.to_csv(index=False)
    site.canned |= {
        "/a.csv": (200, {}, table.encode("utf-8-sig")),
        "/a.csv.gz": (200, {}, gzip.compress(table.encode())),
        "/b.csv.gz": (200, {"Content-Encoding": "gzip"}, gzip.compress(table.encode())),
        "/a.json": (200, {}, frame.to_json().encode()),
        "/a.xlsx": (200, {}, workbook.getvalue()),
        "/a.parquet": (200, {}, frame.to_parquet()),
    }
    runtime = make_runtime([Http()], policy=Policy(allow=[f"http.get:{site.url}/*.*"]), imports=["pandas"])
    code = """
import pandas as pd
readers = [pd.read_csv] * 3 + [pd.read_json, pd.read_excel, pd.read_parquet]
[read(url + path).to_dict("records") for read, path in zip(readers, paths)]
"""
    with runtime.session() as session:
        result = session.run(code, inputs={"url": site.url, "paths": [*site.canned]})
        assert value(result) == [[{"name": "é", "n": 1}]] * 6
        assert len(result.calls) == len(site.seen)
        assert session.run("pd.read_csv(url + '/other')").error.kind == "denied"


def test_their_versions_can_be_looked_up(run):
    code = "from importlib.metadata import requires, version\n[*map(version, names)], requires('httpx')"
    names = ["requests", "HTTPX", "urllib3", "charset-normalizer"]
    expected = [*map(importlib.metadata.version, names)], importlib.metadata.requires("httpx")
    assert value(result := run(code, names=names)) == expected and result.calls == []
    assert run("version('pytest')").error.type == "PackageNotFoundError"


@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_a_get_with_a_body_is_told_what_to_do(run, site, library):
    error = run(f"{library}.request('GET', url, json={{'page': 1}})").error
    assert (error.type, site.seen) == ("InvalidCall", []) and "Use params=, or POST" in error.message


def test_clients_responses_and_named_tuples_come_back_from_a_checkpoint(runtime, site):
    site.canned["/login"] = 200, {"Set-Cookie": "id=7"}, b"in"
    before = """
clients = requests.Session(), httpx.Client()
replies = [each.get(url + "/login") for each in clients]
urllib.request.install_opener(urllib.request.build_opener(urllib.request.HTTPCookieProcessor()))
with urllib.request.urlopen(url + "/login") as opened:
    body = opened.read()
"""
    after = """
[each.get(url) for each in clients], urllib.request.urlopen(url)
[each.text for each in replies], opened.status, opened.headers['set-cookie'], row._replace(path="/b").path
"""
    with runtime.session() as session:
        value(session.run(IMPORTS + before, inputs={"url": site.url, "row": urlsplit("ftp://a")}))
    site.seen.clear()
    with runtime.resume(session.id) as resumed:
        assert (resumed.recovery.checkpoint, resumed.recovery.replayed) == (1, 0), resumed.recovery.fallback
        assert value(resumed.run(after)) == (["in", "in"], 200, "id=7", "/b")
    assert [seen["headers"]["cookie"] for seen in site.seen] == ["id=7"] * 3
