"""Large files are spliced into the journal's JSON and the turn's."""

import random

import pytest
from trio_agents._runtime.journal.files import Files

from tests.durable.world import by_round, die_during
from trio_agents import Agent, Document, Image, tool
from trio_agents._vocabulary.messages import UserMessage
from trio_agents._vocabulary.serialise import messages_to_json
from trio_agents.providers._encoding import Base64, body_pieces
from trio_agents.testing import Pause, tool_call

PHOTO, SCAN, CHART = (
    kind(random.Random(size).randbytes(size), "image/png", name="é")
    for kind, size in [(Image, 100_000), (Document, 100_001), (Image, 100_002)]
)
PROMPT = ["look", PHOTO, Image(b"small", "image/png"), SCAN, PHOTO]


@pytest.mark.parametrize("from_the_provider", [False, True])
def test_the_json_is_the_same_as_without_splicing(from_the_provider):
    files, memo, turn = Files(), {}, [UserMessage([*PROMPT, "half a pair: \ud83d"])]
    if from_the_provider:
        body_pieces({"file": Base64(PHOTO)}, memo)
        assert memo
    files.data(turn[0], memo)
    assert files.turn_json(turn).decode() == messages_to_json(turn)


async def test_they_come_back_from_the_journal_and_the_conversation(place):
    def build(store, last):
        draw = tool(lambda: ["drawn", CHART], name="draw")
        return Agent(by_round(tool_call("draw"), last), tools=[draw], store=store)

    dying, options = build(place.store(), Pause(1000)), {"conversation": "c", "call_id": "id"}
    async with die_during(dying, run=lambda _: dying.run(PROMPT, **options)):
        pass
    async with place.store() as store:
        await build(store, "Done.").resume("id")
        history = await store.read("c")
    assert (list(history[0].parts), history[2].parts) == (PROMPT, ("drawn", CHART))
    if not place.is_postgres:
        assert place.sql("SELECT typeof(messages) FROM trio_agents_turns") == [("text",)]
