"""Agents and services' methods, as the tools that a server offers."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from .._calling.streams import EventStream, TextStream
from .._front.agent import Agent
from .._front.declarations import Conversation, Dependencies, marker_of
from .._offload import is_async, name_of
from .._tools.tool import AnyTool, Tool
from .._typing.inspection import kind_of, resolve, signature_of
from .._vocabulary.errors import BlockingComponentError, DefinitionError
from .._vocabulary.messages import ToolCall


class _Method(Tool[..., Any, Any]):
    """A client names conversations only under `mcp/`, and so never the application's own."""

    conversation: str | None = None

    def convert(self, call: ToolCall) -> dict[str, Any]:
        arguments = super().convert(call)
        if self.conversation is not None and arguments[self.conversation] is not None:
            arguments[self.conversation] = f"mcp/{arguments[self.conversation]}"
        return arguments


def _agent_tool(agent: Agent, description: str | None, dependencies: object) -> AnyTool:
    def ask(prompt: str) -> EventStream[str]:
        """Give a task or a question to an agent, and get its answer.

        Args:
            prompt: All that the agent needs to know. It remembers nothing of earlier calls.
        """
        return agent.stream(prompt, dependencies=dependencies)

    return Tool(ask, agent.name, description=description)


def _method_tool(method: Callable[..., Any], dependencies: object) -> AnyTool:
    signature = signature_of(method)
    streams = kind_of(resolve(signature.return_annotation, method)) in (TextStream, EventStream)
    if not streams and not is_async(method):
        raise BlockingComponentError(
            f"{name_of(method)} is a plain def, which a client could not cancel; make it async "
            "def, or pass the service's other methods one by one"
        )
    marked = {
        marker_of(resolve(parameter.annotation, method)): name
        for name, parameter in signature.parameters.items()
    }
    ours = {marked[Dependencies]: dependencies} if Dependencies in marked else {}
    made = _Method(partial(method, **ours), method.__name__)
    made.conversation = marked.get(Conversation)
    return made


def tools_of(source: object, description: str | None, dependencies: object) -> list[AnyTool]:
    """Each tool gives a coroutine, or a stream that has not been entered."""
    if isinstance(source, Agent):
        return [_agent_tool(source, description, dependencies)]
    if inspect.ismethod(source):
        return [_method_tool(source, dependencies)]
    # The class of a service holds just the methods that the agent implements.
    methods = [
        getattr(source, name)
        for name, member in vars(type(source)).items()
        if not name.startswith("_")
        and inspect.isfunction(member)
        and hasattr(member, "__wrapped__")
    ]
    if not methods:
        raise DefinitionError(
            f"an MCP server offers agents, services and their methods, not {name_of(source)}"
        )
    return [_method_tool(method, dependencies) for method in methods]


def agent_of(source: object) -> Agent | None:
    """The agent that a source's calls go to, if it can be told."""
    found = getattr(getattr(source, "__self__", source), "_agent", source)
    return found if isinstance(found, Agent) else None
