"""A disk that is really full: a small tmpfs, where this user may mount one."""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.stores.support import HELLO
from tests.support.outages import two_rounds, until_nothing_is_open
from tests.support.postgres import shared_server
from tests.support.trips import statuses
from tests.support.world import Place
from trio_agents import CompensationError, StoreError, UserMessage

FULL = "disk is full|No space left"


class Disk:
    def __init__(self, folder):
        self.folder, self._filler = folder, folder / "filler"

    async def fill(self):
        with suppress(OSError), self._filler.open("wb", buffering=0) as file:
            while file.write(bytes(4096)):
                pass
        assert shutil.disk_usage(self.folder).free == 0

    def free(self):
        self._filler.unlink()


@pytest.fixture
def disk():
    # Not in pytest's own folder, which PostgreSQL's user may not enter.
    with tempfile.TemporaryDirectory(prefix="trio-agents-disk-") as folder:
        command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
        if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
            pytest.skip("cannot mount a tmpfs")
        try:
            yield Disk(Path(folder))
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def place(request, disk):
    if request.param == "sqlite":
        yield Place(disk.folder, str(disk.folder / "agents.db"))
        return
    place = Place(disk.folder, shared_server().new_database())
    [(data,)] = place.sql("SHOW data_directory")
    (space := disk.folder / "tables").mkdir()
    shutil.chown(space, Path(data).owner())
    place.sql(f"CREATE TABLESPACE small LOCATION '{space}'")
    place.sql(f"ALTER DATABASE {place.address.rpartition('/')[2]} SET default_tablespace = small")
    yield place
    place.sql("DROP SCHEMA public CASCADE")
    place.sql("DROP TABLESPACE small")


@pytest.mark.parametrize(
    ("place", "call_id"),
    [("sqlite", None), ("sqlite", "id"), ("postgres", None)],
    indirect=["place"],
)
async def test_a_full_disk_is_named_and_loses_nothing(place, disk, world, call_id):
    long = os.urandom(200_000).hex()  # PostgreSQL would compress anything more regular.
    async with place.store() as store:
        await store.add("c", HELLO)
        agent = two_rounds(world, store, disk.fill, long)
        with pytest.raises((StoreError, CompensationError), match=FULL) as caught:
            await agent.run("go", conversation="c", call_id=call_id)
        assert world.standing == (["a"] if caught.type is CompensationError else [])
        with pytest.raises(StoreError, match=FULL):
            await world.trip(store).run(long)
        assert len(world.lines("book")) == 1, "a tool started with no intent on disk"
        assert (await store.read("c"))[:1] == HELLO
        disk.free()
        await until_nothing_is_open(agent)
        await store.add("c", [UserMessage(long)])
    async with place.store() as store:
        history = await store.read("c")
    assert (history[:1], statuses(history), history[-1].text) == (HELLO, ["undone"], long)
    assert (world.standing, len(world.lines("unbook"))) == ([], 1)


async def test_a_file_cannot_be_made_on_a_full_disk_until_there_is_room(disk):
    store = Place(disk.folder, str(disk.folder / "agents.db")).store()
    await disk.fill()
    with pytest.raises(StoreError, match="disk"):
        await store.add("c", HELLO)
    disk.free()
    async with store:
        await store.add("c", HELLO)
        assert await store.read("c") == HELLO
