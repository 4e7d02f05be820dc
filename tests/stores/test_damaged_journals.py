"""Steps that are JSON, but not a journal's, as fuzzing has found them."""

import shutil
from pathlib import Path

import pytest
from tests.durable.test_old_files import build

from trio_agents import Calls, FormatError

DAMAGE = {
    '"history":': '"_":',
    '"parent_id":': '"_":',
    '"effect":"standing"': '"effect":{}',
    '"conversation":null': '"conversation":{}',
    '"tools_ended":2': '"tools_ended":""',
    '"id":"call_1"': '"id":{}',
    '"name":"book"': '"name":0.5',
    '"call":': '"_":',
    '"call":{': '"call":"a","_":{',
    '"usage":[0': '"usage":[[]',
    '"tool_calls":2': '"tool_calls":""',
}


@pytest.mark.parametrize(("old", "new"), DAMAGE.items())
async def test_the_calls_are_listed_and_resuming_says_why_it_cannot(old, new, file, world):
    shutil.copy(Path(__file__).with_name("format-1.sqlite"), file.address)
    file.sql(f"UPDATE trio_agents_steps SET entries = replace(entries, '{old}', '{new}')")
    async with file.store() as store:
        assert len(await Calls(store).list()) == 3
        with pytest.raises(FormatError, match="damaged"):
            await build(world, store, "Done.").run("go", call_id="resumable")
