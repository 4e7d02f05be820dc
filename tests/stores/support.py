"""What the tests of stores share."""

from trio_agents import UserMessage

HELLO = [UserMessage("hello")]


class OwnStore:
    """It has only the four methods of `Store`."""

    def __init__(self):
        self.messages = {}

    async def read(self, conversation):
        return list(self.messages.get(conversation, ()))

    async def add(self, conversation, messages):
        self.messages.setdefault(conversation, []).extend(messages)

    async def replace(self, conversation, messages):
        self.messages[conversation] = list(messages)

    async def delete(self, conversation):
        self.messages.pop(conversation, None)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def count(place, table):
    return place.sql(f"SELECT count(*) FROM trio_agents_{table}")[0][0]
