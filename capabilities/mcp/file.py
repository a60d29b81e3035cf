"""Reading the `mcp.json` that editors and other MCP clients share. Nothing here starts a server."""

import io
import json
import keyword
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from coderuntime import ConfigError
from coderuntime.capabilities.mcp.variables import Variables
from coderuntime.text import read_text

_FILLED = ("command", "args", "env", "cwd", "url", "headers", "oauth")
_VERBATIM = ("include", "effects", "options", "description", "protocol", "resource", "parse_json")
_TYPES = (None, "stdio", "http", "streamable-http", "streamable_http", "streamableHttp")
_EDITORS = (".vscode", ".cursor")


class ServerFile:
    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        inputs: Mapping[str, str] | None = None,
        workspace: str | os.PathLike[str] | None = None,
    ) -> None:
        self.path: Path | None = None
        self.where, self._inputs = "The MCP configuration", inputs or {}
        data: Any = source
        # Where servers start, and what the workspace is. The two differ for a file that is no editor's.
        self._start = self._workspace = Path.cwd()
        if not isinstance(source, Mapping):
            named = Path(os.path.abspath(os.path.expanduser(source)))
            self.path, self.where = named.resolve(), os.fspath(source)
            data = _parsed(read_text(self.path), self.where)
            if not _is_personal(named):
                self._workspace = named.parent
                if named.parent.name in _EDITORS:
                    self._start = self._workspace = named.parent.parent
        if workspace is not None:
            self._start = self._workspace = Path(os.path.abspath(os.path.expanduser(workspace)))
        self._entries, self._declared = _tables(data, self.where)

    def enabled(self) -> dict[str, str]:
        """The label of each server, by the name of its capability."""
        labels: dict[str, str] = {}
        for label, entry in self._entries.items():
            with self._blaming(label):
                if _is_enabled(entry) and labels.setdefault(name := _identifier(label), label) != label:
                    raise ConfigError(f"another server is also caps.{name}. Rename one.")
        return labels

    def settings(self, label: str) -> dict[str, Any]:
        """McpServer's keywords. Other clients' keys, such as `autoApprove`, are ignored and grant nothing."""
        given = {key: value for key, value in self._entries[label].items() if value is not None}
        with self._blaming(label):
            if given.get("type") not in _TYPES:
                raise ConfigError(
                    f"the type {given['type']!r} is not supported. Use stdio, or streamable HTTP."
                )
            variables = self._variables()
            settings = {key: variables.filled(given[key]) for key in _FILLED if key in given}
            if isinstance(given.get("oauth"), bool):  # Other clients' switch. Here a login is the switch.
                del settings["oauth"]
            if "command" in settings:
                self._add_process(settings, self._env_file(given))
            elif "envFile" in given:
                raise ConfigError("envFile is for a server with a command. In headers, write ${env:NAME}.")
        return (
            settings | {key: given[key] for key in _VERBATIM if key in given} | {"secrets": variables.secrets}
        )

    def env_files(self) -> list[Path]:
        """Also those of disabled servers, which hold secrets all the same."""
        found = []
        for entry in self._entries.values():
            with suppress(ConfigError):  # That server can't start.
                found.append(self._env_file(entry) if isinstance(entry, Mapping) else None)
        return [path for path in found if path]

    def _add_process(self, settings: dict[str, Any], env_file: Path | None) -> None:
        if isinstance(env := settings.get("env", {}), dict):
            merged = {**(_assignments(env_file) if env_file else {}), **env}
            settings["env"] = {name: value for name, value in merged.items() if value is not None}
        if isinstance(cwd := settings.get("cwd", "."), str):
            settings["cwd"] = str(self._start / os.path.expanduser(cwd))
        if isinstance(settings["command"], str):
            settings["command"] = _from_home(settings["command"])
        if isinstance(settings.get("args"), list):
            settings["args"] = list(map(_from_home, settings["args"]))

    def _env_file(self, entry: Mapping[str, Any]) -> Path | None:
        if (named := entry.get("envFile")) is None:
            return None
        if not isinstance(named, str) or "\0" in named:
            raise ConfigError("envFile must be the path of one file.")
        return self._workspace / os.path.expanduser(str(self._variables().filled(named)))

    def _variables(self) -> Variables:
        return Variables(self._workspace, self._declared, self._inputs)

    @contextmanager
    def _blaming(self, label: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self.where}, server {label!r}: {error}") from None


def env_files(config: str) -> list[Path]:
    """Those that a file names. A file that can't be read starts no server, and so names none."""
    try:
        return ServerFile(config).env_files() if os.path.isfile(config) else []
    except ConfigError:
        return []


def _is_personal(path: Path) -> bool:
    """Whether it is among the user's own settings, which serve whatever project is open."""
    home = Path(os.path.expanduser("~"))
    return path.is_relative_to(home) and str(path.relative_to(home)).startswith(".")


def _parsed(text: str, where: str) -> Any:
    def unique(pairs: Any) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ConfigError(f"{where} gives {key!r} twice. Remove or rename one.")
            table[key] = value
        return table

    try:
        with suppress(json.JSONDecodeError):  # json5 takes seconds for a client's whole file of settings.
            return json.loads(text, object_pairs_hook=unique)
        import json5

        return json5.loads(text, object_pairs_hook=unique)
    except ConfigError:
        raise
    except ImportError:
        raise ConfigError(f"{where} is not plain JSON. To read it: pip install 'coderuntime[mcp]'") from None
    except ValueError as error:
        problem = re.sub(r"<string>:(\d+) (.*) at (column \d+)", r"line \1, \3: \2", str(error), flags=re.S)
        raise ConfigError(f"{where} is not JSON: {problem}.") from None
    except RecursionError:
        raise ConfigError(f"{where} is nested too deep.") from None


def _tables(data: Any, where: str) -> tuple[dict[str, Any], Any]:
    """The servers by label, and the list of inputs. VS Code's `settings.json` has both under `mcp`."""
    if isinstance(data, Mapping) and data.keys().isdisjoint(("mcpServers", "servers")):
        data = data.get("mcp")
    tables = (
        [data[key] for key in ("servers", "mcpServers") if key in data] if isinstance(data, Mapping) else []
    )
    if not tables or not all(isinstance(table, Mapping) for table in tables):
        raise ConfigError(
            f'{where} must hold an object like {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.'
        )
    return {**tables[0], **tables[-1]}, data.get("inputs")


def _is_enabled(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        raise ConfigError("it must be an object with a command or a url.")
    off, on = entry.get("disabled", False), entry.get("enabled", True)
    if not isinstance(off, bool) or not isinstance(on, bool):
        raise ConfigError("disabled must be true or false, without quotes.")
    return on and not off


def _assignments(path: Path) -> dict[str, str | None]:
    """As in an editor, a `$` in a value is itself."""
    from dotenv.parser import parse_stream

    lines = list(parse_stream(io.StringIO(read_text(path), newline=None)))
    for line in lines:
        if line.error or (line.key and line.value is None):
            text, number = line.original
            number += text[: len(text) - len(text.lstrip())].count("\n")
            raise ConfigError(f"{path}, line {number} must be NAME=value, with any quote closed.")
    return {line.key: line.value for line in lines if line.key}


def _from_home(word: Any) -> Any:
    return os.path.expanduser(word) if isinstance(word, str) and word.startswith("~/") else word


def _identifier(label: str) -> str:
    name = re.sub(r"\W+", "_", label).strip("_")
    name = name if name.isidentifier() else f"mcp_{name}".rstrip("_")
    return f"{name}_" if keyword.iskeyword(name) else name
