"""What operators see of an agent's calls, and can do with them. Everything here runs on Trio."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
from attrs import asdict

from .._ledger.records import CallRecord, ToolRecord
from .._runtime.plan import attach
from .._runtime.stored import state_of
from .._tools.approval import Allow, Deny
from .._vocabulary import errors
from .._vocabulary.json import mend_surrogates
from ..stores._protocol import OPEN_STATES, CallHeader
from ._approvals import Wait, waits
from ._calls import UserCalls, decide, not_found
from ._failures import Refusal
from ._parts import text_of
from ._questions import without_context

Group = Literal["attention", "waiting", "running", "committed", "undone"]
CallId = Annotated[str, msgspec.Meta(max_length=256, pattern=r"\A[^\x00\ud800-\udfff]+\Z")]

_GROUPS = {
    "dead": "attention",
    "unsettled": "attention",
    "parked": "waiting",
    "resumable": "waiting",
}
_PROMPT_IN_LIST = 200


def _group(header: CallHeader) -> str:
    if header.state == "acting":  # It has committed, and has commit actions left.
        return "running" if header.live else "attention"
    return _GROUPS.get(state := state_of(header), state)


def _summary(record: CallRecord) -> dict[str, Any]:
    prompt = record.message and text_of(without_context(record.message))
    return {
        "id": record.id,
        "state": record.state,
        "conversation": record.conversation,
        "user": record.metadata.get("user"),
        "prompt": prompt,
        "updated": record.updated,
        "cost": record.usage.cost,
        "tokens": record.usage.total_tokens,
        "waiting": [it.call.name for it in record.waiting],
        "unsettled": [it.call.name for it in record.unsettled if record.state not in _OPEN],
    }


_OPEN = ("running", "parked", "resumable")


def _tool(tool: ToolRecord, wait: Wait | None) -> dict[str, Any]:
    names = ("state", "result", "error", "approver", "decision", "decided_by", "inside", "stands")
    return {
        "name": tool.call.name,
        "arguments": tool.call.arguments,
        "key": tool.idempotency_key,
        "seal": wait and wait.seal,
        **{name: getattr(tool, name) for name in names},
    }


def _actions(record: CallRecord) -> list[str]:
    if record.state in ("parked", "resumable") or (record.state == "running" and record.background):
        return ["abandon"]
    is_left = record.state in ("dead", "unsettled") or (
        record.state == "committed" and record.unsettled
    )
    return ["retry", "resolve"] if is_left else []


def _details(record: CallRecord) -> dict[str, Any]:
    waiting = {id(wait.tool): wait for wait in waits(record)}
    return _summary(record) | {
        "now": time.time(),
        "attempt": record.attempt,
        "expires": record.expires,
        "error": record.error,
        "metadata": {name: it for name, it in record.metadata.items() if name != "web"},
        "usage": asdict(record.usage),
        "tools": [_tool(it, waiting.get(id(it))) for it in record.tools],
        "timeline": [asdict(it) for it in record.timeline],
        "actions": _actions(record),
    }


class _List(msgspec.Struct):
    group: Group
    limit: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 50


async def _list(calls: UserCalls, operator: str, body: _List) -> object:
    store, name = attach(calls.agent.store)[0], calls.agent.name
    headers = [it for it in await store.calls(OPEN_STATES) if it.agent == name]
    counts = Counter(map(_group, headers))
    if body.group == "committed" or body.group == "undone":
        headers = [*await store.calls([body.group], limit=body.limit + 1)]
    else:
        headers = [it for it in headers if _group(it) == body.group][-body.limit - 1 :]
    found = []
    for header in reversed(headers[-body.limit :]):
        if header.agent == name and (record := await _readable(calls, header)):
            found.append(summary := _summary(record))
            summary["prompt"] = (summary["prompt"] or "")[:_PROMPT_IN_LIST]
    about = {"agent": name, "operator": operator, "now": time.time(), "counts": counts}
    return {**about, "calls": found, "has_more": len(headers) > body.limit}


async def _readable(calls: UserCalls, header: CallHeader) -> CallRecord | None:
    """One that cannot be read must not hide the others, nor be hidden itself."""
    try:
        return await calls.conversations.records.get(header.id)
    except errors.FormatError as error:
        where = header.agent, header.conversation
        return CallRecord(
            header.id, state_of(header), *where, 1, header.updated, None, [], error=str(error)
        )


class _OfCall(msgspec.Struct, forbid_unknown_fields=True):
    call: CallId


async def _record(calls: UserCalls, id: str) -> CallRecord:
    stored = await attach(calls.agent.store)[0].load([id])
    is_ours = stored and stored[0].header.agent == calls.agent.name
    if not is_ours or (record := await _readable(calls, stored[0].header)) is None:
        raise not_found("The store has no such call of this agent.")
    return record


async def _show(calls: UserCalls, operator: str, body: _OfCall) -> object:
    return _details(await _record(calls, body.call))


class _Decide(_OfCall):
    seal: str
    allow: bool
    reason: str = ""


async def _decide(calls: UserCalls, operator: str, body: _Decide) -> object:
    record = await _record(calls, body.call)
    wait = next((it for it in waits(record) if it.seal == body.seal), None)
    decision = Allow() if body.allow else Deny(mend_surrogates(body.reason))
    handle = await (await calls.host.runner()).attach(record.id)
    if wait is None or not await decide(handle, {wait.tool.call.id: decision}, operator):
        raise Refusal(409, "out_of_date", "That tool call no longer waits for this decision.")
    return await _show(calls, operator, body)


class _Act(_OfCall):
    action: Literal["abandon", "retry", "resolve"]


async def _act(calls: UserCalls, operator: str, body: _Act) -> object:
    record = await _record(calls, body.call)
    if body.action not in _actions(record):
        raise Refusal(409, "out_of_date", f"The call is {record.state} now.")
    try:
        if body.action == "abandon":
            await (await (await calls.host.runner()).attach(record.id)).stop(by=operator)
        elif body.action == "retry":
            lent = calls.host.dependencies_for(record)
            await calls.agent.retry(record.id, dependencies=lent, by=operator)
        else:
            await calls.conversations.records.resolve(record.id, force=True, by=operator)
    except (errors.CompensationError, errors.OnCommitError, errors.UsageError) as error:
        # Unlike a user, an operator is there to read it.
        raise Refusal(409, "unsettled", str(error)) from None
    try:
        return await _show(calls, operator, body)
    except Refusal:  # A call that had no id of its own is forgotten once it is settled.
        return {"id": record.id, "is_gone": True}


POSTS: dict[str, tuple[type, Callable[[UserCalls, str, Any], Awaitable[object]]]] = {
    "/console/calls": (_List, _list),
    "/console/call": (_OfCall, _show),
    "/console/decide": (_Decide, _decide),
    "/console/act": (_Act, _act),
}
