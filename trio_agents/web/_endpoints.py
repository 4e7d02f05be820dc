"""What each of a user's requests does. Everything here runs on Trio."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.responses import Response

from .._tools.approval import Allow, Answer, Deny
from .._vocabulary.json import mend_surrogates
from .._vocabulary.messages import UserMessage
from . import _ai_sdk, _ids, _results, _turns
from ._access import stored_as
from ._ag_ui import AGUIBody
from ._ai_sdk import AISDKBody, AISDKNarrator
from ._calls import Opened, Replaced, UserCalls, not_found
from ._failures import Refusal, named
from ._following import Client, Follower
from ._questions import Id, Question, from_data_url, user_message

# It gives JSON, a response, or `None` if it has sent one or the client has gone.
Handler = Callable[[UserCalls, Client, Any], Awaitable[Any]]
Count = Annotated[int, msgspec.Meta(ge=1, le=10_000)]


class InConversation(msgspec.Struct):
    conversation: Id


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    """Where a field that is ignored could pass for one that was obeyed."""


# Calls, in each protocol.


class _Run(_Strict):
    prompt: str
    conversation: Id | None = None


async def _run(calls: UserCalls, client: Client, body: _Run) -> Response | None:
    return await _results.answer(calls, client, user_message([body.prompt]), body.conversation)


async def _stream(calls: UserCalls, client: Client, body: AGUIBody | AISDKBody) -> Response | None:
    user, question = client.user, body.question()
    if question is not None and isinstance(body, AGUIBody) and body.resume:
        question = await _unless_resumed(calls, client, body, question)
    if question is not None:
        follower = Follower(calls, client, body.narrator(), question.conversation)
        return await follower.run(
            partial(calls.ask, user, question, attached=not client.background)
        )
    reply = body.reply()

    async def go_on() -> Opened:
        return await calls.follow(
            user, reply.conversation, reply.call, attached=not client.background
        )

    return await Follower(calls, client, body.narrator(reply), reply.conversation, reply).run(go_on)


async def _unless_resumed(
    calls: UserCalls, client: Client, body: AGUIBody, question: Question
) -> Question | None:
    """AG-UI's client must address each interrupt before it may send a new message."""
    origin = _ids.Origin.of(
        stored_as(client.user, body.thread_id), question.message_id, question.message, ""
    )
    entries = body.resume or []
    if all(origin.began(_ids.call_of(it.interrupt_id)) for it in entries):
        return None
    for entry in entries:
        try:
            if entry.status == "cancelled":
                await calls.stop(client.user, body.thread_id, _ids.call_of(entry.interrupt_id))
            else:
                await calls.decide(client.user, entry.interrupt_id, entry.decision())
        except Refusal as refusal:
            if refusal.status != 404:  # That call is over.
                raise
    return question


async def _connect(calls: UserCalls, client: Client, body: AGUIBody) -> Response | None:
    async def current() -> Opened | None:
        call = await calls.current(client.user, body.thread_id)
        return None if call is None else await calls.follow(client.user, body.thread_id, call)

    return await Follower(calls, client, body.narrator(), body.thread_id).run(current)


async def _resume(calls: UserCalls, client: Client, body: InConversation) -> Response | None:
    if (call := await calls.current(client.user, body.conversation)) is None:
        return Response(status_code=204, headers={"cache-control": "no-store"})
    follow = partial(calls.follow, client.user, body.conversation, call)
    return await Follower(calls, client, AISDKNarrator(), body.conversation).run(follow)


async def _ui_messages(calls: UserCalls, client: Client, body: InConversation) -> object:
    past = await calls.conversations.past(stored_as(client.user, body.conversation))
    return _ai_sdk.ui_messages(past)


# Calls, in the app's own way.


class _File(_Strict):
    url: str
    media_type: str
    name: str | None = None


class _Message(_Strict):
    conversation: Id
    text: str = ""
    files: list[_File] = []

    def message(self) -> UserMessage:
        files = [from_data_url(it.url, it.media_type, it.name) for it in self.files]
        return user_message([self.text, *files])


class _Turns(_Strict):
    last: Id
    first: Id | None = None
    force: bool = False

    def replaced(self) -> Replaced:
        return Replaced(self.first or self.last, self.last, self.force)


class _Send(_Message):
    """`again` is a call that stored no turn, and that this one is to take the place of."""

    id: Id | None = None
    again: Id | None = None
    replaces: _Turns | None = None


async def _send(calls: UserCalls, client: Client, body: _Send) -> object:
    id = body.id or _ids.new_id()
    message_id = _ids.prompt_id(body.again) if body.again else id
    question = Question(body.conversation, body.message(), message_id, id)
    replaced = body.replaces.replaced() if body.replaces else None
    return {"call": await calls.send(client.user, question, replaced)}


class _OfCall(_Strict):
    conversation: Id
    call: Id


async def _follow(calls: UserCalls, client: Client, body: _OfCall) -> Response | None:
    follow = partial(calls.follow, client.user, body.conversation, body.call)
    return await Follower(calls, client, _turns.TurnNarrator(), body.conversation).run(follow)


async def _steer(calls: UserCalls, client: Client, body: _Message) -> object:
    return {"call": await calls.steer(client.user, body.conversation, body.message())}


class _Stop(InConversation):
    call: Id | None = None


async def _stop(calls: UserCalls, client: Client, body: _Stop) -> object:
    return await calls.stop(client.user, body.conversation, body.call)


async def _retry(calls: UserCalls, client: Client, body: InConversation) -> object:
    await calls.hurry(client.user, body.conversation)
    return {}


class _Approve(_Strict):
    approval: Annotated[str, msgspec.Meta(max_length=1000)]
    allow: bool
    reason: str = ""


async def _approve(calls: UserCalls, client: Client, body: _Approve) -> object:
    decision = Allow() if body.allow else Deny(mend_surrogates(body.reason))
    await calls.decide(client.user, body.approval, decision)
    return {}


class _Answer(_Strict):
    answer: Annotated[str, msgspec.Meta(max_length=1000)]
    value: Any


async def _answer(calls: UserCalls, client: Client, body: _Answer) -> object:
    await calls.decide(client.user, body.answer, Answer(body.value))
    return {}


class _Regenerate(_Strict):
    conversation: Id
    last: Id


async def _regenerate(calls: UserCalls, client: Client, body: _Regenerate) -> object:
    return {"call": await calls.regenerate(client.user, body.conversation, body.last)}


class _Rewind(_Turns, kw_only=True):
    conversation: Id


async def _rewind(calls: UserCalls, client: Client, body: _Rewind) -> object:
    rewound = await calls.rewind(client.user, body.conversation, body.replaced())
    return {"undone": named(rewound.undone), "standing": named(rewound.standing)}


# Conversations.


class _History(InConversation):
    """A client that passes a `version`, if only an empty one, is told only what has changed."""

    last: Count | None = None
    version: str | None = None
    known: list[str] = []


async def _history(calls: UserCalls, client: Client, body: _History) -> object:
    id, conversations = stored_as(client.user, body.conversation), calls.conversations
    version = await conversations.version(id)
    about = {"agent": calls.agent.name, "version": version, "now": time.time()}
    if version == body.version:
        return about
    past = await conversations.past(id, body.last)
    flat = {"messages": [*_turns.flat_messages(past)]} if body.version is None else {}
    turns = [*_turns.turns(past, body.known)]
    can = {"can_rewind": conversations.keeps_turns, "max_body": calls.options.max_body}
    return {**about, **flat, "turns": turns, "has_earlier": not past.is_whole, **can}


class _List(msgspec.Struct):
    limit: Count = 100


async def _conversations(calls: UserCalls, client: Client, body: _List) -> object:
    return {"conversations": await calls.conversations.listed(client.user, body.limit)}


class _Rename(InConversation):
    title: Annotated[str, msgspec.Meta(max_length=200, pattern=r"\S")]


async def _rename(calls: UserCalls, client: Client, body: _Rename) -> object:
    id = stored_as(client.user, body.conversation)
    if await calls.conversations.title(id) is None:
        raise not_found("You have no such conversation.")
    await calls.conversations.rename(id, " ".join(mend_surrogates(body.title).split()))
    return {}


async def _delete(calls: UserCalls, client: Client, body: InConversation) -> object:
    await calls.delete(client.user, body.conversation)
    return {}


POSTS: dict[str, tuple[type, Handler]] = {
    "/run": (_Run, _run),
    "/ag-ui": (AGUIBody, _stream),
    "/ag-ui/connect": (AGUIBody, _connect),
    "/ai-sdk": (AISDKBody, _stream),
    "/send": (_Send, _send),
    "/follow": (_OfCall, _follow),
    "/steer": (_Message, _steer),
    "/stop": (_Stop, _stop),
    "/retry": (InConversation, _retry),
    "/approve": (_Approve, _approve),
    "/answer": (_Answer, _answer),
    "/regenerate": (_Regenerate, _regenerate),
    "/rewind": (_Rewind, _rewind),
    "/history": (_History, _history),
    "/conversations": (_List, _conversations),
    "/rename": (_Rename, _rename),
    "/delete": (InConversation, _delete),
}
GETS: dict[str, tuple[type, Handler]] = {
    "/ai-sdk/{conversation:path}/stream": (InConversation, _resume),
    "/ai-sdk/{conversation:path}/messages": (InConversation, _ui_messages),
}
