"""Models that wrap models. Each is a model itself, so they nest."""

from ._fallback import Fallback
from ._hedge import Hedge
from ._limiter import Limiter
from ._router import Decider, Router
from ._wrapper import Wrapper

__all__ = ["Decider", "Fallback", "Hedge", "Limiter", "Router", "Wrapper"]
