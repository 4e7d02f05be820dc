from contextlib import nullcontext

import pytest

from tests.support.postgres import shared_server
from trio_agents import stores
from trio_agents.asyncio import enter_in_trio


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def any_store(request, tmp_path):
    """Each call opens the store as one more worker would, for `async with`."""
    if request.param == "memory":
        memory = stores.MemoryStore()
        return lambda: nullcontext(memory)
    if request.param == "sqlite":
        return lambda: enter_in_trio(stores.SQLiteStore(tmp_path / "a.db"))
    address = shared_server().new_database()
    return lambda: enter_in_trio(stores.PostgresStore(address))
