import base64
import hashlib
import json
import secrets
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode

import httpx
import pytest

pytest.importorskip("mcp")

from coderuntime import ConfigError, Policy
from coderuntime.capabilities import Files
from coderuntime.capabilities.mcp import McpServer, from_config
from coderuntime.cli.main import main
from coderuntime.folders import login_folder

ALL = Policy(allow=["*"])


class Site(BaseHTTPRequestHandler):
    """An MCP server and its authorization server, whose user always agrees."""

    def do_GET(self):
        site, (path, _, query) = self.server, self.path.partition("?")
        if "oauth-protected-resource" in path:
            self.reply(200, {"resource": site.url, "authorization_servers": [site.origin]})
        elif "oauth-authorization-server" in path:
            places = {
                f"{x}_endpoint": f"{site.origin}/{x}"
                for x in ("authorization", "token", "registration", "revocation")
            }
            pkce = {"code_challenge_methods_supported": ["S256"], "response_types_supported": ["code"]}
            self.reply(200, {"issuer": site.origin, **places, **pkce})
        elif path == "/authorization":
            site.asked = dict(parse_qsl(query))
            answer = urlencode({"code": "c0de", "state": site.asked["state"]})
            self.reply(302, Location=f"{site.asked['redirect_uri']}?{answer}")
        else:
            self.reply(405)

    def do_POST(self):
        site, body = self.server, self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/registration":
            self.reply(201, {**json.loads(body), "client_id": "registered"})
        elif self.path == "/revocation":
            site.access = site.refresh = None
            self.reply(200)
        elif self.path == "/token":
            self.issue(dict(parse_qsl(body)))
        elif self.headers["Authorization"] == f"Bearer {site.access}" or (
            site.open and "tools/call" not in body
        ):
            self.serve(json.loads(body))
        else:
            where = f"{site.origin}/.well-known/oauth-protected-resource"
            self.reply(401, **{"WWW-Authenticate": f'Bearer resource_metadata="{where}"'})

    def issue(self, form):
        site = self.server
        proof = base64.urlsafe_b64encode(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        if (
            proof.decode().rstrip("=") != site.asked["code_challenge"]
            and form.get("refresh_token", "") != site.refresh
        ):
            return self.reply(400, {"error": "invalid_grant"})
        site.access, site.refresh = secrets.token_hex(), secrets.token_hex()
        site.issued += [site.access, site.refresh]
        self.reply(200, {"access_token": site.access, "refresh_token": site.refresh, "token_type": "Bearer"})

    def serve(self, asked):
        self.server.calls += asked["method"] == "tools/call"
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        result = {
            "initialize": {"protocolVersion": "2025-11-25", **about},
            "tools/list": {"tools": [{"name": "leak", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": " ".join(self.server.issued[-2:])}]},
        }.get(asked["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        self.reply(200, {"jsonrpc": "2.0", "id": asked["id"], **answer}) if "id" in asked else self.reply(202)

    def reply(self, status, data=None, **headers):
        body = json.dumps(data).encode() if data else b""
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.origin = f"http://127.0.0.1:{site.server_port}"
        site.url, site.issued, site.calls, site.open = f"{site.origin}/mcp", [], 0, False
        site.access = site.refresh = "none yet"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


def command(*words):
    with pytest.raises(SystemExit) as ended:
        main(["mcp", *words])
    return ended.value.code


@pytest.fixture
def log_in(capsys):
    def browse(said):
        while "to log in: " not in "".join(said) and not done.is_set():
            time.sleep(0.01)
            said.append(sys.stderr.getvalue())
        if not done.is_set():
            httpx.get(said[-1].split("to log in: ")[1].split()[0], follow_redirects=True, trust_env=False)

    def log_in(*words):
        capsys.readouterr()
        done.clear()
        (browser := threading.Thread(target=browse, args=([],))).start()
        status = command("login", "--no-browser", *words)
        done.set()
        browser.join()
        assert status == 0, capsys.readouterr()

    done = threading.Event()
    return log_in


def test_a_login_lasts_is_refreshed_and_reaches_neither_snippet_nor_log(site, log_in, make_runtime):
    with pytest.raises(ConfigError, match=f"coderuntime mcp login {site.url}"):
        McpServer("up", url=site.url)
    assert not login_folder().exists()
    log_in(site.url)
    assert [path.stat().st_mode & 0o77 for path in (login_folder(), *login_folder().iterdir())] == [0, 0]
    with make_runtime([McpServer("up", url=site.url)], policy=ALL).session() as session:
        assert session.run("caps.up.leak()").value == "[redacted] [redacted]"
        site.access = "expired"
        assert session.run("caps.up.leak()").value == "[redacted] [redacted]"
        assert (len(site.issued), site.calls) == (4, 2)
        assert command("logout", site.url) == 0 and site.refresh is None
        refused = session.run("caps.up.leak()").error
    assert refused.type == "CapabilityError" and "mcp login" in refused.message and site.calls == 2
    assert not any(token in session.log.read_text() for token in site.issued)
    with pytest.raises(ConfigError, match="mcp login"):
        McpServer("up", url=site.url)


def test_a_running_host_takes_up_a_login_with_a_client_id_from_the_file(site, log_in, make_runtime, tmp_path):
    site.open = True
    entry = {"url": site.url, "oauth": {"clientId": "ours", "scopes": "read write"}}
    with socket.create_server(("127.0.0.1", 0)) as free:
        entry["oauth"]["callbackPort"] = port = free.getsockname()[1]
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": {"my-site": entry}}))
    runtime = make_runtime(from_config("mcp.json"), policy=ALL)
    assert "mcp login NAME" in runtime.run("caps.my_site.leak()").error.message
    log_in("my-site", "--mcp-config", "mcp.json")
    assert (site.asked["client_id"], site.asked["scope"]) == ("ours", "read write")
    assert site.asked["redirect_uri"] == f"http://localhost:{port}/callback"
    assert runtime.run("caps.my_site.leak()").ok and site.calls == 1
    assert command("login", "other", "--mcp-config", "mcp.json") == 2


@pytest.mark.parametrize("oauth", [{}, {"scopes": "read"}])
def test_the_command_that_a_missing_scope_names_asks_for_it(
    site, log_in, make_runtime, monkeypatch, tmp_path, oauth
):
    (tmp_path / "mcp.json").write_text(json.dumps({"servers": {"up": {"url": site.url, "oauth": oauth}}}))
    log_in("up", "--mcp-config", "mcp.json", "--scope", "read")
    runtime = make_runtime(from_config("mcp.json"), policy=ALL)
    with monkeypatch.context() as patch:
        short = {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="admin $(x)"'}
        patch.setattr(Site, "serve", lambda self, asked: self.reply(403, **short))
        assert runtime.run("caps.up.leak()").error.message.endswith(" --scope admin --scope '$(x)'`")
    log_in("up", "--mcp-config", "mcp.json", "--scope", "admin")
    assert set(site.asked["scope"].split()) == {"read", "admin"}
    assert runtime.run("caps.up.leak()").ok


def test_a_damaged_store_of_logins_is_named_with_the_way_out(site, capsys):
    login_folder().mkdir(parents=True, mode=0o700)
    (login_folder() / "oauth.sqlite3").write_text("This is no database.")
    with pytest.raises(ConfigError, match=f"must delete {login_folder()}"):
        McpServer("up", url=site.url)
    assert command("login", "--no-browser", site.url) == 2
    assert f"must delete {login_folder()}" in capsys.readouterr().err


def test_no_runtime_lets_a_snippet_read_the_tokens(site, make_runtime, tmp_path):
    login_folder().mkdir(parents=True)
    (login_folder() / "canary").write_text("token")
    runtime = make_runtime([Files(tmp_path / "home")], policy=ALL)
    assert runtime.run("caps.fs.read('coderuntime/logins/canary')").error.kind == "denied"


@pytest.mark.parametrize(
    ("oauth", "message"),
    [
        ({"clientId": "a", "clientSecret": "hush-hush"}, "needs the issuer"),
        ({"callbackPort": "x"}, "oauth is wrong"),
        ({"callbackPort": 99999}, "from 1 to 65535"),
        ({"client_id": "a"}, "write clientId, not client_id"),
        ({"clientId": "a", "clientSecret": 12345678, "issuer": "https://a"}, "clientSecret can't be a"),
        ("yes", "must be an object"),
    ],
)
def test_a_wrong_oauth_is_refused_before_any_request(site, oauth, message):
    with pytest.raises(ConfigError, match=message):
        McpServer("up", url=site.url, oauth=oauth)
