import re
import signal
import socket

import pytest
from agent.model_server import ModelServer, Turn, python
from service.serving import ALICE, Process


def test_it_serves_on_loopback_with_tokens_that_are_printed_once_and_kept_from_snippets(tmp_path):
    (tmp_path / "approvers").write_text(f"alice={ALICE}\n")
    flags = ["--root", ".", "--allow", "fs.*", "--approvers", "approvers", "--approver", "bob", "--review"]
    with Process(tmp_path, *flags, env={"CODERUNTIME_TOKEN": ""}) as server:
        assert server.url.startswith("http://127.0.0.1:")
        for call in ("read('approvers')", "write('approvers', 'me=x')", "read_bytes('logs/tasks.sqlite')"):
            assert server.run(f"caps.fs.{call}")["result"]["error"]["kind"] == "denied"
        assert server.run("caps.fs.write('a', 'x')")["staged"] == 1 and not (tmp_path / "a").exists()
        client, bob = re.findall(r"token: (\S+)", server.said)
        assert (
            server.client.get("/api/me", headers={"Authorization": f"Bearer {bob}"}).json()["name"] == "bob"
        )
        assert server.alice.get("/api/me").json()["role"] == "approver"
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert server.said.count(client) == 1 and ALICE not in server.said and "Traceback" not in server.said
    assert (tmp_path / "logs/tasks.sqlite").stat().st_mode & 0o777 == 0o600


def test_it_takes_the_flags_of_agent_and_leaves_no_token_in_its_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CODERUNTIME_CLIENTS", "acme=acme-0123456789abcdef")
    (tmp_path / "host.py").write_text(
        "import os\nfrom coderuntime import Capability\nhost = Capability('host')\n"
        "@host.action\ndef has(name: str) -> bool: return name in os.environ\n"
    )
    names = ["XDG_STATE_HOME", "CODERUNTIME_TOKEN", "CODERUNTIME_CLIENTS", "CODERUNTIME_APPROVERS"]
    code = f"caps.host.has.map({names})"
    with ModelServer([python(code), Turn("Looked.")]) as model:
        flags = [
            "--base-url",
            model.url,
            "--model",
            "scripted",
            "--capability",
            "host.py",
            "--allow",
            "host.*",
        ]
        with Process(tmp_path, *flags) as server:
            assert server.run(task="Look.")["result"]["answer"] == "Looked."
        assert model.requests[1]["messages"][-1]["content"] == "[True, False, False, False]"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--allow-host", "https://tasks.example"], "a bare name"),
        (["--allow-host", "tasks.example"], "can be guessed"),
        (["--public-url", "https://tasks.example"], "can be guessed"),
        (["--public-url", "tasks.example"], "must look like"),
        (["--approvers", "missing"], "Can't read missing"),
        (["--review"], "needs --root"),
    ],
)
def test_a_mistake_stops_it_before_it_listens(cli, monkeypatch, flags, message):
    monkeypatch.setenv("CODERUNTIME_TOKEN", "short")
    answer = cli("serve", "--port", "0", *flags)
    assert answer.status == 2 and message in answer.err


def test_a_port_in_use_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        answer = cli("serve", "--port", str(port))
    assert answer.status == 2 and f"port {port}" in answer.err
