"""Where conversations are kept."""

from ._memory import MemoryStore
from ._protocol import Store

__all__ = ["MemoryStore", "Store"]
