"""Makes any history valid for the provider that is about to read it.

The same history always gives the same result, so prompt caches keep working. Messages that need
no repair are passed on as they are.
"""

import re
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from attrs import evolve

from .._models.think_tags import CLOSE, OPEN, TAGGED
from .._vocabulary.json import dumps
from .._vocabulary.messages import (
    INTERRUPTED_MARK,
    AssistantMessage,
    AssistantPart,
    InputPart,
    Message,
    ProviderPart,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    kind_of,
)

EMPTY = "(empty)"
NO_RESULT = "No result of this call was recorded."

_OPENING = UserMessage("(The conversation begins.)")
_STOPPED = AssistantMessage(INTERRUPTED_MARK.strip())
_WAITING = AssistantMessage("(Waiting for the files.)")
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class Rules(NamedTuple):
    """What a receiver insists on. `call_id` must at least admit nine hexadecimal digits.

    With `strict_roles`, one system message comes first, the user opens, neither side speaks twice
    running, and no text is blank. With `reply_to_results`, the user never follows tool results.
    """

    call_id: re.Pattern[str]
    unique_ids: bool = True
    strict_roles: bool = True
    reply_to_results: bool = True


def portable(messages: Iterable[Message], provider: str, rules: Rules) -> list[Message]:
    """The history with nothing of another provider's, and one result right after each call."""
    repaired: list[Message] = []
    used_ids: set[str] = set()
    calls: list[tuple[str, ToolCall]] = []  # Each as it is sent, after the id that it had.
    results: list[ToolResultMessage] = []
    for message in messages:
        if type(message) is ToolResultMessage:
            results.append(message)
            continue
        if calls or results:
            repaired += _paired(calls, results)
            calls, results = [], []
        if type(message) is AssistantMessage and not _is_plain_text(message):
            own = message.provider == provider
            parts = _sendable(message, own)
            for at, part in enumerate(parts):
                if type(part) is ToolCall:
                    parts[at] = call = _valid_call(part, own, rules, used_ids)
                    calls.append((part.id, call))
            if not parts:
                continue
            if tuple(parts) != message.parts:
                message = evolve(message, parts=parts)
        repaired.append(message)
    repaired += _paired(calls, results)
    return _in_turns(repaired, rules) if rules.strict_roles else repaired


def repair_history(
    messages: Iterable[Message],
    provider: str,
    *,
    call_id: str = "[a-zA-Z0-9_-]{1,40}",
    strict_roles: bool = True,
) -> list[Message]:
    """The history as an encoder should send it, whoever made it and however its turns ended.

    It has no signature or opaque data but `provider`'s own, and one result right after each call.
    Other providers' call ids are made to fit the pattern `call_id`, which must admit nine
    hexadecimal digits. With `strict_roles`, one system message comes first, the user opens, and
    neither side speaks twice running.
    """
    rules = Rules(re.compile(call_id), True, strict_roles, strict_roles)
    return portable(messages, provider, rules)


def _is_plain_text(message: AssistantMessage) -> bool:
    """The usual answer, which needs no closer look."""
    if len(message.parts) != 1 or message.interrupted or type(part := message.parts[0]) is not Text:
        return False
    return not (part.extra or part.text.isspace() or not part.text)


def _sendable(message: AssistantMessage, own: bool) -> list[AssistantPart]:
    """The parts that this receiver may see, or none if they would say nothing."""
    parts: list[AssistantPart] = []
    last_text, speaks = -1, False
    for part in message.parts:
        if type(part) is Thinking and part.extra == TAGGED:
            # A model that thinks between its calls reads that again. An answer needs none of it.
            if not (own and message.tool_calls):
                continue
            part = Text(f"{OPEN}{part.text}{CLOSE}")
        if type(part) is Text:
            if part.extra and not own:
                part = Text(part.text)
            blank = not part.text or part.text.isspace()
            if parts and type(before := parts[-1]) is Text and not part.extra:
                if blank or not before.extra:
                    parts[-1] = evolve(before, text=before.text + part.text)
                    continue
            elif blank and not part.extra:
                continue
            if not blank:
                last_text, speaks = len(parts), True
        elif type(part) is ToolCall:
            speaks = True
        elif not own:
            continue
        elif type(part) is ProviderPart:
            speaks = True
        parts.append(part)
    if message.interrupted and last_text >= 0 and type(cut := parts[last_text]) is Text:
        parts[last_text] = Text(cut.text + INTERRUPTED_MARK)
    return parts if speaks else []


def _valid_call(call: ToolCall, own: bool, rules: Rules, used_ids: set[str]) -> ToolCall:
    id, name = call.id, call.name
    if not (id and (own or rules.call_id.fullmatch(id))) or (rules.unique_ids and id in used_ids):
        id = sha256(f"{len(used_ids)} {id!a}".encode()).hexdigest()[:9]
    used_ids.add(id)
    if not _TOOL_NAME.fullmatch(name):  # Models invent names.
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:64] or "unnamed"
    if id is call.id and name is call.name and (own or not call.extra):
        return call
    return evolve(call, id=id, name=name, extra=call.extra if own else None)


def _paired(
    calls: Sequence[tuple[str, ToolCall]], results: Sequence[ToolResultMessage]
) -> Sequence[Message]:
    """One result for each call, in their order. A result that has no call becomes the user's."""
    if len(calls) == len(results):
        for (id, call), result in zip(calls, results, strict=True):
            if not (id == call.id == result.call_id and call.name == result.name):
                break
        else:
            return results
    by_id: defaultdict[str, deque[ToolResultMessage]] = defaultdict(deque)
    for result in results:
        by_id[result.call_id].append(result)
    paired: list[Message] = [
        evolve(by_id[id].popleft(), call_id=call.id, name=call.name)
        if by_id[id]
        else ToolResultMessage(call.id, call.name, NO_RESULT, "interrupted")
        for id, call in calls
    ]
    for strays in by_id.values():
        paired += [UserMessage([f"The result of {it.name}:", *it.parts]) for it in strays]
    return paired


def _in_turns(messages: Iterable[Message], rules: Rules) -> list[Message]:
    system: list[str] = []
    turns: list[Any] = []
    rewritten: dict[int, list[Any]] = {}  # By position, the parts of turns to join or to tidy.
    before: type | None = None
    for message in messages:
        if type(message) is SystemMessage:
            system += [message.text] if message.text.strip() else []
            continue
        kind, parts = type(message), message.parts  # type: ignore[union-attr]
        if kind is before and kind is not ToolResultMessage:
            if (last := len(turns) - 1) not in rewritten:
                rewritten[last] = list(turns[last].parts)
            rewritten[last] += parts
            continue
        if kind is UserMessage:
            if before is ToolResultMessage and rules.reply_to_results:
                turns.append(_STOPPED)
            if len(parts) != 1 or type(text := parts[0]) is not str or not text or text.isspace():
                rewritten[len(turns)] = list(parts)
        elif before is None:
            turns.append(_OPENING)
        turns.append(message)
        before = kind
    for at, joined in rewritten.items():
        is_users = type(turns[at]) is UserMessage
        turns[at] = (
            UserMessage(not_blank(joined) or EMPTY) if is_users else AssistantMessage(joined)
        )
    turns = turns or [_OPENING]
    return [SystemMessage("\n\n".join(system)), *turns] if system else turns


def not_blank(parts: Iterable[InputPart]) -> list[InputPart]:
    return [part for part in parts if not isinstance(part, str) or (part and not part.isspace())]


def files_after_results(
    messages: list[Message], staying: Container[str], *, reply: bool
) -> list[Message]:
    """Move a result's files, but for the `staying` kinds, to a user's message after the results.

    With `reply`, the model speaks in between, for a receiver that minds roles.
    """
    moved: list[Message] = []
    files: list[InputPart] = []
    for message in (*messages, None):
        if type(message) is ToolResultMessage:
            attached = [it for it in message.parts if not isinstance(it, str)]
            if attached and (leaving := [it for it in attached if kind_of(it) not in staying]):
                files += [f"Files from tool call {message.call_id}:", *leaving]
                rest = [it for it in message.parts if it not in leaving]
                message = evolve(message, parts=not_blank(rest) or "The files follow.")
        elif files:
            moved += [*[_WAITING] * reply, UserMessage(files)]
            files = []
        if message is not None:
            moved.append(message)
    return moved


def calls_as_text(messages: Iterable[Message]) -> list[Message]:
    """The history for a receiver that is to see no tools. `portable` then retells the results."""

    def retold(part: AssistantPart) -> AssistantPart:
        if type(part) is not ToolCall:
            return part
        return Text(f"\n(I called {part.name} with {dumps(part.arguments or {}).decode()}.)")

    return [
        evolve(message, parts=map(retold, message.parts), provider="")
        if type(message) is AssistantMessage
        else message
        for message in messages
    ]


def open_turn(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages since the user last spoke."""
    at = len(messages)
    while at and type(messages[at - 1]) is not UserMessage:
        at -= 1
    return messages[at:]
