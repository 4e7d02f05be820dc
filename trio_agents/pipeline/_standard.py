"""The steps that come with the library: templates, parsers and `parallel`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import trio

from .._front.agent import Agent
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
from ._pipe import Pipe, nothing
from ._run import PipelineCall
from ._step import Stage, Step, step


def template(user: str, *, system: str | None = None) -> Step[Any, list[Message]]:
    """Fill `{name}` placeholders from a dict, or the only one from any value, to make messages."""
    asks, instructs = Template(user), Template(system or "")
    names = asks.names | instructs.names

    async def flow(call: PipelineCall, source: Pipe, out: Pipe) -> None:
        given = await source.gather()
        if not isinstance(given, Mapping):
            given = dict.fromkeys(names if len(names) == 1 else (), given)
        if missing := names - given.keys():
            raise UsageError(f"the template needs a dict with the keys {sorted(missing)}")
        values = {name: plain(given[name]) for name in names}
        question = UserMessage(asks.render(values))
        out.put([SystemMessage(instructs.render(values)), question] if system else [question])

    return Step(Stage(flow, ("template",)))


def _pieces(chunks: Iterable[Any]) -> list[str]:
    pieces: list[str] = []
    for chunk in chunks:
        if isinstance(chunk, str):
            pieces.append(chunk)
        elif type(chunk) is ChatChunk:
            pieces += [delta for delta in chunk.deltas if type(delta) is str]
        else:
            raise UsageError(f"a parser takes text or a model's chunks, not {type(chunk).__name__}")
    return pieces


def text() -> Step[str | ChatChunk, str]:
    """The pieces of a model's text, without its thinking or tool calls."""

    async def flow(call: PipelineCall, source: Pipe, out: Pipe) -> None:
        silent = True
        while batch := await source.take():
            if pieces := _pieces(batch):
                silent = False
                await out.send(pieces)
        if silent:
            out.put("")

    return Step(Stage(flow, ("text",)))


def lines() -> Step[str | ChatChunk, list[str]]:
    """Each line as soon as it ends, without its line end. It is in a list, so that chunks add."""

    async def flow(call: PipelineCall, source: Pipe, out: Pipe) -> None:
        unfinished: list[str] = []
        silent = True
        while batch := await source.take():
            *ended, rest = "".join(_pieces(batch)).split("\n")
            if ended:
                ended[0] = "".join(unfinished) + ended[0]
                unfinished, silent = [], False
                await out.send([[line.removesuffix("\r")] for line in ended])
            unfinished.append(rest)
        if (last := "".join(unfinished)) or silent:
            out.put([last] if last else [])

    return Step(Stage(flow, ("lines",)))


def partial_json() -> Step[str | ChatChunk, Any]:
    """The JSON value so far. Each chunk replaces the one before, so their sum is the last.

    Raises `OutputError` at the end if the text holds no whole JSON value.
    """

    async def flow(call: PipelineCall, source: Pipe, out: Pipe) -> None:
        parser, shown = PartialJSON(), None
        pieces: list[str] = []
        while batch := await source.take():
            pieces += (new := _pieces(batch))
            for piece in new:
                if (value := parser.feed(piece)) is not None and out.put(shown := _so_far(value)):
                    await out.room()
        answer = "".join(pieces)
        try:
            whole = json_in(answer)
        except MismatchError as fault:
            raise OutputError(f"the answer is not JSON: {fault}", answer) from None
        if shown is None or whole != shown:
            out.put(_so_far(whole))

    return Step(Stage(flow, ("partial_json",)))


def _so_far(value: Any) -> Any:
    if type(value) is dict:
        return ObjectSoFar(value)
    return ArraySoFar(value) if type(value) is list else value


def parallel(
    **branches: Step[Any, Any] | Agent | Model | Callable[..., Any],
) -> Step[Any, Keyed]:
    """Give the same input to each branch, and yield `{name: chunk}` as each chunk is ready.

    The input is read no faster than the slowest branch that still reads it.
    """
    if not branches:
        raise DefinitionError("parallel needs a branch: parallel(name=some_step)")
    parts: dict[str, Any] = branches
    steps: dict[str, Step[Any, Any]] = {key: step(part) for key, part in parts.items()}

    async def flow(call: PipelineCall, source: Pipe, out: Pipe) -> None:
        inputs = {key: Pipe(call) for key in steps}
        outputs = {key: branch._connect(call, inputs[key]) for key, branch in steps.items()}
        # A failure before this step passes through the branches, behind their chunks.
        source.on_failure, input_failed = nothing, False

        async def tee() -> None:
            nonlocal input_failed
            readers = [*inputs.values()]
            while readers and (batch := await source.take()):
                for full in [pipe for pipe in readers if pipe.put_all(batch, source.batch_weight)]:
                    await full.room()
                readers = [pipe for pipe in readers if not pipe.abandoned]
            input_failed = bool(call.errors)
            source.abandon()
            for pipe in readers:
                pipe.close()

        async def forward(key: str) -> None:
            pipe, silent = outputs[key], True
            while batch := await pipe.take():
                silent = False
                if out.put_all([Keyed({key: chunk}) for chunk in batch], pipe.batch_weight):
                    await out.room()
            if call.errors and not input_failed:
                nursery.cancel_scope.cancel()
            elif silent and not call.errors:
                await out.send([Keyed({key: None})])

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(tee)
                async with trio.open_nursery() as forwarders:
                    for key in steps:
                        forwarders.start_soon(forward, key)
                nursery.cancel_scope.cancel()
        finally:
            for pipe in outputs.values():
                pipe.abandon()

    return Step(Stage(flow, ("parallel",)))
