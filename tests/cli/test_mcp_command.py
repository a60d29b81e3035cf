"""`coderuntime mcp` as a process, with the official client."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from mcp import Client, StdioServerParameters, types

from coderuntime import ConfigError, Policy
from coderuntime.capabilities.mcp import McpServer

COMMAND = [sys.executable, "-c", "from coderuntime.cli.main import main; main()", "mcp"]
UPSTREAM = str(Path(__file__).parents[1] / "capabilities/mcp/upstream.py")


def records(folder):
    (log,) = folder.glob("*.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize("mode", ["auto", pytest.param("legacy", marks=pytest.mark.slow)])
def test_stdio_puts_files_and_upstream_servers_behind_one_tool(tmp_path, mode):
    (root := tmp_path / "root").mkdir()
    upstream = {"command": sys.executable, "args": [UPSTREAM, str(tmp_path / "journal")]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"up": upstream}}))
    flags = (
        "--root root --audit logs --mcp-config mcp.json --allow up.add_numbers --ask fs.write --label team=a"
    )
    server = StdioServerParameters(
        command=COMMAND[0], args=[*COMMAND[1:], *flags.split()], cwd=tmp_path, env=dict(os.environ)
    )
    asked = []

    async def agree(context, params):
        asked.append(params.message)
        return types.ElicitResult(action="accept", content={"approve": True})

    async def task():
        async with Client(server, mode=mode, elicitation_callback=agree) as client:

            async def run(code):
                return (await client.call_tool("run_python", {"code": code})).content[0].text

            assert client.protocol_version == ("2026-07-28" if mode == "auto" else "2025-11-25")
            assert "caps.up.add_numbers(" in (await client.list_tools()).tools[0].description
            await run("a = 40")
            assert "PermissionDenied" in await run("caps.up.wipe()")
            assert "42" in await run(
                "n = caps.up.add_numbers(a, 2)['sum']; caps.fs.write('n.txt', str(n)); n"
            )
            endless = asyncio.create_task(run("import time; time.sleep(60)"))
            while '"run":4' not in next((tmp_path / "logs").glob("*.jsonl")).read_text():
                await asyncio.sleep(0.01)
            endless.cancel()
            assert "2" in await run("1 + 1")

    asyncio.run(task())
    assert (root / "n.txt").read_text() == "42" and "+42" in asked[0]
    assert (tmp_path / "journal").read_text().split() == ["add-numbers"]
    log = records(tmp_path / "logs")
    assert log[0]["labels"]["team"] == "a" and log[-1]["event"] == "session.end"
    assert [each["error"]["kind"] for each in log if each["event"] == "run.end" and each.get("error")] == [
        "denied",
        "cancelled",
    ]


def test_http_prints_a_token_and_closes_its_logs_when_told_to_stop(tmp_path, make_runtime):
    environment = {name: value for name, value in os.environ.items() if name != "CODERUNTIME_TOKEN"}
    command = [*COMMAND, "--port", "0", "--audit", "served"]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = re.search(r"http://127\.0\.0\.1\S+", process.stderr.readline())[0]
            token = process.stderr.readline().split()[1]
            with pytest.raises(ConfigError, match="401"):
                McpServer("inner", url=url)
            inner = McpServer("inner", url=url, headers={"Authorization": f"Bearer {token}"})
            runtime = make_runtime([inner], policy=Policy(allow=["inner.*"]))
            assert "42" in runtime.run("caps.inner.run_python('x = 42'); caps.inner.run_python('x')").value
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
            runtime.close()
        finally:
            process.kill()
    assert records(tmp_path / "served")[-1]["event"] == "session.end"


def test_a_config_that_starts_this_command_again_is_refused(tmp_path):
    entry = {"command": COMMAND[0], "args": [*COMMAND[1:], "--mcp-config", "mcp.json"]}
    entry["env"] = {name: os.environ[name] for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME")}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"me": entry}}))
    done = subprocess.run(
        [*COMMAND, "--mcp-config", "mcp.json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2 and "loads the same file" in done.stderr
