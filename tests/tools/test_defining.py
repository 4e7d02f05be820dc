"""Functions, methods and schemas as tools, and what their docstrings say."""

import functools

import pytest

from tests.support.trips import Ledger
from trio_agents import Agent, DefinitionError, Image, ModelError, Tool, ToolContext, tool
from trio_agents.testing import ScriptedModel, tool_call


@pytest.mark.parametrize(
    "docstring",
    [
        "Book it.\n\nArgs:\n    city (str): Where\n        to go.\n    n: How many."
        "\n\nRaises:\n    X: y",
        "Book it.\n\nParameters\n----------\ncity : str\n    Where to go.\nn : int\n    How many.",
        "Book it.\n\n:param str city: Where\n    to go.\n:param n: How many.\n:rtype: str",
    ],
)
def test_the_docstring_describes_the_tool(docstring):
    def book(city: "str", context: ToolContext[int], n: int = 2) -> "NotImported": ...  # noqa: F821

    book.__doc__ = docstring
    spec = tool(book).spec
    assert (spec.description, spec.parameters["required"]) == ("Book it.", ["city"])
    assert spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where to go."},
        "n": {"type": "integer", "description": "How many.", "default": 2},
    }


@pytest.mark.parametrize("line", ["Args:\n    a{}b", ":param{}b"])
def test_a_docstring_with_a_long_gap(line):
    def described(a: int): ...

    described.__doc__ = "Do it.\n\n" + line.format(" " * 500_000)
    assert Tool(described).spec.description == "Do it."


def test_bad_definitions():
    def typed(x: int): ...
    def untyped(x): ...
    def starred(*x: int): ...
    def generator(x: int):
        yield x

    for function in (untyped, starred, generator, lambda: 1):
        with pytest.raises(DefinitionError):
            tool(function)
    with pytest.raises(DefinitionError, match="two tools"):
        Agent(ScriptedModel(), tools=[Ledger().book, Ledger().book])
    for compensator in (lambda: 1, lambda x: 1, lambda result, y: 1):
        with pytest.raises(DefinitionError, match="compensator"):
            tool(typed).compensate(compensator)
    with pytest.raises(DefinitionError, match="already"):
        Ledger().book.compensate(lambda result: 1)


async def test_methods_partials_and_schemas():
    class Desk:
        def __init__(self):
            self.log = []

        @tool
        async def hold(self, seat: str) -> str:
            return seat

        @hold.compensate
        async def release(self, result):
            self.log.append(result)

        def plain(self) -> Image:
            return Image(b"x", "image/png")

    async def query(tenant: str, text: str) -> dict:
        return {tenant: text}

    async def execute(arguments, context: ToolContext):
        return [arguments, context.idempotency_key]

    desk, other = Desk(), Desk()
    raw = Tool.from_schema("raw", {"type": "object", "properties": {"a": {}}}, execute)
    raw.compensate(lambda result, a: desk.log.append(a))
    calls = [tool_call("hold", seat="1"), tool_call("plain"), tool_call("query", text="t")]
    forged = tool_call("query", text="t", tenant="theirs")
    model = ScriptedModel([*calls, forged], tool_call("raw", a=7), ModelError("down"))
    tools = [desk.hold, desk.plain, functools.partial(query, tenant="ours"), raw]
    with pytest.raises(ModelError):
        await Agent(model, tools=tools).run("go", call_id="raw")
    _, _, _, picture, ours, theirs, _, keyed = model.requests[2].messages
    assert (picture.parts, ours.text) == ((desk.plain(),), '{"ours":"t"}')
    assert (theirs.status, keyed.text) == ("error", '[{"a":7},"raw:1:2.0"]')
    assert (desk.log, other.log, await other.hold("2")) == ([7, "1"], [], "2")
    with pytest.raises(DefinitionError, match="instance"):
        Agent(model, tools=[Desk.hold])


async def test_system_and_tools_may_depend_on_the_invocation():
    ledger, model = Ledger(), ScriptedModel("ok", repeat=True)
    agent = Agent(
        model,
        system=lambda invocation: f"Serve {invocation.dependencies}.",
        tools=lambda invocation: [ledger.book] if invocation.dependencies == "admin" else [],
    )
    for user in ("admin", "guest"):
        await agent.run("go", dependencies=user)
    assert [(request.messages[0].text, len(request.tools)) for request in model.requests] == [
        ("Serve admin.", 1),
        ("Serve guest.", 0),
    ]
