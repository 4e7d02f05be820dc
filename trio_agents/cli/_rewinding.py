"""`/undo`: takes a chat's last turn back."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import trio

from .. import (
    Agent,
    Calls,
    CannotRewindError,
    CompensationError,
    ToolExecution,
    UserMessage,
    outcome_of,
)
from ..stores import DurableStore
from ._transcript import Transcript, short

_AFTER_A_FAILURE = "(/undo tries again. /undo force leaves it as it is, and drops the turn.)"


class Rewinder:
    """If another terminal has added a turn since this chat last looked, `undo` is refused once."""

    def __init__(self, agent: Agent, conversation: str, transcript: Transcript) -> None:
        self._agent, self._conversation, self._transcript = agent, conversation, transcript
        self._last: str | None = None

    async def catch_up(self) -> None:
        """Look at which turn is the newest. The note that a forced undo leaves is no turn."""
        store, self._last = cast(DurableStore, self._agent.store), None
        for count in (1, None):
            history = await store.history(self._conversation, count)
            if turns := [it for it in history.turns if not it.details.get("note")]:
                self._last = turns[-1].id
                return

    async def recover(self) -> None:
        """Undo the turns of chats that were killed."""
        for record in (await self._agent.recover()).undone:
            for tool in reversed(record.tools):
                if tool.state == "undone":
                    self._transcript.note_call("undone", tool.call)

    async def undo(self, *, force: bool) -> None:
        try:
            if not await self._settle_what_is_left(force):
                await self._rewind(force)
        except CompensationError as error:
            error.__notes__ = [_AFTER_A_FAILURE]
            raise
        except CannotRewindError as error:
            if error.standing:
                error.add_note("(/undo force drops the turn all the same.)")
            raise
        finally:
            with trio.CancelScope(shield=True):  # A signal must not take an error's place.
                await self.catch_up()

    async def _settle_what_is_left(self, force: bool) -> bool:
        """No turn can be taken back past an undo that has failed. Gives whether that was all."""
        calls = Calls(self._agent.store)
        left = await calls.list("unsettled", conversation=self._conversation)
        for record in reversed(left):
            await (calls.resolve(record.id) if force else self._agent.retry(record.id))
            for tool in reversed(record.unsettled):
                self._transcript.note_call("stands" if force else "undone", tool.call)
        return bool(left) and not force

    async def _rewind(self, force: bool) -> None:
        if self._last is None:
            return self._transcript.note("undo", "there is no turn to take back")
        rewind = partial(self._agent.rewind, self._conversation, last=self._last, force=force)
        try:
            rewound = await rewind()
        except CompensationError as error:
            outcome = outcome_of(error)
            self._note("undone", outcome.undone if outcome else ())
            if not force:
                raise
            await self._settle_what_is_left(force)
            rewound = await rewind()
        self._note("undone", rewound.undone)
        self._note("stands", rewound.standing)
        said = next((it.text for it in rewound.messages if isinstance(it, UserMessage)), "")
        self._transcript.note("dropped", f"the turn {short(said)!r}")

    def _note(self, label: str, executions: Sequence[ToolExecution]) -> None:
        for execution in executions:
            self._transcript.note_call(label, execution.call)
