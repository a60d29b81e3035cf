"""The TOML of policies and configuration: reading what people wrote, and writing values."""

import os
import re
import tomllib
from typing import Any

from coderuntime.core.errors import ConfigError
from coderuntime.core.text import read_text, visible

_HINTS = (
    (r"^\s*```", "Remove the Markdown fence."),
    ("[\u2018\u2019\u201c\u201d]", "Replace the curly quotes with straight ones."),
    (r"[^\S \t]|[\u200b\ufeff]", "The line holds an invisible character: type its spaces again."),
    (r"\\", "In double quotes a backslash starts an escape: use / in paths, or single quotes."),
)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_toml(read_text(path), os.fspath(path))


def parse_toml(text: str, source: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{source} is nested too deep to read.") from None
    except ValueError as error:
        # The line itself is not quoted: someone may have pasted a key into it.
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else ""
        hint = next((f" {hint}" for pattern, hint in _HINTS if re.search(pattern, line)), "")
        raise ConfigError(f"{source} is not valid TOML: {visible(str(error))}.{hint}") from None


def toml_value(value: Any, *, inline: bool = False) -> str:
    """JSON data as TOML, with every unprintable character spelled out. A long list takes a line an item."""
    if isinstance(value, str):
        return '"' + "".join(map(_character, value)) + '"'
    if isinstance(value, dict):
        names = (key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else toml_value(key) for key in value)
        pairs = zip(names, value.values(), strict=True)
        return "{ " + ", ".join(f"{name} = {toml_value(each, inline=True)}" for name, each in pairs) + " }"
    if isinstance(value, list):
        items = [toml_value(each, inline=True) for each in value]
        if inline or sum(len(each) + 2 for each in items) < 80:
            return f"[{', '.join(items)}]"
        return "[\n" + "".join(f"    {each},\n" for each in items) + "]"
    return str(value).lower()


def _character(character: str) -> str:
    if character in '"\\':
        return "\\" + character
    code = ord(character)
    return character if character.isprintable() else f"\\u{code:04x}" if code < 1 << 16 else f"\\U{code:08x}"
