"""Starting the servers of an `mcp.json`."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from coderuntime import Capability, ConfigError
from coderuntime.capabilities.mcp.file import ServerFile
from coderuntime.capabilities.mcp.server import McpServer

# Tells a server that is itself coderuntime which files are already being served above it.
_ABOVE = "_CODERUNTIME_MCP_CONFIGS"


def from_config(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    inputs: Mapping[str, str] | None = None,
    workspace: str | os.PathLike[str] | None = None,
) -> list[Capability]:
    """Start the servers of a JSON file, or of its parsed content. If one fails, none is left running.

    `inputs` fills in each `${input:ID}`, and `workspace` is what `${workspaceFolder}` stands for.
    """
    file, above = ServerFile(source, inputs, workspace), os.environ.get(_ABOVE, "")
    if file.path and str(file.path) in above.split("\n"):
        raise ConfigError(f"{file.where} starts a server that loads the same file. Remove that entry.")
    wanted = {name: file.settings(label) for name, label in file.enabled().items()}
    for settings in wanted.values():
        if file.path and "command" in settings and isinstance(env := settings.get("env", {}), dict):
            settings["env"] = {**env, _ABOVE: f"{above}\n{file.path}"}

    with ThreadPoolExecutor(8) as pool:
        starts = [pool.submit(McpServer, name, **settings) for name, settings in wanted.items()]
    servers = [start.result() for start in starts if not start.exception()]
    if failure := next(filter(None, (start.exception() for start in starts)), None):
        for server in servers:
            server.close()
        raise ConfigError(f"{file.where}: {failure}") if isinstance(failure, ConfigError) else failure
    for server in servers:
        server.sources += [file.path] if file.path else []
        server.secret_files += file.env_files()
    return list(servers)
