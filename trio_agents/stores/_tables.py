"""The tables, and the writes that calls make to them, in SQL that both databases speak."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from .._vocabulary.errors import FormatError
from .._vocabulary.messages import Message
from .._vocabulary.serialise import messages_from_json
from ._driver import Row, Session, new_id

FORMAT_VERSION = 1

_TURNS_READ_IN_A_BATCH = 128

CallState: TypeAlias = Literal["running", "parked", "undoing", "unsettled", "committed", "undone"]


def schema(serial: str) -> list[str]:
    """`serial` is the database's type for a primary key that counts up."""
    return [
        # One row for each `add`, so that a turn is atomic and costs the same at any length.
        f"CREATE TABLE trio_agents_turns (id {serial}, conversation TEXT NOT NULL,"
        " messages TEXT NOT NULL)",
        "CREATE INDEX trio_agents_turns_in_order ON trio_agents_turns (conversation, id)",
        "CREATE TABLE trio_agents_seats (conversation TEXT PRIMARY KEY, owner BIGINT NOT NULL,"
        " claim BIGINT NOT NULL)",
        "CREATE TABLE trio_agents_calls (id TEXT PRIMARY KEY, agent TEXT, conversation TEXT,"
        " fingerprint TEXT NOT NULL, attempt INTEGER NOT NULL, state TEXT NOT NULL, owner BIGINT,"
        " claim BIGINT NOT NULL, updated DOUBLE PRECISION NOT NULL,"
        " expires DOUBLE PRECISION NOT NULL, result TEXT)",
        "CREATE INDEX trio_agents_calls_by_state ON trio_agents_calls (state, expires)",
        "CREATE INDEX trio_agents_results ON trio_agents_calls (conversation)"
        " WHERE result IS NOT NULL",
        f"CREATE TABLE trio_agents_steps (id {serial}, call TEXT NOT NULL, entries TEXT NOT NULL)",
        "CREATE INDEX trio_agents_steps_in_order ON trio_agents_steps (call, id)",
    ]


def check_version(version: object, where: str) -> None:
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{where} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}; upgrade trio_agents"
        )


class CallRow(NamedTuple):
    """A call's record. Only a write that shows its `claim` changes it.

    `owner` is the store that works on it, if any. After `expires` an open call is undone rather
    than resumed, and a finished one is forgotten. Times are Unix times.
    """

    id: str
    agent: str | None
    conversation: str | None
    fingerprint: str
    attempt: int
    state: CallState
    owner: int | None
    claim: int
    updated: float
    expires: float
    result: str | None = None


COLUMNS = ", ".join(CallRow._fields)


class Sit(NamedTuple):
    """Takes a conversation if it is free. It gives `True`, or a short conversation's messages."""

    conversation: str
    owner: int
    claim: int


class Change(NamedTuple):
    """What one call writes at once. It is refused if the call has lost its claim.

    Attributes:
        row: The record as it is to be. With no `owner`, the claim is given up.
        action: What to do with `row`. A record that is finished or deleted loses its steps.
        steps: JSON to add to the record's journal.
        turns: A conversation and JSON to add to it.
        seats: A conversation to let go of, and the claim by which it is held.
        needs_seats: Whether to refuse the change if one of those was lost.
    """

    row: CallRow | None = None
    action: Literal["create", "update", "delete"] = "update"
    steps: str | None = None
    turns: Sequence[tuple[str, str]] = ()
    seats: Sequence[tuple[str, int]] = ()
    needs_seats: bool = False


Write: TypeAlias = Sit | Change | Callable[[Session], Any]

_SIT = "INSERT INTO trio_agents_seats VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_LEAVE = "DELETE FROM trio_agents_seats WHERE conversation = ? AND claim = ?"
UPDATE_CALL = (
    "UPDATE trio_agents_calls"
    " SET attempt = ?, state = ?, owner = ?, claim = ?, updated = ?, expires = ?, result = ?"
)
_ROW_STATEMENTS = {
    # A second try, after a write whose outcome was unknown, finds the row that the first made.
    "create": f"INSERT INTO trio_agents_calls ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
    " ON CONFLICT (id) DO UPDATE SET state = excluded.state"
    " WHERE trio_agents_calls.claim = excluded.claim",
    "update": f"{UPDATE_CALL} WHERE id = ? AND claim = ?",
    "delete": "DELETE FROM trio_agents_calls WHERE id = ? AND claim = ?",
}
ADD_TURN = "INSERT INTO trio_agents_turns (conversation, messages) VALUES (?, ?)"
READ_TURNS = "SELECT messages FROM trio_agents_turns WHERE conversation = ? ORDER BY id"
_ADD_STEP = "INSERT INTO trio_agents_steps (call, entries) VALUES (?, ?)"
DROP_STEPS = "DELETE FROM trio_agents_steps WHERE call = ?"


def messages_of(turns: Sequence[Row]) -> list[Message]:
    return [message for turn in turns for message in messages_from_json(turn[0])]


def changeable(row: CallRow) -> Sequence[object]:
    """The parameters of `UPDATE_CALL`."""
    return row[CallRow._fields.index("attempt") :]


def _parameters(action: str, row: CallRow) -> Sequence[object]:
    if action == "create":
        return row
    if action == "delete":
        return row.id, row.claim
    after = row._replace(claim=new_id()) if row.owner is None else row
    return *changeable(after), row.id, row.claim


def _read_if_short(conversations: list[str], session: Session) -> dict[str, list[Row]] | None:
    """Reading with the write saves each call a trip to another thread, but holds up the rest."""
    rows = session.run(
        "SELECT messages, conversation FROM trio_agents_turns"
        f" WHERE conversation IN ({', '.join('?' * len(conversations))})"
        f" ORDER BY conversation, id LIMIT {_TURNS_READ_IN_A_BATCH + 1}",
        *conversations,
    )
    found: dict[str, list[Row]] = {conversation: [] for conversation in conversations}
    for row in rows:
        found[row[1]].append(row)
    return found if len(rows) <= _TURNS_READ_IN_A_BATCH else None


def apply(writes: Sequence[Write], session: Session) -> list[Any]:
    """Make a batch of writes, with one round trip for each kind. A refused one gives `False`."""
    results: list[Any] = [True] * len(writes)

    def attempt(statement: str, rows: Sequence[tuple[int, Sequence[object]]]) -> list[int]:
        """The places in the batch of the rows that changed nothing."""
        counts = session.run_many(statement, [row for _, row in rows]) if rows else []
        return [at for (at, _), count in zip(rows, counts, strict=True) if not count]

    # Every writer takes its seats first and in one order, so that two cannot deadlock.
    sits = sorted([(write, at) for at, write in enumerate(writes) if type(write) is Sit])
    for at in attempt(_SIT, [(at, sit) for sit, at in sits]):
        results[at] = False
    seated = [(sit.conversation, at) for sit, at in sits if results[at]]
    if seated and (found := _read_if_short([id for id, _ in seated], session)) is not None:
        for conversation, at in seated:
            results[at] = messages_of(found[conversation])
    changes = {at: write for at, write in enumerate(writes) if type(write) is Change}
    for at in attempt(_LEAVE, [(at, s) for at, change in changes.items() for s in change.seats]):
        results[at] = not changes[at].needs_seats
    for action, statement in _ROW_STATEMENTS.items():
        rows = [
            (at, _parameters(action, change.row))
            for at, change in changes.items()
            if change.row and change.action == action and results[at]
        ]
        for at in attempt(statement, rows):
            results[at] = False
    steps, finished, added = [], [], []
    for at, change in changes.items():
        if results[at]:
            added += [(at, turn) for turn in change.turns]
            if (row := change.row) is None:
                continue
            if change.action == "delete" or row.state in ("committed", "undone"):
                finished.append((at, [row.id]))
            elif change.steps:
                steps.append((at, (row.id, change.steps)))
    attempt(_ADD_STEP, steps)
    attempt(DROP_STEPS, finished)
    attempt(ADD_TURN, added)
    for at, write in enumerate(writes):
        if callable(write):
            results[at] = write(session)
    return results
