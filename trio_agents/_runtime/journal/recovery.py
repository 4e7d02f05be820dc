"""Undoes calls whose process has died."""

import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakSet

import trio
from attrs import evolve, field, frozen

from ..._tools.toolbox import ToolSupply
from ..._vocabulary import errors
from ..._vocabulary.listening import Hooks, logger
from ..._vocabulary.results import Result
from ...stores._database import Database, Entries, mender, pauses
from ...stores._protocol import Journaling
from ...stores._tables import CallRow, CallState, Change
from ..call import Call
from ..limits import Limits
from ..outcome import leaves, one_error
from ..owners import current_owner
from ..plan import Plan, Question
from ..turn import Turn
from .entries import CallRecord, call_record, reading, state_of, tool_entries
from .restoring import Kit, Restoration, invocation_of
from .typed import qualified_name, result_reader, tools_within
from .writing import Journal

CONCURRENT_RECOVERIES = 32
_PAGE = 256

_recovering = ContextVar("trio_agents.recovering", default=False)
_agents: "WeakKeyDictionary[Journaling, WeakSet[Recoverer]]" = WeakKeyDictionary()


@frozen
class RecoveryReport:
    """What a recovery found of its agent's calls. Live ones are left out.

    Attributes:
        undone: Calls that it undid wholly.
        unsettled: Calls, from now or earlier, with an effect that is in doubt, failed to undo, or
            has no compensator here. They stay on record.
        waiting: Parked and resumable calls, which are left alone until they expire.
    """

    undone: list[CallRecord] = field(factory=list)
    unsettled: list[CallRecord] = field(factory=list)
    waiting: list[CallRecord] = field(factory=list)


class Recoverer:
    """What an agent on a durable store brings to its journaled calls."""

    def __init__(
        self, plan: Plan, name: str | None, limits: Limits, hooks: Hooks, dependencies: Any
    ) -> None:
        self.plan, self.name, self.limits, self.hooks = plan, name, limits, hooks
        self.store = cast(Journaling, plan.store)
        self.dependencies = dependencies
        compensated = [tool for tool in plan.tools.fixed.by_name.values() if tool.compensator]
        for tool in compensated:
            result_reader(tool)
        # Programs that build an agent for each request need not recover for each.
        self._kind = name, *[qualified_name(it.compensator) for it in compensated if it.compensator]
        self._logged: set[str] = set()
        _agents.setdefault(self.store, WeakSet()).add(self)

    async def begin(self, call: Call[Any], question: Question) -> Result[Any] | None:
        from .resuming import begin  # It needs this class.

        await self._recover_if_due()
        mender.set(self._mend)
        stored = await begin(self, call, question)
        if isinstance(call.journal, Journal) and call.journal.root is call:
            call.journal.history = len(question.history)
        return stored

    async def _recover_if_due(self) -> None:
        database = self.store.database
        database.prune()
        if database.recovered.get(self._kind, 0) > time.time() or _recovering.get():
            return
        waits = pauses()
        # Calls come from more than one Trio thread, so no Trio lock will do.
        while database.recovering.setdefault(self._kind, waits) is not waits:  # noqa: ASYNC110
            await trio.sleep(next(waits))
        try:
            if database.recovered.get(self._kind, 0) <= time.time():
                await self.recover(self.dependencies, None)
        finally:
            del database.recovering[self._kind]

    async def _mend(self, conversation: str) -> None:
        """Undo the conversation's dead calls, or wait for whoever is undoing them."""
        if _recovering.get():  # A compensator's call would wait for itself.
            return
        under_way, waits = partial(self.store.database.calls_under_way, conversation), pauses()
        await self._settle(await under_way(), self.dependencies, None)
        while any(live and row.state == "undoing" for row, live in await under_way()):  # noqa: ASYNC110
            await trio.sleep(next(waits))

    async def kits(
        self, id: str, entries: Entries, dependencies: Any, extra: ToolSupply | None
    ) -> dict[str, Kit]:
        """For each call in a journal. An inner call may be another agent's on the same store."""
        kits: dict[str, Kit] = {}
        for key, page in entries.items():
            if "/" not in key:
                with reading(id):
                    first = entries["0"] if page["inside"] else page
                    outer, own = invocation_of(first, dependencies), invocation_of(page, None)
                others = [it for it in _agents[self.store] if it.name == page["name"]]
                others = [] if key == "0" else [it for it in others if it is not self]
                supplied = [it.dependencies for it in others if it.name is not None]
                given = next((it for it in (*supplied, dependencies) if it is not None), None)
                tools = await tools_within(self.plan.tools, outer)
                for supply in filter(None, [extra, *[other.plan.tools for other in others]]):
                    tools += await tools_within(supply, evolve(own, dependencies=given))
                kits[key] = Kit(tools, given)
        return kits

    async def recover(self, dependencies: Any, extra: ToolSupply | None) -> RecoveryReport:
        database, now = self.store.database, time.time()
        database.prune()
        had_debts = database.writer.has_debts  # One may be a record that looks live till then.
        report = await self._settle(await database.open_calls(), dependencies, extra)
        due = min([it.expires or 0 for it in report.waiting], default=math.inf)
        database.recovered[self._kind] = now + 1 if had_debts else due
        self._logged = {record.id for record in report.unsettled}
        return report

    async def _settle(
        self, calls: list[tuple[CallRow, bool]], dependencies: Any, extra: ToolSupply | None
    ) -> RecoveryReport:
        database, now = self.store.database, time.time()
        rows = [row for row, live in calls if not live and row.agent == self.name]
        records: list[CallRecord] = []

        async def settle(row: CallRow, entries: Entries | errors.FormatError) -> None:
            state = state_of(row, False, now)
            record: CallRecord | None = call_record(row, "unsettled", {})
            try:
                if isinstance(entries, Exception):
                    raise entries
                with reading(row.id):
                    record = call_record(row, state, entries)
                if state == "dead":
                    record = await self._recover_one(row, entries, dependencies, extra)
            except Exception as error:
                if isinstance(error, errors.StoreError) and type(error) is not errors.FormatError:
                    raise
                logger.error("call %r could not be recovered", row.id, exc_info=error)
            records.extend(filter(None, [record]))

        for start in range(0, len(rows), _PAGE):
            some = rows[start : start + _PAGE]
            journals = await database.journals([row.id for row in some])
            await _for_each(zip(some, journals, strict=True), settle, len(some))
        report = RecoveryReport(
            [record for record in records if record.state == "undone"],
            [record for record in records if record.state in ("unsettled", "dead")],
            [record for record in records if record.expires is not None],
        )
        self._log(report)
        return report

    def _log(self, report: RecoveryReport) -> None:
        if report.undone:
            logger.warning("undid %d calls that had died or expired", len(report.undone))
        for record in report.unsettled:
            if record.id not in self._logged:
                self._logged.add(record.id)
                effects = [
                    f"{it.call.name} is {it.state} {it.error or ''}" for it in record.unsettled
                ]
                logger.error(
                    "call %r is unsettled; see `trio-agents calls`: %s",
                    record.id,
                    "; ".join(map(str.strip, effects)),
                )

    async def _recover_one(
        self, row: CallRow, entries: Entries, dependencies: Any, extra: ToolSupply | None
    ) -> CallRecord | None:
        """`None` if another worker was quicker."""
        kits = await self.kits(row.id, entries, dependencies, extra)
        found = []
        for key, entry in tool_entries(entries):
            if entry.get("effect") in ("standing", "in_doubt"):
                found.append(tool := kits[key.partition("/")[0]].tool_for(entry))
                if isinstance(tool, str):
                    entry["error"] = tool
        if found and all(isinstance(tool, str) for tool in found):
            return call_record(row, "dead", entries)  # It may be another agent's.
        return await self.undo(row, dependencies, extra)

    async def take_over(
        self,
        call: Call[Any],
        row: CallRow,
        state: CallState,
        extra: ToolSupply | None = None,
        *,
        bare: bool = False,
    ) -> tuple[Journal, Restoration] | None:
        """Make `call` the owner of a record, with all that it has done. It raises only before.

        A `bare` call is given no compensators.
        """
        database, dependencies = self.store.database, call.invocation.dependencies
        if (claimed := await database.claim(row, state=state)) is None:
            return None
        journal = Journal(database, call, claimed[0])
        journal.entries, journal.exists = claimed[1], True
        # Only a call with a `call_id` has a record before it has a journal.
        journal.resumable = journal.entries.get("0", {}).get("resumable", True)
        try:
            with trio.move_on_after(call.limits.store_timeout, shield=True) as patience:
                kits = await self.kits(row.id, {} if bare else journal.entries, dependencies, extra)
            if patience.cancelled_caught:
                raise errors.ToolTimeoutError("the agent's tools were not listed in time")
            restoration = Restoration(journal, self.plan, kits)
            with reading(row.id):
                restoration.restore()
        except BaseException:
            call.effects.clear()
            database.writer.owe(Change(journal.row._replace(owner=None, state=row.state)))
            raise
        call.journal = call.kept_journal = journal
        call.attempt = row.attempt
        return journal, restoration

    async def undo(
        self, row: CallRow, dependencies: Any, extra: ToolSupply | None, *, give_up: bool = False
    ) -> CallRecord | None:
        """Take a record over in a call of its own, and stop that call, which undoes it.

        Effects with no compensator here are left for an agent that has one, or with `give_up`
        all are recorded as not undone.
        """

        journals: list[Journal] = []

        async def work(call: Call[Any]) -> Any:
            call.turn = Turn(call)
            if taken := await self.take_over(call, row, "undoing", extra, bare=give_up):
                journal, restoration = taken
                journals.append(journal)
                for effect in restoration.unmatched:
                    if effect in call.effects and not give_up:
                        effect.claim()
                        journal.leaves_effects = True
            call.abort()

        calls: list[Call[Any]] = []

        async def undo() -> None:
            current_owner.set(None)
            _recovering.set(True)
            call = Call(
                work,
                self.limits,
                self.hooks,
                id=row.id,
                conversation=row.conversation,
                dependencies=dependencies,
                name=row.agent,
            )
            calls.append(call)
            await call.live()

        await _for_each(iter([()]), undo, 1)  # In a task of its own, as `Call.live` must be.
        [call] = calls
        failure = one_error(call.errors, (), committed=False)
        if failure is not None and not isinstance(failure, errors.ClaimLostError):
            raise failure
        if not journals or failure is not None:
            return None
        [journal] = journals
        return call_record(journal.row, state_of(journal.row, False, math.inf), journal.entries)

    async def abandon(self, call_id: str, dependencies: Any) -> CallRecord | None:
        waits = pauses()
        while found := await self.store.database.call(call_id):
            row, live = found
            self.check_ours(row.id, row.agent)
            if row.state in ("committed", "undone", "unsettled"):
                return await read_record(self.store.database, row, live)
            if not live and (record := await self.undo(row, dependencies, None)):
                return record
            await trio.sleep(next(waits))
        return None

    def check_ours(self, call_id: str, agent: str | None) -> None:
        if agent != self.name:
            raise errors.UsageError(f"call {call_id!r} belongs to the agent named {agent!r}")


async def read_record(database: Database, row: CallRow, live: bool) -> CallRecord:
    [entries] = await database.journals([row.id])
    if isinstance(entries, Exception):
        raise entries
    with reading(row.id):
        return call_record(row, state_of(row, live, time.time()), entries)


async def read_records(database: Database, calls: list[tuple[CallRow, bool]]) -> list[CallRecord]:
    """A call whose journal is damaged is listed all the same, with no tools."""
    journals, now = await database.journals([row.id for row, _ in calls]), time.time()
    records = []
    for (row, live), entries in zip(calls, journals, strict=True):
        record = call_record(row, state := state_of(row, live, now), {})
        with suppress(errors.FormatError), reading(row.id):
            record = call_record(row, state, entries) if isinstance(entries, dict) else record
        records.append(record)
    return records


async def _for_each(
    items: Iterator[tuple[Any, ...]], act: Callable[..., Awaitable[None]], count: int
) -> None:
    """Several at once, so that they share flushes. One error comes out as itself."""

    async def work() -> None:
        for item in items:
            await trio.lowlevel.checkpoint()
            await act(*item)

    failure = None
    try:
        async with trio.open_nursery() as nursery:
            for _ in range(min(count, CONCURRENT_RECOVERIES)):
                nursery.start_soon(work)
    except BaseExceptionGroup as group:
        failure = one_error(list(leaves(group)), (), committed=False)
    if failure is not None:
        raise failure
