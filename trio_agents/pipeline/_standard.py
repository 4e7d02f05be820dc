"""The steps that come with the library: templates, parsers and `parallel`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from .._calling.caller import Caller
from .._models.protocol import Model
from .._typing.conversion import MismatchError
from .._typing.output import json_in
from .._typing.partial import PartialJSON
from .._vocabulary.chunks import ChatChunk
from .._vocabulary.errors import DefinitionError, OutputError, UsageError
from .._vocabulary.messages import Message, SystemMessage, UserMessage
from .._vocabulary.templates import Template
from ._agents import plain
from ._chunks import ArraySoFar, Keyed, ObjectSoFar
from ._functions import generator_stage
from ._nesting import parallel_stage
from ._run import Stage, StepTask
from ._step import Step, step


def template(user: str, *, system: str | None = None) -> Step[Any, list[Message]]:
    """Fill `{name}` placeholders from a dict, or the only one from any value, to make messages."""
    asks, instructs = Template(user), Template(system or "")
    names = asks.names | instructs.names

    async def fill(task: StepTask, given: Any) -> None:
        if not isinstance(given, Mapping):
            given = dict.fromkeys(names if len(names) == 1 else (), given)
        if missing := names - given.keys():
            raise UsageError(f"the template needs a dict with the keys {sorted(missing)}")
        values = {name: plain(given[name]) for name in names}
        question = UserMessage(asks.render(values))
        await task.send(
            [SystemMessage(instructs.render(values)), question] if system else [question]
        )

    return Step(Stage("template", fill, takes_whole=True))


def _pieces(chunk: Any) -> Sequence[str]:
    if isinstance(chunk, str):
        return [chunk]
    if type(chunk) is ChatChunk:
        return [delta for delta in chunk.deltas if type(delta) is str]
    raise UsageError(f"a parser takes text or a model's chunks, not {type(chunk).__name__}")


def text() -> Step[str | ChatChunk, str]:
    """The pieces of a model's text, without its thinking or tool calls."""
    return Step(generator_stage("text", _text))


async def _text(chunks: AsyncIterator[Any]) -> AsyncGenerator[str, None]:
    piece = None
    async for chunk in chunks:
        for piece in _pieces(chunk):
            yield piece
    if piece is None:
        yield ""


def lines() -> Step[str | ChatChunk, list[str]]:
    """Each line as soon as it ends, without its line end. It is in a list, so that chunks add."""
    return Step(generator_stage("lines", _lines))


async def _lines(chunks: AsyncIterator[Any]) -> AsyncGenerator[list[str], None]:
    unfinished: list[str] = []
    silent = True
    async for chunk in chunks:
        *ended, rest = "".join(_pieces(chunk)).split("\n")
        for end in ended:
            yield ["".join([*unfinished, end]).removesuffix("\r")]
            unfinished, silent = [], False
        unfinished.append(rest)
    if (last := "".join(unfinished)) or silent:
        yield [last] if last else []


def partial_json() -> Step[str | ChatChunk, Any]:
    """The JSON value so far. Each chunk replaces the one before, so their sum is the last.

    Raises `OutputError` at the end if the text holds no whole JSON value.
    """
    return Step(generator_stage("partial_json", _partial_json))


async def _partial_json(chunks: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    parser, shown = PartialJSON(), None
    pieces: list[str] = []
    async for chunk in chunks:
        for piece in _pieces(chunk):
            pieces.append(piece)
            if (value := parser.feed(piece)) is not None:
                yield (shown := _so_far(value))
    answer = "".join(pieces)
    try:
        whole = json_in(answer)
    except MismatchError as fault:
        raise OutputError(f"the answer is not JSON: {fault}", answer) from None
    if shown is None or whole != shown:
        yield _so_far(whole)


def _so_far(value: Any) -> Any:
    if type(value) is dict:
        return ObjectSoFar(value)
    return ArraySoFar(value) if type(value) is list else value


def parallel(
    **branches: Step[Any, Any] | Caller[Any] | Model | Callable[..., Any],
) -> Step[Any, Keyed]:
    """Give the same input to each branch, and yield `{name: chunk}` as each chunk is ready.

    The input is read no faster than the slowest branch that still reads it.
    """
    if not branches:
        raise DefinitionError("parallel needs a branch: parallel(name=some_step)")
    parts: dict[str, Any] = branches
    stages = {key: step(part)._stages for key, part in parts.items()}
    return Step(parallel_stage(stages))
