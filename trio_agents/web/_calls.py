"""What a user can do with calls that are under way, through any worker."""

import time
from typing import Any

import trio
from attrs import define, frozen

from .._background.handle import CallHandle
from .._background.runner import Runner
from .._calling.options import CallOptions
from .._front.agent import Agent
from .._ledger.records import CallRecord
from .._tools.approval import Decision
from .._vocabulary import errors
from .._vocabulary.listening import logger
from .._vocabulary.messages import UserMessage
from .._vocabulary.results import Rewound
from . import _ids
from ._access import User, stored_as
from ._approvals import waits
from ._conversations import Conversations, regenerated_call
from ._failures import Refusal
from ._host import Host
from ._transcript import Transcript


@frozen(kw_only=True)
class Options:
    """Those of `AgentApp`."""

    output: object
    background: bool
    client_tools: bool
    client_context: bool
    max_body: int
    max_calls: int
    keep_alive: float
    approval_timeout: float


@define
class Opened:
    """A call, and the transcript that its events will fill.

    Attributes:
        is_attached: Whether it is to be stopped if this client leaves.
        is_new: Whether this request has begun it.
        rewound: What was taken back to make way for it.
    """

    handle: CallHandle[Any]
    transcript: Transcript
    is_attached: bool = False
    is_new: bool = True
    rewound: Rewound | None = None


def not_found(what: str) -> Refusal:
    return Refusal(404, "not_found", what)


class UserCalls:
    """A conversation is always named within its user's, so no call of another's can be reached."""

    def __init__(self, agent: Agent, options: Options) -> None:
        self.agent, self.options = agent, options
        self.host, self.conversations = Host(agent, options.output), Conversations(agent)

    async def admit(self) -> Runner[Any]:
        runner = await self.host.runner()
        if runner.running + len(self.host.unstored) >= self.options.max_calls:
            raise Refusal(
                503, "busy", "The server has too many calls.", advice="Try again shortly."
            )
        return runner

    def call_options(self, user: User, **web: object) -> CallOptions:
        web["depends_on_id"] = user.dependencies is user.id
        marks = {name: it for name, it in web.items() if it}
        return {
            "dependencies": self.host.dependencies_of(user),
            "metadata": {**user.metadata, "user": user.id, "web": marks},
        }

    async def _record(self, user: User, conversation: str | None, call: str) -> CallRecord:
        record = await self.conversations.records.get(call) if call else None
        where = record.conversation or "" if record and record.agent == self.agent.name else ""
        if conversation is None:
            is_theirs = where.startswith(stored_as(user, ""))
        else:
            is_theirs = where == stored_as(user, conversation)
        if record is None or not is_theirs:
            raise not_found("You have no such call.")
        return record

    async def _attach(self, user: User, call: str) -> CallHandle[Any]:
        self.host.lend(call, user)
        return await (await self.host.runner()).attach(call)

    async def current(self, user: User, conversation: str) -> str | None:
        """The call to follow: the oldest that runs, or else the newest that is parked."""
        headers = await self.conversations.under_way(stored_as(user, conversation))
        running = [it for it in headers if it.state != "parked"]
        return next((it.id for it in running or reversed(headers)), None)

    async def follow(
        self, user: User, conversation: str, call: str, *, attached: bool = False
    ) -> Opened:
        """With `attached`, a call that is no background call is stopped if this client leaves."""
        record = await self._record(user, conversation, call)
        runner = await self.host.runner()
        has_learnt, handle = self.host.lend(call, user), await runner.attach(call)
        is_due = record.due is not None and record.due <= time.time()
        if has_learnt and is_due and record.state != "running":
            await handle.decide(None)  # It has waited for these dependencies.
        turns = (
            await self.conversations.turns(record.conversation or "")
            if regenerated_call(record)
            else []
        )
        transcript = self.conversations.opening(record, turns)
        return Opened(handle, transcript, attached and not record.background, is_new=False)

    async def stop(self, user: User, conversation: str, call: str | None = None) -> dict[str, Any]:
        """Returns once they are undone. `committed` names the calls for which it came too late."""
        if call is None:
            headers = await self.conversations.under_way(stored_as(user, conversation))
            calls = [it.id for it in reversed(headers)]
        else:
            calls = [(await self._record(user, conversation, call)).id]
        committed: list[str] = []
        handles = [await self._attach(user, it) for it in calls]

        async def stop_one(handle: CallHandle[Any]) -> None:
            if not await stop_quietly(handle, user.id):
                committed.append(handle.id)

        async with trio.open_nursery() as nursery:  # Together, or one that waits would start.
            for handle in handles:
                nursery.start_soon(stop_one, handle)
        stopped = {"stopped": len(calls) - len(committed)}
        return {**stopped, "committed": committed} if committed else stopped

    async def steer(self, user: User, conversation: str, message: UserMessage) -> str:
        too_late = Refusal(409, "too_late", "No call is under way to take the message.")
        if (call := await self.current(user, conversation)) is None:
            raise too_late
        try:
            await (await self._attach(user, call)).send(message)
        except errors.CallStoppedError:
            raise too_late from None
        return call

    async def hurry(self, user: User, conversation: str) -> None:
        """Have a call that waits for its next try go on now."""
        for header in await self.conversations.under_way(stored_as(user, conversation)):
            if header.state == "parked" and header.due is not None:
                await (await self._attach(user, header.id)).decide(None)

    async def decide(self, user: User, id: str, decision: Decision) -> None:
        nothing = not_found("No tool call is waiting for this decision.")
        try:
            record = await self._record(user, None, _ids.call_of(id) if id.isprintable() else "")
        except Refusal:
            raise nothing from None
        seal = _ids.split_decision(id)[1]
        wait = next((it for it in waits(record) if it.seal == seal), None)
        if wait is None or not wait.is_open_to_user(decision):
            raise nothing
        handle = await self._attach(user, record.id)
        if not await decide(handle, {wait.tool.call.id: decision}, user.id):
            raise nothing

    async def delete(self, user: User, conversation: str) -> None:
        await self.stop(user, conversation)
        await self.conversations.delete(stored_as(user, conversation))


async def stop_quietly(handle: CallHandle[Any], by: str) -> bool:
    """Gives `False` if it had committed. A failed undo is in the log and on record."""
    try:
        return await handle.stop(by=by)
    except errors.CompensationError:
        return True


async def decide(handle: CallHandle[Any], decisions: dict[str, Decision], by: str) -> bool:
    """Gives `False` if someone else was quicker, or the call has expired."""
    try:
        await handle.decide(decisions, by=by)
    except errors.UsageError as error:
        logger.info("a decision on call %r came to nothing: %s", handle.id, error)
        return False
    return True
