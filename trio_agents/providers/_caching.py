"""Where to mark a prompt for caching, for the vendors that cache only up to a mark."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._vocabulary.messages import AssistantMessage, Message, SystemMessage, UserMessage
from .._vocabulary.requests import ChatRequest, ModelSettings

MAX_MARKS = 4
_LOOK_BACK = 20  # From a mark, Anthropic looks for a cached prefix over this many blocks.
_SHORT_TTL = 300


class Marks(NamedTuple):
    """Each of `messages` counts the repaired messages up to a mark, the system message included."""

    tools: bool = False
    system: bool = False
    messages: Sequence[int] = ()


NO_MARKS = Marks()


def is_caching(request: ChatRequest) -> bool:
    cache = request.settings.cache
    return request.reuse is not None if cache is None else cache


def wants_an_hour(settings: ModelSettings) -> bool:
    """Claude keeps a prefix for five minutes or for an hour."""
    return (settings.cache_ttl or 0) > _SHORT_TTL


def place_marks(
    request: ChatRequest,
    repaired: Sequence[Message],
    repair: Callable[[Sequence[Message]], Sequence[Message]],
    allowed: int = MAX_MARKS,
) -> Marks:
    """At most `allowed` marks. `repaired` is what `repair` made of the request's messages."""
    if not is_caching(request):
        return NO_MARKS
    first = int(bool(repaired) and type(repaired[0]) is SystemMessage)
    counts = [len(request.messages)] if request.reuse is None else request.reuse.prefixes
    ends = {_repaired_end(request.messages, count, repaired, repair) for count in counts if count}
    wanted: list[int | str] = [*sorted([end for end in ends if end > first], reverse=True)]
    if request.reuse is not None and wanted:
        wanted += [end for end in _out_of_reach(repaired, sorted(ends)) if end > first]
    wanted += ["system"] * bool(first and ends) + ["tools"] * bool(request.tools)
    chosen = wanted[: max(allowed, 0)]
    return Marks("tools" in chosen, "system" in chosen, [it for it in chosen if type(it) is int])


def _repaired_end(
    messages: Sequence[Message],
    count: int,
    repaired: Sequence[Message],
    repair: Callable[[Sequence[Message]], Sequence[Message]],
) -> int:
    """How many repaired messages are made only of the first `count`. Repair joins and adds some."""
    if count >= len(messages):
        return len(repaired)
    prefix = repair(messages[:count])
    end = min(len(prefix), len(repaired))
    while end and prefix[end - 1] != repaired[end - 1]:
        end -= 1
    return end


def _out_of_reach(messages: Sequence[Message], ends: list[int]) -> list[int]:
    """Where earlier requests left a prefix that no mark at `ends` would look back to.

    The last round's request ended before the model's last message. If the last turn's question
    was stored without its passages, only what came before that question is still cached.
    """

    def last(kind: type, before: int) -> int:
        return next((at for at in reversed(range(before)) if type(messages[at]) is kind), 0)

    last_round = last(AssistantMessage, ends[-1])
    last_turn = last(UserMessage, last(AssistantMessage, last(UserMessage, len(messages))))
    found: list[int] = []
    for left in (last_round, last_turn):
        nearest = min([end for end in (*ends, *found) if end >= left], default=left)
        blocks = sum([len(getattr(it, "parts", "")) for it in messages[left:nearest]])
        # A result with one text is one block, and any other message has one for each part.
        if blocks >= _LOOK_BACK:
            found.append(left)
    return found
