"""Functions and async generators as steps."""

import inspect
from collections import abc, deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from functools import partial
from typing import Any

import trio

from .._offload import is_async, maybe_await, name_of
from .._runtime.call import Call
from .._runtime.control import Frame
from .._runtime.threads import Thread, limiter_for
from .._typing.inspection import (
    NO_DEFAULT,
    defining_function,
    kind_of,
    resolve,
    signature_of,
    unalias,
)
from .._vocabulary.errors import CallStoppedError, DefinitionError
from ._run import Stage, StepTask

_CHUNK_TYPES = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)


def generator_stage(name: str, generator: Callable[[Any], AsyncIterable[Any]]) -> Stage:
    return Stage(name, lambda task, chunks: pour(generator(chunks), task))


def function_stage(function: Callable[..., Any]) -> Stage:
    defining = defining_function(function)
    if inspect.isgeneratorfunction(defining):
        raise DefinitionError(f"the generator {name_of(function)} would block; make it async def")
    is_generator = inspect.isasyncgenfunction(defining)
    on_loop = is_generator or is_async(function)

    async def flow(task: StepTask, given: Any) -> None:
        result = function(given) if on_loop else await _in_thread(task.call, function, given)
        result = await maybe_await(result)
        await (pour(result, task) if isinstance(result, abc.AsyncIterator) else task.send(result))

    name = getattr(function, "__name__", name_of(function))
    return Stage(name, flow, takes_whole=not _takes_chunks(function, unannotated=is_generator))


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


async def _in_thread(call: Call[Any], function: Callable[[Any], Any], argument: Any) -> Any:
    """As for a tool, a thread that has started gets `Limits.grace` once the step is cancelled."""
    frame, name = Frame(call, call.own_frame.key), name_of(function)
    frame.scope = scope = trio.CancelScope()
    limiter = limiter_for(call.thread_limiter, call.depth, undoing=False)
    thread = Thread(limiter, partial(setattr, scope, "shield", True))
    results: list[Any] = []
    errors: list[BaseException] = []
    over = trio.Event()

    async def run() -> None:
        frame.enter()
        try:
            with scope:
                await thread.run(lambda: results.append(function(argument)), name)
        except BaseException as error:
            errors.append(error)
        await frame.close(abandoned=thread.running)
        over.set()

    # In a task of its own, so that this one hears a cancellation through the thread's shield.
    call.spawn(run, name)
    try:
        await over.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        frame.stop()
        if not scope.shield:
            scope.cancel()
        with trio.CancelScope(shield=True):
            await over.wait()
        if results and inspect.iscoroutine(results[0]):
            results[0].close()
        if not errors or isinstance(errors[0], trio.Cancelled | CallStoppedError):
            raise
    if errors:
        raise errors[0]
    return results[0]


async def pour(chunks: AsyncIterable[Any] | Iterable[Any], task: StepTask) -> None:
    """Send every chunk. A generator is finished, in this task, before this returns."""
    if not isinstance(chunks, AsyncIterable):
        for chunk in chunks:
            await task.send(chunk)
    elif isinstance(iterator := aiter(chunks), AsyncGenerator):
        await _drive(iterator, task)
    else:
        async for chunk in iterator:
            await task.send(chunk)


async def _drive(generator: AsyncGenerator[Any, None], task: StepTask) -> None:
    """A wait for room lies inside the generator's own cancel scopes, so it is told how one ends.

    That makes it safe to yield from inside a nursery, a timeout or an agent's stream. If the
    generator goes on after that, the chunk that had to wait is sent before its next.
    """
    unsent: deque[Any] = deque()
    try:
        unsent.append(await anext(generator))
        while True:
            try:
                while unsent:
                    await task.send(unsent[0])
                    unsent.popleft()
            except BaseException as error:
                unsent.append(await generator.athrow(error))
            else:
                unsent.append(await anext(generator))
    except StopAsyncIteration:
        pass
    finally:
        await generator.aclose()
    await pour(unsent, task)
