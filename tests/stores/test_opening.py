"""What a store is given: addresses, passwords, options and ids."""

import logging
import subprocess
import sys
import traceback
from enum import Enum

import pytest
import trio

from tests.stores.support import HELLO
from tests.support.outages import QUICK, two_rounds
from tests.support.postgres import free_port
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Calls,
    DefinitionError,
    FormatError,
    StoreError,
    TrioAgentsError,
    UsageError,
    stores,
)


async def test_many_stores_may_create_the_tables_at_once(place):
    async def add():
        async with place.store() as store:
            await store.add("c", HELLO)

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(add)
    async with place.store() as store:
        assert await store.read("c") == HELLO * 6


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("UPDATE trio_agents_format SET version = 3", "version 3"),
        ("DROP TABLE trio_agents_format", "another program's"),
    ],
)
async def test_newer_or_foreign_postgres_tables_are_refused(postgres, change, reason):
    async with postgres.store():
        postgres.sql(change)
    with pytest.raises(FormatError, match=reason):
        await postgres.store().__aenter__()


async def test_each_schema_is_a_store_of_its_own(postgres):
    postgres.sql("CREATE SCHEMA tenant")
    async with postgres.store() as store:
        await store.add("c", HELLO)
    for path in "tenant", "tenant,public":
        async with stores.PostgresStore(
            f"{postgres.address}?options=-csearch_path%3D{path}"
        ) as store:
            assert await store.read("c") == []


@pytest.mark.parametrize("id", ["a\0b", "\ud83d", "x" * 1025, ""])
async def test_an_id_that_cannot_be_stored_is_refused(file, id):
    async with file.store() as store:
        with pytest.raises(UsageError, match="conversation's id"):
            await store.add(id, HELLO)
        with pytest.raises(UsageError, match="call_id"):
            await Agent(by_round("Hi."), store=store).run("go", call_id=id)


async def test_the_longest_ids_and_members_of_a_text_enum_are_ids(place, world):
    desk = Enum("Desk", {"SALES": "é" * 512}, type=str)
    async with place.store() as store:
        result = await world.trip(store).run("go", conversation=desk.SALES, call_id=desk.SALES)
        assert await store.read("é" * 512) == list(result.messages)
        assert (await Calls(store).get("é" * 512)).state == "committed"
        assert await Calls(store).get("\0") is None


@pytest.mark.parametrize(
    "options", [{"dead_after": 0}, {"dead_after": "12"}, {"restart_grace": -1}, {"timeout": None}]
)
def test_a_bad_option_is_named(options):
    pytest.importorskip("psycopg")
    with pytest.raises(DefinitionError, match=f"{next(iter(options))} is a number of seconds"):
        stores.PostgresStore("", **options)


def everything_about(error):
    """Without the lines of source, which hold the test's own password."""
    chain = [error]
    for it in chain:
        chain += filter(None, [it.__cause__, it.__context__])
    return " ".join(f"{it!r} {traceback.format_exception_only(it)}" for it in chain)


@pytest.mark.parametrize(
    "dsn",
    [
        "postgres:/me:hunter2@127.0.0.1",
        "postgresql://me:my@hunter2@127.0.0.1/db",
        "postgresql://me:my/hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/?x@127.0.0.1/db",
        "postgresql://me:a?b@hunter2@127.0.0.1/db",
        "postgresql://me:%zzhunter2@127.0.0.1/db",
        "postgresql://me:\ud83dhunter2@127.0.0.1/db",
        "host=127.0.0.1 password=my hunter2",
    ],
    ids=range(8),
)
def test_a_malformed_address_does_not_show_its_password(dsn):
    pytest.importorskip("psycopg")
    with pytest.raises(DefinitionError) as caught:
        stores.PostgresStore(dsn)
    assert "hunter2" not in everything_about(caught.value)


async def test_a_password_reaches_no_repr_error_or_log(proxied, proxy, world, caplog):
    async def fail():
        proxy.go_down()

    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "psycopg")
    address = proxied.address.replace("postgres@", "postgres:hunter2@")
    shown = []
    for wrong in f"{address}_absent", address.replace(str(proxy.port), str(free_port())):
        with pytest.raises(StoreError, match="cannot open") as caught:
            await stores.PostgresStore(wrong).__aenter__()
        shown.append(everything_about(caught.value))
    async with stores.PostgresStore(address) as store:
        with pytest.raises(TrioAgentsError) as caught:
            await two_rounds(world, store, fail, limits=QUICK).run("go", conversation="c")
    assert caplog.text
    assert "hunter2" not in f"{shown} {everything_about(caught.value)} {store!r} {caplog.text}"


def test_importing_the_package_loads_no_database():
    code = (
        "import sys, trio_agents, trio_agents.stores; words = 'sqlite', 'psycopg', '_sql';"
        "print([name for name in sys.modules if any(word in name for word in words)])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
