"""The Model Context Protocol, as a client and as a server. It needs the `mcp` extra."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

__all__ = [
    "Elicitation",
    "MCPOptions",
    "MCPServerError",
    "MCPTools",
    "Progress",
    "mcp_server",
    "serve_stdio",
]

if TYPE_CHECKING:
    from ._client import MCPOptions, MCPTools
    from ._elicitation import Elicitation
    from ._errors import MCPServerError
    from ._server import mcp_server, serve_stdio
    from ._session import Progress
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "MCPOptions": "._client",
            "MCPTools": "._client",
            "Elicitation": "._elicitation",
            "MCPServerError": "._errors",
            "Progress": "._session",
            "mcp_server": "._server",
            "serve_stdio": "._server",
        },
    )
