from urllib.parse import urlsplit

import pytest

from tests.support.pgbouncer import pgbouncer
from tests.support.tcp_proxy import TcpProxy
from tests.support.world import Place


def through(port, place):
    return Place(
        place.folder, place.address.replace(f":{urlsplit(place.address).port}/", f":{port}/")
    )


@pytest.fixture
def pooled(postgres, postgres_server):
    """The database of `postgres`, through PgBouncer."""
    with pgbouncer(postgres_server.port) as port:
        yield through(port, postgres)


@pytest.fixture
def proxy(postgres_server):
    with TcpProxy(postgres_server.port) as proxy:
        yield proxy


@pytest.fixture
def proxied(postgres, proxy):
    """The database of `postgres`, through `proxy`."""
    return through(proxy.port, postgres)
