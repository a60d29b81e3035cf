"""Serve a runtime to any MCP client, as one `run_python` tool."""

from coderuntime import ConfigError

try:
    from coderuntime.adapters.mcp.transports import http_app, serve_stdio
except ImportError as error:
    raise ConfigError(
        f"Serving MCP needs the official SDK ({error}): pip install 'coderuntime[mcp]'"
    ) from None

__all__ = ["http_app", "serve_stdio"]
