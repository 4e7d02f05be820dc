"""Implements an interface. A method's signature alone picks its mode."""

import dis
import functools
import inspect
import linecache
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, get_args

from attrs import field, frozen

from .._calling.caller import Caller
from .._calling.streams import EventStream, TextStream
from .._typing.inspection import NO_DEFAULT, kind_of
from .._typing.output import output_type
from .._vocabulary.errors import DefinitionError
from .._vocabulary.messages import UserMessage
from .._vocabulary.results import Result
from .declarations import PROMPT_ATTRIBUTE, Declaration
from .token_stream import TokenStream


@frozen
class ServiceCall:
    """A call that a method was asked for, and that has not started.

    `output` is the last argument of the method's return type, or `str` if it has none.
    `returns` is that whole type.
    """

    agent: Caller[Any]
    message: UserMessage
    output: Any
    options: dict[str, Any] = field(repr=False)
    returns: Any = None

    async def run(self) -> Result[Any]:
        return await self.agent.run(self.message, output=self.output, **self.options)

    def run_sync(self) -> Result[Any]:
        return self.agent.run_sync(self.message, output=self.output, **self.options)

    def stream(self) -> EventStream[Any]:
        return self.agent.stream(self.message, output=self.output, **self.options)

    def stream_text(self) -> TextStream:
        return self.agent.stream_text(self.message, **self.options)


# It makes a method's return value. For an `async def` method it is async too.
Adapter: TypeAlias = Callable[[ServiceCall], Any]

_LOADS = ("LOAD_", "RETURN_CONST", "BUILD_")
_STREAMS: dict[Any, Adapter] = {
    TextStream: ServiceCall.stream_text,
    EventStream: ServiceCall.stream,
    TokenStream: lambda call: TokenStream(call.stream()),
}


def _is_stub(function: types.FunctionType) -> bool:
    """Whether its body is only `...`, `pass`, a docstring or `raise NotImplementedError`."""
    code = inspect.unwrap(function).__code__
    steps = list(dis.get_instructions(code))
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR) or any(
        "JUMP" in step.opname for step in steps
    ):
        return False
    returns = [step for step in steps if step.opname in ("RETURN_VALUE", "RETURN_CONST")]
    if not returns:  # It always raises.
        return (
            code.co_names == ("NotImplementedError",)
            and sum(it.opname == "CALL" for it in steps) <= 1
        )
    loads = [step for step in steps if step.opname.startswith(_LOADS)]
    return all(step.argval is None for step in loads) and not any(
        _source_of(step, code) in ("return", "return None", "None") for step in returns
    )


def _source_of(step: dis.Instruction, code: types.CodeType) -> str:
    """`return None` compiles to what `pass` does, so only the source tells them apart."""
    at = step.positions
    if at is None or at.lineno is None or at.lineno != at.end_lineno:
        return ""
    return linecache.getline(code.co_filename, at.lineno)[at.col_offset : at.end_col_offset]


def _method(agent: Caller[Any], stub: types.FunctionType, adapters: Mapping[Any, Adapter]) -> Any:
    declaration, waits = Declaration(stub), inspect.iscoroutinefunction(stub)
    returns = declaration.returns
    kind = kind_of(returns)
    if returns is NO_DEFAULT:
        raise DefinitionError(f"{stub.__qualname__} needs a return annotation")
    if waits and kind in _STREAMS:
        raise DefinitionError(f"{stub.__qualname__} returns a stream, so make it a plain def")
    adapter = adapters.get(kind) or _STREAMS.get(kind)
    whole, discards = kind is Result, returns is type(None)
    output = (str, *get_args(returns))[-1] if adapter or whole else str if discards else returns
    if output is not str:
        try:
            output_type(output)
        except DefinitionError as error:
            raise DefinitionError(f"{stub.__qualname__}: {error}") from None

    def pick(result: Result[Any]) -> Any:
        return result if whole else None if discards else result.output

    async def wait(self: object, /, *args: Any, **kwargs: Any) -> Any:
        message, options = declaration.bind(args, kwargs)
        if adapter is not None:
            return await adapter(ServiceCall(agent, message, output, options, returns))
        return pick(await agent.run(message, output=output, **options))

    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        message, options = declaration.bind(args, kwargs)
        pending = ServiceCall(agent, message, output, options, returns)
        return pick(pending.run_sync()) if adapter is None else adapter(pending)

    return functools.update_wrapper(wait if waits else call, stub, updated=())


def implement(agent: Caller[Any], interface: Any, adapters: Mapping[Any, Adapter]) -> Any:
    if not isinstance(interface, type):
        raise DefinitionError(f"implement takes a Protocol class, not {interface!r}")
    methods = {}
    for name in dir(interface):
        member = inspect.getattr_static(interface, name, None)
        public = not name.startswith("_") or name == "__call__"
        if not (public and inspect.isfunction(member)):
            continue
        if _is_stub(member):
            methods[name] = _method(agent, member, adapters)
        elif hasattr(member, PROMPT_ATTRIBUTE):
            raise DefinitionError(
                f"{member.__qualname__} has both @prompt and a body, which would never run; "
                "make its body `...`, or remove @prompt"
            )
    if not methods:
        raise DefinitionError(f"{interface.__name__} declares no method to implement")
    return types.new_class(
        interface.__name__, (interface,), {}, lambda body: body.update(methods, _agent=agent)
    )()
