"""The Model Context Protocol, as a client and as a server. It needs the `mcp` extra."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

__all__ = ["MCPOptions", "MCPServerError", "MCPTools", "Progress", "mcp_server", "serve_stdio"]

if TYPE_CHECKING:
    from ._client import MCPOptions, MCPTools
    from ._connection import MCPServerError, Progress
    from ._server import mcp_server, serve_stdio
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "MCPOptions": "._client",
            "MCPTools": "._client",
            "MCPServerError": "._connection",
            "Progress": "._connection",
            "mcp_server": "._server",
            "serve_stdio": "._server",
        },
    )
