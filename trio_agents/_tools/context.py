"""What a tool can know of its call."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

import trio
from attrs import field, frozen

from .._vocabulary.errors import UsageError
from .._vocabulary.events import Event, ToolProgress
from .._vocabulary.messages import ToolCall
from .._vocabulary.results import Invocation

if TYPE_CHECKING:
    import typing_extensions

    D = typing_extensions.TypeVar("D", default=Any)
else:
    D = TypeVar("D")


class NoDependenciesError(UsageError):
    """A compensator used dependencies that died with their process, so its undo is put off."""

    def __init__(self) -> None:
        super().__init__(
            "it needs the call's dependencies; give the agent dependencies_for=, or pass "
            "dependencies= to recover"
        )


class LostDependencies:
    """Stands in for those dependencies, and raises on any use. `refusal` is what it raised."""

    refusal: NoDependenciesError | None = None

    def refuse(self, *arguments: object) -> NoReturn:
        self.refusal = NoDependenciesError()
        raise self.refusal

    __getattr__ = __getitem__ = __call__ = __bool__ = __iter__ = __eq__ = __str__ = refuse


class Notes:
    """What a tool remembers. The runtime's subclass also makes it durable."""

    def __init__(self, value: Any = None) -> None:
        self.value = value

    async def keep(self, value: Any) -> None:
        self.value = value


@frozen
class ToolContext(Generic[D]):
    """A parameter of this type is hidden from the model. `ToolContext[D]` types `dependencies`.

    `idempotency_key` names this run of this tool. The compensator sees the same one.
    """

    invocation: Invocation
    call: ToolCall
    idempotency_key: str
    emit: Callable[[Event[Any]], Awaitable[None]] | None = field(default=None, repr=False)
    _notes: Notes = field(factory=Notes, repr=False, eq=False)

    @property
    def remembered(self) -> Any:
        """The last value that this run of the tool gave to `remember`, or `None`."""
        return self._notes.value

    async def remember(self, value: object) -> None:
        """Keep a value for the compensator or the commit action. The model never sees it.

        It is durable when this returns. If this raises, the tool must not go on.
        """
        await self._notes.keep(value)

    def remember_from_thread(self, value: object) -> None:
        """`remember`, for a plain-`def` tool."""
        trio.from_thread.run(self.remember, value)

    @property
    def dependencies(self) -> D:
        dependencies: D = self.invocation.dependencies
        if type(dependencies) is LostDependencies:
            self.invocation.dependencies.refuse()
        return dependencies

    async def progress(self, progress: object) -> None:
        """Send a `ToolProgress` event, if the call has a reader. Waits while the buffer is full."""
        if self.emit is not None:
            await self.emit(ToolProgress(self.call, progress))

    def progress_from_thread(self, progress: object) -> None:
        """`progress`, for a plain-`def` tool."""
        if self.emit is not None:
            trio.from_thread.run(self.progress, progress)
