"""The flags that every command with a Runtime shares, and the settings that they give."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from coderuntime.config import Settings, load_settings
from coderuntime.config.schema import Key, from_text, is_file_spec
from coderuntime.core.errors import ConfigError
from coderuntime.stores import DatabaseUrl, is_url
from coderuntime.stores.opening import open_store
from coderuntime.text import visible

_RIGHTS, _LOG, _LIMITS, _CONFIG = "Capabilities and policy", "Log", "Sandbox", "Configuration"
_MANY = list[str] | None
_DATABASE = "capabilities.db.path="
_ALLOW_ENV = ("capabilities", "shell", "allow_env")
# Flag: the key that it sets, its type, its placeholder, its panel in --help, and its help.
FLAGS: dict[str, tuple[Key, Any, str | None, str, str]] = {
    "--root": (("root",), Path | None, "DIR", _RIGHTS, "Give the snippet caps.fs, in this folder."),
    "--capability": (("load",), _MANY, "NAME_OR_FILE", _RIGHTS, "Load a capability: a name or a .py file."),
    "--mcp-config": (("mcp_config",), list[Path] | None, "FILE", _RIGHTS, "Load an mcpServers JSON file."),
    "--openapi": ((), _MANY, "NAME=FILE", _RIGHTS, "Load an OpenAPI document as caps.NAME."),
    "--allow": (("policy", "allow"), _MANY, "RULE", _RIGHTS, "Allow calls, as in 'fs.read:src/**'."),
    "--ask": (("policy", "ask"), _MANY, "RULE", _RIGHTS, "Ask before these calls."),
    "--deny": (("policy", "deny"), _MANY, "RULE", _RIGHTS, "Deny these calls, whatever else allows them."),
    "--allow-env": (_ALLOW_ENV, _MANY, "NAME", _RIGHTS, "Let caps.shell.run set this variable."),
    "--policy": (("policy", "files"), list[Path] | None, "FILE", _RIGHTS, "Add the rules of a policy file."),
    "--hook": (("hooks",), _MANY, "FILE.py:NAME", _RIGHTS, "Let this function, Hook or list vet each call."),
    "--audit": (("audit",), str | None, "DIR_OR_URL", _LOG, "The folder or database of the logs."),
    "--label": ((), _MANY, "NAME=VALUE", _LOG, "Label the session, for rules and for searches."),
    "--key-file": (("audit_key_file",), list[Path] | None, "FILE", _LOG, "A log key. The last signs."),
    "--secret-file": (("audit_secret_file",), Path | None, "FILE", _LOG, "The secret that encrypts values."),
    "--digests-only": ((), bool, None, _LOG, "Log digests instead of values. Such a run can't pause."),
    "--import": (("imports",), _MANY, "MODULE", _LIMITS, "Let snippets import this too, as in pandas."),
    "--skills": (("skills",), Path | None, "DIR", _LIMITS, "Let snippets import this folder's modules."),
    "--timezone": (("timezone",), str | None, "ZONE", _LIMITS, "The snippet's local time, as in Asia/Tokyo."),
    "--cpu-seconds": (("limits", "cpu_seconds"), float | None, "N", _LIMITS, "CPU time for a run."),
    "--wall-seconds": (("limits", "wall_seconds"), float | None, "N", _LIMITS, "Clock time for a run."),
    "--memory-mb": (("limits", "memory_mb"), int | None, "N", _LIMITS, "Memory for the session."),
    "--isolation": (("isolation",), str | None, "kernel|process", _LIMITS, "process is not a sandbox."),
    "--config": ((), Path | None, "FILE", _CONFIG, "Use this instead of ./coderuntime.toml, and trust it."),
    "--profile": ((), str | None, "NAME", _CONFIG, "Apply a profile of the configuration."),
    "--set": ((), _MANY, "KEY=VALUE", _CONFIG, "Set any key, as in limits.calls=50."),
}  # fmt: skip


def split_pair(text: str, flag: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise ConfigError(f"{flag} takes NAME=VALUE, not {text!r}.")
    return name, value


def settings_from(given: dict[str, Any]) -> Settings:
    """`given` has a value for each flag that was used."""
    flags: list[tuple[Key, Any]] = []
    for text in given.get("--set", ()):
        name, value = split_pair(text, "--set")
        key = tuple(name.split(".", 1 if name.startswith("labels.") else -1))
        flags.append((key, from_text(key, value)))
    for text in given.get("--label", ()):
        name, value = split_pair(text, "--label")
        flags.append((("labels", name), value))
    for text in given.get("--openapi", ()):
        name, value = split_pair(text, "--openapi")
        flags.append((("openapi", name, "spec"), value))
    if "--digests-only" in given:
        flags.append((("audit_values",), "digests"))
    flags += [(FLAGS[flag][0], value) for flag, value in given.items() if FLAGS[flag][0]]

    settings = load_settings(flags, profile=given.get("--profile"), config=given.get("--config"))
    if settings.warning:
        print(f"coderuntime: {visible(settings.warning, one_line=True)}", file=sys.stderr)
    return replace(settings, argv=tuple(as_argv(given)))


def as_argv(given: dict[str, Any]) -> Iterator[str]:
    """The flags again, with absolute paths, for the command that resumes."""
    for spellings, values in given.items():
        flag, _, opposite = spellings.partition("/")
        for value in values if isinstance(values, (list, tuple)) else [values]:
            if isinstance(value, bool):
                yield from filter(None, [flag if value else opposite])
            elif flag == "--set" and value.startswith("audit="):
                yield from as_argv({"--audit": value.removeprefix("audit=")})
            elif flag == "--set" and value.startswith(_DATABASE) and is_url(url := value[len(_DATABASE) :]):
                yield from (flag, f"{_DATABASE}{DatabaseUrl.parse(url)}")
            elif flag == "--openapi":
                name, path = split_pair(value, flag)
                yield from (flag, f"{name}={os.path.abspath(os.path.expanduser(path))}")
            elif flag == "--audit":  # A URL goes without its password.
                yield from (flag, str(open_store(value)))
            elif isinstance(value, Path) or (flag in ("--capability", "--hook") and is_file_spec(value)):
                yield from (flag, os.path.abspath(os.path.expanduser(value)))
            else:
                yield from (flag, str(value))
