"""The tables, and the writes that calls make to them, in SQL that both databases speak."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from .._vocabulary.errors import FormatError
from .._vocabulary.messages import Message
from .._vocabulary.serialise import messages_from_json
from ._driver import Row, Script, Statement, Work, new_id

FORMAT_VERSION = 1

# Reading with the write saves a call a trip to another thread, but holds up the other writes.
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
    """Takes a conversation if it is free. It gives `True`, or its first turns and their limit."""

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
        results: The records of inner calls that commit with it.
        inner_ids: An inner call's record to let go of in any case, and its claim.
    """

    row: CallRow | None = None
    action: Literal["create", "update", "delete"] = "update"
    steps: str | bytes | None = None
    turns: Sequence[tuple[str, str | bytes]] = ()
    seats: Sequence[tuple[str, int]] = ()
    needs_seats: bool = False
    results: Sequence[CallRow] = ()
    inner_ids: Sequence[tuple[str, int]] = ()


Write: TypeAlias = Sit | Change | Work

_SIT = "INSERT INTO trio_agents_seats VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
_HAS_SEAT = "SELECT 1 FROM trio_agents_seats WHERE conversation = ? AND claim = ?"
_HAS_CALL = "SELECT 1 FROM trio_agents_calls WHERE id = ? AND claim = ?"
_LEAVE = "DELETE FROM trio_agents_seats WHERE conversation = ? AND claim = ?"
_LET_GO = "UPDATE trio_agents_calls SET owner = NULL WHERE id = ? AND claim = ?"
UPDATE_CALL = (
    "UPDATE trio_agents_calls"
    " SET fingerprint = ?, attempt = ?, state = ?, owner = ?, claim = ?, updated = ?,"
    " expires = ?, result = ?"
)
_INSERT_CALL = f"INSERT INTO trio_agents_calls ({COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_KEEP_RESULT = (
    f"{_INSERT_CALL} ON CONFLICT (id) DO UPDATE SET"
    f" {', '.join(f'{name} = excluded.{name}' for name in CallRow._fields[1:])}"
    " WHERE trio_agents_calls.state = 'undone'"
)
_ROW_STATEMENTS = {
    # A second try, after a write whose outcome was unknown, finds the row that the first made.
    "create": f"{_INSERT_CALL} ON CONFLICT (id) DO UPDATE SET state = excluded.state"
    " WHERE trio_agents_calls.claim = excluded.claim",
    "update": f"{UPDATE_CALL} WHERE id = ? AND claim = ?",
    "delete": "DELETE FROM trio_agents_calls WHERE id = ? AND claim = ?",
}
ADD_TURN = "INSERT INTO trio_agents_turns (conversation, messages) VALUES (?, CAST(? AS TEXT))"
READ_TURNS = "SELECT messages FROM trio_agents_turns WHERE conversation = ? ORDER BY id"
_ADD_STEP = "INSERT INTO trio_agents_steps (call, entries) VALUES (?, CAST(? AS TEXT))"
_DROP_STEPS = "DELETE FROM trio_agents_steps WHERE call = ?"


def messages_of(turns: Sequence[Row]) -> list[Message]:
    return [message for turn in turns for message in messages_from_json(turn[0])]


def changeable(row: CallRow) -> Sequence[object]:
    """The parameters of `UPDATE_CALL`."""
    return row[CallRow._fields.index("fingerprint") :]


def _parameters(action: str, row: CallRow) -> Sequence[object]:
    if action == "create":
        return row
    if action == "delete":
        return row.id, row.claim
    after = row._replace(claim=new_id()) if row.owner is None else row
    return *changeable(after), row.id, row.claim


def script_of(change: Change) -> Script:
    leave: list[Statement] = [(_LEAVE, seat) for seat in change.seats]
    first, guards = ([], leave) if change.needs_seats else (leave, [])
    first = [*first, *[(_LET_GO, held) for held in change.inner_ids]]
    then: list[Statement] = [(ADD_TURN, turn) for turn in change.turns]
    then += [(_KEEP_RESULT, result) for result in change.results]
    if (row := change.row) is not None:
        guards.append((_ROW_STATEMENTS[change.action], _parameters(change.action, row)))
        if change.action == "delete" or row.state in ("committed", "undone"):
            then.insert(0, (_DROP_STEPS, [row.id]))  # First, so that the turn reuses their pages.
        elif change.steps:
            then.append((_ADD_STEP, (row.id, change.steps)))
        elif change.action == "create" and not (first or leave or then):
            return Script(guards=guards, proof=(_HAS_CALL, (row.id, row.claim)))
    return Script(first, guards, then)


def place_in_batch(write: Write) -> tuple[int, str]:
    """Every writer takes its seats first and in one order, so that two cannot deadlock."""
    return (0, write.conversation) if isinstance(write, Sit) else (1 + callable(write), "")


def works_of(writes: Sequence[Write]) -> list[Work]:
    sits = sum(isinstance(write, Sit) for write in writes)
    limit = _TURNS_READ_IN_A_BATCH // max(sits, 1) + 1
    read = f"SELECT messages, {limit} FROM trio_agents_turns WHERE conversation = ?"
    read += f" ORDER BY id LIMIT {limit}"

    def work(write: Write) -> Work:
        if isinstance(write, Sit):
            id, _, claim = write
            return Script((), [(_SIT, write)], (), (read, [id]), (_HAS_SEAT, (id, claim)))
        return script_of(write) if isinstance(write, Change) else write

    return [work(write) for write in writes]
