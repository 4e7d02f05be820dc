"""What every store must do."""

import os
from collections.abc import Awaitable, Callable

import trio

from .._vocabulary.messages import (
    AssistantMessage,
    Citation,
    Document,
    Image,
    Message,
    ProviderPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from ..stores._protocol import Store


def _said(*texts: str) -> list[Message]:
    return [UserMessage(text) for text in texts]


async def _expect(store: Store, conversation: str, expected: list[Message]) -> None:
    found = list(await store.read(conversation))
    if found != expected:
        raise AssertionError(f"read {found!r:.500}, and expected {expected!r:.500}")


async def _an_unknown_conversation_is_empty(store: Store, id: str) -> None:
    await _expect(store, id, [])
    await store.delete(id)
    await store.add(id, [])
    await _expect(store, id, [])


async def _every_kind_of_message_comes_back_equal(store: Store, id: str) -> None:
    text = '\'; -- "quoted" \\ %s ? \0 \r\n \u2028 é 🙂'
    parts = (
        Thinking("hm", "signature", {"opaque": [1, None]}),
        Text(text, (Citation("https://example.com", "Title", "quote"),)),
        ProviderPart({"type": "search"}),
        ToolCall("1", "look", {"z": 2**53 + 1, "a": [0.1, True, text]}),
        ToolCall("2", "look", None, '{"cut'),
    )
    messages: list[Message] = [
        SystemMessage(""),
        UserMessage([text, Image(bytes(range(256)), "image/png"), Document(url="https://a.test")]),
        AssistantMessage(parts, provider="some", interrupted=True),
        ToolResultMessage("1", "look", "x" * 1_000_000, "undone"),
        ToolResultMessage("2", "look", [], "error"),
    ]
    await store.add(id, messages)
    await _expect(store, id, messages)


async def _adding_keeps_order_and_replacing_starts_over(store: Store, id: str) -> None:
    for number in range(12):
        await store.add(id, _said(str(number)))
    await _expect(store, id, _said(*map(str, range(12))))
    await store.replace(id, _said("summary"))
    await store.add(id, _said("next"))
    await _expect(store, id, _said("summary", "next"))
    await store.delete(id)
    await _expect(store, id, [])


async def _ids_that_look_alike_are_apart(store: Store, id: str) -> None:
    ids = [id + end for end in ("", "a", "A", "a ", "%", "_", "/../a", "'", "é", "e\u0301")]
    for other in ids:
        await store.add(other, _said(other))
    for other in ids:
        await _expect(store, other, _said(other))
        await store.delete(other)


async def _lists_are_not_shared_with_the_caller(store: Store, id: str) -> None:
    await store.replace(id, given := _said("kept"))
    given.clear()
    if isinstance(found := await store.read(id), list):
        found.clear()
    await _expect(store, id, _said("kept"))


async def _concurrent_turns_stay_whole(store: Store, id: str) -> None:
    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(store.add, id, _said(str(number)) * 3)
    firsts = list(await store.read(id))[::3]
    await _expect(store, id, [message for message in firsts for _ in range(3)])
    if set(firsts) != set(_said(*map(str, range(20)))):
        raise AssertionError(f"of 20 concurrent turns, these were stored: {firsts}")


async def _a_cancelled_write_is_all_or_nothing(store: Store, id: str) -> None:
    for seconds in (0, 0.0001, 0.001):
        with trio.move_on_after(seconds) as scope:
            await store.add(id, _said("a", "b"))
        if not scope.cancelled_caught or await store.read(id):
            await _expect(store, id, _said("a", "b"))
        await store.delete(id)


_RULES: list[Callable[[Store, str], Awaitable[None]]] = [
    _an_unknown_conversation_is_empty,
    _every_kind_of_message_comes_back_equal,
    _adding_keeps_order_and_replacing_starts_over,
    _ids_that_look_alike_are_apart,
    _lists_are_not_shared_with_the_caller,
    _concurrent_turns_stay_whole,
    _a_cancelled_write_is_all_or_nothing,
]


async def check_store(store: Store) -> None:
    """Run the contract of `Store` on an open store. A failure has a note that names the rule.

    It works in conversations with random ids, and deletes them afterwards.
    """
    for rule in _RULES:
        conversation = f"contract-{os.urandom(8).hex()}"
        try:
            await rule(store, conversation)
        except Exception as error:
            error.add_note(f"The store broke the rule:{rule.__name__.replace('_', ' ')}.")
            raise
        await store.delete(conversation)
