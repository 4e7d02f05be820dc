"""An agent as another agent's tool."""

from typing import Any

from .._calling.caller import Caller
from .._tools.context import ToolContext
from .._tools.tool import AnyTool, Tool, ToolOptions
from .._vocabulary.errors import DefinitionError
from .._vocabulary.events import FinalResponse, SubAgentEvent, ToolCompensated


def agent_tool(
    agent: Caller[Any], name: str | None, output: object, options: ToolOptions
) -> AnyTool:
    if name is None:
        raise DefinitionError("an agent needs a name to be a tool: as_tool('researcher')")

    async def delegate(task: str, context: ToolContext) -> Any:
        """Hand a task to another agent, and get its answer.

        Args:
            task: All that the agent needs to know. It does not see this conversation.
        """
        if context.emit is None:
            return (await agent.run(task, output=output, dependencies=context.dependencies)).output
        async with agent.stream(task, output=output, dependencies=context.dependencies) as events:
            async for event in events:
                # An undo reaches every reader by itself, and only the outermost call commits.
                if not isinstance(event, ToolCompensated | FinalResponse):
                    await context.emit(SubAgentEvent(context.call, event))
        return events.output

    return Tool(delegate, name, **options)
