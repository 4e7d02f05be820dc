"""Takes committed turns back.

A rewind is a call whose inner calls are the stored ones, and which then fails. So it is undone
like any other call, by recovery too, and its last write drops the turns.
"""

import heapq
import time
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from attrs import evolve
from msgspec.structs import replace

from .._ledger import details, facts, history
from .._ledger.entries import CallEntry, RunEntry
from .._ledger.facts import Fact
from .._ledger.ledger import Ledger
from .._tools.context import LostDependencies
from .._vocabulary import errors
from .._vocabulary.json import dumps
from .._vocabulary.messages import AssistantMessage, ToolResultMessage, UserMessage
from .._vocabulary.results import Rewound, ToolExecution
from ..stores._protocol import OPEN_STATES, CallHeader, StoredCall, Turn
from .call import Call
from .conversations import open_conversation
from .ending import rewind_id
from .journal import as_stored
from .log import Binding
from .lookup import Lending, Lookup
from .plan import Plan
from .settling import values_of
from .stored import Found, state_of


class _LastTurns:
    """Has the conversation read as a window does. A note of what stands is no turn."""

    def __init__(self, count: int) -> None:
        self._count = count

    def turns_wanted(self, read: Sequence[Turn] | None) -> int | None:
        return None if read is not None and len(_real(read)) >= self._count else self._count + 1


def _real(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if not turn.details.get("note")]


async def rewind(
    plan: Plan, conversation: str, count: int, last: str | None, force: bool, lending: Lending
) -> Rewound:
    if plan.shared.adapter is not None:
        raise errors.UsageError("only a store that keeps calls can take a turn back")
    standing: list[ToolExecution] = []
    turns: list[Turn] = []

    async def work(call: Call[Any]) -> Any:
        if not call.is_outermost:
            raise errors.UsageError("a turn cannot be taken back inside a call or a transaction")
        read = await open_conversation(call, plan, conversation, _LastTurns(count))
        turns.extend(_real(read.turns)[-count:])
        await _check(plan, conversation, turns, count, last)
        records = await plan.store.load([rewind_id(turn.id) for turn in turns])
        found = {it.header.id: Found.of(plan.store, it) for it in records}
        undoable = {turn.id: found.get(rewind_id(turn.id)) for turn in turns}
        for turn in turns:
            standing.extend(_cannot_be_undone(plan, turn, undoable[turn.id]))
        if standing and not force:
            names = ", ".join(dict.fromkeys(it.name for it in standing))
            raise errors.CannotRewindError(
                f"what {names} did cannot be taken back. That takes a compensator within its "
                "rewind_for, no commit action, and a turn that was not made inside another's; "
                "force=True leaves it standing",
                standing,
            )
        await _begin(call, plan, turns, [*filter(None, undoable.values())], standing, lending)
        call.abort()

    call: Call[Any] = Call(
        work,
        plan.limits,
        plan.hooks,
        conversation=conversation,
        name=plan.name,
        thread_limiter=plan.thread_limiter,
    )
    try:
        await call.run()
    except (errors.CallStoppedError, trio.Cancelled):
        if call.errors or call.entry is None:
            raise
    runs = sorted(call.log.ledger.runs_under(()), key=lambda run: run.order, reverse=True)
    undone = [call.log.execution(run) for run in runs if run.key in call.log.tried]
    return Rewound(undone, standing, [message for turn in turns for message in turn.messages])


async def _check(
    plan: Plan, conversation: str, turns: Sequence[Turn], count: int, last: str | None
) -> None:
    for header in await plan.store.calls(OPEN_STATES, conversation=conversation):
        if not (header.live and header.state in ("running", "parked")):  # It waits for its turn.
            state = "not complete" if header.state == "acting" else state_of(header)
            raise errors.CannotRewindError(f"call {header.id!r} in this conversation is {state}")
    if len(turns) < count:
        raise errors.CannotRewindError(f"the conversation has {len(turns)} turns, not {count}")
    if any(turn.details.get("open") for turn in turns):
        raise errors.CannotRewindError("a call in this conversation is not over")
    if last not in (None, turns[-1].id, turns[-1].details.get("call")):
        raise errors.CannotRewindError(f"{last!r} is not the conversation's newest turn")


def _can_be_undone(run: RunEntry, call: CallEntry) -> bool:
    started, committed = run.started, call.committed
    if started is None or committed is None or started.rewind_for is None:
        return False
    return started.commit_action is None and time.time() < committed.at + started.rewind_for


def _cannot_be_undone(plan: Plan, turn: Turn, found: Found | None) -> Iterator[ToolExecution]:
    calls = {
        it.id: it
        for said in turn.messages
        if type(said) is AssistantMessage
        for it in said.tool_calls
    }
    results = [it for it in turn.messages if type(it) is ToolResultMessage and it.call_id in calls]
    executions = [ToolExecution(calls[it.call_id], it) for it in results]
    if "call" not in turn.details:  # It came from outside, so only its messages tell.
        for it in executions:
            tool = plan.tools.fixed.by_name.get(it.name)
            if it.message.status not in ("undone", "error") and not (tool and tool.read_only):
                yield it
        return
    if found is not None:
        found.require_readable()
    if found is not None and found.ledger.calls:
        for run in details.standing(found.ledger.root):
            if not _can_be_undone(run, found.ledger.root):
                yield ToolExecution(run.ran_as, history.true_result(run))
        return
    stands = turn.details.get("stands", ())
    yield from (
        it for it in executions + details.inner_executions(turn.details) if it.call.id in stands
    )


def _note(standing: Sequence[ToolExecution]) -> UserMessage | None:
    done = [
        {"tool": it.name, "arguments": it.call.arguments, "result": it.message.text}
        for it in standing
    ]
    text = (
        "[Some of this conversation was taken back. These tool calls from it could not be undone, "
        f"and still stand: {dumps(done).decode()}]"
    )
    return UserMessage(text) if standing else None


def _adopted(found: Found, position: int) -> Iterator[Fact]:
    """The facts of a committed call, as those of the rewind's inner call."""
    ledger, key = found.ledger, (0, 0, position)
    home = ledger.root.began.store
    for fact in ledger.facts_within((), key):
        if type(fact) is facts.Began:
            yield replace(fact, store=0 if fact.store == home else None)
        elif type(fact) is not facts.TurnStored:
            yield fact
    for run in details.standing(ledger.root):
        if not _can_be_undone(run, ledger.root):
            yield facts.LeftStanding(key + run.key)


async def _begin(
    call: Call[Any],
    plan: Plan,
    turns: Sequence[Turn],
    undoable: Sequence[Found],
    standing: Sequence[ToolExecution],
    lending: Lending,
) -> None:
    """One write moves the turns' facts to the rewind's record. Before it, nothing has changed."""
    log, store = call.log, plan.store
    undoable = [found for found in undoable if found.ledger.calls]
    bindings = {}
    for position, found in enumerate(undoable):
        lookup = Lookup(plan, found, lending)
        for key, binding in (await lookup.bindings(call.observer)).items():
            if _can_be_undone(run := found.ledger.run(key), found.ledger.root) and run.is_unsettled:
                _require_code(run, binding)
            bindings[0, 0, position, *key] = binding
    began = facts.Began((), call.invocation.id, call.invocation.id[:24], agent=plan.name, store=0)
    ledger = Ledger.replay([replace(began, conversation=call.invocation.conversation)])
    # By time, as other turns may have acted while one was parked.
    adopted = [_adopted(found, position) for position, found in enumerate(undoable)]
    for fact in heapq.merge(*adopted, key=lambda fact: fact.at):
        ledger.apply(fact)
    ledger.apply(facts.Rewinding((), tuple([turn.id for turn in turns]), _note(standing)))
    ledger.apply(facts.Stopped((), "rewound"))
    log.ledger, log.bindings, log.stores = ledger, bindings, {0: store}
    log.join(store, plan.name)
    journal = log.journals[0]
    change = log.change(journal, "undoing")
    change.holds = [lock.conversation for lock in log.locks]
    change.others = [StoredCall(evolve(it.header, expires=0)) for it in undoable]
    change.others += await _records_taken_back(plan, turns, ledger, journal.id)
    try:
        await log.write(store, change, journal)
    except errors.CommitUnknownError as error:
        raise errors.StoreError(f"{error}; if it has, recovery finishes the rewind") from None
    call.take_up(ledger.root)


def _require_code(run: RunEntry, binding: Binding | str) -> None:
    if isinstance(binding, str):
        raise errors.CannotRewindError(binding)
    try:
        values_of(run, binding.tool)
    except errors.FormatError as error:
        raise errors.CannotRewindError(f"{run.ran_as.name} cannot be undone: {error}") from None
    compensator = binding.tool.compensator
    is_lost = type(binding.invocation.dependencies) is LostDependencies
    if is_lost and compensator is not None and {*compensator.contexts.values()} - {Any}:
        raise errors.CannotRewindError(
            f"undoing {run.ran_as.name} needs its call's dependencies; pass dependencies=, or "
            "give the agent dependencies_for="
        )


async def _records_taken_back(
    plan: Plan, turns: Sequence[Turn], rewind: Ledger, id: str
) -> list[StoredCall]:
    """A `call_id` of these turns no longer gives its stored result."""
    store, changed = plan.store, []
    adopted = {call.began.token for call in rewind.calls.values()}
    for stored in await store.load([it.details["call"] for it in turns if "call" in it.details]):
        found = Found.of(store, stored)
        if found.state != "committed" or not found.ledger.calls:
            continue
        began = found.ledger.root.began
        if began.token in adopted:
            header: CallHeader = evolve(stored.header, state="nested")
            kept: list[Fact] = [began, facts.Inside((), id, began.token)]
        elif any(began.token == turn.id for turn in turns):
            header = evolve(stored.header, state="undone")
            kept = [*found.ledger.facts, facts.Stopped((), "rewound")]
        else:
            continue
        changed.append(StoredCall(header, as_stored(store, kept)))
    return changed
