"""Which of an agent's or a call's options hold functions for the caller's loop."""

import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from attrs import evolve

from .._offload import is_async, maybe_await, name_of
from .._runtime.plan import Plan
from .._tools.signatures import Compensator, is_generator
from .._tools.tool import AnyTool, Tool
from .._vocabulary.results import Invocation
from ._to_asyncio import bound_for_asyncio, bridged, bridged_middleware, run_on_loop

_HOOKS = (
    "approver",
    "dependencies_for",
    "handoffs",
    "on_argument_error",
    "on_failure",
    "on_tool_error",
    "output_validator",
    "system",
)
_HOOK_LISTS = ("input_guardrails", "output_guardrails")
_AROUND = ("around_request", "around_tool")


def on_callers_loop(options: Mapping[str, Any], plan: Plan | None = None) -> Any:
    """The options, with each of the user's async functions sent to the caller's loop.

    What is not valid is passed on as it is, for `Agent` to refuse. `plan` is that of the agent,
    if these are a call's.
    """
    changed = dict(options)
    for name, value in options.items():
        if name in _HOOKS:
            changed[name] = _hook(value)
        elif name in _HOOK_LISTS and isinstance(value, Iterable):
            changed[name] = [*map(_hook, value)]
        elif name == "middleware" and isinstance(value, Iterable):
            changed[name] = [*map(_middleware, value)]
        elif name == "tools":
            changed[name] = _tools(value, plan.tools.fixed.by_name if plan else {})
    return changed


def _is_ours(module_globals: Mapping[str, Any]) -> bool:
    """This library's own functions, such as a sub-agent or what `offload` gives, are for Trio."""
    return str(module_globals.get("__name__")).startswith("trio_agents.")


def _is_users(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    if not callable(function):
        return False
    code = function if hasattr(function, "__globals__") else type(function).__call__
    return not _is_ours(getattr(code, "__globals__", {}))


def _hook(function: Any, *, steady: bool = False) -> Any:
    if not _is_users(function):
        return function
    if is_async(function):
        return bridged(function, steady=steady)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        """A plain function stays where it was called, but a lambda may give a coroutine."""
        result = bound_for_asyncio(function, *args, **kwargs)()
        frame = getattr(result, "cr_frame", None) if inspect.iscoroutine(result) else None
        if not inspect.isawaitable(result) or (frame and _is_ours(frame.f_globals)):
            return result
        return _await_on_loop(result, name_of(function), steady)

    return call


async def _await_on_loop(awaitable: Awaitable[Any], name: str, steady: bool) -> Any:
    try:
        return await run_on_loop(lambda: awaitable, name, steady=steady)
    finally:
        if inspect.iscoroutine(awaitable):
            awaitable.close()  # It may have been cancelled before it began.


def _middleware(item: object) -> object:
    methods = {name: getattr(item, name) for name in _AROUND if hasattr(item, name)}
    if not methods or not all(map(inspect.iscoroutinefunction, methods.values())):
        return item
    return SimpleNamespace(
        **{name: bridged_middleware(it) if _is_users(it) else it for name, it in methods.items()}
    )


def _action(action: Compensator | None) -> Compensator | None:
    return action and evolve(action, function=_hook(action.function, steady=True))


def bridged_tool(item: Any) -> Any:
    if hasattr(item, "list_tools") or not callable(item):
        return item
    tool: AnyTool = copy.copy(item) if isinstance(item, Tool) else Tool(item)
    steady = tool.compensator is not None
    if is_generator(tool.function) and _is_users(tool._written):  # It is inside our `summed`.
        tool.function = bridged(tool.function, steady=steady)
    else:
        tool.function = _hook(tool.function, steady=steady)
    tool.approval = _hook(tool.approval)
    tool.compensator, tool.commit_action = _action(tool.compensator), _action(tool.commit_action)
    return tool


def _tools(tools: Any, own: Mapping[str, AnyTool]) -> Any:
    if isinstance(tools, Tool) or hasattr(tools, "list_tools"):
        return tools
    if not callable(tools):
        return [_for_call(it, own) for it in tools] if tools is not None else None
    choose: Callable[[Invocation], Any] = _hook(tools)
    define = functools.lru_cache(maxsize=1024)(bridged_tool)

    async def chosen(invocation: Invocation) -> Any:
        items = await maybe_await(choose(invocation))
        return [define(it) if inspect.isroutine(it) else bridged_tool(it) for it in items]

    return chosen


def _for_call(item: Any, own: Mapping[str, AnyTool]) -> Any:
    """A call that names its agent's tools must be seen to, or no other worker could resume it."""
    if isinstance(item, Tool) and own.get(item.name) is item:  # That of a wrapped agent.
        return item
    tool = bridged_tool(item)
    if isinstance(tool, Tool) and tool.name in own and own[tool.name]._written == tool._written:
        tool.function = own[tool.name].function
    return tool
