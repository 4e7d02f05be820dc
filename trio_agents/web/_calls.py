"""What a user can do with their calls, through any worker. Everything here runs on Trio."""

import time
from collections.abc import Sequence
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
from ..stores._protocol import Turn
from . import _ids
from ._access import User, stored_as
from ._approvals import waits
from ._conversations import Conversations, regenerated_call, title_of
from ._failures import Refusal, named
from ._host import Host
from ._ids import Origin
from ._questions import Question, client_tools, with_context, without_context
from ._stored import before_answer, call_of_turn, from_turn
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


def _out_of_date(why: str) -> Refusal:
    return Refusal(409, "out_of_date", why, advice="Reload the conversation.")


class UserCalls:
    """A conversation is always named within its user's, so no call of another's can be reached."""

    def __init__(self, agent: Agent, options: Options) -> None:
        self.agent, self.options = agent, options
        self.host, self.conversations = Host(agent, options.output), Conversations(agent)
        # Calls with no conversation store nothing, so the runner does not have them.
        self.unstored: dict[trio.CancelScope, trio.Event] = {}

    async def admit(self) -> Runner[Any]:
        runner = await self.host.runner()
        if runner.running + len(self.unstored) >= self.options.max_calls:
            raise Refusal(
                503, "busy", "The server has too many calls.", advice="Try again shortly."
            )
        return runner

    async def shut_down(self) -> None:
        self.host.close_soon()
        for scope in (unstored := dict(self.unstored)):
            scope.cancel()
        await self.host.close()
        for over in unstored.values():
            await over.wait()

    def call_options(self, user: User, **web: object) -> CallOptions:
        web["depends_on_id"] = user.dependencies is user.id
        marks = {name: it for name, it in web.items() if it}
        return {
            "dependencies": self.host.dependencies_of(user),
            "metadata": {**user.metadata, "user": user.id, "web": marks},
        }

    # Beginning.

    async def ask(self, user: User, question: Question, *, attached: bool) -> Opened:
        """Begin a call for an SDK's message, which may be one that a turn has answered before."""
        id = stored_as(user, question.conversation)
        origin = Origin.of(id, question.message_id, question.message, question.run_id)
        await self.admit()
        client_tools(question.tools if self.options.client_tools else None)
        rewound = None
        if question.intent != "new":
            under_way, turns = await self._earlier(id, question, origin)
            if under_way and question.intent == "either" and origin.has_content_of(under_way):
                return await self.follow(user, question.conversation, under_way)
            if turns and not under_way and _asks_again(question, origin, turns[0]):
                if len(turns) > 1:
                    raise _out_of_date("Only the newest answer can be asked for again.")
                return await self._regenerate(user, id, turns[0], attached)
            if under_way or turns:
                await self.stop(user, question.conversation)
                rewound = await self._take_back_since(user, id, origin, turns)
        call = origin.call_id(repeatable=False)
        opened = await self.start(user, question, call, attached=attached)
        opened.rewound = rewound
        return opened

    async def _earlier(
        self, id: str, question: Question, origin: Origin
    ) -> tuple[str | None, Sequence[Turn]]:
        """The call that is under way for this message, and the turns from its turn on."""

        def is_same(call: str) -> bool:
            # A client that does not even change its run's id means nothing by its message's.
            is_reused = question.intent == "either" and origin.has_run_of(call)
            return origin.began(call) and not is_reused

        headers = await self.conversations.headers(id)
        same = [it for it in headers if is_same(it.id)]
        is_up_to_date = headers and any(it.startswith(headers[-1].id) for it in question.seen)
        if question.intent == "either" and is_up_to_date and not same:
            return None, []
        if not self.conversations.keeps_turns and any(it.state != "undone" for it in same):
            self._require_turns()
        under_way = [it.id for it in same if it.state in ("running", "parked", "undoing")]
        turns = await self._turns(id)
        found = [at for at, it in enumerate(turns) if is_same(call_of_turn(it))]
        if not found and question.intent == "regenerate" and turns and not same:
            # Its turn may have been stored with no word of the client's id.
            is_last = _has_prompt(turns[-1], question.message) and "call" not in turns[-1].details
            found = [len(turns) - 1] if is_last else []
        return next(reversed(under_way), None), turns[found[-1] :] if found else []

    async def _turns(self, id: str) -> list[Turn]:
        history = await self.conversations.history(id)
        return [turn for turn in history.turns if not turn.details.get("note")]

    async def _take_back_since(
        self, user: User, id: str, origin: Origin, seen: Sequence[Turn]
    ) -> Rewound | None:
        """Calls that have just been stopped may have stored turns, or dropped them."""
        turns, first = await self._turns(id), seen[0].id if seen else None
        found = [
            at
            for at, it in enumerate(turns)
            if it.id == first or (first is None and origin.began(call_of_turn(it)))
        ]
        return await self._rewind(user, id, turns, found[-1], force=True) if found else None

    async def start(
        self, user: User, question: Question, call: str, *, attached: bool, asks: bool = True
    ) -> Opened:
        """With `asks`, its client can be asked for approvals."""
        runner, allows = await self.admit(), self.options
        options = self.call_options(user, approval_timeout=asks and allows.approval_timeout)
        options["conversation"] = id = stored_as(user, question.conversation)
        options["call_id"] = call
        if allows.client_tools:
            options["external_tools"] = client_tools(question.tools)
        message = with_context(question.message, allows.client_context and question.context)
        self.host.lend(call, user)
        handle = await runner.start(message, attached=attached, **options)
        if not self.conversations.keeps_turns:
            await self.conversations.enlist(id)
        return Opened(handle, Transcript(call), attached)

    async def send(self, user: User, question: Question, replaces: "Replaced | None") -> str:
        """Begin a background call, and give its id. The same request again begins no other."""
        id = stored_as(user, question.conversation)
        origin = Origin.of(id, question.message_id, question.message, question.run_id)
        call = origin.call_id(repeatable=True)
        await self.admit()
        if any(
            it.id == call and it.state != "undone" for it in await self.conversations.headers(id)
        ):
            return call
        if replaces is not None:
            await self.rewind(user, question.conversation, replaces)
        with trio.CancelScope(shield=True):
            await self.start(user, question, call, attached=False)
            await self.conversations.enlist(id)
        return call

    async def regenerate(self, user: User, conversation: str, last: str) -> str:
        id = stored_as(user, conversation)
        if await self.conversations.under_way(id):
            raise _out_of_date("A call in this conversation is not over.")
        turns = await self._turns(id)
        if not turns or call_of_turn(turns[-1]) != last:
            raise _out_of_date("Only the newest answer can be asked for again.")
        return (await self._regenerate(user, id, turns[-1], False)).handle.id

    async def _regenerate(self, user: User, id: str, turn: Turn, attached: bool) -> Opened:
        self._require_turns()
        runner, options = (
            await self.admit(),
            self.call_options(user, regenerates=call_of_turn(turn)),
        )
        options["call_id"] = call = _ids.new_id()
        self.host.lend(call, user)
        try:
            handle = await runner.regenerate(id, last=turn.id, attached=attached, **options)
        except errors.UsageError as error:
            if type(error) is not errors.UsageError:
                raise
            raise _out_of_date("Only the newest answer can be asked for again.") from None
        return Opened(handle, before_answer(turn, call), attached)

    # Taking back.

    def _require_turns(self) -> None:
        if not self.conversations.keeps_turns:
            raise Refusal(501, "unsupported", "This app's store cannot change a turn.")

    async def rewind(self, user: User, conversation: str, replaced: "Replaced") -> Rewound:
        self._require_turns()
        turns = await self._turns(id := stored_as(user, conversation))
        calls = [call_of_turn(turn) for turn in turns]
        if replaced.first not in calls or calls[-1] != replaced.last:
            raise _out_of_date("The conversation has changed since.")
        return await self._rewind(user, id, turns, calls.index(replaced.first), replaced.force)

    async def _rewind(
        self, user: User, id: str, turns: Sequence[Turn], start: int, force: bool
    ) -> Rewound:
        self._require_turns()
        try:
            rewound = await self.agent.rewind(
                id,
                len(turns) - start,
                last=turns[-1].id,
                force=force,
                dependencies=self.host.dependencies_of(user),
            )
        except errors.CannotRewindError as error:
            if error.standing:
                message = "Some of what was done cannot be taken back."
                raise Refusal(409, "stands", message, standing=named(error.standing)) from None
            logger.info("conversation %r was not rewound: %s", id, error)
            message = "Nothing can be taken back while an earlier call is not settled."
            raise Refusal(409, "cannot_rewind", message) from None
        prompt = from_turn(turns[0]).prompt if start == 0 else None
        if prompt is not None and await self.conversations.title(id) == title_of(prompt):
            await self.conversations.rename(id, "")
        return rewound

    # Calls that are under way.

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
        turns = await self._turns(record.conversation or "") if regenerated_call(record) else []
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


@frozen
class Replaced:
    """The turns from `first` to `last`, which must be the newest. `force` leaves what stands."""

    first: str
    last: str
    force: bool


def _has_prompt(turn: Turn, message: UserMessage) -> bool:
    first = next(iter(turn.messages), None)
    return isinstance(first, UserMessage) and without_context(first) == message.parts


def _asks_again(question: Question, origin: Origin, turn: Turn) -> bool:
    """A turn that was undone has no answer to replace, so it is run afresh, as an edit is."""
    is_same = origin.has_content_of(call_of_turn(turn)) or _has_prompt(turn, question.message)
    has_committed = from_turn(turn).status.state == "committed"
    return has_committed and question.intent != "edit" and is_same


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
