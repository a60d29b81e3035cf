import re

import httpx
import pytest
from service.serving import CLIENT

from coderuntime.service.guard import Site


@pytest.fixture(scope="module")
def new_database():
    return lambda: None


@pytest.mark.parametrize("header", [None, "Bearer wrong", "Bearer", f"Basic {CLIENT}", CLIENT])
def test_every_api_route_needs_a_token(served, header):
    with httpx.Client(base_url=served.url, trust_env=False, verify=False) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        assert len(paths) > 10
        for path, operations in paths.items():
            for method, operation in operations.items():
                headers = {"Authorization": header} if header else {}
                response = stranger.request(method, re.sub(r"{\w+}", "x", path), headers=headers)
                assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
                assert operation["security"] == [{"HTTPBearer": []}]
        assert stranger.get("/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "other.example", "Origin": "http://other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_another_host_or_origin_is_refused_even_with_the_token(served, headers):
    assert served.client.post("/api/tasks", json={"code": "1"}, headers=headers).status_code == 403
    assert served.client.get("/", headers=headers).status_code == 403
    assert served.client.get("/api/tasks", headers={"Origin": served.url}).json()["tasks"] == []


@pytest.mark.parametrize(
    ("site", "host", "known"),
    [
        (Site(), "localhost:8000", True),
        (Site(), "LOCALHOST", True),
        (Site(), "[::1]:8000", True),
        (Site(), "", False),
        (Site(), "127.0.0.1.example", False),
        (Site(), "localhost@other.example", False),
        (Site(), "localhost:80:80", False),
        (Site(), "192.0.2.1", False),
        (Site("0.0.0.0"), "192.0.2.1:8000", True),
        (Site("0.0.0.0"), "other.example", False),
        (Site(names=("tasks.example",)), "tasks.example:443", True),
        (Site(names=("tasks.example",)), "my.tasks.example", False),
    ],
)
def test_the_names_that_a_server_goes_by(site, host, known):
    assert site.has_host(host) is known


def test_a_page_behind_a_proxy_that_rewrites_host_is_the_servers_own():
    site = Site(names=("tasks.example",))
    assert site.has_origin("https://tasks.example", "127.0.0.1:8000")
    assert not site.has_origin("https://tasks.example:444", "127.0.0.1:8000")


def test_an_oversized_body_gets_413_with_or_without_a_length(served):
    parts = [b'{"code": "', *[b" " * (1 << 20)] * 5, b'"}']
    for content in (b"".join(parts), iter(parts), b"".join(parts[:3] + parts[-1:])):
        assert served.client.post("/api/tasks", content=content).status_code == 413
    assert served.client.get("/api/tasks").json()["tasks"] == []


def test_only_the_pages_own_files_are_served(served):
    assert "frame-ancestors 'none'" in served.client.get("/").headers["Content-Security-Policy"]
    for path in ("/assets/..%2Ftokens.py", "/assets/%2e%2e", "/docs", "/view/guess"):
        assert served.client.get(path).status_code == 404


def test_a_wrong_method_is_told_all_the_right_ones(served):
    response = served.client.put("/api/tasks")
    assert (response.status_code, response.headers["Allow"]) == (405, "GET, POST")
