"""An agent over HTTP: JSON, AG-UI, the AI SDK's UI message stream, a chat page and a console."""

from .._vocabulary.extras import needs_extra

with needs_extra("web"):
    from ._access import User, operators
    from ._app import AgentApp
    from ._approvals import ask_browser
    from ._serve import serve

__all__ = ["AgentApp", "User", "ask_browser", "operators", "serve"]
