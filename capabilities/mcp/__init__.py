"""Any MCP server as a capability, over stdio or streamable HTTP."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coderuntime.capabilities.mcp.config import from_config
    from coderuntime.capabilities.mcp.server import McpServer

__all__ = ["McpServer", "from_config"]

_HOMES = {"McpServer": "server", "from_config": "config"}

if not TYPE_CHECKING:
    # On first use, since the check of a project's trust reads `mcp.json` and must not wait for the SDK.
    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
