import os

import pytest

from tests.durable.world import Crasher, Place, World
from tests.support.postgres import shared_server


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
