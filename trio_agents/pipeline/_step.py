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

from trio.lowlevel import enable_ki_protection

from .._calling.blocking import run_blocking
from .._calling.options import CallOptions
from .._front.agent import Agent
from .._models.protocol import Model
from .._offload import name_of
from .._tools.approval import Approver
from .._tools.tool import Tool
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError
from .._vocabulary.messages import Message, Prompt
from .._vocabulary.requests import ChatRequest, ModelSettings, ToolSpec
from ._agents import agent_flow, model_flow, tool_flow
from ._functions import function_flow, pour
from ._run import ChunkStream, PipelineCall, PipelineOptions
from ._wiring import Stage, connect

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
        return f"<Step {' | '.join(stage.names[0] for stage in self._stages)}>"

    @enable_ki_protection
    async def invoke(self, input: In, /, **options: Unpack[PipelineOptions]) -> Out:
        """Run to the end, and give the sum of the chunks that `stream` would."""
        call = self._calls([input], options, streamed=False)()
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
        return ChunkStream(self._calls(chunks, options, streamed=True))

    def _calls(
        self, chunks: AsyncIterable[In] | Iterable[In], options: PipelineOptions, *, streamed: bool
    ) -> Callable[[], PipelineCall]:
        steps, feed = partial(connect, self._stages), partial(pour, chunks)
        return partial(PipelineCall, steps, feed, _checked(options), streamed=streamed)

    @overload
    def __or__(self, other: "Step[Out, B]", /) -> "Step[In, B]": ...
    @overload
    def __or__(self, other: Agent, /) -> "Step[In, str]": ...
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
    def __ror__(self, other: Agent, /) -> "Step[AgentInput, Out]": ...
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


def _checked(options: PipelineOptions) -> PipelineOptions:
    known = PipelineOptions.__optional_keys__
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; there are {sorted(known)}")
    return {**options, "listeners": tuple(options.get("listeners", ()))}


@overload
def step(part: Step[A, B], /, *, name: str | None = None) -> Step[A, B]: ...
@overload
def step(
    part: Agent, /, *, name: str | None = None, **options: Unpack[CallOptions]
) -> Step[AgentInput, str]: ...
@overload
def step(
    part: Agent, /, *, output: type[B], name: str | None = None, **options: Unpack[CallOptions]
) -> Step[AgentInput, B]: ...
@overload
def step(
    part: Agent, /, *, output: object, name: str | None = None, **options: Unpack[CallOptions]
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
    `name` is what listeners are told.
    """
    if isinstance(part, Agent):
        flow, own_name = agent_flow(part, **options), part.name or "agent"
    elif isinstance(part, Tool):
        flow, own_name = tool_flow(part, **options), part.name
    elif hasattr(part, "chat"):
        flow, own_name = model_flow(part, **options), str(getattr(part, "name", "model"))
    elif options:
        raise DefinitionError(f"{min(options)} is no option for the step {name_of(part)}")
    elif isinstance(part, Step):
        *earlier, (work, names) = part._stages
        if name is not None:
            names = (*names, name) if earlier else (name,)
        return Step(*earlier, Stage(work, names))
    elif callable(part):
        flow, own_name = function_flow(part), getattr(part, "__name__", name_of(part))
    else:
        raise DefinitionError(
            f"{type(part).__name__} cannot be a step; "
            "give an agent, a model, a tool, a function or an async generator"
        )
    return Step(Stage(flow, (name or own_name,)))
