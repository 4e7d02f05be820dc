"""Runs generators that wait for nothing but their input, in the task that writes to them."""

import dis
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Sequence
from contextvars import copy_context
from types import FunctionType, MethodType, coroutine
from typing import Any, TypeAlias

from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ._pipe import TURN, Pipe, Sink
from ._run import PipelineCall

Converter: TypeAlias = Callable[[AsyncIterator[Any]], AsyncGenerator[Any, None]]


def is_converter(function: Callable[..., Any]) -> bool:
    """Whether it is an async generator that cannot tell which task runs it.

    Such a one has no `await`, `with` or `try`, so it holds no cancel scope and catches no other
    step's error, and it uses its parameter for all of its `async for` loops and for nothing else.
    """
    # Not `isinstance`: a proxy passes for the function that it wraps, but runs other code.
    defined, position = (function.__func__, 1) if type(function) is MethodType else (function, 0)
    if type(defined) is not FunctionType:
        return False
    code = defined.__code__
    if not (code.co_flags & inspect.CO_ASYNC_GENERATOR and code.co_argcount > position):
        return False
    name, ops = code.co_varnames[position], list(dis.get_instructions(code))
    if any(op.opname in ("GET_AWAITABLE", "PUSH_EXC_INFO") for op in ops):
        return False
    uses = [
        ops[at : at + 3]
        for at, op in enumerate(ops)
        if name in (op.argval if isinstance(op.argval, tuple) else [op.argval])
    ]
    return len(uses) == sum(op.opname == "GET_ANEXT" for op in ops) and all(
        [op.opname for op in use[1:]] == ["GET_AITER", "GET_ANEXT"]
        and use[0].opname.startswith("LOAD_FAST")
        and use[0].argval == name
        and not use[1].is_jump_target
        for use in uses
    )


def may_flood(converter: Converter) -> bool:
    """Whether it has a loop but those over its input, and so may yield without end."""
    ops = {op.offset: op for op in dis.get_instructions(converter.__code__)}
    starts = {ops[op.argval].opname for op in ops.values() if "JUMP_BACKWARD" in op.opname}
    return not starts <= {"GET_ANEXT", "SEND", "END_SEND"}


class _CutOff(BaseException):
    """Unwinds the converters, which must not take half an input for a whole one."""


_NO_CHUNK = object()


@coroutine
def _pause() -> Generator[None, Any, Any]:
    """Return from `Relay._resume`, and give what it is next called with."""
    return (yield)


class Relay(Pipe):
    """A pipe whose reader is a chain of converters, which `put` itself runs.

    A task switch costs more than such steps do. They get a task only while `out` has no room,
    and only then do chunks wait in the pipe. Only the last may flood, as only `out` holds it back.
    """

    _call: PipelineCall

    def __init__(self, call: PipelineCall, converters: Sequence[Converter], out: Sink) -> None:
        super().__init__(call)
        self._out = out
        self._needs_input = self._needs_room = False
        self._context = copy_context()
        self._send = self._convert(converters).send
        out.when_abandoned(self.abandon)
        self._resume(None)

    def put(self, chunk: Any) -> bool:
        if self.abandoned or not self._needs_input:
            return super().put(chunk)
        self._resume(chunk)
        self._puts += 1
        return not self._puts % TURN

    def close(self) -> None:
        super().close()
        if self._needs_input:
            self._resume(_NO_CHUNK)

    @enable_ki_protection
    def _resume(self, value: object) -> None:
        had_task = self._needs_room
        self._needs_input = self._needs_room = False
        try:
            self._context.run(self._send, value)
        except (StopIteration, _CutOff):
            pass
        except BaseException as error:
            self._call.fail_in_order(error)
        else:
            if self._needs_room and not had_task:
                self._call.start_task(self._go_on_as_room_comes, "relay")
            return
        # This runs the later steps. In a handler, their errors would be chained to what it caught.
        self._needs_input = self._needs_room = False
        self.abandon()
        self._out.close()

    async def _go_on_as_room_comes(self) -> None:
        while self._needs_room:
            try:
                await self._out.room()
            except BaseException as error:
                self._call.fail(error)
            self._resume(None)

    @disable_ki_protection
    async def _convert(self, converters: Sequence[Converter]) -> None:
        generators, put = [self._input()], self._out.put
        try:
            for converter in converters:
                generators.append(converter(generators[-1]))
            async for chunk in generators[-1]:
                if put(chunk):
                    self._needs_room = True
                    await _pause()
                    if self.abandoned or self._call.stopped:
                        break
        finally:
            for generator in generators:
                await generator.aclose()

    async def _input(self) -> AsyncGenerator[Any, None]:
        while self._waiting or not self._closed:
            if self._waiting:
                yield self.take()
                continue
            self._needs_input = True
            if (chunk := await _pause()) is not _NO_CHUNK:
                yield chunk
        if self.abandoned or self._call.errors or self._call.stopped:
            raise _CutOff
