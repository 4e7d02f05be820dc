"""Begins a call on a durable store: afresh, from its journal, or with its stored result."""

import time
from typing import Any, cast

import trio

from ..._vocabulary import errors
from ..._vocabulary.json import loads
from ..._vocabulary.requests import Usage
from ..._vocabulary.results import Content, Result, ToolExecution, UnsettledEffect
from ..._vocabulary.serialise import message_from_data
from ...stores._database import Database, check_id, pauses
from ...stores._driver import new_id
from ...stores._tables import CallRow, Change
from ..call import Call
from ..plan import Question
from ..recording import NO_JOURNAL
from ..turn import Turn
from .entries import CallRecord, fingerprint, part_from_data, reading, state_of
from .inner_ids import held_inside, is_in_use
from .recovery import Recoverer, read_record
from .restoring import Restoration
from .typed import typed_if_possible
from .writing import Journal


async def begin(agent: Recoverer, call: Call[Any], question: Question) -> Result[Any] | None:
    """Give `call` its journal, with what an earlier life of it did. Or give its stored result."""
    database, root, invocation = agent.store.database, call.root(), call.invocation
    row = CallRow(
        *(invocation.id, agent.name, invocation.conversation, "", 1, "running"),
        *(database.driver.owner, new_id(), 0, 0),
    )
    if root is not call:
        if question.resumes:
            raise errors.UsageError("a call cannot be resumed inside another call")
        # Its effects commit with the outermost call, so the whole tree has one record.
        if root.kept_journal is NO_JOURNAL:
            root.kept_journal = Journal(
                database, root, row._replace(id=f"{root.invocation.id}/{row.claim:x}")
            )
        call.journal = root.kept_journal
        if not question.has_id:
            return None
    if invocation.conversation is not None:
        check_id(invocation.conversation, "conversation's id")
    if not question.has_id:
        journal = call.journal = call.kept_journal = Journal(database, call, row)
        journal.prompt = question.message  # It needs a fingerprint only if it parks.
        return None
    row = row._replace(fingerprint=fingerprint(question.message, invocation.conversation))
    check_id(row.id, "call_id")
    if root is not call:
        return await _begin_inside(agent, call, question, row)
    waits = pauses()
    while True:
        first = row._replace(**_running(database))
        if not question.resumes and await _create(database, call, first):
            _adopt(database, call, first)
            return None
        found = await database.call(row.id)
        if found is not None:
            stored, live = found
            _check_same(agent, question, row, stored)
            if stored.state == "committed":
                return await _stored_result(agent, call, question, stored)
            if not live and await _go_on(agent, call, question, stored):
                return None
        elif question.resumes:
            raise errors.UsageError(f"the store has no call {row.id!r} to resume")
        await trio.sleep(next(waits))


def _check_same(agent: Recoverer, question: Question, row: CallRow, stored: CallRow) -> None:
    agent.check_ours(stored.id, stored.agent)
    if stored.fingerprint not in ("", row.fingerprint) and not question.resumes:
        raise errors.UsageError(f"call_id {row.id!r} was used with another prompt or conversation")


async def _begin_inside(
    agent: Recoverer, call: Call[Any], question: Question, row: CallRow
) -> Result[Any] | None:
    database, journal = agent.store.database, cast(Journal, call.journal)
    ids = journal.inner_ids
    while True:
        found = await database.call(row.id)
        found = next(((it, False) for it in ids.kept_results() if it.id == row.id), found)
        if found is not None:
            stored, live = found
            _check_same(agent, question, row, stored)
            if stored.state == "committed":
                return await _stored_result(agent, call, question, stored)
            state = state_of(stored, live and not ids.has_ended(stored), time.time())
            if state == "undone" and await is_in_use(database, stored, unless_by=journal.row.id):
                state = "running"
            if state != "undone":
                raise errors.UsageError(
                    f"call {row.id!r} is {state}, and cannot be resumed inside another call"
                )
        if journal.database is not database:  # No record here could commit with that journal.
            call.attempt = journal.root.attempt + (found[0].attempt if found else 0)
            return None
        fields = held_inside(journal.row.id, database.keep_results_for)
        if found is not None:
            held = await _next_attempt(database, found[0], **fields)
        else:
            held = await _create(database, call, row._replace(**fields))
        if held is not None:
            ids.hold(call, held)
            call.attempt = held.attempt
            return None


def _running(database: Database) -> dict[str, Any]:
    """The fields of a record with which an attempt begins."""
    now = time.time()
    expires = now + database.resumable_for
    return {"state": "running", "updated": now, "expires": expires, "result": None}


async def _create(database: Database, call: Call[Any], row: CallRow) -> CallRow | None:
    try:
        # No tool starts before a later write, which flushes this one too.
        seconds = call.limits.store_timeout
        created = await database.writer.write(Change(row, "create"), seconds, flush=False)
    except errors.CommitUnknownError as error:
        database.writer.owe(Change(row, "delete"))
        raise errors.StoreError(str(error)) from None
    return row if created else None


async def _next_attempt(database: Database, undone: CallRow, **fields: Any) -> CallRow | None:
    claimed = await database.claim(undone, attempt=undone.attempt + 1, **fields)
    return None if claimed is None else claimed[0]


def _adopt(database: Database, call: Call[Any], row: CallRow) -> None:
    journal = call.journal = call.kept_journal = Journal(database, call, row)
    journal.exists = journal.resumable = True
    call.attempt = row.attempt


async def _go_on(agent: Recoverer, call: Call[Any], question: Question, row: CallRow) -> bool:
    """Whether `call` has taken over this record, which no live process works on."""
    database, dependencies = agent.store.database, call.invocation.dependencies
    state = state_of(row, False, time.time())
    if state == "dead":
        record = await agent.undo(row, dependencies, None)
        if record is not None and record.state != "undone":
            raise still_unsettled(record)
        return False
    if state == "unsettled":
        raise still_unsettled(await read_record(database, row, False))
    if state == "undone":
        if await is_in_use(database, row):
            return False
        if question.resumes:
            raise errors.CallStoppedError(f"call {row.id!r} expired or failed, and was undone")
        if claimed := await _next_attempt(database, row, **_running(database)):
            _adopt(database, call, claimed)
        return claimed is not None
    await _check_resumable(database, question, row)
    if (taken := await agent.take_over(call, row, row.state)) is not None:
        await _settle_unfinished(agent, call, taken[1])
    return taken is not None


async def _check_resumable(database: Database, question: Question, row: CallRow) -> None:
    [entries] = await database.journals([row.id])
    if isinstance(entries, Exception):
        raise entries
    if question.resumes and not entries:
        raise errors.UsageError(f"call {row.id!r} had run no tool yet; run it with its prompt")
    with reading(row.id):
        given = entries["0"]["history"] if entries else len(question.history)
    if given != len(question.history):
        raise errors.UsageError(f"call {row.id!r} began with {given} messages as history=")


def still_unsettled(record: CallRecord) -> errors.CompensationError:
    """A new attempt could do again what the last one has left standing."""
    error = errors.CompensationError(
        [
            UnsettledEffect(
                tool.call,
                "in_doubt" if tool.state == "in_doubt" else "standing",
                tool.idempotency_key or "",
                tool.result,
                errors.ToolError(tool.error) if tool.error else None,
            )
            for tool in record.unsettled
        ]
    )
    error.add_note(f"Call {record.id!r} can run again once `trio-agents calls` has resolved it.")
    return error


async def _settle_unfinished(agent: Recoverer, call: Call[Any], restored: Restoration) -> None:
    """A tool whose outcome is unknown runs again if that is safe. Otherwise it is undone."""
    rounds, again = cast(Turn, call.turn).rounds, []
    if restored.unfinished:
        supply = agent.plan.tools
        toolbox = await supply.for_call(call.invocation) if supply.varies else supply.fixed
        for round in rounds:
            for position, run in round.runs.items():
                tool = toolbox.by_name.get(run.request.name)
                if run in restored.unfinished and tool and (tool.read_only or tool.idempotent):
                    round.launched.remove(position)
                    again.append(run.effect)
    await call.undo([effect for effect in call.effects if effect.abandoned and effect not in again])
    if call.unsettled:
        call.abort()
    elif call.channel is not None:
        call.channel.begin()
    await trio.lowlevel.checkpoint_if_cancelled()


async def _stored_result(
    agent: Recoverer, call: Call[Any], question: Question, row: CallRow
) -> Result[Any]:
    if row.result is None:
        raise errors.UsageError(
            f"call {row.id!r} has committed, and its result was deleted with its conversation"
        )
    tools = agent.plan.tools.fixed.by_name.values()
    with reading(row.id):
        data = loads(row.result)
        messages: list[Any] = [message_from_data(message) for message in data["messages"]]
        executions = [
            ToolExecution(
                request := part_from_data(it["call"]),
                cast(Any, message_from_data(it["message"])),
                typed_if_possible(tools, request.name, it.get("result")),
            )
            for it in data["executions"]
        ]
        sources = [
            Content(text, source=source, score=score, metadata=metadata, id=id)
            for text, source, score, metadata, id in data["sources"]
        ]
        usage, reason = Usage(*data["usage"]), data["finish_reason"]
        output = text = data["text"] if reason == "interrupted" else messages[-1].text
    if question.output is not None and reason != "interrupted":
        try:
            output = question.output.parse(text)
        except ValueError as fault:
            why = f"the stored answer does not fit the output type: {fault}"
            raise errors.OutputError(why, text) from None
    cast(Turn, call.turn).finished = messages
    if call.channel is not None:
        await call.channel.send([text])
    return Result(output, usage, tuple(messages), reason, tuple(executions), tuple(sources))
