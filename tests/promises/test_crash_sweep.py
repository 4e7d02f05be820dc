"""A real process is killed at each moment of a call, and of its undoing."""

import itertools

import pytest

from tests.benchmarks.crash_soak import soak
from tests.support.trips import assert_valid, statuses
from tests.support.world import World
from trio_agents import Calls, CompensationError


def crashes(crash, place, *, call_id=False, **options):
    """Each crash's world and conversation. The last call runs to its end."""
    for point in itertools.count():
        world = World(place.folder / f"ledger-{point}", **options.get("world", {}))
        call = {"conversation": f"c{point}", "call_id": f"id{point}" if call_id else None}
        killed = crash(place, world.ledger, point, call=call, **options)
        yield world, call
        if not killed:
            assert point > 15
            return


@pytest.mark.parametrize(
    ("place", "options"),
    [
        *itertools.product(["sqlite", "postgres"], [{}, {"trip": {"fails": True}, "stream": True}]),
        ("sqlite", {"trip": {"nested": True}, "world": {"when_unknown": True}}),
    ],
    indirect=["place"],
)
async def test_after_recovery_it_is_all_or_nothing_or_named(crash, place, options, request):
    if options:
        request.getfixturevalue("slow")
    doubts = 0
    async with place.store() as store:
        for world, call in crashes(crash, place, **options):
            report = await world.trip(store, **options.get("trip", {})).recover()
            history = await store.read(call["conversation"])
            assert_valid(history)
            assert len(set(world.lines("book"))) == len(world.lines("book"))
            # Only the compensator that was under way may run again, and with the same key.
            assert len(world.lines("unbook")) - len(set(world.lines("unbook"))) <= 1
            if history and history[-1].text == "Done.":
                assert world.standing == ["a", "b", "c"]
                assert not (report.undone or report.unsettled or world.lines("unbook"))
                continue
            named = [tool for record in report.unsettled for tool in record.unsettled]
            assert {tool.state for tool in named} <= {"in_doubt"}
            assert set(world.standing) <= {tool.call.arguments["item"] for tool in named}
            assert statuses(history).count("in_doubt") == len(named)
            assert "ok" not in statuses(history)
            assert history or not world.lines("book")
            undone = [item for item, _ in world.lines("unbook")]
            assert "c" not in undone or undone[0] == "c"
            for record in report.unsettled:
                doubts += 1
                await Calls(store).resolve(record.id)
            assert place.open_rows() == 0
    assert bool(doubts) == ("world" not in options)


@pytest.mark.parametrize(
    ("place", "idempotent"), [("postgres", True), ("sqlite", False)], indirect=["place"]
)
async def test_resuming_repeats_nothing_that_had_finished(slow, crash, place, idempotent):
    resumed = 0
    async with place.store() as store:
        for world, call in crashes(crash, place, call_id=True, world={"idempotent": idempotent}):
            record = await Calls(store).get(call["call_id"])
            known = {it.call.arguments["item"]: it.state for it in record.tools} if record else {}
            asked = len(world.lines("ask"))
            try:
                result = await world.trip(store).run("go", **call)
            except CompensationError as error:
                assert not idempotent
                named = {effect.call.arguments["item"] for effect in error.effects}
                assert named == {item for item in known if known[item] == "in_doubt"}
                assert set(world.standing) <= named
            else:
                resumed += bool(known)
                assert world.standing == ["a", "b", "c"]
                assert await store.read(call["conversation"]) == list(result.messages)
                assert statuses(result.messages) == ["ok"] * 3
                assert [it.result.item for it in result.tool_executions] == ["a", "b", "c"]
            booked = [item for item, _ in world.lines("book")]
            for item in booked:
                assert booked.count(item) == 1 or (idempotent and known[item] == "in_doubt")
            rounds_done = ("a" in known) + ("c" in known)
            assert all(number > rounds_done for (number,) in world.lines("ask")[asked:])
    assert resumed > 3


async def test_recovery_itself_may_die_anywhere(slow, crash, file):
    place = file
    async with place.store() as store:
        for point in itertools.count():
            world, call = World(place.folder / f"ledger-{point}"), {"conversation": f"c{point}"}
            assert crash(place, world.ledger, "after ask 3", call=call)
            killed = crash(place, world.ledger, point, recover=True)
            assert not (await world.trip(store).recover()).unsettled
            assert world.standing == []
            assert len(world.lines("unbook")) in (3, 4)
            assert statuses(await store.read(f"c{point}")) == ["undone"] * 3
            if not killed:
                break
    assert point > 10


def test_kills_and_a_restart_lose_and_double_nothing(postgres_server, tmp_path):
    seen = soak(postgres_server, tmp_path, calls=90, workers=2, kills=1, restarts=1)
    assert seen["committed"] > 45
    assert seen["cut off by a kill"] > 0
