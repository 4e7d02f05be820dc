"""The interfaces of stores. A store keeps what it is given, and knows nothing of what facts say."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from attrs import define, field, frozen

from .._vocabulary.messages import Message, SystemMessage, UserMessage


class Store(Protocol):
    """Holds conversations by id. Each method happens wholly or not at all."""

    async def read(self, conversation: str, /) -> Sequence[Message]:
        """The messages in order, or none for an unknown id."""

    async def add(self, conversation: str, messages: Sequence[Message], /) -> None:
        """Append messages."""

    async def replace(self, conversation: str, messages: Sequence[Message], /) -> None:
        """Make these the conversation's only messages."""

    async def delete(self, conversation: str, /) -> None:
        """Forget a conversation, if it exists."""


def new_token() -> str:
    return os.urandom(16).hex()


@frozen
class Turn:
    """A user's message and all that answers it. `details` is JSON that is kept with it."""

    id: str
    messages: Sequence[Message]
    details: Mapping[str, Any] = field(factory=dict, hash=False)

    @property
    def has_system(self) -> bool:
        return any(type(message) is SystemMessage for message in self.messages)


def split_into_turns(messages: Sequence[Message]) -> Iterator[Turn]:
    """Messages that came from outside, as a turn for each of the user's."""
    start = 0
    for at in range(1, len(messages) + 1):
        if at == len(messages) or type(messages[at]) is UserMessage:
            yield Turn(new_token(), tuple(messages[start:at]))
            start = at


@frozen
class History:
    """The newest turns of a conversation, oldest first.

    Attributes:
        length: How many messages have been added since it began or was replaced.
        is_whole: Whether no turn is left out.
        system: The system messages of the turns that are left out.
    """

    turns: Sequence[Turn] = ()
    length: int = 0
    is_whole: bool = True
    system: Sequence[Message] = ()


@frozen
class ConversationInfo:
    """A conversation in a list. `updated` is the Unix time of its last turn or title."""

    id: str
    title: str | None
    updated: float


@define(eq=False)
class Lease:
    """One worker's hold on a call and its conversations. It ends with the worker's process."""

    token: str = field(factory=new_token)


class Holder(NamedTuple):
    """The lease that holds a conversation, and whether its process is alive."""

    token: str
    live: bool


CallState: TypeAlias = Literal[
    "running",
    "parked",
    "undoing",
    "acting",
    "unsettled",
    "committed",
    "undone",
    "nested",
    "rewindable",
]
# A call in any other state is over, and the store forgets it once it has expired.
OPEN_STATES: tuple[CallState, ...] = ("running", "parked", "undoing", "acting", "unsettled")


@frozen(kw_only=True)
class CallHeader:
    """What a store can see of a call. Times are Unix times.

    Attributes:
        expires: When an open call is undone rather than resumed, or a finished one forgotten.
        due: When any worker may go on with it by itself, if ever.
        has_effects: Whether anything of it stands that could be undone.
        token: Set by the store: that of the lease that has it, or a new one once it is released.
        live: Set by the store: whether a lease has it, and that lease's process is alive.
    """

    id: str
    agent: str | None
    conversation: str | None
    state: CallState
    updated: float
    expires: float
    due: float | None = None
    has_effects: bool = False
    token: str = ""
    live: bool = False


@frozen
class StoredCall:
    """A call's header and facts.

    For a `persistent` store each fact is JSON data that may also hold bytes. For any other it is
    an object that must be given back as it is.
    """

    header: CallHeader
    facts: Sequence[Any] = ()


@define(kw_only=True)
class Change:
    """What one lease writes at once. All of it is refused if the lease has lost `call` or `holds`.

    Attributes:
        call: The lease's call. A header with no `token` is of a call that the store may not have.
        start: How many of its stored facts stay. The facts of `call` follow those.
        then: Whether the lease keeps the call or releases it, or the store deletes it.
        others: Calls to put whole and released, unless a lease has one of that id.
        holds: Conversations whose locks the lease must still have.
        drop: Turns to delete, as a conversation and a turn's id.
        rewrite: Turns to put in the place of those with their ids, where those still exist.
        append: Turns to add to their conversations, after the drops.
        unlock: Conversations to let go of, where the lease still has them.
        release: The id of a call to let go of unchanged, if the lease still has it.
    """

    call: StoredCall | None = None
    start: int = 0
    then: Literal["keep", "release", "delete"] = "keep"
    others: Sequence[StoredCall] = ()
    holds: Sequence[str] = ()
    drop: Sequence[tuple[str, str]] = ()
    rewrite: Sequence[tuple[str, Turn]] = ()
    append: Sequence[tuple[str, Turn]] = ()
    unlock: Sequence[str] = ()
    release: str | None = None


class Post(NamedTuple):
    """A message about a call, from one worker to others. `data` is like a fact."""

    call_id: str
    topic: str
    number: int
    data: Any


class DurableStore(Store, Protocol):
    """A store that also keeps calls, so that they can be parked, resumed and recovered.

    Any method may raise `StoreError`. Deleting a conversation also deletes the facts of its
    finished calls. Each of its running, parked or undoing calls that is not live loses its
    `conversation` and expires; if it has no effects, it becomes `undone` with no facts.
    """

    @property
    def persistent(self) -> bool:
        """Whether it outlasts this process."""

    @property
    def leases_expire(self) -> bool:
        """Whether a live process that cannot reach the store may be taken for dead."""

    @property
    def resumable_for(self) -> float:
        """For how many seconds after its last step a dead call with an id may be resumed."""

    @property
    def keep_results_for(self) -> float:
        """For how many seconds a finished call with an id is kept."""

    async def history(self, conversation: str, /, last: int | None = None) -> History:
        """All the turns, or those among the `last` that were appended."""

    async def lock(
        self, lease: Lease, conversation: str, /, last: int | None, take_from: str | None = None
    ) -> History | Holder:
        """Give the conversation to `lease` if it is free or held under the token `take_from`.

        Returns its `history`, or else who holds it. It never waits for the holder.
        """

    async def claim(self, lease: Lease, header: CallHeader, /) -> bool:
        """Give a call to `lease`, if its `token` and `updated` are still those of `header`.

        It takes the `state` of `header`. A header with no `token` is stored as a new call, unless
        its id is in use.
        """

    async def write(self, lease: Lease, change: Change, /, seconds: float) -> None:
        """Make the change within `seconds`, in one transaction that survives a power cut.

        It is not cancelled. If it raises, nothing was written, unless the error is
        `CommitUnknownError`. A refusal raises `ClaimLostError`.
        """

    async def write_later(self, lease: Lease, change: Change, /) -> None:
        """Return at once, and try the change until it is made or refused, in order with others."""

    async def load(self, call_ids: Sequence[str], /) -> Sequence[StoredCall]:
        """Those of these calls that exist. Facts that cannot be read are given as `None`."""

    async def calls(
        self,
        states: Collection[CallState],
        /,
        *,
        conversation: str | None = None,
        due_by: float | None = None,
        limit: int | None = None,
    ) -> Sequence[CallHeader]:
        """The headers that match, or the newest `limit` of them, oldest first."""

    async def post(self, posts: Sequence[Post], /) -> None:
        """Keep these until their calls are deleted. A repeated number is ignored."""

    async def fetch(self, topic: str, after: Mapping[str, int], /) -> Sequence[Post]:
        """For each call's id, its posts with a higher number than the one given, in order."""

    async def conversations(
        self, prefix: str = "", /, limit: int | None = None
    ) -> Sequence[ConversationInfo]:
        """Those whose ids begin with `prefix` and that have a turn or a title, newest first."""

    async def set_title(self, conversation: str, title: str, /) -> None: ...

    async def prune(self) -> None:
        """Forget the finished calls that have expired."""
