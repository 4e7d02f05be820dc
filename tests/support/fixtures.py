import os

import pytest

from tests.support.bank import Bank
from tests.support.postgres import PostgresServer, shared_server
from tests.support.world import Crasher, Place, World
from trio_agents.stores import MemoryStore


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return Place(tmp_path, str(tmp_path / "agents.db"))
    return Place(tmp_path, shared_server().new_database())


@pytest.fixture
def file(tmp_path):
    """For what does not depend on the kind of database."""
    return Place(tmp_path, str(tmp_path / "agents.db"))


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger")


@pytest.fixture
def slow():
    """For what takes seconds, and does not depend on the version of Python."""
    pytest.importorskip("psycopg", reason="slow, so it runs only where the extras are installed")


@pytest.fixture(scope="session")
def crash():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    crasher = Crasher()
    with crasher.process:
        yield crasher


@pytest.fixture(params=["memory", "sqlite", "postgres"])
async def new_store(request, tmp_path):
    """Each call gives the store as one more worker would have it. All are closed afterwards."""
    if request.param == "memory":
        memory = MemoryStore()
        yield lambda **options: memory
        return
    is_file = request.param == "sqlite"
    place = Place(tmp_path, str(tmp_path / "a.db") if is_file else shared_server().new_database())
    made = []
    yield lambda **options: made.append(place.store(**options)) or made[-1]
    for store in made:
        await store.aclose()


@pytest.fixture
async def store(new_store):
    return new_store()


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture(scope="session")
def small_server():
    """A restart flushes every database, and the shared server comes to have hundreds."""
    shared_server()  # It skips the test where there can be none.
    server = PostgresServer()
    yield server
    server.remove()


@pytest.fixture
def postgres_server(small_server):
    """A test may stop it."""
    yield small_server
    if not small_server.running:
        small_server.start()


@pytest.fixture
def postgres(postgres_server, tmp_path):
    return Place(tmp_path, postgres_server.new_database())
