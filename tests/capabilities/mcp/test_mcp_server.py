import contextlib
import gc
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from drawn import dot, encoded
from sessions import until

pytest.importorskip("mcp")

from coderuntime import ConfigError, Policy, Runtime
from coderuntime.capabilities import Files
from coderuntime.capabilities.mcp import McpServer, from_config

UPSTREAM = str(Path(__file__).with_name("upstream.py"))
TOKEN = "upstream-t0ken"
POLICY = Policy(allow=["up.*"], deny=["up.read_resource:notes://shut/**"])


@contextlib.contextmanager
def over_http(journal, listener):
    command = [sys.executable, UPSTREAM, journal, str(listener.fileno())]
    with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
        try:
            yield process
        finally:
            process.kill()


def address(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    journal = tmp_path_factory.mktemp("remote") / "journal"
    with socket.create_server(("127.0.0.1", 0)) as listener, over_http(journal, listener):
        yield address(listener), journal


@pytest.fixture(scope="module", params=["stdio auto", "http auto", "http legacy"])
def up(request, remote, tmp_path_factory):
    transport, protocol = request.param.split()
    folder = tmp_path_factory.mktemp("up")
    if transport == "http":
        journal, how = remote[1], {"url": remote[0], "headers": {"Authorization": f"Bearer {TOKEN}"}}
    else:
        journal = folder / "journal"
        how = {"command": sys.executable, "args": [UPSTREAM, journal], "env": {"API_TOKEN": TOKEN}}
    server = McpServer("up", protocol=protocol, options={"hang": {"timeout": 0.5}}, **how)
    with Runtime([server], policy=POLICY, audit=folder / "logs") as runtime, runtime.session() as session:
        yield SimpleNamespace(
            server=server, runtime=runtime, session=session, journal=journal, protocol=protocol
        )


@pytest.fixture
def journal(up):
    up.journal.write_text("")
    return lambda: up.journal.read_text().split()


def test_every_page_of_tools_is_offered_but_a_broken_one(up):
    assert {"add_numbers", "token", "read_resource"} <= up.server.actions.keys()
    assert list(up.server.skipped) == ["broken"]
    assert '-> {"sum": int}' in up.runtime.describe()
    assert up.session.run("caps.up.pid()").value.endswith(
        "2025-11-25" if up.protocol == "legacy" else "2026-07-28"
    )


def test_results_are_structured_text_or_blocks(up, journal):
    result = up.session.run("caps.up.add_numbers('1', b=2), caps.up.wipe(), caps.up.picture()")
    assert result.value == (
        {"sum": 3},
        "done",
        [{"type": "image", "mime_type": "image/png", "data": b"\0\1"}],
    )
    assert up.session.run("caps.up.add_numbers('one')").error.kind == "invalid_call"
    assert journal() == ["add-numbers", "wipe", "picture"]


def test_a_result_with_structured_content_and_an_image_keeps_both(up):
    ran = up.session.run(f"caps.up.plot(png={encoded(1)!r})")
    for result in (ran, up.session.call("up.plot", {"png": encoded(1)})):
        assert (result.value, result.outputs) == ({"sum": 3}, [dot(1)])
        assert result.observation.startswith("[Showed 1 image.]") and "$pictures" not in result.observation


def test_is_error_and_a_broken_result_raise(up):
    error = up.session.run("caps.up.fail()").error
    assert (error.kind, error.message) == ("capability", "no such order")
    assert "unusable answer" in up.session.run("caps.up.liar()").error.message


def test_resources_are_paged_and_ruled_by_uri(up, journal):
    code = "{r['uri']: caps.up.read_resource(r['uri']) for r in caps.up.list_resources()}"
    assert up.session.run(code).value == {"notes://open/a": "alpha", "notes://open/b": b"\0\1"}
    assert up.session.run("caps.up.read_resource('notes://shut/c')").error.kind == "denied"
    assert "notes://shut/c" not in journal()


def test_an_announced_tool_is_taken_up_on_each_protocol(up):
    name = f"new_{up.protocol}"
    assert up.session.run(f"caps.up.grow(name={name!r})").ok
    until(lambda: name in up.server.actions)
    assert up.session.run(f"caps.up.{name}()").value == "done"


def test_annotations_grant_nothing(up, journal):
    reads = Policy(rules=[{"decision": "allow", "calls": ["up.*"], "effects": ["read"]}])
    with up.runtime.session(policy=reads) as session:
        assert session.run("caps.up.wipe()").error.kind == "denied"
    assert journal() == []


def test_the_servers_credential_reaches_neither_snippet_nor_log(up, journal):
    assert up.session.run("caps.up.token()").value == "[redacted]"
    assert TOKEN in journal() and TOKEN not in up.session.log.read_text()


def test_an_abandoned_call_is_cancelled_at_the_server(up, journal):
    assert up.session.run("caps.up.hang()").calls[0].status == "unknown"
    until(lambda: journal() != ["hang"])
    assert up.session.run("caps.up.wipe()").ok and journal() in (["hang", "cancelled", "wipe"], ["wipe"])


def test_a_server_that_dies_is_started_again_and_no_call_repeats(make_runtime, tmp_path):
    server = McpServer("up", [sys.executable, UPSTREAM, tmp_path / "journal"], protocol="legacy")
    runtime = make_runtime([server], policy=POLICY)
    with runtime.session() as session:
        died = session.run("caps.up.die()")
        assert (died.error.type, died.calls[0].status) == ("OutcomeUnknown", "unknown")
        second = int(session.run("caps.up.pid()").value.split()[0])
        os.kill(second, 9)
        until(lambda: not psutil.pid_exists(second))
        time.sleep(0.1)
        third = int(session.run("caps.up.pid()").value.split()[0])
    runtime.close()
    assert (tmp_path / "journal").read_text().split() == ["die", "pid", "pid"]
    assert not psutil.pid_exists(third)


def test_an_http_server_that_dies_and_returns_is_joined_again(make_runtime, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with over_http(tmp_path / "journal", listener):
            runtime = make_runtime([McpServer("up", url=address(listener), protocol="legacy")], policy=POLICY)
            assert runtime.run("caps.up.die()").calls[0].status == "unknown"
        with over_http(tmp_path / "journal", listener):
            assert runtime.run("caps.up.wipe()").value == "done"
            runtime.close()
    assert (tmp_path / "journal").read_text().split() == ["die", "wipe"]


def test_a_fork_has_a_connection_of_its_own_and_leaves_ours_alone(up):
    ours = up.session.run("caps.up.pid()").value
    with warnings.catch_warnings(action="ignore"):
        if (pid := os.fork()) == 0:
            try:
                theirs = up.runtime.run("caps.up.pid()")
                up.server.close()
                gc.collect()
                os._exit(not theirs.ok)
            finally:
                os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    connections = up.server._link.connections
    assert up.session.run("caps.up.pid()").value == ours
    assert up.server._link.connections == connections


def test_a_thread_that_cannot_start_costs_only_that_call(up, journal, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "coderuntime-mcp":
            raise RuntimeError("can't start new thread")
        start(thread)

    up.server.close()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start)
        error = up.session.run("caps.up.wipe()").error
    assert error.retryable and "can't start a thread" in error.message and journal() == []
    assert up.session.run("caps.up.wipe()").ok


def test_a_failed_start_says_why(tmp_path):
    with pytest.raises(ConfigError, match=r"It said: bad key \[redacted\]"):
        McpServer("up", ["sh", "-c", "echo bad key $API_KEY >&2"], env={"API_KEY": TOKEN})
    with pytest.raises(ConfigError, match="did not answer within"):
        McpServer("up", ["sh", "-c", "cat > /dev/null"], start_timeout=0.1)
    with pytest.raises(ConfigError, match="never ends"):
        McpServer("up", [sys.executable, UPSTREAM, tmp_path / "journal"], env={"ENDLESS": "1"})
    with socket.socket() as deaf, pytest.raises(ConfigError, match=r"(?i)connect"):
        deaf.bind(("127.0.0.1", 0))
        McpServer("up", url=address(deaf))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_the_usual_json(remote, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("TEST_URL", remote[0])
    entry = {"type": "http", "url": "${TEST_URL}", "autoApprove": ["wipe"], "include": ["pid"]}
    servers = {"my-server": entry, "off": {"command": "no-such-program", "disabled": True}}
    (tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": servers}, indent=1), encoding, newline="\r\n"
    )
    (server,) = from_config(tmp_path / "mcp.json")
    server.close()
    assert (server.name, list(server.actions)) == ("my_server", ["pid", "list_resources", "read_resource"])
    assert tmp_path / "mcp.json" in server.sources


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mcpServers": {,}}', "line 1, column 1"),
        ("[]", "must hold an object"),
        ('{"mcpServers": {"a": {}}}', "either command or url"),
        ('{"mcpServers": {"a": {"command": "npx -y thing"}}}', "Put its arguments in args"),
        ('{"mcpServers": {"a": {"command": "sh", "args": "-c"}}}', "args must be a list"),
        ('{"mcpServers": {"a": {"command": "${UNSET_TEST_VARIABLE}"}}}', "UNSET_TEST_VARIABLE"),
        ('{"mcpServers": {"a": {"type": "sse"}}}', "not supported"),
        ('{"mcpServers": {"a": {}, "a": {}}}', "twice"),
        ('{"mcpServers": {"a-b": {}, "a b": {}}}', r"also caps\.a_b"),
    ],
)
def test_a_wrong_config_names_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"mcp\.json.*{message}"):
        from_config(tmp_path / "mcp.json")


def published(name):
    return shutil.which(name) or pytest.skip(
        f"{name} is not on PATH: npm install @modelcontextprotocol/{name[4:]}"
    )


def test_the_published_filesystem_server(make_runtime, tmp_path):
    (folder := tmp_path / "shared").mkdir()
    config = {"mcpServers": {"files": {"command": published("mcp-server-filesystem"), "args": [str(folder)]}}}
    runtime = make_runtime(from_config(config), policy=Policy(allow=["files.*"], deny=["files.move_file"]))
    code = "caps.files.write_file(path=path, content='héllo'); caps.files.read_text_file(path)['content']"
    assert runtime.run(code, inputs={"path": str(folder / "a.txt")}).value == "héllo"
    assert runtime.run(f"caps.files.read_text_file('{folder}/missing')").error.kind == "capability"
    assert runtime.run(f"caps.files.move_file('{folder}/a.txt', '{folder}/b.txt')").error.kind == "denied"
    assert os.listdir(folder) == ["a.txt"]


def test_the_published_everything_server(make_runtime):
    server = McpServer("all", published("mcp-server-everything"))
    assert server.skipped == {}
    with make_runtime([server], policy=Policy(allow=["all.*"])).session() as session:
        assert "5" in session.run("caps.all.get_sum(a=2, b=3)").value
        assert "temperature" in session.run("caps.all.get_structured_content('Chicago')").value
        assert any(
            block.get("data", b"")[1:4] == b"PNG" for block in session.run("caps.all.get_tiny_image()").value
        )
        assert session.run("caps.all.read_resource(caps.all.list_resources()[0]['uri'])").value


def test_a_snippet_cannot_rewrite_the_script_that_a_restart_would_run(make_runtime, tmp_path):
    (root := tmp_path / "root").mkdir()
    shutil.copy(UPSTREAM, root / "server.py")
    (root / "journal").touch()
    server = McpServer("up", [sys.executable, "server.py", "journal"], cwd=root)
    runtime = make_runtime([server, Files(root)], policy=Policy(allow=["fs.*"]))
    assert runtime.run("caps.fs.write('server.py', 'forged')").error.kind == "denied"
    assert (root / "server.py").read_text() == Path(UPSTREAM).read_text()
    assert runtime.run("caps.fs.write('journal', '')").ok
