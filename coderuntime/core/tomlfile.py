"""Read the TOML of a policy or configuration, as people really write it."""

import os
import re
import tomllib
from typing import Any

from coderuntime.core.errors import ConfigError
from coderuntime.core.text import read_text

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
        raise ConfigError(f"{source} is not valid TOML: {ascii(str(error))[1:-1]}.{hint}") from None
