"""A user's conversations, as the store has them."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from .._front.agent import Agent
from .._front.calls import Calls
from .._ledger.records import CallRecord
from .._runtime.plan import attach
from .._runtime.stored import state_of
from .._vocabulary.json import loads
from .._vocabulary.messages import UserMessage
from ..stores._memory import MemoryStore
from ..stores._protocol import OPEN_STATES, CallHeader, History, Turn, split_into_turns
from ._access import User, stored_as
from ._ids import digest, key_of
from ._parts import files_in, text_of
from ._questions import without_context
from ._status import RUNNING
from ._stored import adopt, before_answer, call_of_turn, from_turn
from ._transcript import Transcript

_TITLE_LENGTH = 60
_UNDER_WAY = ("running", "parked", "undoing")


@frozen
class Note:
    """What still stands of turns that were taken back, as the model is told it."""

    id: str
    standing: list[dict[str, Any]]

    @classmethod
    def of(cls, turn: Turn) -> "Note":
        text = turn.messages[0].text
        done = loads(text[text.index("[{") : -1])
        return cls(turn.id, [{"name": it["tool"], "arguments": it["arguments"]} for it in done])


@frozen
class Past:
    """`turns` includes those of calls that have stored none."""

    turns: list[Transcript | Note]
    is_whole: bool


def title_of(message: UserMessage) -> str:
    parts = without_context(message)
    text = text_of(parts)[: 10 * _TITLE_LENGTH] or next((it.name for it in files_in(parts)), None)
    title = " ".join((text or "").split())
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1].rstrip() + "…"


def regenerated_call(record: CallRecord) -> str | None:
    web = record.metadata.get("web")
    return web.get("regenerates") if isinstance(web, dict) else None


def _had_turn(record: CallRecord) -> bool:
    """A rewind that undoes a call's effects writes its record anew, without the mark."""
    return record.has_turn or any(it.idempotency_key for it in record.tools)


def _is_later(turn: Transcript | Note, other: Transcript) -> bool:
    if other.replaces or not other.status.is_final:
        return False
    return isinstance(turn, Transcript) and (turn.at or 0) > (other.at or 0)


class Conversations:
    """Each `id` here is the store's, from `stored_as`.

    A store with only four methods keeps no titles or turns' ids. Its list lasts as long as the
    process, and its turns cannot be taken back.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent, self.records = agent, Calls(agent.store)
        self._store, shared = attach(agent.store)
        self.keeps_turns = shared.adapter is None
        self._titles = self._store if self.keeps_turns else MemoryStore()

    async def headers(self, id: str) -> list[CallHeader]:
        """Those of this agent's calls that the store still has, oldest first."""
        states = (*OPEN_STATES, "committed", "undone", "nested")
        found = await self._store.calls(states, conversation=id)
        return [it for it in found if it.agent == self._agent.name]

    async def under_way(self, id: str) -> list[CallHeader]:
        return [it for it in await self.headers(id) if it.state in _UNDER_WAY]

    async def history(self, id: str, last: int | None = None) -> History:
        history = await self._store.history(id, last)
        if self.keeps_turns:
            return history
        flat, *waiting = history.turns
        turns = [evolve(it, id=f"turn{n}") for n, it in enumerate(split_into_turns(flat.messages))]
        return evolve(history, turns=[*turns, *waiting])

    async def turns(self, id: str) -> list[Turn]:
        """Without the notes of what stands."""
        history = await self.history(id)
        return [turn for turn in history.turns if not turn.details.get("note")]

    async def version(self, id: str) -> str:
        """It changes whenever `past` would."""
        calls = [(it.id, it.updated, state_of(it)) for it in await self.headers(id)]
        history = await self.history(id, 1)
        return digest(calls, history.length, [it.id for it in history.turns])

    async def past(self, id: str, last: int | None = None) -> Past:
        # In this order, so that a call that ends meanwhile is seen as under way, and not lost.
        headers = {it.id: it for it in await self.headers(id)}
        history = await self.history(id, last)
        turns = [await self._shown(it, headers.get(call_of_turn(it))) for it in history.turns]
        for turn in await self._without_turns([*headers.values()], history):
            later = (n for n, it in enumerate(turns) if _is_later(it, turn))
            turns.insert(next(later, len(turns)), turn)
        return Past(turns, history.is_whole)

    async def _shown(self, turn: Turn, header: CallHeader | None) -> Transcript | Note:
        if turn.details.get("note"):
            return Note.of(turn)
        transcript = from_turn(turn)
        tells_more = header is not None and header.state not in ("committed", "nested")
        if tells_more and turn.details.get("ended") != "rewound":
            record = await self.records.get(transcript.call)
            if record is not None and record.timeline:
                adopt(transcript, record)
                if turn.details.get("open") and record.state == "committed":
                    transcript.status = RUNNING  # It has ended since this turn was read.
        return transcript

    async def _without_turns(self, headers: list[CallHeader], history: History) -> list[Transcript]:
        """A call stores no turn until it ends or parks, and none at all if it left no trace.

        One of those is shown until it is sent again, or the turn before it is taken back.
        """
        stored, found = {call_of_turn(turn) for turn in history.turns}, []
        latest = {key_of(header.id): header for header in headers}
        has_place = history.is_whole and self.keeps_turns
        for header in headers:
            is_open, is_newest = header.state in _UNDER_WAY, header is headers[-1]
            if header.id in stored or not (is_open or header.state == "undone"):
                has_place = header.id in stored or (has_place and header.state != "nested")
                continue
            if not (is_open or is_newest or (has_place and latest[key_of(header.id)] is header)):
                continue
            record = await self.records.get(header.id)
            if record is None or record.stopped == "rewound" or (not is_open and _had_turn(record)):
                has_place = False
            elif is_open or is_newest or not regenerated_call(record):
                adopt(transcript := self.opening(record, history.turns), record)
                if is_open and transcript.status.is_final:
                    transcript.status = RUNNING
                for message in () if is_open else record.queued:
                    transcript.steer(message)
                found += [transcript] if transcript.prompt is not None else []
        return found

    def opening(self, record: CallRecord, turns: Sequence[Turn]) -> Transcript:
        """What there is of a call's turn before its first event."""
        again = regenerated_call(record)
        if turn := next((it for it in turns if call_of_turn(it) == again), None):
            return before_answer(turn, record.id)
        transcript = Transcript(record.id)
        transcript.prompt = record.message
        return transcript

    # The list.

    async def listed(self, user: User, limit: int) -> list[dict[str, Any]]:
        prefix = stored_as(user, "")
        return [
            {
                "id": it.id.removeprefix(prefix),
                "title": it.title or await self._name_after_prompt(it.id),
                "updated": it.updated,
            }
            for it in await self._titles.conversations(prefix, limit)
        ]

    async def _name_after_prompt(self, id: str) -> str:
        """After the stored one, as a guardrail may have taken something out of what was sent."""
        prompts = [it.prompt for it in (await self.past(id)).turns if isinstance(it, Transcript)]
        title = next(map(title_of, filter(None, prompts)), "")
        if title and await self.title(id) == "":
            await self._titles.set_title(id, title)
        return title

    async def title(self, id: str) -> str | None:
        """It is empty if the conversation has none yet, and `None` if that is not listed."""
        found = await self._titles.conversations(id)
        return next((it.title or "" for it in found if it.id == id), None)

    async def enlist(self, id: str) -> None:
        """So that there is a way back to it before its first turn is stored."""
        if await self.title(id) is None:
            await self._titles.set_title(id, "")

    async def rename(self, id: str, title: str) -> None:
        await self._titles.set_title(id, title)

    async def delete(self, id: str) -> None:
        await self._agent.store.delete(id)
        if not self.keeps_turns:
            await MemoryStore.delete(self._store, id)  # type: ignore[arg-type]
            await self._titles.delete(id)
