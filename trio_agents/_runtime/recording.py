"""What a call tells its journal. On a plain store nothing is written but the turn."""

from typing import TYPE_CHECKING, Any

from .._tools.approval import Decision, Park
from .._tools.tool import AnyTool
from .._vocabulary.errors import CallParkedError, UsageError
from .._vocabulary.results import Result
from .conversations import Seat
from .undo import Effect

if TYPE_CHECKING:
    from .call import Call
    from .tool_run import ToolRun


class BaseJournal:
    """The steps of a call, in order. A durable store's `journal.writing.Journal` records them."""

    parking: CallParkedError | None = None

    def holds_back(self, run: "ToolRun") -> bool:
        """Whether a tool must wait, because tools run in order and one before it has parked."""
        return False

    def decision(self, run: "ToolRun") -> Decision | None:
        """What someone has decided while the call was parked."""
        return None

    def hold(self, run: "ToolRun", park: Park) -> None:
        """Put off a tool's approval."""
        raise UsageError("a call can park only on SQLiteStore or PostgresStore")

    async def before_tool(self, run: "ToolRun", tool: AnyTool) -> None:
        """If this raises, the tool must not start."""

    def tool_ended(self, run: "ToolRun") -> None:
        """Its effects have just been logged."""

    async def after_tool(self, run: "ToolRun") -> None:
        """The model is about to be told."""

    def park_if_held(self, call: "Call[Any]") -> None:
        """Raise `parking` at the end of a round that has a tool on hold."""

    def adopted(self, call: "Call[Any]") -> None:
        """An inner call has handed over its effects and turns."""

    async def before_undo(self, effect: Effect) -> Exception | None:
        """Why its compensator may not run here, if another process may be working on the call."""
        return None

    async def after_undo(self, effect: Effect) -> None:
        """Never raises."""

    # One of these ends a call. Each takes from `seats` those whose turns it has dealt with.

    async def commit(self, result: Result[Any], seats: list[Seat], seconds: float) -> None:
        """The one write that decides."""
        if seats:
            await seats.pop(0).write(seconds)

    async def park(self, seats: list[Seat]) -> None:
        """Leave the call, with its effects standing, for whoever resumes it."""

    async def close(self, seats: list[Seat]) -> None:
        """The call has been undone."""


NO_JOURNAL = BaseJournal()
