"""Functions and async generators as steps."""

import inspect
from collections import abc
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from functools import partial
from typing import Any

import trio

from .._offload import is_async, name_of
from .._runtime.threads import Thread, limiter_for
from .._typing.inspection import (
    NO_DEFAULT,
    defining_function,
    kind_of,
    resolve,
    signature_of,
    unalias,
)
from .._vocabulary.errors import DefinitionError
from ._pipe import Pipe, Sink
from ._relay import Converter, is_converter, may_flood
from ._run import Flow, PipelineCall, TakingWhole

_CHUNK_TYPES = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)


class Converting:
    """A flow that needs no task of its own, as a `Relay` can run it."""

    def __init__(self, converter: Converter) -> None:
        self.converter = converter
        self.may_flood = may_flood(converter)

    async def __call__(self, call: PipelineCall, source: Pipe, out: Sink) -> None:
        await pour(self.converter(source), out)


def function_flow(function: Callable[..., Any]) -> Flow:
    defining = defining_function(function)
    if inspect.isgeneratorfunction(defining):
        raise DefinitionError(f"the generator {name_of(function)} would block; make it async def")
    is_generator = inspect.isasyncgenfunction(defining)
    takes_chunks = _takes_chunks(function, unannotated=is_generator)
    if takes_chunks and is_converter(function):
        return Converting(function)
    on_loop = is_generator or is_async(function)

    async def flow(call: PipelineCall, argument: Any, out: Sink) -> None:
        result = function(argument) if on_loop else await _in_thread(call, function, argument)
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, abc.AsyncIterator):
            await pour(result, out)
        else:
            out.put(result)

    return flow if takes_chunks else TakingWhole(flow)


def _takes_chunks(function: Callable[..., Any], *, unannotated: bool) -> bool:
    try:
        signature = signature_of(function)
    except ValueError:  # Some built-ins have none.
        return False
    try:
        [name] = signature.bind(None).arguments
    except TypeError:
        raise DefinitionError(
            f"a step takes one argument, and {name_of(function)}{signature} does not"
        ) from None
    annotation = signature.parameters[name].annotation
    try:
        annotation = unalias(resolve(annotation, function))
    except DefinitionError:  # Its names may be imported only for type checkers.
        return any(kind.__name__ in str(annotation) for kind in _CHUNK_TYPES)
    return unannotated if annotation in (NO_DEFAULT, Any) else kind_of(annotation) in _CHUNK_TYPES


async def _in_thread(call: PipelineCall, function: Callable[[Any], Any], argument: Any) -> Any:
    """As for a tool, a thread that has started gets `Limits.grace` once the step is cancelled."""
    scope, over, name = trio.CancelScope(), trio.Event(), name_of(function)
    results: list[Any] = []
    errors: list[Exception] = []
    limiter = limiter_for(call.thread_limiter, call.depth, undoing=False)
    thread = Thread(limiter, partial(setattr, scope, "shield", True))

    async def run() -> None:
        try:
            with scope:
                await thread.run(lambda: results.append(function(argument)), name)
        except Exception as error:
            errors.append(error)
        finally:
            over.set()

    call.spawn(run, name)
    try:
        await over.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        scope.deadline = trio.current_time() + (call.limits.grace if scope.shield else 0)
        with trio.CancelScope(shield=True):
            await over.wait()
        if results and inspect.iscoroutine(results[0]):
            results[0].close()
        if not errors:
            raise
    if errors:
        raise errors[0]
    return results[0]


async def pour(chunks: AsyncIterable[Any] | Iterable[Any], out: Sink) -> None:
    """Put every chunk in the sink. A generator is finished, in this task, before this returns."""
    if not isinstance(chunks, AsyncIterable):
        for chunk in chunks:
            if out.put(chunk):
                await out.room()
    elif isinstance(iterator := aiter(chunks), AsyncGenerator):
        await _drive(iterator, out)
    else:
        async for chunk in iterator:
            if out.put(chunk):
                await out.room()


async def _drive(generator: AsyncGenerator[Any, None], out: Sink) -> None:
    """A wait for room lies inside the generator's own cancel scopes, so it is told how one ends.

    That makes it safe to yield from inside a nursery, a timeout or an agent's stream.
    """
    advance, put = generator.__anext__, out.put
    try:
        chunk = await advance()
        while True:
            try:
                if put(chunk):
                    await out.room()
            except BaseException as error:
                chunk = await generator.athrow(error)
            else:
                chunk = await advance()
    except StopAsyncIteration:
        pass
    finally:
        await generator.aclose()
