"""The tools that one call may use."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from .._offload import require_async
from .._typing.output import with_instructions
from .._vocabulary.errors import DefinitionError, UnknownToolError
from .._vocabulary.messages import Message
from .._vocabulary.results import Invocation
from .context import D
from .tool import AnyTool, Tool


class ToolSource(Protocol):
    """Tools that are known only when a call begins, such as a remote server's."""

    async def list_tools(self, invocation: Invocation, /) -> Sequence[AnyTool]: ...


class _Function(Protocol):
    """Any callable but a `Tool`, which a checker must match by its dependencies instead.

    A protocol cannot exclude a class, so `Tool` tells checkers that it lacks this method.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __sizeof__(self) -> int: ...


ToolList: TypeAlias = Iterable[Tool[..., Any, D] | _Function | ToolSource]
Tools: TypeAlias = ToolList[D] | Callable[[Invocation], ToolList[D] | Awaitable[ToolList[D]]]


class Toolbox:
    """Tools by name, checked against each other."""

    def __init__(self, tools: Iterable[AnyTool], *, has_approver: bool) -> None:
        self.by_name: dict[str, AnyTool] = {}
        for tool in tools:
            if tool.name in self.by_name:
                raise DefinitionError(f"two tools are named {tool.name}; rename one with name=")
            if tool.unbound:
                raise DefinitionError(f"{tool.name} is a method; take it from an instance")
            if tool.approval and not has_approver:
                raise DefinitionError(f"{tool.name} needs approval, so the agent needs approver=")
            self.by_name[tool.name] = tool
        self.specs = [tool.spec for tool in self.by_name.values()]
        self._dependent = [tool for tool in self.by_name.values() if tool.dependency_hints]
        texts = dict.fromkeys([tool.instructions for tool in self.by_name.values()])
        self._instructions = "\n\n".join(filter(None, texts))

    def instruct(self, messages: Sequence[Message]) -> Sequence[Message]:
        """A request's messages, with the instructions that come with these tools."""
        return with_instructions(messages, self._instructions) if self._instructions else messages

    def check_dependencies(self, dependencies: object) -> None:
        """Raise `DefinitionError` unless they are what each tool's `ToolContext[D]` asks for."""
        for tool in self._dependent:
            tool.check_dependencies(dependencies)

    def find(self, name: str) -> AnyTool:
        if name not in self.by_name:
            known = ", ".join(self.by_name) or "none"
            raise UnknownToolError(f"There is no tool named {name[:80]!r}. The tools are: {known}.")
        return self.by_name[name]


class ToolSupply:
    """An agent's `tools`. `fixed` has those that are known when the agent is built."""

    def __init__(self, tools: Tools, *, has_approver: bool) -> None:
        if isinstance(tools, Tool) or hasattr(tools, "list_tools"):
            raise DefinitionError(f"tools takes a list: tools=[{tools!r}]")
        self._has_approver = has_approver
        self._define: Callable[[Any], AnyTool] = functools.lru_cache(maxsize=1024)(Tool)
        self._choose = tools if callable(tools) else None
        ready, self._sources = self._sort(() if callable(tools) else tools)
        self.fixed = Toolbox(ready, has_approver=has_approver)
        self.varies = bool(self._choose or self._sources)

    def _sort(self, items: Iterable[Any]) -> tuple[list[AnyTool], list[ToolSource]]:
        tools: list[AnyTool] = []
        sources: list[ToolSource] = []
        for item in items:
            if hasattr(item, "list_tools"):
                require_async("tool source", item, "list_tools")
                sources.append(item)
            else:
                tools.append(self._as_tool(item))
        return tools, sources

    def _as_tool(self, item: Any) -> AnyTool:
        if isinstance(item, Tool):
            return item
        return self._define(item) if inspect.isroutine(item) else Tool(item)

    async def for_call(self, invocation: Invocation) -> Toolbox:
        tools, sources = list(self.fixed.by_name.values()), self._sources
        if self._choose is not None:
            chosen = self._choose(invocation)
            tools, sources = self._sort(await chosen if inspect.isawaitable(chosen) else chosen)
        for source in sources:
            tools += map(self._as_tool, await source.list_tools(invocation))
        return Toolbox(tools, has_approver=self._has_approver)
