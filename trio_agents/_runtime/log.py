"""What a tree of live calls shares: its ledger, and the journals that make that durable."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import trio

from .._ledger import facts, history
from .._ledger.entries import RoundEntry, RunEntry
from .._ledger.facts import Fact, Key
from .._ledger.ledger import Ledger
from .._offload import shielded_lane
from .._tools.tool import AnyTool
from .._vocabulary import errors
from .._vocabulary.listening import Observer
from .._vocabulary.results import Invocation, ToolExecution, UnsettledEffect
from ..stores._protocol import CallHeader, CallState, Change, DurableStore, Lease, StoredCall
from .journal import ANY_AGENT, Journal, as_stored
from .locks import ConversationLock

# Once the store has failed a call, the call's way out does not wait the whole timeout again.
_SECONDS_AFTER_FAILURE = 1.0


class Binding(NamedTuple):
    """The code and the context for a tool run's compensator and commit action."""

    tool: AnyTool
    invocation: Invocation
    observer: Observer


class Log:
    """`add` applies a fact at once, and `flush` makes all that were added durable.

    Attributes:
        stores: By the numbers that facts give them. After a crash some may be unknown.
        journals: The outermost call's store has one. If that store is not persistent and an inner
            call's is, it has one too, which comes first: the first is where the tree commits.
        bindings: For each tool run, or else why its code is missing.
        tried: The tool runs whose undo this process has taken up, so that none is undone twice.
        refused: Those of them that it left alone, as it could not show that the call is its own.
        unsettled: Those of them that are left standing or in doubt.
        before_flush: Called before a write, to add facts that would be too many to add singly.
    """

    failure: Exception | None = None  # Of the latest write.
    is_over = False
    _lease: Lease | None = None
    _kept_lease: Lease | None = None
    _writing: trio.Event | None = None

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.ledger = Ledger()
        self.stores: dict[int, DurableStore] = {}
        self.journals: list[Journal] = []
        self.locks: list[ConversationLock] = []
        self.bindings: dict[Key, Binding | str] = {}
        self.tried: set[Key] = set()
        self.refused: set[Key] = set()
        self.unsettled: dict[Key, UnsettledEffect] = {}
        self.before_flush: dict[object, Callable[[], None]] = {}
        self.spare_keys: list[facts.StillStands] = []
        self.tool_call_rounds: dict[str, RoundEntry] = {}

    def add(self, fact: Fact) -> None:
        self.ledger.apply(fact)

    @property
    def lease(self) -> Lease:
        self._lease = self._lease or Lease()
        return self._lease

    @property
    def is_persistent(self) -> bool:
        return bool(self.journals) and self.journals[0].store.persistent

    def number_of(self, store: DurableStore) -> int:
        for number, known in self.stores.items():
            if known is store:
                return number
        taken = [it.began.store for it in self.ledger.calls.values() if it.began.store is not None]
        self.stores[number := max([-1, *self.stores, *taken]) + 1] = store
        return number

    def join(self, store: DurableStore, agent: str | None) -> None:
        """A call on this store takes part. The first persistent one keeps the whole tree."""
        if self.is_persistent or (self.journals and not store.persistent):
            return
        root = self.ledger.root.began
        id = f"{root.id}/{root.token}" if self.journals else root.id
        conversation = None if self.journals and root.store is not None else root.conversation
        self.journals.insert(0, Journal(store, id, agent, conversation))
        number = self.number_of(store)  # That of a store in memory is 0, as it comes first.
        if store.persistent:
            self.add(facts.JournaledIn((), number))

    def name_record_after(self, call: facts.Began) -> None:
        """A record that is no agent's own is that of the first on its store to run a tool."""
        for journal in self.journals:
            is_here = call.store is not None and self.stores.get(call.store) is journal.store
            if is_here and journal.agent == ANY_AGENT:
                journal.agent = call.agent

    async def claim(self, store: DurableStore, header: CallHeader) -> bool:
        """Whether the record is this log's now."""
        try:
            return await store.claim(self.lease, header)
        except errors.CommitUnknownError as error:
            await store.write_later(self.lease, Change(release=header.id))
            raise errors.StoreError(str(error)) from None

    def take_over(self, store: DurableStore, call: StoredCall, ledger: Ledger) -> None:
        """Go on from a stored record, after `claim`."""
        header = call.header
        journal = Journal(store, header.id, header.agent, header.conversation)
        journal.token, journal.written, journal.tried = self.lease.token, len(call.facts), True
        self.ledger, self.journals = ledger, [journal]
        number = ledger.journaled.store if store.persistent and ledger.journaled else 0
        self.stores = {**self.stores, number: store}
        if ledger.parked is not None and ledger.parked.in_memory is not None:
            self.stores, others, self._kept_lease = cast(Any, ledger.parked.in_memory)
            self.journals[:0] = others
            for other in others:
                other.tried = True
        used = {run.started.idempotency_key for run in ledger.runs_under(()) if run.started}
        earlier = [it for call in ledger.calls.values() for it in call.earlier]
        self.spare_keys = [it for it in earlier if it.idempotency_key not in used]
        runs = ledger.runs_under(())
        self.tool_call_rounds = {run.request.id: ledger.round(run.key[:-1]) for run in runs}

    def lease_of(self, journal: Journal) -> Lease:
        """A second journal stays claimed while the call is parked in memory."""
        kept = self._kept_lease
        return kept if kept is not None and journal.token == kept.token else self.lease

    # Writing.

    def state(self) -> CallState:
        """That of the record while this process is at work on it."""
        root = self.ledger.root
        return "undoing" if root.dropped else "acting" if root.committed else "running"

    async def flush(self, *, force: bool = False) -> None:
        """Make all facts durable, shielded. Tasks that come together share one write."""
        if self.is_over:
            raise errors.CallStoppedError("the call around this one has ended")
        journal = next(iter(self.journals), None)
        if journal is None or not (journal.store.persistent or journal.token or force):
            return  # Nobody can look for it, and a crash would take the store too.
        wanted = len(self.ledger.facts)
        while journal.written < wanted:
            if self._writing is None:
                return await self._write_news(journal)
            with trio.CancelScope(shield=True):
                await self._writing.wait()
            if self.failure is not None:
                raise self.failure

    async def _write_news(self, journal: Journal) -> None:
        self._writing = writing = trio.Event()
        try:
            await trio.lowlevel.cancel_shielded_checkpoint()
            for note_progress in self.before_flush.values():
                note_progress()
            await self.write(journal.store, self.change(journal, self.state()), journal)
        except errors.CommitUnknownError as error:  # Of a step, and not of the call.
            self.failure = errors.StoreError(str(error))
            raise self.failure from None
        finally:
            self._writing = None
            writing.set()
        # Go on in step with the tasks that waited for this write, so as to share the next too.
        await trio.lowlevel.cancel_shielded_checkpoint()

    def change(self, journal: Journal, state: CallState, *last: Fact) -> Change:
        """It brings the record up to date, with `last` after the ledger's facts."""
        news = as_stored(journal.store, [*self.ledger.facts[journal.written :], *last])
        call = StoredCall(journal.header(state, self.ledger), news)
        return Change(call=call, start=journal.written)

    async def write(self, store: DurableStore, change: Change, journal: Journal | None) -> None:
        """One write, shielded. If it raises anything but `CommitUnknownError`, it did not land."""
        seconds = (
            self.seconds if self.failure is None else min(self.seconds, _SECONDS_AFTER_FAILURE)
        )
        lease = self.lease if journal is None else self.lease_of(journal)
        if journal is not None and change.call is not None:
            journal.tried = True
        try:
            with trio.CancelScope(shield=True), shielded_lane():
                await store.write(lease, change, seconds)
        except Exception as error:
            self.failure = error
            raise
        self.failure = None
        if journal is not None and change.call is not None:
            journal.written = change.start + len(change.call.facts)
            journal.token, journal.tried = (
                (lease.token, True) if change.then == "keep" else ("", False)
            )

    # Reading.

    def tool_of(self, run: RunEntry) -> AnyTool | None:
        binding = self.bindings.get(run.key)
        return binding.tool if isinstance(binding, Binding) else None

    def inner_bindings(self) -> dict[str, tuple[AnyTool, Any]]:
        """The tool and dependencies of each effect of an inner call, by its idempotency key."""
        return {
            run.started.idempotency_key: (binding.tool, binding.invocation.dependencies)
            for run in self.ledger.runs_under(())
            if len(run.key) > 2 and run.started and (run.effect or run.action)
            if isinstance(binding := self.bindings.get(run.key), Binding)
        }

    def execution(self, run: RunEntry) -> ToolExecution:
        ended, result = run.ended, None
        if ended is not None and ended.result is not None:
            tool = self.tool_of(run)
            result = ended.result.load_or_plain(tool and (lambda: tool.result_codec))
        failure = (ended and ended.error) or run.told_of
        error = failure and failure.live
        return ToolExecution(run.ran_as, history.true_result(run), result, error)

    def unsettled_under(self, key: Key) -> Sequence[UnsettledEffect]:
        return [it for at, it in self.unsettled.items() if at[: len(key)] == key]
