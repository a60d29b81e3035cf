"""The keys of the configuration, and the values that each takes."""

import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from coderuntime.core.errors import ConfigError
from coderuntime.core.limits import Limits
from coderuntime.core.spelling import unknown
from coderuntime.stores.url import DatabaseUrl, is_url

Key = tuple[str, ...]
Kind = Literal["text", "path", "whole", "number", "switch", "texts", "paths", "specs", "table", "any"]


@dataclass(frozen=True, slots=True)
class Option:
    """`untrusted` is what a project file may do with the key before the user has trusted it."""

    kind: Kind
    default: Any = None
    choices: tuple[str, ...] = ()
    untrusted: Literal["nothing", "set", "lower", "restrict"] = "nothing"

    @property
    def adds(self) -> bool:
        """Lists grow from layer to layer, so that a later one can't drop an earlier one's `deny`."""
        return self.kind in ("texts", "paths", "specs")


OPTIONS: dict[Key, Option] = {
    ("root",): Option("path"),
    ("load",): Option("specs"),
    ("hooks",): Option("specs"),
    ("mcp_config",): Option("paths"),
    ("imports",): Option("texts"),
    ("skills",): Option("path"),
    ("timezone",): Option("text", untrusted="set"),
    ("isolation",): Option("text", "kernel", ("kernel", "process")),
    ("audit",): Option("path"),
    ("audit_key_file",): Option("path"),
    ("audit_values",): Option("text", "full", ("full", "digests", "encrypted")),
    ("audit_secret_file",): Option("path"),
    ("approval_seconds",): Option("number"),
    ("policy", "files"): Option("paths", untrusted="restrict"),
    ("policy", "allow"): Option("texts"),
    ("policy", "ask"): Option("texts", untrusted="restrict"),
    ("policy", "deny"): Option("texts", untrusted="set"),
    **{
        ("limits", each.name): Option("number" if each.type is float else "whole", each.default, (), "lower")
        for each in fields(Limits)
    },
    ("model", "name"): Option("text", untrusted="set"),
    ("model", "base_url"): Option("text"),
    ("model", "protocol"): Option("text", choices=("chat", "responses", "messages")),
    ("model", "dialect"): Option("text"),
    ("model", "proxy"): Option("text"),
    ("model", "key_env"): Option("text"),
    ("model", "key_file"): Option("path"),
    ("model", "extra"): Option("table"),
    ("model", "instructions"): Option("text"),
    ("model", "mode"): Option("text", None, ("code", "json", "tags"), "set"),
    ("model", "effort"): Option(
        "text", None, ("none", "minimal", "low", "medium", "high", "xhigh", "max"), "set"
    ),
    ("model", "stream"): Option("switch", untrusted="set"),
    ("model", "fenced"): Option("switch", untrusted="set"),
    ("model", "force_tool"): Option("switch", untrusted="set"),
    ("model", "temperature"): Option("number", untrusted="set"),
    ("model", "timeout"): Option("number", untrusted="set"),
    ("model", "retries"): Option("whole", untrusted="set"),
    ("model", "context_tokens"): Option("whole", untrusted="set"),
    ("model", "max_tokens"): Option("whole", untrusted="lower"),
    ("model", "max_steps"): Option("whole", untrusted="lower"),
    ("model", "token_budget"): Option("whole", untrusted="lower"),
    ("model", "max_seconds"): Option("number", untrusted="lower"),
    ("model", "max_depth"): Option("whole"),
}
_TABLES = ("policy", "limits", "model", "labels", "capabilities", "openapi")
_KEY_NAMES = ("key", "api_key", "apikey", "token", "secret", "audit_key", "audit_secret")
_SWITCHES = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def option(key: Key) -> Option:
    """What `key` takes. Raises ConfigError, with a suggestion, if there is no such key."""
    if key in OPTIONS:
        return OPTIONS[key]
    match key:
        case ("labels", _):
            return Option("text")
        case ("capabilities", _):
            return Option("table")
        case ("capabilities", _, "enabled"):
            return Option("switch")
        case ("openapi", _):
            raise ConfigError(f"{dotted(key)} is a table. Give the document as {dotted(key)}.spec.")
        case ("openapi", _, "spec"):
            return Option("path")
        case ("capabilities" | "openapi", _, _):
            return Option("any")
    if key[-1].lower() in _KEY_NAMES:
        raise ConfigError(
            f"{dotted(key)}: keys never go in the configuration. Put a model's key in the environment "
            "(OPENAI_API_KEY, or the variable that model.key_env names), or give model.key_file, "
            "audit_key_file or audit_secret_file."
        )
    if key[0] in _TABLES and len(key) == 1:
        raise ConfigError(f"{key[0]} is a table. Put its keys under [{key[0]}].")
    if homes := [each for each in OPTIONS if each[-1] == key[-1]]:
        where = "" if len(homes[0]) > 1 else ", above the first table"
        raise ConfigError(f"unknown key {dotted(key)!r}. Did you mean {dotted(homes[0])!r}{where}?")
    if key[0] in _TABLES and (siblings := [each[1] for each in OPTIONS if each[0] == key[0]]):
        raise ConfigError(f"[{key[0]}] has an {unknown('key', dotted(key[1:]), siblings)}")
    tops = {each[0] for each in OPTIONS} | {*_TABLES, "profiles"}
    raise ConfigError(unknown("key", key[0] if key[0] not in tops else dotted(key), tops))


def flatten(table: Mapping[str, Any], above: Key = ()) -> Iterator[tuple[Key, Any]]:
    """A file's values under their whole keys. A capability's table counts even when it is empty."""
    for name, value in table.items():
        key = (*above, name)
        if isinstance(value, dict) and above == ("capabilities",):
            yield from flatten({"enabled": True, **value}, key)
        elif isinstance(value, dict) and (above == ("openapi",) or (not above and name in _TABLES)):
            yield from flatten(value, key)
        else:
            yield key, value


def checked(key: Key, value: Any, folder: Path) -> Any:
    """`value` as `key` takes it, with paths made absolute from `folder`."""
    wanted = option(key)
    if key in (("audit",), ("capabilities", "db", "path")) and is_url(value):
        return DatabaseUrl.parse(value)
    if key == ("audit",) and isinstance(value, (list, dict)):  # Not quoted, as it may hold a password.
        raise ConfigError("audit takes one folder or URL, in quotes.")
    # The keys of a rotation. They don't add up over layers, or a retired key could never be left out.
    if wanted.adds or (key == ("audit_key_file",) and isinstance(value, list) and value):
        items = value if isinstance(value, (list, tuple)) else [value]
        return [_text(key, each, wanted.kind, folder) for each in items]
    if wanted.kind in ("text", "path"):
        text = _text(key, value, wanted.kind, folder)
        if wanted.choices and text not in wanted.choices:
            raise ConfigError(f"{dotted(key)} has an {unknown('value', text, wanted.choices)}")
        if key == ("model", "key_env") and not re.fullmatch(r"[A-Za-z_]\w*", text):
            raise ConfigError("model.key_env takes the name of a variable, never the key itself.")
        return text
    fits, words = {
        "whole": (type(value) is int and value >= 0, "a whole number, zero or more"),
        "number": (type(value) in (int, float) and 0 <= value < math.inf, "a number, zero or more"),
        "switch": (type(value) is bool, "true or false"),
        "table": (isinstance(value, dict), "a table"),
        "any": (True, ""),
    }[wanted.kind]
    if not fits:
        raise ConfigError(f"{dotted(key)} must be {words}, not {value!r}.")
    if key[0] == "limits":
        Limits(**{key[1]: value})
    return value


def from_text(key: Key, text: str) -> Any:
    """A value from a variable or a flag, where everything is text."""
    kind = option(key).kind
    if kind in ("text", "path") or (option(key).adds and not text.startswith("[")):
        return text
    if kind == "switch":
        return _SWITCHES.get(text.lower(), text)
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def is_file_spec(spec: str) -> bool:
    return spec.partition(":")[0].endswith(".py") or "/" in spec


def file_of(spec: str) -> str:
    """A spec without the name that it picks from its file."""
    return spec.rpartition(".py:")[0] + ".py" if ".py:" in spec else spec


def dotted(key: Key) -> str:
    return ".".join(key)


def _text(key: Key, value: Any, kind: Kind, folder: Path) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or "\0" in value or not (value or key[0] == "labels"):
        raise ConfigError(f"{dotted(key)} takes text in quotes, not {value!r}.")
    if kind in ("path", "paths") or (kind == "specs" and is_file_spec(value)):
        return str(folder / os.path.expanduser(value))
    return value
