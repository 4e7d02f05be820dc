"""Where conversations, and the journal of calls, are kept."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from ._memory import MemoryStore
from ._protocol import Store

if TYPE_CHECKING:
    from ._postgres import PostgresStore
    from ._sqlite import SQLiteStore
else:
    __getattr__ = lazy_names(__name__, {"PostgresStore": "._postgres", "SQLiteStore": "._sqlite"})

__all__ = ["MemoryStore", "PostgresStore", "SQLiteStore", "Store"]
