"""A call that stands still between two rounds, while its database fails."""

from contextlib import suppress

import trio

from tests.support.world import booking, by_round
from trio_agents import Agent, Calls, Limits, StoreError, UserMessage

KEPT = [UserMessage("committed earlier")]
QUICK = Limits(store_timeout=0.5)


async def until_nothing_is_open(agent):
    with trio.fail_after(60):
        while True:
            with suppress(StoreError):
                assert not (await agent.recover()).unsettled
                if not await Calls(agent.store).list():
                    return
            await trio.sleep(0.05)


def two_rounds(world, store, between, answer="Done.", **options):
    """It books a, and then waits for `between` before it is answered."""
    model = by_round(booking("a"), answer)

    class Between:
        async def shape(self, messages, invocation):
            if messages[-1] != UserMessage("go"):
                await between()
            return messages

    return Agent(model, tools=[world.book], store=store, window=Between(), **options)


def refuse(place, table, when="INSERT", *, condition="true"):
    """Make the database itself refuse such writes, as a full disk does. Gives the cure."""
    if place.is_postgres:
        place.sql(
            "CREATE OR REPLACE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS"
            " $$BEGIN RAISE disk_full USING MESSAGE = 'No space left'; END$$"
        )
    act = (
        "EXECUTE FUNCTION fail()"
        if place.is_postgres
        else "BEGIN SELECT RAISE(ABORT, 'No space left'); END"
    )
    name, on = f"full_{table}", f"ON trio_agents_{table}"
    place.sql(f"CREATE TRIGGER {name} BEFORE {when} {on} FOR EACH ROW WHEN ({condition}) {act}")
    return lambda: place.sql(f"DROP TRIGGER {name} {on if place.is_postgres else ''}")
