"""Where the user's own settings and logins are kept."""

import os
from collections.abc import Mapping
from pathlib import Path


def user_folder(environ: Mapping[str, str] = os.environ) -> Path:
    base = environ.get("XDG_CONFIG_HOME", "")
    # A relative base would put the record of trust inside the project that asks for it.
    return Path(base if os.path.isabs(base) else os.path.expanduser("~/.config"), "coderuntime")


def login_folder() -> Path:
    """Holds the OAuth tokens of MCP servers. Every runtime hides it, whether or not it uses one."""
    return user_folder() / "logins"
