"""Any MCP server as a capability, over stdio or streamable HTTP."""

from coderuntime.capabilities.mcp.config import from_config
from coderuntime.capabilities.mcp.server import McpServer

__all__ = ["McpServer", "from_config"]
