import pytest

from tests.durable.world import Place
from tests.support.postgres import shared_server


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return Place(tmp_path, str(tmp_path / "agents.db"))
    return Place(tmp_path, shared_server().new_database())
