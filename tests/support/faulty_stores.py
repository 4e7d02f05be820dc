"""Stores of one's own, with only the four methods, that fail."""

from trio_agents.stores import MemoryStore


class Broken(MemoryStore):
    """It gives one read, and then fails."""

    async def add(self, conversation, messages):
        self.read = self.add_again
        raise OSError("disk")

    async def add_again(self, *details):
        raise OSError("gone")


class FaultyStore(MemoryStore):
    def __init__(self, during_add, *, lands, readable=True):
        super().__init__()
        self.during_add, self.lands, self.readable, self.writes = during_add, lands, readable, 0

    async def add(self, conversation, messages):
        self.writes += 1
        if self.lands or self.writes > 1:
            await super().add(conversation, messages)
        if self.writes == 1:
            await self.during_add()

    async def read(self, conversation):
        if self.writes and not self.readable:
            raise OSError("gone")
        return await super().read(conversation)
