"""An agent over HTTP: JSON, AG-UI, the AI SDK's UI message stream, and a chat page."""

from .._vocabulary.extras import needs_extra

with needs_extra("web"):
    from ._access import User
    from ._app import AgentApp
    from ._calls import ask_browser
    from ._serve import serve

__all__ = ["AgentApp", "User", "ask_browser", "serve"]
