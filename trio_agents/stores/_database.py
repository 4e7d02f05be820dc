"""An open database, as the stores and the runtime's journal use it."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import trio

from .._vocabulary.errors import CommitUnknownError, FormatError, StoreError, UsageError
from .._vocabulary.json import dumps, loads
from .._vocabulary.messages import Message
from ._driver import Driver, Session, Unavailable, new_id, perform
from ._tables import COLUMNS, UPDATE_CALL, CallRow, Change, Sit, changeable, messages_of, script_of
from ._writer import RETRY_SECONDS, Writer

T = TypeVar("T")

Entries = dict[str, Any]

READERS = 4
MAX_ID_BYTES = 1024
_DECODED_ON_THE_LOOP = 65_536  # Characters, which take less than a millisecond.
_PRUNE_SECONDS = 60.0
_PRUNE_ROWS = 100_000
# These are used long after a journal is read, where damage would fail every recovery.
_FIELD_TYPES: dict[str, Any] = {
    "conversation": str | None,
    "effect": str | None,
    "tools_ended": int,
}
_OPEN = "state IN ('running', 'parked', 'undoing', 'unsettled')"

_readers = trio.lowlevel.RunVar[trio.CapacityLimiter]("trio_agents.readers")

# How the current call has the turns of a conversation's dead calls stored, ahead of its own.
mender = ContextVar[Callable[[str], Awaitable[None]]]("trio_agents.mender")


def check_id(value: str, what: str) -> str:
    """Refuse on both databases what PostgreSQL cannot store or index."""
    encoded = value.encode(errors="replace") if isinstance(value, str) else b""
    if not 0 < len(encoded) <= MAX_ID_BYTES or b"\0" in encoded or encoded.decode() != value:
        raise UsageError(
            f"a {what} must be 1 to {MAX_ID_BYTES} bytes of valid text with no NUL, "
            f"not {value!r:.80}"
        )
    return value


def pauses() -> Iterator[float]:
    """How long to wait before each new look at something that another process holds."""
    pause = 0.004
    while True:
        yield (pause := min(pause * 1.5, 0.1))


def _entries(call: str, session: Session) -> Entries:
    """A call's journal. Each step adds or replaces some fields of some entries."""
    entries: Entries = {}
    statement = "SELECT entries FROM trio_agents_steps WHERE call = ? ORDER BY id"
    for (step,) in session.run(statement, call):
        try:
            for key, fields in loads(step).items():
                entries.setdefault(key, {}).update(fields)
                for name in _FIELD_TYPES.keys() & fields.keys():
                    if not isinstance(fields[name], _FIELD_TYPES[name]):
                        raise TypeError(f"{name} is of another type")
        except (AttributeError, TypeError, ValueError) as error:
            raise FormatError(f"the journal of call {call!r} is damaged: {error}") from None
    return entries


class Database:
    """`timeout`, `resumable_for` and `keep_results_for` are the store's options."""

    def __init__(
        self, driver: Driver, timeout: float, resumable_for: float, keep_results_for: float
    ) -> None:
        self.driver = driver
        self.writer = Writer(driver)
        self.timeout = timeout
        self.resumable_for = resumable_for
        self.keep_results_for = keep_results_for
        # For each kind of agent: when it must next recover, and whether it is doing so.
        self.recovered: dict[object, float] = {}
        self.recovering: dict[object, object] = {}
        self._known_dead: set[int | None] = set()
        self._ready = False
        self._prune_at = 0.0

    async def open(self) -> None:
        """Connect, and check or create the tables."""
        if not self._ready:
            await self.writer.write(Change(), self.timeout, flush=False)
            self._ready = True

    async def read(self, work: Callable[[Session], T]) -> T:
        await self.open()
        try:
            limiter = _readers.get()
        except LookupError:
            _readers.set(limiter := trio.CapacityLimiter(READERS))
        deadline = time.monotonic() + self.timeout
        while True:
            if self.writer.closing:
                raise StoreError("the store is closed")
            try:
                return await trio.to_thread.run_sync(
                    self.driver.read, work, abandon_on_cancel=True, limiter=limiter
                )
            except Unavailable as error:
                if time.monotonic() > deadline:
                    raise StoreError(
                        f"the store could not be read in {self.timeout:g} s: {error}"
                    ) from error.__cause__
            await trio.sleep(RETRY_SECONDS)

    # Taking turns on a conversation, across processes.

    async def sit(self, conversation: str) -> tuple[int, list[Message] | None]:
        """Wait until the conversation is ours. Gives its claim, and maybe its messages."""
        sit = Sit(check_id(conversation, "conversation's id"), self.driver.owner, new_id())
        try:
            found = await self._sit(sit)
        except CommitUnknownError as error:
            self.leave(conversation, sit.claim)
            raise StoreError(str(error)) from None
        # Each turn comes with the limit on their number, and a long conversation is read apart.
        if found is True or (found and len(found) == found[0][1]):
            return sit.claim, None
        try:
            if sum(len(turn) for turn, _ in found) < _DECODED_ON_THE_LOOP:
                return sit.claim, messages_of(found)
            return sit.claim, await trio.to_thread.run_sync(messages_of, found)
        except BaseException:
            self.leave(conversation, sit.claim)
            raise

    async def _sit(self, sit: Sit) -> Any:
        conversation = sit.conversation
        # A seat need not be flushed: if the machine stops, so does its holder.
        write = partial(self.writer.write, seconds=self.timeout, flush=False)
        if (found := await write(sit)) is not False:
            return found

        def holder(session: Session) -> tuple[int | None, int | None, bool]:
            statement = "SELECT owner, claim FROM trio_agents_seats WHERE conversation = ?"
            for owner, held_by in session.run(statement, conversation):
                # The runtime lets one call at a time ask, so a seat of our own is a leftover.
                return owner, held_by, owner != sit.owner and session.is_alive(owner)
            return None, None, False

        for pause in pauses():
            owner, held_by, alive = await self.read(holder)
            if alive:
                await trio.sleep(pause)
                continue
            if held_by is not None:
                # Its holder has died, maybe with other calls. One look finds them all.
                if owner not in self._known_dead:
                    self._known_dead.add(owner)
                    self.recover_by(0)
                # Its seat stays until then, so that no other process gets ahead either.
                await mender.get()(conversation)
                await write(Change(seats=[(conversation, held_by)]))
            if (found := await write(sit)) is not False:
                return found

    def leave(self, conversation: str, claim: int) -> None:
        self.writer.owe(Change(seats=[(conversation, claim)]))

    # Records of calls. Each comes with whether a live store works on it.

    def _find(
        self, condition: str, parameters: Sequence[object], session: Session
    ) -> list[tuple[CallRow, bool]]:
        is_alive = cache(lambda owner: owner == self.driver.owner or session.is_alive(owner))
        statement = f"SELECT {COLUMNS} FROM trio_agents_calls WHERE {condition}"
        rows = map(CallRow._make, session.run(statement, *parameters))
        return [(row, row.owner is not None and is_alive(row.owner)) for row in rows]

    async def _rows(self, condition: str, *parameters: object) -> list[tuple[CallRow, bool]]:
        return await self.read(partial(self._find, condition, parameters))

    async def call(self, id: str) -> tuple[CallRow, bool] | None:
        return next(iter(await self._rows("id = ?", check_id(id, "call_id"))), None)

    async def open_calls(self) -> list[tuple[CallRow, bool]]:
        """Those that have not ended cleanly, oldest first."""
        return await self._rows(f"{_OPEN} ORDER BY updated")

    async def calls_under_way(self, conversation: str) -> list[tuple[CallRow, bool]]:
        """Those that are running or being undone, or were when they died."""
        return await self._rows(
            "state IN ('running', 'undoing') AND conversation = ? ORDER BY updated", conversation
        )

    async def journals(self, calls: Sequence[str]) -> list[Entries | FormatError]:
        def read(session: Session) -> list[Entries | FormatError]:
            found: list[Entries | FormatError] = []
            for call in calls:
                try:
                    found.append(_entries(call, session))
                except FormatError as error:
                    found.append(error)
            return found

        return await self.read(read)

    async def claim(self, row: CallRow, **changes: Any) -> tuple[CallRow, Entries] | None:
        """Take a record over, with its journal, unless it has changed since it was read."""
        ours = row._replace(owner=self.driver.owner, claim=new_id(), **changes)
        statement = (
            f"{UPDATE_CALL} WHERE id = (SELECT id FROM trio_agents_calls"
            f" WHERE id = ? AND claim = ? AND updated = ?{self.driver.skip_locked})"
        )

        def take(session: Session) -> tuple[CallRow, Entries] | None:
            if row.owner and not self.driver.keeps_lock and session.is_alive(row.owner):
                return None  # It had only lost its connection, and is back.
            parameters = *changeable(ours), row.id, row.claim, row.updated
            taken = session.change(statement, *parameters)
            return (ours, _entries(row.id, session)) if taken else None

        try:
            taken: tuple[CallRow, Entries] | None = await self.writer.write(take, self.timeout)
        except BaseException:
            self.writer.owe(Change(row._replace(owner=None, claim=ours.claim)))
            raise
        return taken

    def forget_calls(self, conversation: str, session: Session) -> None:
        """Of a conversation that is deleted: they repeat what was said, and would bring it back."""
        session.run(
            "UPDATE trio_agents_calls SET result = NULL"
            " WHERE conversation = ? AND result IS NOT NULL",
            conversation,
        )
        waiting = "state IN ('running', 'parked', 'undoing') AND conversation = ?"
        for row, live in self._find(waiting, [conversation], session):
            if not live:
                with suppress(FormatError):  # Recovery reports it, and stores no turn.
                    perform(script_of(self._forgotten(row, _entries(row.id, session))), session)
                self.recover_by(0)

    def _forgotten(self, row: CallRow, entries: Entries) -> Change:
        """It expires now. Its journal stays only for as long as recovery needs it."""
        pages = {key: page for key, page in entries.items() if page.get("stores_turn")}
        ours = [key for key, page in pages.items() if page.get("conversation") == row.conversation]
        row = row._replace(owner=None, updated=time.time(), expires=0)
        if len(ours) == len(pages) and not any(it.get("effect") for it in entries.values()):
            return Change(row._replace(state="undone", expires=row.updated + self.keep_results_for))
        return Change(row, steps=dumps({key: {"stores_turn": False} for key in ours}).decode())

    def recover_by(self, when: float) -> None:
        for kind, due in list(self.recovered.items()):
            self.recovered[kind] = min(due, when)

    def prune(self) -> None:
        """Now and then, forget finished calls that have expired, and owners that are dead."""
        if time.monotonic() < self._prune_at:
            return
        self._prune_at = time.monotonic() + _PRUNE_SECONDS

        def prune(session: Session) -> None:
            session.run(
                "DELETE FROM trio_agents_calls WHERE id IN (SELECT id FROM trio_agents_calls"
                " WHERE state IN ('committed', 'undone') AND expires < ?"
                f" LIMIT {_PRUNE_ROWS}{self.driver.skip_locked})",
                time.time(),
            )
            session.forget_dead_owners()

        self.writer.owe(prune)
