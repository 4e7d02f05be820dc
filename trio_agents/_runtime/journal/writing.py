"""Writes what a tree of calls does, and ends its record with the commit or the undo."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from attrs import astuple
from trio.lowlevel import checkpoint_if_cancelled

from ..._tools.approval import Decision, Park
from ..._tools.context import NoDependenciesError
from ..._tools.tool import AnyTool
from ..._vocabulary import errors
from ..._vocabulary.json import dumps
from ..._vocabulary.messages import UserMessage
from ..._vocabulary.results import Result
from ...stores._database import Database, Entries
from ...stores._tables import CallRow, CallState, Change
from ..call import Call
from ..conversations import Seat
from ..recording import NO_JOURNAL, BaseJournal
from ..tool_run import ToolRun
from ..turn import Turn
from ..undo import Effect
from .entries import (
    as_json,
    decision_from_data,
    fingerprint,
    last_decisions,
    part_to_data,
    result_to_json,
)
from .files import Files
from .flushes import Flushes
from .inner_ids import InnerIds
from .responses import Responses
from .typed import qualified_name

# Once the store has failed a call, the call's way out does not wait the whole timeout again.
_SECONDS_AFTER_FAILURE = 1.0


class Journal(BaseJournal):
    """`row` is the record as it was last written, and `exists` once the database has it.

    `prompt` is set where the record has no fingerprint yet. `restored_turns` has those of an
    earlier life of the call, with their conversations.
    """

    def __init__(self, database: Database, root: Call[Any], row: CallRow) -> None:
        self.database, self.root, self.row = database, root, row
        self.entries: Entries = {}
        self.pages: dict[Call[Any], str] = {}
        self.effects: dict[Effect, str] = {}
        self.restored_turns: list[tuple[str, Turn]] = []
        self.inner_ids = InnerIds(database)
        self.exists = self.resumable = self.leaves_effects = False
        self.history = 0
        self.prompt: UserMessage | None = None
        self._news: Entries = {}
        self._busy: dict[Call[Any], None] = {}
        self._responses, self._files = Responses(), Files()
        self._parked: list[ToolRun] = []
        self._doubts: dict[ToolRun, Effect] = {}
        self._flushes = Flushes()
        self._tried = self._failed = self._refused = self._undoing = self._ended = False

    def note(self, key: str, /, **fields: Any) -> None:
        """Add to the next write."""
        self.entries.setdefault(key, {}).update(fields)
        self._news.setdefault(key, {}).update(fields)

    # Tools.

    def _page(self, call: Call[Any]) -> str:
        if (page := self.pages.get(call)) is None:
            outer = (inner.owner for inner in call.lineage() if inner.journal is self)
            tools = (it for it in outer if type(it) is ToolRun)
            tool = next((it for it in tools if it.call.journal is not NO_JOURNAL), None)
            inside = None if tool is None else self._key(tool)
            # Any number that no call in this journal has yet will do.
            page = self.pages[call] = str(len(self.entries))
            invocation, prompt = call.invocation, call.turn and cast(Turn, call.turn).prompt
            if page == "0":
                self.row = self.row._replace(agent=invocation.name)
            self.note(
                page,
                id=invocation.id,
                parent_id=invocation.parent_id,
                name=invocation.name,
                conversation=invocation.conversation,
                stores_turn=call.seat is not None and call.seat.database is self.database,
                has_dependencies=invocation.dependencies is not None,
                history=self.history,
                resumable=self.resumable,
                inside=inside,
                prompt=prompt and self._files.data(prompt, call.memo),
            )
        return page

    def _key(self, run: ToolRun) -> str:
        self._busy[run.call] = None
        return f"{self._page(run.call)}/{run.position}"

    async def before_tool(self, run: ToolRun, tool: AnyTool) -> None:
        """Make the intent durable. If this raises, the tool must not start."""
        key, undo = self._key(run), tool.compensator
        self.note(
            key,
            call=part_to_data(run.ran_as),
            key=run.idempotency_key,
            started=True,
            compensator=undo and qualified_name(undo),
            effect=undo and "in_doubt",
        )
        if run.call.turn is None:  # A pipeline's step, which no model asked for.
            only = {"0": part_to_data(run.request)}
            self.note(key.partition(".")[0], provider="", parts=1, whole=True, **only)
        try:
            await self._flush()
            await checkpoint_if_cancelled()
        except BaseException:
            if not run.started:
                self.note(key, started=False, effect=None)
            raise
        if (doubt := run.effect) is not None:  # It runs again, and that settles its earlier run.
            run.call.effects.remove(doubt)
            del self.effects[doubt]
            self._doubts[run] = doubt
        run.effect, run.effects = None, []

    def tool_ended(self, run: ToolRun) -> None:
        if (doubt := self._doubts.pop(run, None)) and run.effect is None:
            # That this run did nothing says nothing of the earlier one.
            run.effect = doubt
            run.effects.append(doubt)
            run.call.effects.append(doubt)
        key, effect = self._key(run), run.effect
        if effect is not None:
            self.effects[effect] = key
        self.note(
            key,
            started=run.started,
            returned=run.returned,
            effect=effect and effect.state,
            order=self._order(),
            **(as_json(run.result) if run.returned else {"error": repr(run.error)}),
        )

    def _order(self) -> int:
        order: int = self.entries["0"].get("tools_ended", 0) + 1
        self.note("0", tools_ended=order)
        return order

    async def after_tool(self, run: ToolRun) -> None:
        """Make what the model is told durable."""
        if run.message is not None:
            key = self._key(run)
            self.note(key, message=self._files.data(run.message, run.call.memo))
            if not run.started:
                self.note(key, call=part_to_data(run.ran_as))
            await self._flush()

    def adopted(self, call: Call[Any]) -> None:
        """An inner call has handed over its turn, which a resumed call must still store."""
        if call.turn and call.seat is not None and call.seat.database is self.database:
            turn = [self._files.data(message, call.memo) for message in call.turn.messages()]
            self.note(self._page(call), turn=turn)
        if row := self.inner_ids.committed(call):
            self.note(self._page(call), record=list(row))

    def _note_progress(self, call: Call[Any]) -> None:
        page = self.pages[call]
        self.note(page, usage=astuple(call.observer.usage), tool_calls=call.tool_calls)
        rounds = cast(Turn, call.turn).rounds if call.turn else []
        for round in rounds:
            if (round.runs or round is not rounds[-1]) and not (round.restored or round.rejected):
                key = f"{page}/{round.number}"
                if round not in self._responses.whole:
                    self.note(key, **self._responses.news(round))
                if call.channel is not None:
                    self.note(key, received=call.channel.text_received - round.text_start)

    # Approval.

    def decision(self, run: ToolRun) -> Decision | None:
        data = self.entries.get(f"{self.pages.get(run.call)}/{run.position}", {}).get("decision")
        return None if data is None else decision_from_data(data)

    def hold(self, run: ToolRun, park: Park) -> None:
        if run.call is not self.root:
            raise errors.UsageError("only the outermost call can park, and this one is inside one")
        key = self._key(run)
        until = self.entries.get(key, {}).get("parked_until", time.time() + park.expires_in)
        self.note(key, call=part_to_data(run.request), parked_until=until)
        self._parked.append(run)

    def holds_back(self, run: ToolRun) -> bool:
        return (
            bool(self._parked) and run.call is self.root and run.call.limits.tool_concurrency == 1
        )

    def park_if_held(self, call: Call[Any]) -> None:
        if self._parked and call is self.root:
            until = min(self.entries[self._key(run)]["parked_until"] for run in self._parked)
            waiting = [run.request for run in self._parked]
            self.parking = errors.CallParkedError(self.row.id, waiting, until)
            raise self.parking

    # Undoing.

    def _keys_of(self, effect: Effect) -> Iterator[tuple[str, Effect]]:
        if effect in self.effects:
            yield self.effects[effect], effect
        for inner in effect.replaces:
            yield from self._keys_of(inner)

    async def before_undo(self, effect: Effect) -> Exception | None:
        if self._ended or not any(self._keys_of(effect)):
            return None
        marked, self._undoing = self.row.state == "undoing", not self.root.open
        try:
            # Once it is marked, the write after each compensator proves the claim for the next.
            if self._news or self._failed or not marked:
                await self._flush()
        except Exception as error:
            # A call that could be resumed must be marked first, or it might commit half undone.
            sure = self.database.driver.keeps_lock and not self.database.writer.closing
            if not sure or self.resumable or isinstance(error, errors.ClaimLostError):
                self.leaves_effects = self._refused = True
                return error
        return None

    async def after_undo(self, effect: Effect) -> None:
        self.leaves_effects |= isinstance(effect.error, NoDependenciesError)
        for key, it in self._keys_of(effect):
            fields: dict[str, Any] = {"effect": it.state, "dropped": not self._undoing}
            if it.error is not None:
                fields["error"] = repr(it.error)
            if any(self.entries[key].get(name) != value for name, value in fields.items()):
                self.note(key, **fields)
        if self._news:
            with suppress(Exception):  # It goes with the next write instead.
                await self._flush()

    # Writing.

    async def _flush(self) -> None:
        """Write what has been noted, shielded. Tools that come together share one write."""
        await self._flushes.share(self._write_step)

    async def _write_step(self) -> None:
        if self._ended:
            raise errors.CallStoppedError("the call around this one has ended")
        state: CallState = "undoing" if self._undoing else "running"
        row = self._row(state, self.database.resumable_for if self.resumable else 0)
        steps, news, self._news, self._tried = self._steps(), self._news, {}, True
        try:
            await self._write(Change(row, "update" if self.exists else "create", steps))
        except Exception as error:
            for key, fields in news.items():
                self._news[key] = fields | self._news.get(key, {})
            if isinstance(error, errors.CommitUnknownError):  # Of a step, and not of the call.
                raise errors.StoreError(str(error)) from None
            raise
        self.exists = True

    def _steps(self) -> bytes | None:
        for call in self._busy:
            self._note_progress(call)
        self._busy = {}
        return self._files.put_back(dumps(self._news)) if self._news else None

    def _row(self, state: CallState, seconds: float) -> CallRow:
        now = time.time()
        return self.row._replace(state=state, updated=now, expires=seconds and now + seconds)

    async def _write(self, change: Change, *, owed: bool = False) -> None:
        seconds = self.root.limits.store_timeout
        if self._failed:
            seconds = min(seconds, _SECONDS_AFTER_FAILURE)
        self._failed = True
        accepted = await self.database.writer.write(change, seconds, owed=owed, shield=True)
        self._failed = False
        if not accepted:
            raise errors.ClaimLostError(
                f"another process took over call {self.row.id!r} or its conversation, while this "
                "one's connection to the store was lost"
            )
        self.row = change.row or self.row

    # Ending. Each of these takes from `seats` those in this database, and stores their turns.

    def _last_change(self, row: CallRow, seats: list[Seat], *, with_turns: bool) -> Change:
        ours = [seat for seat in seats if seat.database is self.database]
        seats[:] = [seat for seat in seats if seat not in ours]
        seated = [turn for seat in ours for turn in seat.turns]
        turns = [(id, turn.messages()) for id, turn in self.restored_turns if turn not in seated]
        turns += [(seat.conversation, seat.pending()) for seat in ours]
        committed, finished = row.state == "committed", row.state in ("committed", "undone")
        return Change(
            row._replace(owner=None) if self.exists else None,
            "delete" if finished and not self.resumable else "update",
            None if finished else self._steps(),
            [(id, self._files.turn_json(turn)) for id, turn in turns if turn and with_turns],
            [(seat.conversation, seat.claim) for seat in ours if seat.claim],
            needs_seats=committed,
            results=[
                it._replace(updated=row.updated, expires=row.expires)
                for it in self.inner_ids.kept_results()
                if committed
            ],
            inner_ids=self.inner_ids.let_go(),
        )

    async def _end(self, row: CallRow, seats: list[Seat], *, with_turns: bool, owed: bool) -> None:
        held = list(seats)
        change = self._last_change(row, seats, with_turns=with_turns)
        if self._tried and not self.exists:
            self.database.writer.owe(Change(self.row, "delete"))
        if change.row or change.turns or change.results or change.inner_ids:
            try:
                await self._write(change, owed=owed)
            except errors.CommitUnknownError:
                # Whichever way it went, the record is then either gone or left to recovery.
                if not owed:
                    given_up = self.row._replace(owner=None)
                    self.database.writer.owe(Change(given_up, inner_ids=change.inner_ids))
                raise
            finally:
                if self._failed or self._refused:
                    self.database.recover_by(0)
            for seat in held:
                if seat not in seats:
                    seat.claim = None
        self._ended = True

    async def commit(self, result: Result[Any], seats: list[Seat], seconds: float) -> None:
        """The turns and the commit are one transaction."""
        row = self._row("committed", self.database.keep_results_for)
        if self.resumable:
            row = row._replace(result=result_to_json(result, last_decisions(self.entries)))
        await self._end(row, seats, with_turns=True, owed=False)

    async def park(self, seats: list[Seat]) -> None:
        assert self.parking is not None
        if not self.row.fingerprint and self.prompt is not None:
            self.row = self.row._replace(
                fingerprint=fingerprint(self.prompt, self.row.conversation)
            )
        self.resumable = True
        self.note("0", resumable=True)
        await self._flush()
        row = self._row("parked", 0)._replace(expires=self.parking.expires)
        await self._end(row, seats, with_turns=False, owed=False)
        self.database.recover_by(row.expires)

    async def close(self, seats: list[Seat]) -> None:
        """After the undo. History waits for as long as effects are left to recovery."""
        for _, turn in self.restored_turns:
            turn.kept = False
        if self.leaves_effects:
            row = self._row("undoing", 0)
        elif any(effect.state != "undone" for effect in self.effects):
            row = self._row("unsettled", 0)
        else:
            row = self._row("undone", self.database.keep_results_for)
        await self._end(row, seats, with_turns=not self.leaves_effects, owed=True)
