"""Where conversations and calls are kept."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from ._memory import MemoryStore
from ._protocol import (
    CallHeader,
    Change,
    ConversationInfo,
    DurableStore,
    History,
    Holder,
    Lease,
    Post,
    Store,
    StoredCall,
    Turn,
)

if TYPE_CHECKING:
    from ._sql.postgres import PostgresStore
    from ._sql.sqlite import SQLiteStore
else:
    __getattr__ = lazy_names(
        __name__, {"PostgresStore": "._sql.postgres", "SQLiteStore": "._sql.sqlite"}
    )

__all__ = [
    "CallHeader",
    "Change",
    "ConversationInfo",
    "DurableStore",
    "History",
    "Holder",
    "Lease",
    "MemoryStore",
    "Post",
    "PostgresStore",
    "SQLiteStore",
    "Store",
    "StoredCall",
    "Turn",
]
