"""The SDK's many errors as one of ours."""

from typing import Any

from .._vocabulary.errors import ToolError
from .._vocabulary.extras import needs_extra
from .._vocabulary.json import dumps

with needs_extra("mcp"):
    import httpx2
    from mcp.shared import exceptions as sdk

_LOST = (sdk.ConnectionClosedError, sdk.RequestTimeoutError, sdk.SessionNotFoundError)


class MCPServerError(ToolError):
    """A server could not be reached, died, fell silent or refused a request.

    `code` and `data` are those of its JSON-RPC error, or `None` if it sent none. `sent` is false
    if the request surely never reached a tool.
    """

    def __init__(
        self, message: str, code: int | None = None, data: Any = None, *, sent: bool = True
    ) -> None:
        super().__init__(message)
        self.code, self.data, self.sent = code, data, sent


def silent(label: str, seconds: float) -> MCPServerError:
    return MCPServerError(f"the MCP server {label} was silent for {seconds:g} s")


def explain(label: str, error: BaseException | None) -> MCPServerError:
    server = f"the MCP server {label}"
    if isinstance(error, MCPServerError):
        return MCPServerError(str(error), error.code, error.data)
    if isinstance(error, sdk.MCPError) and error.message.startswith("SSE stream failed"):
        # The SDK's own report of an event past the cap, though it looks like the server's.
        return MCPServerError(f"{server} failed: {error.message}")
    if isinstance(error, sdk.MCPError) and not isinstance(error, _LOST):
        details = "" if error.data in (None, "") else f"\n{dumps(error.data).decode()}"
        return MCPServerError(
            f"{server} answered: {error.message}{details}", error.code, error.data
        )
    if error is None or (isinstance(error, sdk.ConnectionClosedError) and not error.__cause__):
        return MCPServerError(f"{server} has exited, or closed the connection")
    cause = (error.__cause__ or error) if isinstance(error, _LOST) else error
    # The SDK also connects to resume the reply to a request that was sent.
    refused = isinstance(cause, httpx2.ConnectError) and str(error).startswith(
        "HTTP request failed"
    )
    sent = not (refused or isinstance(error, sdk.SessionNotFoundError))
    return MCPServerError(f"{server} failed: {str(cause) or type(cause).__name__}", sent=sent)
