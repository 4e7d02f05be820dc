"""Turns what a store is asked to write into rows for its statements."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from attrs import evolve

from .._protocol import OPEN_STATES, CallHeader, Change, StoredCall, Turn, new_token
from . import statements as sql
from .driver import Row, Statement, Work
from .packing import NEVER, Packed, Packer, as_bytes

_OF_A_CALL = ""  # In the place of a conversation, in `trio_agents_uses`.


def header_row(header: CallHeader, token: str, owner: int | None) -> Row:
    return (
        *(header.id, header.agent, header.conversation, header.state, header.updated),
        *(min(header.expires, NEVER), header.due, int(header.has_effects), token, owner),
    )


def merged(writes: Iterable["Write"]) -> Work:
    """Rows are in the order of their ids, so that two workers lock them in the same order."""
    rows: defaultdict[Statement, list[Row]] = defaultdict(list)
    for write in writes:
        for statement, more in write.rows.items():
            rows[statement] += more
    return [
        (it, sorted(rows[it], key=lambda row: row[0]) if it.columns else [()])
        for it in sorted(rows, key=lambda statement: statement.order)
    ]


class Write:
    """The rows of one transaction. Two that share any of their `keys` cannot be merged."""

    def __init__(self, packer: Packer | None = None) -> None:
        self.rows: dict[Statement, list[Row]] = {}
        self.keys: set[tuple[str, str]] = set()
        self._packer = packer or Packer()
        self._stored: set[int] = set()
        self._to_pin: tuple[set[int], Iterable[int]] = set(), ()

    def add(self, statement: Statement, *row: object) -> None:
        self.rows.setdefault(statement, []).append(row)

    def on_landed(self) -> None:
        pinned, ids = self._to_pin
        pinned.update(ids)

    def _use_values(self, packed: Packed, statement: Statement, *holder: str) -> None:
        for id, value in packed.values.items():
            if id not in self._stored:
                self._stored.add(id)
                self.add(sql.ADD_VALUE, id, as_bytes(value))
            self.add(statement, *holder, id)

    def _mark_stale(self, statement: Statement, *row: str) -> None:
        self.add(statement, *row)
        self.rows[sql.DROP_UNUSED_VALUES] = self.rows[sql.DROP_STALE_USES] = [()]

    def append_turns(self, turns: Sequence[tuple[str, Turn]]) -> None:
        by_conversation: defaultdict[str, list[Turn]] = defaultdict(list)
        for id, turn in turns:
            by_conversation[id].append(turn)
        for id, added in by_conversation.items():
            self.keys.add(("conversation", id))
            length = sum([len(turn.messages) for turn in added])
            self.add(sql.COUNT_TURNS, id, len(added), length, time.time())
            for at, turn in enumerate(added, 1):
                packed, later = self._packer.pack_turn(turn), len(added) - at
                self.add(sql.ADD_TURN, id, later, turn.id, int(turn.has_system), *packed[:2])
                self._use_values(packed, sql.ADD_USE, id, turn.id)

    def clear_conversation(self, id: str, *, keep_title: bool) -> None:
        self.keys.add(("conversation", id))
        self._mark_stale(sql.STALE_USES_OF_TURNS, id)
        self.add(sql.DROP_TURNS, id)
        self.add(sql.RESET_CONVERSATION, id, int(keep_title))
        self.add(sql.DROP_EMPTY_CONVERSATION, id)

    def empty_call(self, id: str, token: str) -> None:
        """Delete its facts and posts if it has `token`, or has gone and `token` is empty."""
        self.keys.add(("call", id))
        self._mark_stale(sql.STALE_USES_IF_REACHED, id, token)
        self.add(sql.DROP_FACTS_IF_REACHED, id, token)
        self.add(sql.DROP_POSTS_IF_REACHED, id, token)

    def forget_calls(self, headers: Iterable[CallHeader], keep_for: float) -> None:
        """Those of a deleted conversation: they repeat what was said, and would bring it back."""
        for seen in headers:
            header, token = seen, new_token()
            if seen.state in ("running", "parked", "undoing"):
                header = evolve(seen, conversation=None, expires=0, due=None)
                if not seen.has_effects:
                    header = evolve(header, state="undone", expires=time.time() + keep_for)
            if not seen.live:
                self.keys.add(("call", seen.id))
                self.add(sql.CHANGE_CALL, *header_row(header, token, None), seen.token)
                if header.state not in OPEN_STATES:
                    self.empty_call(seen.id, token)

    def put_call(self, call: StoredCall) -> None:
        id, token = call.header.id, new_token()
        self.add(sql.PUT_CALL, *header_row(call.header, token, None))
        self.empty_call(id, token)
        if call.facts:
            packed = self._packer.pack(list(call.facts))
            self.add(sql.PUT_FACTS, id, token, *packed[:2])
            self._use_values(packed, sql.ADD_USE_IF_REACHED, id, token)

    def change(self, token: str, owner: int, change: Change, *, may_use_values: bool) -> None:
        """`may_use_values` tells whether the call's stored facts can refer to large values."""
        for id in change.holds:
            self.keys.add(("conversation", id))
            self.add(sql.HOLD_LOCK, id, token)
        if change.call is not None:
            self._change_call(token, owner, change, change.call, may_use_values)
        for other in {it.header.id: it for it in change.others}.values():
            self.put_call(other)
        for id, turn_id in change.drop:
            self.keys.add(("conversation", id))
            self._mark_stale(sql.STALE_USES, id, turn_id)
            self.add(sql.DROP_TURN, id, turn_id)
        for id, turn in change.rewrite:
            self.keys.add(("conversation", id))
            packed = self._packer.pack_turn(turn)
            self._mark_stale(sql.STALE_USES, id, turn.id)
            self.add(sql.REWRITE_TURN, id, turn.id, int(turn.has_system), *packed[:2])
            self._use_values(packed, sql.ADD_USE_IF_REWRITTEN, id, turn.id)
        self.append_turns(change.append)
        for id in change.unlock:
            self.keys.add(("conversation", id))
            self.add(sql.UNLOCK, id, token)
            if all(id != other for other, _ in change.append):
                self.add(sql.DROP_EMPTY_CONVERSATION, id)
        if change.release is not None:
            self.keys.add(("call", change.release))
            self.add(sql.RELEASE_CALL, change.release, new_token(), token)

    def _change_call(
        self, token: str, owner: int, change: Change, call: StoredCall, may_use_values: bool
    ) -> None:
        header, id = call.header, call.header.id
        self.keys.add(("call", id))
        held = (new_token(), None) if change.then == "release" else (token, owner)
        start = 0 if change.then == "delete" else change.start
        if change.then == "delete":
            self.add(sql.DELETE_CALL, id, token)
            self.add(sql.DROP_POSTS, id)
        elif header.token:
            self.add(sql.UPDATE_CALL, *header_row(header, *held), token)
        else:
            self.add(sql.CREATE_CALL, *header_row(header, token, owner))
            if change.then == "release":
                self.add(sql.RELEASE_CALL, id, held[0], token)
        if header.token or not call.facts:
            self.add(sql.DROP_FACTS, id, start)
        if not start and may_use_values:
            self._mark_stale(sql.STALE_USES, _OF_A_CALL, id)
        pinned = self._packer.pinned
        self._stored.update(pinned.get(id, ()) if header.token else ())
        if not start or change.then != "keep":
            pinned.pop(id, None)
        if call.facts and change.then != "delete":
            packed = self._packer.pack(list(call.facts))
            self.add(sql.ADD_FACTS, id, start, *packed[:2])
            self._use_values(packed, sql.ADD_USE, _OF_A_CALL, id)
            if change.then == "keep":
                self._to_pin = pinned.setdefault(id, set()), packed.values
