"""A world with effects in it, and the promises that hold of it after any call."""

import trio

from trio_agents import AssistantMessage, ToolResultMessage, tool
from trio_agents.events import PartialResponse


class Ledger:
    """Its `book` tool takes a moment on each side of its effect."""

    def __init__(self, undo_fails=(), seconds=0):
        self.booked, self.undone, self.ran = [], [], []

        @tool
        async def book(item: str) -> str:
            """Book an item."""
            self.ran.append(item)
            await trio.sleep(seconds)
            self.booked.append(item)
            await trio.lowlevel.checkpoint()
            return f"booked {item}"

        @book.compensate
        async def unbook(result: str, item: str) -> None:
            await trio.lowlevel.checkpoint()
            if item in undo_fails:
                raise OSError(f"cannot unbook {item}")
            self.undone.append(item)

        self.book = book

    @property
    def standing(self):
        return [item for item in self.booked if item not in self.undone]

    def assert_all_undone(self):
        assert sorted(self.undone) == sorted(self.booked)
        assert len(set(self.ran)) == len(self.ran), "a tool ran twice"
        assert sorted(self.ran) == sorted(self.booked), "a tool was cut off within its grace"


def assert_valid(history):
    """Each tool call is followed by exactly one result, and there is no other result."""
    waiting = []
    for message in history:
        if isinstance(message, ToolResultMessage):
            assert message.call_id == waiting.pop(0)
        else:
            assert not waiting
            if isinstance(message, AssistantMessage):
                waiting = [call.id for call in message.tool_calls]
    assert not waiting


def statuses(history):
    return [message.status for message in history if isinstance(message, ToolResultMessage)]


def said(history):
    return "".join(message.text for message in history if isinstance(message, AssistantMessage))


async def by_run(agent, prompt, received, **options):
    return await agent.run(prompt, **options)


async def by_events(agent, prompt, received, **options):
    async with agent.stream(prompt, **options) as events:
        async for event in events:
            if isinstance(event, PartialResponse):
                received.append(event.text)
    return events.result


async def by_text(agent, prompt, received, **options):
    async with agent.stream_text(prompt, **options) as pieces:
        async for piece in pieces:
            received.append(piece)
    return pieces.result


MODES = [by_run, by_events, by_text]
