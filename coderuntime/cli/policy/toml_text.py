"""Write the values of a rule as TOML."""

import re
from typing import Any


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
