"""Begins a user's calls: for a new message, an edited one, or an answer asked for again."""

from collections.abc import Sequence

import trio
from attrs import frozen

from .._vocabulary import errors
from .._vocabulary.listening import logger
from .._vocabulary.messages import UserMessage
from .._vocabulary.results import Rewound
from ..stores._protocol import Turn
from . import _ids
from ._access import User, stored_as
from ._calls import Opened, UserCalls
from ._conversations import title_of
from ._failures import Refusal, named
from ._ids import Origin
from ._questions import Question, client_tools, with_context, without_context
from ._stored import before_answer, call_of_turn, from_turn
from ._transcript import Transcript


@frozen
class Replaced:
    """The turns from `first` to `last`, which must be the newest. `force` leaves what stands."""

    first: str
    last: str
    force: bool


def _out_of_date(why: str) -> Refusal:
    return Refusal(409, "out_of_date", why, advice="Reload the conversation.")


class Asking:
    """A message with a new id is a new turn. Any other is matched with the turn that it began."""

    def __init__(self, calls: UserCalls) -> None:
        self._calls, self._conversations = calls, calls.conversations

    async def ask(self, user: User, question: Question, *, attached: bool) -> Opened:
        """Begin a call for an SDK's message, which may be one that a turn has answered before."""
        id = stored_as(user, question.conversation)
        origin = Origin.of(id, question.message_id, question.message, question.run_id)
        await self._calls.admit()
        client_tools(question.tools if self._calls.options.client_tools else None)
        rewound = None
        if question.intent != "new":
            under_way, turns = await self._earlier(id, question, origin)
            if under_way and origin.has_content_of(under_way) and await self._goes_on(under_way):
                return await self._calls.follow(user, question.conversation, under_way)
            if turns and not under_way and _asks_again(question, origin, turns[0]):
                if len(turns) == 1:
                    return await self._regenerate(user, id, turns[0], attached)
                if question.intent != "edit":
                    raise _out_of_date("Only the newest answer can be asked for again.")
            if under_way or turns:
                await self._calls.stop(user, question.conversation)
                rewound = await self._take_back_since(user, id, origin, turns)
        call = origin.call_id(repeatable=False)
        opened = await self.start(user, question, call, attached=attached)
        opened.rewound = rewound
        return opened

    async def _goes_on(self, call: str) -> bool:
        """A client that repeats a message has lost its stream, which ends an attached call."""
        record = await self._conversations.records.get(call)
        return bool(record and not record.stopped and (record.background or record.waiting))

    async def _earlier(
        self, id: str, question: Question, origin: Origin
    ) -> tuple[str | None, Sequence[Turn]]:
        """The call that is under way for this message, and the turns from its turn on."""

        def is_same(call: str) -> bool:
            # A client that does not even change its run's id means nothing by its message's.
            is_reused = question.intent == "either" and origin.has_run_of(call)
            return origin.began(call) and not is_reused

        headers = await self._conversations.headers(id)
        same = [it for it in headers if is_same(it.id)]
        is_up_to_date = headers and any(it.startswith(headers[-1].id) for it in question.seen)
        if question.intent == "either" and is_up_to_date and not same:
            return None, []
        if not self._conversations.keeps_turns and any(it.state != "undone" for it in same):
            self._require_turns()
        under_way = [it.id for it in same if it.state in ("running", "parked", "undoing")]
        turns = await self._conversations.turns(id)
        found = [at for at, it in enumerate(turns) if is_same(call_of_turn(it))]
        if not found and question.intent == "regenerate" and turns and not same:
            # Its turn may have been stored with no word of the client's id.
            is_last = _has_prompt(turns[-1], question.message) and "call" not in turns[-1].details
            found = [len(turns) - 1] if is_last else []
        return next(reversed(under_way), None), turns[found[-1] :] if found else []

    async def _take_back_since(
        self, user: User, id: str, origin: Origin, seen: Sequence[Turn]
    ) -> Rewound | None:
        """Calls that have just been stopped may have stored turns, or dropped them."""
        turns, first = await self._conversations.turns(id), seen[0].id if seen else None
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
        runner, allows = await self._calls.admit(), self._calls.options
        options = self._calls.call_options(user, approval_timeout=asks and allows.approval_timeout)
        options["conversation"] = id = stored_as(user, question.conversation)
        options["call_id"] = call
        if allows.client_tools:
            options["external_tools"] = client_tools(question.tools)
        message = with_context(question.message, allows.client_context and question.context)
        self._calls.host.lend(call, user)
        handle = await runner.start(message, attached=attached, **options)
        if not self._conversations.keeps_turns:
            await self._conversations.enlist(id)
        return Opened(handle, Transcript(call), attached)

    async def send(self, user: User, question: Question, replaces: Replaced | None) -> str:
        """Begin a background call, and give its id. The same request again begins no other."""
        id = stored_as(user, question.conversation)
        origin = Origin.of(id, question.message_id, question.message, question.run_id)
        call = origin.call_id(repeatable=True)
        await self._calls.admit()
        if any(
            it.id == call and it.state != "undone" for it in await self._conversations.headers(id)
        ):
            return call
        if replaces is not None:
            await self.rewind(user, question.conversation, replaces)
        with trio.CancelScope(shield=True):
            await self.start(user, question, call, attached=False)
            await self._conversations.enlist(id)
        return call

    async def regenerate(self, user: User, conversation: str, last: str) -> str:
        id = stored_as(user, conversation)
        if await self._conversations.under_way(id):
            raise _out_of_date("A call in this conversation is not over.")
        turns = await self._conversations.turns(id)
        if not turns or call_of_turn(turns[-1]) != last:
            raise _out_of_date("Only the newest answer can be asked for again.")
        return (await self._regenerate(user, id, turns[-1], False)).handle.id

    async def _regenerate(self, user: User, id: str, turn: Turn, attached: bool) -> Opened:
        self._require_turns()
        runner, options = (
            await self._calls.admit(),
            self._calls.call_options(user, regenerates=call_of_turn(turn)),
        )
        options["call_id"] = call = _ids.new_id()
        self._calls.host.lend(call, user)
        try:
            handle = await runner.regenerate(id, last=turn.id, attached=attached, **options)
        except errors.UsageError as error:
            if type(error) is not errors.UsageError:
                raise
            raise _out_of_date("Only the newest answer can be asked for again.") from None
        return Opened(handle, before_answer(turn, call), attached)

    # Taking back.

    def _require_turns(self) -> None:
        if not self._conversations.keeps_turns:
            raise Refusal(501, "unsupported", "This app's store cannot change a turn.")

    async def rewind(self, user: User, conversation: str, replaced: Replaced) -> Rewound:
        self._require_turns()
        turns = await self._conversations.turns(id := stored_as(user, conversation))
        calls = [call_of_turn(turn) for turn in turns]
        if replaced.first not in calls or calls[-1] != replaced.last:
            raise _out_of_date("The conversation has changed since.")
        return await self._rewind(user, id, turns, calls.index(replaced.first), replaced.force)

    async def _rewind(
        self, user: User, id: str, turns: Sequence[Turn], start: int, force: bool
    ) -> Rewound:
        self._require_turns()
        try:
            rewound = await self._calls.agent.rewind(
                id,
                len(turns) - start,
                last=turns[-1].id,
                force=force,
                dependencies=self._calls.host.dependencies_of(user),
            )
        except errors.CannotRewindError as error:
            if error.standing:
                message = "Some of what was done cannot be taken back."
                raise Refusal(409, "stands", message, standing=named(error.standing)) from None
            logger.info("conversation %r was not rewound: %s", id, error)
            message = "Nothing can be taken back while an earlier call is not settled."
            raise Refusal(409, "cannot_rewind", message) from None
        prompt = from_turn(turns[0]).prompt if start == 0 else None
        if prompt is not None and await self._conversations.title(id) == title_of(prompt):
            await self._conversations.rename(id, "")
        return rewound


def _has_prompt(turn: Turn, message: UserMessage) -> bool:
    first = next(iter(turn.messages), None)
    return isinstance(first, UserMessage) and without_context(first) == message.parts


def _asks_again(question: Question, origin: Origin, turn: Turn) -> bool:
    """A turn that was undone has no answer to replace, so it is run afresh, as an edit is."""
    is_same = origin.has_content_of(call_of_turn(turn)) or _has_prompt(turn, question.message)
    has_committed = from_turn(turn).status.state == "committed"
    return has_committed and is_same
