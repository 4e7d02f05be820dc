"""Ways to put one JSON value through a tool, or one text through an output type."""

from trio_agents import Agent, Limits, Tool, ToolCall
from trio_agents.testing import ScriptedModel


def taking(annotation):
    def function(x): ...

    function.__annotations__["x"] = annotation
    return Tool(function)


def arguments_for(made, /, **given):
    return made.convert(ToolCall("", "", given))


def converted(annotation, value):
    return arguments_for(taking(annotation), x=value)["x"]


async def parsed(annotation, text):
    agent = Agent(ScriptedModel(text), limits=Limits(output_retries=0))
    return (await agent.run("go", output=annotation)).output
