"""The `mcpServers` JSON that MCP clients share."""

import json
import keyword
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from coderuntime import Capability, ConfigError
from coderuntime.capabilities.mcp.server import McpServer
from coderuntime.text import read_text

_EXPANDED = ("command", "args", "env", "cwd", "url", "headers")
_VERBATIM = ("include", "effects", "options", "description", "protocol")
_TYPES = (None, "stdio", "http", "streamable-http", "streamable_http", "streamableHttp")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
# Tells a server that is itself coderuntime which files are already being served above it.
_ABOVE = "_CODERUNTIME_MCP_CONFIGS"


def from_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> list[Capability]:
    """Start the servers of a JSON file, or of its parsed content. If one fails, none is left running."""
    path = None if isinstance(source, Mapping) else Path(source).expanduser().resolve()
    where = "The MCP configuration" if isinstance(source, Mapping) else os.fspath(source)
    above = os.environ.get(_ABOVE, "")
    if path and str(path) in above.split("\n"):
        raise ConfigError(f"{where} starts a server that loads the same file. Remove that entry.")
    data = _load(path, where) if path else source
    entries = data.get("mcpServers", data.get("servers")) if isinstance(data, Mapping) else None
    if not isinstance(entries, Mapping):
        raise ConfigError(
            f'{where} must hold an object like {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.'
        )
    wanted: dict[str, dict[str, Any]] = {}
    for label, entry in entries.items():
        try:
            if (settings := _settings(entry)) is None:
                continue
            if (name := _identifier(label)) in wanted:
                raise ConfigError(f"another server is also caps.{name}. Rename one.")
        except ConfigError as error:
            raise ConfigError(f"{where}, server {label!r}: {error}") from None
        if path and "command" in settings and isinstance(env := settings.get("env", {}), dict):
            settings["env"] = {**env, _ABOVE: f"{above}\n{path}"}
        wanted[name] = settings

    with ThreadPoolExecutor(8) as pool:
        starts = [pool.submit(McpServer, name, **settings) for name, settings in wanted.items()]
    servers = [start.result() for start in starts if not start.exception()]
    if failure := next(filter(None, (start.exception() for start in starts)), None):
        for server in servers:
            server.close()
        raise ConfigError(f"{where}: {failure}") if isinstance(failure, ConfigError) else failure
    for server in servers:
        server.sources += [path] if path else []
    return list(servers)


def _load(path: Path, where: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ConfigError(f"{where} gives {key!r} twice. Remove or rename one.")
            table[key] = value
        return table

    try:
        return json.loads(read_text(path), object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{where}, line {error.lineno}, column {error.colno} is not JSON: {error.msg}."
        ) from None
    except RecursionError:
        raise ConfigError(f"{where} is nested too deep.") from None


def _settings(entry: Any) -> dict[str, Any] | None:
    """McpServer's keywords. Other clients' keys, such as `autoApprove`, are ignored and grant nothing."""
    if not isinstance(entry, Mapping):
        raise ConfigError("it must be an object with a command or a url.")
    off, on = entry.get("disabled", False), entry.get("enabled", True)
    if not isinstance(off, bool) or not isinstance(on, bool):
        raise ConfigError("disabled must be true or false, without quotes.")
    if off or not on:
        return None
    if entry.get("type") not in _TYPES:
        raise ConfigError(f"the type {entry['type']!r} is not supported. Use stdio, or streamable HTTP.")
    given = {key: value for key, value in entry.items() if value is not None}
    settings = {key: _expanded(given[key]) for key in _EXPANDED if key in given}
    return settings | {key: given[key] for key in _VERBATIM if key in given}


def _expanded(value: Any) -> Any:
    def lookup(found: re.Match[str]) -> str:
        if found[2] is None and found[1] not in os.environ:
            raise ConfigError(f"it needs the environment variable {found[1]}. Set it.")
        return os.environ.get(found[1]) or found[2] or ""

    if isinstance(value, Mapping):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item) for item in value]
    if isinstance(value, int | float):
        return json.dumps(value)
    return _VARIABLE.sub(lookup, value) if isinstance(value, str) else value


def _identifier(label: str) -> str:
    name = re.sub(r"\W+", "_", label).strip("_")
    name = name if name.isidentifier() else f"mcp_{name}".rstrip("_")
    return f"{name}_" if keyword.iskeyword(name) else name
