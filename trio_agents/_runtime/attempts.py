"""Begins a call: afresh, from its record, or with its stored result."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from attrs import evolve
from msgspec.structs import replace

from .._ledger import details, facts, history
from .._ledger.entries import CallEntry
from .._tools.context import LostDependencies
from .._tools.toolbox import Toolbox, ToolSupply
from .._vocabulary import errors
from .._vocabulary.json import dumps
from .._vocabulary.messages import ToolCall, UserMessage
from .._vocabulary.results import Result
from .._vocabulary.serialise import message_to_data
from ..stores._protocol import CallHeader, Change, StoredCall
from . import answers, results
from .call import Call
from .idempotency import key_prefix
from .journal import ANY_AGENT, as_stored
from .log import Log
from .lookup import Lending, Lookup
from .outcome import attach_outcome
from .plan import Question
from .recovery import Recovery, still_unsettled, unsettled_effects
from .stored import Found, pauses


def fingerprint(prompt: UserMessage | None, conversation: str | None) -> str:
    return hashlib.sha256(dumps([prompt and message_to_data(prompt), conversation])).hexdigest()


async def begin(call: Call[Any], question: Question) -> Result[Any] | None:
    """Give `call` its entry, with what an earlier life of it did. Or give its stored result."""
    if not call.is_outermost:
        return await _begin_inside(call, question)
    if not question.has_id:
        _begin_afresh(call, question)
        return None
    store, id = question.plan.store, call.invocation.id
    waits, deadline = pauses(), trio.current_time() + call.limits.wait_timeout
    if not question.resumes and await call.log.claim(store, _new_header(call, question)):
        _begin_afresh(call, question, claimed=True)
        return None
    while trio.current_time() < deadline:
        if (found := await Found.load(store, id)) is None:
            if question.resumes:
                raise errors.UsageError(f"the store has no call {id!r} to resume")
            if await call.log.claim(store, _new_header(call, question)):
                _begin_afresh(call, question, claimed=True)
                return None
            continue
        _check_same(call, question, found)
        has_moved_on = question.seen not in (None, found.header.token)
        if question.on_accepted and (
            found.header.live or found.state == "committed" or has_moved_on
        ):
            call.abort()  # A background call is followed where it runs.
            await trio.lowlevel.checkpoint()
        # Whoever has a call that is still marked as parked is about to record its decision.
        if found.state in ("running", "committed") and found.header.state != "parked":
            found.decide(question.decision, None, persistent=store.persistent)
        if not found.header.live:
            if found.state == "committed":
                if result := await _stored_result(call, question, found):
                    return result
            elif await _go_on(call, question, found):
                return None
        await trio.sleep(next(waits))
    raise errors.BusyError(f"call {id!r} still runs after {call.limits.wait_timeout:g} s")


def _new_header(call: Call[Any], question: Question) -> CallHeader:
    now, it = time.time(), call.invocation
    expires = now + question.plan.store.resumable_for
    return CallHeader(
        id=it.id,
        agent=it.name,
        conversation=it.conversation,
        state="running",
        updated=now,
        expires=expires,
    )


def _begin_afresh(
    call: Call[Any], question: Question, earlier: CallEntry | None = None, *, claimed: bool = False
) -> None:
    """`earlier` is the last attempt. If its record is `claimed`, this call's takes its place."""
    log, plan, frame = call.log, question.plan, call.frame
    needs_fingerprint = question.has_id or (frame is not None and frame.resumable)
    attempt = earlier.began.attempt + 1 if earlier else 1
    entry = call.begin(
        store=log.number_of(plan.store),
        lasting=plan.store.persistent or plan.shared.adapter is not None,
        has_id=question.has_id,
        attempt=attempt,
        keys=key_prefix(call.invocation.id, attempt, plan.store) if question.has_id else "",
        fingerprint=_fingerprint(call, question) if needs_fingerprint else "",
        history=len(question.history),
        dependencies=question.dependencies,
        options=question.options,
        complete=not question.lost,
        background=question.on_accepted is not None and not question.attached,
        attached=question.attached,
    )
    log.join(plan.store, plan.name if call.is_outermost else ANY_AGENT)
    if claimed:
        log.journals[0].token, log.journals[0].tried = log.lease.token, True
    for fact in _still_standing(earlier) if earlier else ():
        log.add(fact := replace(fact, key=entry.key))
        if all(it.idempotency_key != fact.idempotency_key for it in log.spare_keys):
            log.spare_keys.append(fact)


def _fingerprint(call: Call[Any], question: Question) -> str:
    return fingerprint(question.message, call.invocation.conversation)


def _still_standing(attempt: CallEntry) -> Iterator[facts.StillStands]:
    """What nothing could undo, from this attempt and those before it, oldest first."""
    found = {it.idempotency_key: it for call in attempt.calls_within() for it in call.earlier}
    for run in attempt.runs_within():
        if (started := run.started) is None:
            continue
        key, result = started.idempotency_key, history.true_result(run)
        # Whatever had a compensator is undone by now, if only by hand.
        if run.effect is not None or result.status == "undone":
            found.pop(key, None)
        elif details.stands(run):
            found[key] = facts.StillStands((), run.ran_as, result, key)
    yield from found.values()


def _check_same(call: Call[Any], question: Question, found: Found) -> None:
    id, header = found.header.id, found.header
    if header.agent != question.plan.name:
        raise errors.UsageError(f"call {id!r} belongs to the agent named {header.agent!r}")
    found.require_readable()
    if question.resumes or not found.ledger.calls:
        return
    root = found.ledger.root
    if root.began.fingerprint:
        same = root.began.fingerprint == _fingerprint(call, question)
    else:  # It had no id of its own, and was parked.
        same = (root.prompt, root.began.conversation) == (question.message, header.conversation)
        same &= header.conversation == call.invocation.conversation
    if not same:
        raise errors.UsageError(f"call_id {id!r} was used with another prompt or conversation")
    # It says whose a call is, so this may be another tenant's.
    if (given := call.invocation.metadata) and root.began.metadata not in ({}, given):
        raise errors.UsageError(f"call_id {id!r} was used with other metadata")


def _lending(call: Call[Any], question: Question) -> Lending:
    given = call.invocation.dependencies if question.dependencies in ("call", "outer") else None
    return Lending(asked=True, dependencies=given, is_own=True)


async def _go_on(call: Call[Any], question: Question, found: Found) -> bool:
    """Whether `call` has taken over this record, which no live process works on."""
    id, store = found.header.id, question.plan.store
    if found.state in ("dead", "unsettled"):
        record = await Recovery(question.plan, _lending(call, question)).settle(found)
        if record is not None and record.state != "undone":
            raise found.explained(still_unsettled(record))
        return False
    if found.state != "undone" and found.ledger.calls and found.ledger.root.prompted:
        return await _resume(call, question, found)
    if await _outer_state(question, found) == "running":
        return False
    if question.resumes:
        if found.state == "undone":
            raise errors.CallStoppedError(f"call {id!r} expired or failed, and was undone")
        raise errors.UsageError(f"call {id!r} had run no tool yet; run it with its prompt")
    if claimed := await call.log.claim(store, found.header):
        _begin_afresh(call, question, found.ledger.calls.get(()), claimed=True)
    return claimed


async def _outer_state(question: Question, found: Found, ours: Log | None = None) -> str:
    """Whether the id is `"running"` inside another call. Raises if that call waits."""
    outer = await found.around(question.plan.store)
    if outer is None or (ours and any(it.id == outer.header.id for it in ours.journals)):
        return "undone"
    if outer.state == "dead":  # Its undoing would later mark a new attempt as undone.
        record = await Recovery(question.plan, Lending()).settle(outer)
        if record is not None and record.state != "undone":
            raise outer.explained(still_unsettled(record))
        return "running" if record is None else "undone"
    if outer.state in ("parked", "resumable", "unsettled"):
        raise errors.UsageError(
            f"call {found.header.id!r} is inside call {outer.header.id!r}, which is {outer.state}"
        )
    return outer.state


async def _resume(call: Call[Any], question: Question, found: Found) -> bool:
    """Nothing is changed unless the call can go on."""
    plan, log, root, id = question.plan, call.log, found.ledger.root, found.header.id
    began = root.began
    if began.history != len(question.history):
        raise errors.UsageError(f"call {id!r} began with {began.history} messages as history=")
    decided = found.decide(question.decision, question.decided_by, persistent=plan.store.persistent)
    lookup = Lookup(plan, found, _lending(call, question))
    dependencies = await lookup.dependencies(root, began.agent, began.dependencies)
    if type(dependencies) is LostDependencies:
        raise errors.UsageError(
            f"call {id!r} needs the dependencies that it began with; pass dependencies=, or give "
            "the agent dependencies_for="
        )
    if dependencies is None:
        dependencies = call.invocation.dependencies
    call.listed = await _list_tools(call, root, lookup, dependencies)
    await _check_code(found, lookup)
    await _check_edits(found, lookup, decided)
    bindings, stores = await lookup.bindings(call.observer), await lookup.stores()
    if not await log.claim(plan.store, found.header):
        return False
    log.bindings, log.stores = bindings, stores
    log.take_over(plan.store, found.call, found.ledger)
    for fact in (*decided, facts.Resumed(())):
        log.add(fact)
    await log.flush()
    _take_up(call, root, dependencies)
    return True


async def _list_tools(
    call: Call[Any], root: CallEntry, lookup: Lookup, dependencies: Any
) -> dict[ToolSupply, Toolbox]:
    """Those of the agent that has the call. A source that fails after the claim would undo it."""
    began, seconds = root.began, call.limits.store_timeout
    if (plan := next((it for it in await lookup.plans() if it.name == root.agent), None)) is None:
        raise errors.UsageError(
            f"call {began.id!r} stays as it is: no handoff leads to {root.agent}"
        )
    if plan.name != began.agent and began.dependencies == "none":
        dependencies = plan.dependencies
    invocation = evolve(
        call.invocation, name=plan.name, dependencies=dependencies, metadata=began.metadata
    )
    with trio.move_on_after(seconds):
        toolbox = await plan.tools.for_call(invocation) if plan.tools.varies else plan.tools.fixed
        toolbox.check_dependencies(dependencies)
        return {plan.tools: toolbox}
    raise errors.ToolTimeoutError(f"the agent's tools were not listed in {seconds:g} s")


async def _check_code(found: Found, lookup: Lookup) -> None:
    ledger, missing, why = found.ledger, await lookup.missing(), list[str]()
    for run in ledger.waiting():
        outer = [ledger.run(run.key[:size]) for size in range(2, len(run.key), 3)]
        tools = [await lookup.tool(ledger.call_of(it), it) for it in outer]
        why += [tool for tool in tools if isinstance(tool, str)]
        # An agent that a tool calls by hand is not known until that tool runs again.
        is_known = all(it.started and it.started.delegates for it in outer)
        why += [missing[run.key]] if run.key in missing and is_known else []
    if why:
        raise errors.UsageError(f"call {found.header.id!r} stays as it is: {why[0]}")


async def _check_edits(found: Found, lookup: Lookup, decided: Sequence[facts.Decided]) -> None:
    for edit in [it for it in decided if it.verdict == "edit"]:
        run = found.ledger.run(edit.key)
        if not isinstance(tool := await lookup.tool(found.ledger.call_of(run), run), str):
            try:
                tool.convert(ToolCall(run.request.id, tool.name, edit.arguments or {}))
            except errors.ToolArgumentsError as error:
                raise errors.UsageError(
                    f"the edit does not fit, so nothing changed: {error}"
                ) from None


def _take_up(call: Call[Any], entry: CallEntry, dependencies: Any) -> None:
    began, observer = entry.began, call.observer
    observer.invocation = evolve(
        call.invocation, id=began.id, dependencies=dependencies, metadata=began.metadata
    )
    observer.usage, observer.sources = entry.usage, entry.sources
    call.tool_calls = sum(1 for _ in entry.runs_within())
    call.take_up(entry)


async def _stored_result(call: Call[Any], question: Question, found: Found) -> Result[Any] | None:
    """`None` if it is to be looked for again."""
    plan, id = question.plan, found.header.id
    if not found.ledger.calls:
        raise errors.UsageError(
            f"call {id!r} has committed, and its result was deleted with its conversation"
        )
    record = found.record()
    if found.header.state == "acting":
        if (after := await Recovery(plan, _lending(call, question)).settle(found)) is None:
            return None
        record = after
    lookup, root = Lookup(plan, found, Lending()), found.ledger.root
    log = await lookup.log_for_reading(call.observer)
    if not question.has_output and plan.output is None:
        plan = next((it for it in await lookup.plans() if it.name == root.agent), plan)
    result = await _replay(call, log, root, plan.output)
    if record.unsettled:
        call.errors.append(errors.OnCommitError(result, unsettled_effects(record)))
    elif root.committed and root.committed.error:
        kept = f"call {id!r} was kept as far as it got, after {root.committed.error.text}"
        call.errors.append(errors.CallStoppedError(kept))
    for error in call.errors:
        attach_outcome(error, results.outcome(log, root, root.usage, committed=True))
    return result


async def _replay(call: Call[Any], log: Log, entry: CallEntry, output: Any) -> Result[Any]:
    text, value = answers.stored_output(log, entry, output)
    if call.channel is not None:
        await call.channel.send([text])
    return evolve(results.result(log, entry, value, entry.usage), replayed=True)


async def _begin_inside(call: Call[Any], question: Question) -> Result[Any] | None:
    """Its facts go into the outermost call's record, which a record of its id then points to."""
    log, plan, frame, it = call.log, question.plan, call.frame, call.invocation
    assert frame is not None
    if question.resumes:
        raise errors.UsageError("a call cannot be resumed inside another call or a transaction")
    for entry in frame.earlier:
        began = entry.began
        if (began.agent, began.fingerprint) == (plan.name, _fingerprint(call, question)):
            frame.earlier = tuple([other for other in frame.earlier if other is not entry])
            log.stores.setdefault(began.store or 0, plan.store)
            if entry.answered and not entry.queued:
                return await _replay(call, log, entry, plan.output)
            _take_up(call, entry, it.dependencies)
            return None
    if not question.has_id:
        _begin_afresh(call, question)
        return None
    twins = [entry for entry in log.ledger.calls.values() if entry.began.id == it.id]
    if twins and not twins[-1].dropped:
        if twins[-1].began.fingerprint != _fingerprint(call, question):
            raise errors.UsageError(
                f"call_id {it.id!r} was used with another prompt or conversation"
            )
        if twins[-1].answered is None:
            raise errors.UsageError(
                f"call {it.id!r} is running, and cannot be resumed inside another call"
            )
        return await _replay(call, log, twins[-1], plan.output)
    return await _hold_id(call, question, twins[-1] if twins else None)


async def _hold_id(
    call: Call[Any], question: Question, earlier: CallEntry | None
) -> Result[Any] | None:
    store, id, held = question.plan.store, call.invocation.id, Log(call.limits.store_timeout)
    expires = time.time() + store.keep_results_for
    header = evolve(_new_header(call, question), state="nested", expires=expires)
    while True:
        if (found := await Found.load(store, id)) is not None:
            _check_same(call, question, found)
            if found.state == "committed" and (
                result := await _stored_result(call, question, found)
            ):
                return result
            state: str = found.state
            if state == "undone" and await _outer_state(question, found, call.log) == "running":
                state = "running"
            if state != "undone":
                raise errors.UsageError(
                    f"call {id!r} is {state}, and cannot be resumed inside another call"
                )
            earlier = earlier or found.ledger.calls.get(())
        if await held.claim(store, found.header if found else header):
            break
    try:
        _begin_afresh(call, question, earlier)
        assert call.entry is not None
        await call.log.flush(force=True)
        began, outer = (
            call.entry.began,
            next((it for it in call.log.journals if it.store is store), call.log.journals[0]),
        )
        pointer = [replace(began, key=()), facts.Inside((), outer.id, began.token)]
        pointer += [replace(fact, key=()) for fact in call.entry.earlier]
        record = StoredCall(evolve(header, token=held.lease.token), as_stored(store, pointer))
        await held.write(store, Change(call=record, then="release"), None)
    except BaseException:
        with trio.CancelScope(shield=True):
            await store.write_later(held.lease, Change(release=id))
        raise
    return None
