"""The built-in capabilities, written against the public API alone. Each loads on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# On Windows this raises, with the way forward. Or a program would first meet a missing name of `os`.
import coderuntime.kernel  # noqa: F401

if TYPE_CHECKING:
    from coderuntime.capabilities.db import Database
    from coderuntime.capabilities.fs import Files
    from coderuntime.capabilities.git import Git
    from coderuntime.capabilities.http import Http
    from coderuntime.capabilities.mcp import McpServer
    from coderuntime.capabilities.openapi import OpenApi
    from coderuntime.capabilities.shell import Shell

__all__ = ["Database", "Files", "Git", "Http", "McpServer", "OpenApi", "Shell"]

_HOMES = {
    "Database": "db",
    "Files": "fs",
    "Git": "git",
    "Http": "http",
    "McpServer": "mcp",
    "OpenApi": "openapi",
    "Shell": "shell",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'coderuntime.capabilities' has no attribute {name!r}")
        return getattr(import_module(f"coderuntime.capabilities.{_HOMES[name]}"), name)
