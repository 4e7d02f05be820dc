"""Makes a request fit by leaving out tool results. The model is told of each, and can read it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve

from .._tools.tool import AnyTool, Tool
from .._vocabulary.errors import VisibleToolError
from .._vocabulary.messages import AssistantMessage, Message, ToolResultMessage
from ._tokens import BYTES_PER_TOKEN, Cost, estimate_tokens

READING_TOOL = "read_tool_result"

_STAND_IN = "[Left out]"
_REST = "[Cut here."
_LEAST_SHOWN = 200  # Characters.
_PAGE = 20_000


def compact(
    messages: Sequence[Message], room: int, cost: Cost = estimate_tokens
) -> Sequence[Message]:
    """The oldest results give way, and then the newest round's are cut short.

    They give way in steps, to half of what is left for them, and each step depends only on the
    messages before it. So a request begins like the one before it, which a provider has cached.
    """
    costs = [cost(message) for message in messages]
    if sum(costs) <= room:
        return messages
    shown, total, bare = list(messages), 0, 0
    kept: deque[tuple[int, int]] = deque()  # Where each result is, and what a stand-in saves.
    least = cost(ToolResultMessage("", "", _STAND_IN))
    newest = 0  # How many of them are of the last round.
    for at, message in enumerate(messages):
        total, bare = total + costs[at], bare + costs[at]
        if type(message) is AssistantMessage:
            newest = 0
        elif type(message) is ToolResultMessage and (saved := costs[at] - least) > 0:
            kept.append((at, saved))
            bare, newest = bare - saved, newest + 1
        if total > room:
            while len(kept) > newest and total > (room + bare) // 2:
                place, saved = kept.popleft()
                shown[place], total = _stand_in(messages[place]), total - saved
    if total > room and kept:
        _cut_short(shown, kept, room - bare, cost)
    return shown


def _stand_in(result: Any) -> Message:
    return ToolResultMessage(result.call_id, result.name, (_STAND_IN,), result.status)


def _cut_short(
    shown: list[Message], results: Sequence[tuple[int, int]], room: int, cost: Cost
) -> None:
    """Each gets an equal share of half the room, so that there is some left to read on in."""
    share = max(room // 2 // len(results), 1)
    for at, size in results:
        message = shown[at]
        assert type(message) is ToolResultMessage
        if size > share:
            text = message.text
            whole = max(cost(evolve(message, parts=text)), 1)
            end = max(len(text) * share // whole, _LEAST_SHOWN)
            if end < len(text) or len(message.parts) > 1 or not text:
                shown[at] = evolve(message, parts=[text[:end], _rest(message, min(end, len(text)))])


def _rest(message: ToolResultMessage, start: int) -> str:
    files = sum(not isinstance(part, str) for part in message.parts)
    return (
        f"{_REST} It has {len(message.text)} characters"
        + (f", and {files} files that do not fit" if files else "")
        + f". To read on: {READING_TOOL}(id={message.call_id!r}, start={start})]"
    )


def keep_newest(turn: Sequence[Message], count: int) -> Sequence[Message]:
    """For a window of `count` messages: the results before those give way, in steps of half."""
    step = max(count // 2, 1)
    asked = max([at for at, it in enumerate(turn) if type(it) is AssistantMessage], default=0)
    end = min(-(-(len(turn) - count) // step) * step, asked)
    return [
        _stand_in(it)
        if at < end
        and type(it) is ToolResultMessage
        and estimate_tokens(it) > _LEAST_SHOWN // BYTES_PER_TOKEN
        else it
        for at, it in enumerate(turn)
    ]


def has_cuts(messages: Sequence[Message]) -> bool:
    return any(
        isinstance(last := it.parts[-1], str) and (last is _STAND_IN or last.startswith(_REST))
        for it in messages
        if type(it) is ToolResultMessage and it.parts
    )


def smaller_size(refused: Sequence[Message]) -> int | None:
    """What to try after the model has refused these, or `None` if nothing more can be left out."""
    size = sum(map(estimate_tokens, refused))
    room = size * 3 // 4
    return room if sum(map(estimate_tokens, compact(refused, room))) < size * 0.98 else None


def reading_tool(at_hand: Callable[[], tuple[Sequence[Message], int | None]]) -> AnyTool:
    """`at_hand` gives the messages, and the tokens that a request may have."""

    async def read(id: str, start: int = 0) -> str:
        """Read a tool's result that was left out or cut short to save room.

        Args:
            id: The id of the tool call.
            start: The character to start from.
        """
        messages, room = at_hand()
        page = _PAGE if room is None else max(room * BYTES_PER_TOKEN // 8, _LEAST_SHOWN)
        for message in reversed(messages):
            if type(message) is ToolResultMessage and message.call_id == id:
                text, end = message.text[max(start, 0) :][:page], max(start, 0) + page
                return f"{text}\n\n{_rest(message, end)}" if end < len(message.text) else text
        raise VisibleToolError(f"No tool call has the id {id!r}.")

    return Tool(read, READING_TOOL, read_only=True)
