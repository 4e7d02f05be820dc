"""`Step`, and what can become one."""

from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Sequence,
)
from functools import partial
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, Unpack, final, overload

from attrs import evolve
from trio.lowlevel import enable_ki_protection

from .._calling.blocking import run_blocking
from .._calling.caller import Caller
from .._calling.options import CallOptions
from .._models.protocol import Model
from .._offload import name_of
from .._tools.approval import Approver
from .._tools.tool import Tool
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError
from .._vocabulary.messages import Message, Prompt
from .._vocabulary.requests import ChatRequest, ModelSettings, ToolSpec
from ._agents import agent_stage, model_stage, tool_stage
from ._calls import ChunkStream, PipelineCall, PipelineEventStream, PipelineOptions, checked
from ._functions import function_stage
from ._nesting import named_stage
from ._run import Stage

In = TypeVar("In", contravariant=True)
Out = TypeVar("Out", covariant=True)
A = TypeVar("A")
B = TypeVar("B")

AgentInput: TypeAlias = Prompt | Sequence[Message] | ChatChunk
ModelInput: TypeAlias = AgentInput | ChatRequest


class _ToolOf(Protocol[Out]):
    """A `Tool`, covariant in what it returns."""

    spec: ToolSpec

    def __call__(self, *args: Any, **kwargs: Any) -> Out: ...


@final
class Step(Generic[In, Out]):
    """Turns chunks into chunks. Make one with `step`, and join it to others with `|`.

    It holds no state of any run. Each run is one operation: if it raises, `trio.Cancelled`
    included, what the agents and tools of every step did was undone, or the error names it.
    """

    def __init__(self, *stages: Stage) -> None:
        self._stages = stages

    def __repr__(self) -> str:
        return f"<Step {' | '.join(stage.name for stage in self._stages)}>"

    @enable_ki_protection
    async def invoke(self, input: In, /, **options: Unpack[PipelineOptions]) -> Out:
        """Run to the end, and give the sum of the chunks that `stream` would."""
        call = PipelineCall(self._stages, [input], checked(options), None)
        output: Out = (await call.run()).output
        return output

    def invoke_sync(self, input: In, /, **options: Unpack[PipelineOptions]) -> Out:
        """`invoke`, for code outside Trio. Ctrl-C cancels the run, and waits for the undo."""
        return run_blocking(partial(self.invoke, input, **options))

    def stream(self, input: In, /, **options: Unpack[PipelineOptions]) -> ChunkStream[Out]:
        """The chunks for one whole input, for `async with`."""
        return self.transform([input], **options)

    def transform(
        self, chunks: AsyncIterable[In] | Iterable[In], /, **options: Unpack[PipelineOptions]
    ) -> ChunkStream[Out]:
        """The chunks for an input that comes in chunks too, for `async with`.

        If `chunks` is an async generator, it is closed by the end of the block.
        """
        return ChunkStream(partial(PipelineCall, self._stages, chunks, checked(options), "text"))

    def stream_events(
        self, input: In, /, **options: Unpack[PipelineOptions]
    ) -> PipelineEventStream:
        """Each step's start, chunks and end, for `async with`.

        Leaving before `FinalResponse` undoes the run.
        """
        make = partial(PipelineCall, self._stages, [input], checked(options), "events")
        return PipelineEventStream(make)

    @overload
    def __or__(self, other: "Step[Out, B]", /) -> "Step[In, B]": ...
    @overload
    def __or__(self, other: Caller[B], /) -> "Step[In, B]": ...
    @overload
    def __or__(self, other: Model, /) -> "Step[In, ChatChunk]": ...
    @overload
    def __or__(self, other: _ToolOf[Awaitable[B]], /) -> "Step[In, B]": ...
    @overload
    def __or__(self, other: _ToolOf[B], /) -> "Step[In, B]": ...
    @overload
    def __or__(
        self, other: Callable[[AsyncIterator[Out]], AsyncIterator[B] | Awaitable[B]], /
    ) -> "Step[In, B]": ...
    @overload
    def __or__(
        self, other: Callable[[Out], AsyncIterator[B] | Awaitable[B]], /
    ) -> "Step[In, B]": ...
    @overload
    def __or__(self, other: Callable[[Out], B], /) -> "Step[In, B]": ...
    def __or__(self, other: Any, /) -> "Step[In, Any]":
        return Step(*self._stages, *step(other)._stages)

    @overload
    def __ror__(self, other: Caller[Any], /) -> "Step[AgentInput, Out]": ...
    @overload
    def __ror__(self, other: Model, /) -> "Step[ModelInput, Out]": ...
    @overload
    def __ror__(self, other: Tool[..., Any], /) -> "Step[Any, Out]": ...
    @overload
    def __ror__(
        self, other: Callable[[AsyncIterator[A]], AsyncIterator[In] | Awaitable[In]], /
    ) -> "Step[A, Out]": ...
    @overload
    def __ror__(
        self, other: Callable[[A], AsyncIterator[In] | Awaitable[In] | In], /
    ) -> "Step[A, Out]": ...
    def __ror__(self, other: Any, /) -> "Step[Any, Out]":
        return Step(*step(other)._stages, *self._stages)


@overload
def step(part: Step[A, B], /, *, name: str | None = None) -> Step[A, B]: ...
@overload
def step(
    part: Caller[B], /, *, name: str | None = None, **options: Unpack[CallOptions]
) -> Step[AgentInput, B]: ...
@overload
def step(
    part: Caller[Any],
    /,
    *,
    output: type[B],
    name: str | None = None,
    **options: Unpack[CallOptions],
) -> Step[AgentInput, B]: ...
@overload
def step(
    part: Caller[Any], /, *, output: object, name: str | None = None, **options: Unpack[CallOptions]
) -> Step[AgentInput, Any]: ...
@overload
def step(
    part: Model,
    /,
    *,
    name: str | None = None,
    settings: ModelSettings | None = None,
    accept_incomplete: bool = False,
) -> Step[ModelInput, ChatChunk]: ...
@overload
def step(
    part: _ToolOf[Awaitable[B]], /, *, name: str | None = None, approver: Approver | None = None
) -> Step[Any, B]: ...
@overload
def step(
    part: _ToolOf[B], /, *, name: str | None = None, approver: Approver | None = None
) -> Step[Any, B]: ...
@overload
def step(
    part: Callable[[AsyncIterator[A]], AsyncIterator[B] | Awaitable[B]],
    /,
    *,
    name: str | None = None,
) -> Step[A, B]: ...
@overload
def step(
    part: Callable[[A], AsyncIterator[B] | Awaitable[B]], /, *, name: str | None = None
) -> Step[A, B]: ...
@overload
def step(part: Callable[[A], B], /, *, name: str | None = None) -> Step[A, B]: ...
def step(part: Any, /, *, name: str | None = None, **options: Any) -> Step[Any, Any]:
    """Make a step of an agent, a model, a tool, a function or an async generator.

    An async generator is given the chunks, as an async iterator, unless its parameter is
    annotated as something else. The others are given their sum. A plain `def` runs in a thread.
    `name` is what listeners and events call it.
    """
    if isinstance(part, Caller):
        agent: Any = getattr(part, "agent", part)  # That inside an `AsyncioAgent`.
        stage = agent_stage(agent, **options)
    elif isinstance(part, Tool):
        stage = tool_stage(part, **options)
    elif not isinstance(part, Step) and (hasattr(part, "chat") or hasattr(part, "stream")):
        stage = model_stage(part, **options)
    elif options:
        raise DefinitionError(f"{min(options)} is no option for the step {name_of(part)}")
    elif isinstance(part, Step):
        if name is None:
            return part
        stage = named_stage(name, part._stages) if part._stages[1:] else part._stages[0]
    elif callable(part):
        stage = function_stage(part)
    else:
        raise DefinitionError(
            f"{type(part).__name__} cannot be a step; "
            "give an agent, a model, a tool, a function or an async generator"
        )
    return Step(evolve(stage, name=name or stage.name))
