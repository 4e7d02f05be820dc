"""Templates, markers and adapters, and which methods go to the model."""

from dataclasses import dataclass
from typing import Annotated, Generic, Protocol, TypeVar

import pytest

from trio_agents import (
    Agent,
    Attachment,
    Conversation,
    DefinitionError,
    Dependencies,
    Image,
    TextStream,
    ToolContext,
    prompt,
)
from trio_agents.testing import ScriptedModel, tool_call

Chat = Annotated[str, Conversation]


T = TypeVar("T")


@dataclass
class City:
    name: str


async def test_templates_markers_and_helper_methods():
    class Guide(Protocol):
        @prompt(system="Speak {language}. {{braces}}", user="Find {place} near {others}")
        async def find(
            self,
            place: str,
            others: list[City],
            photo: Annotated[Image | None, Attachment],
            db: Annotated[object, Dependencies],
            language: str = "French",
        ) -> City:
            """A docstring is no body."""

        def shout(self, text: str) -> str:
            return text.upper()

    async def look(context: ToolContext) -> str:
        return context.dependencies

    model, photo = ScriptedModel(tool_call("look"), '{"name": "Nice"}'), Image(b"x", "image/png")
    guide = Agent(model, system="unused", tools=[look]).implement(Guide)
    assert await guide.find("{language} {0.__class__}", [City("Eze")], photo, "db") == City("Nice")
    system, user, _, result = model.requests[1].messages
    assert system.text == "Speak French. {braces}"
    assert user.parts == ('Find {language} {0.__class__} near [{"name":"Eze"}]', photo)
    assert (result.text, guide.shout("a")) == ("db", "A")


def declared(method):
    return type("Service", (), {"method": method})


def unused(self, a: str, b: str) -> str: ...


def no_return(self, a: str): ...


def no_message(self) -> str: ...


def bad_type(self, a: str) -> complex: ...


def two_chats(self, a: str, b: Chat, c: Chat) -> str: ...


async def async_stream(self, a: str) -> TextStream: ...


@prompt(user="{missing}")
def unknown(self, a: str) -> str: ...


@prompt(user="{a.__class__}")
def attribute(self, a: str) -> str: ...


@prompt(user="{db}")
def leaks(self, db: Annotated[object, Dependencies]) -> str: ...


@pytest.mark.parametrize(
    ("method", "why"),
    [
        (unused, "would not be sent"),
        (no_return, "return annotation"),
        (no_message, "no message"),
        (bad_type, "not supported"),
        (two_chats, "only one"),
        (async_stream, "plain def"),
        (unknown, "{missing}"),
        (attribute, "plain"),
        (leaks, "{db}"),
    ],
)
def test_a_bad_declaration_fails_in_implement(method, why):
    with pytest.raises(DefinitionError, match=why):
        Agent(ScriptedModel()).implement(declared(method))


@dataclass
class Priced(Generic[T]):
    value: T
    tokens: int


async def test_an_adapter_makes_another_return_type():
    class Counter(Protocol):
        async def count(self, text: str) -> Priced[int]: ...

    async def priced(call):
        result = await call.run()
        return Priced(result.output, result.usage.total_tokens)

    counter = Agent(ScriptedModel('{"value": 3}')).implement(Counter, adapters={Priced: priced})
    assert await counter.count("abc") == Priced(3, 0)


class Bodies(Protocol):
    def empty(self, card: str) -> str: ...
    def refuses(self, card: str) -> str:
        message = f"no answer for {card}"
        raise NotImplementedError(message)

    def guarded(self, card: str) -> str:
        if not card:
            raise NotImplementedError
        return "ours"

    def nothing(self, card: str) -> str | None:
        return None

    def fails(self, card: str) -> str:
        raise KeyError

    def yields(self, card: str) -> str:
        yield


def test_a_method_with_a_real_body_is_never_sent_to_the_model():
    model = ScriptedModel("theirs", repeat=True)
    service = Agent(model).implement(Bodies)
    assert (service.guarded("4"), service.nothing("4"), [*service.yields("4")]) == (
        "ours",
        None,
        [None],
    )
    with pytest.raises(KeyError):
        service.fails("4")
    assert not model.requests
    assert (service.empty("4"), service.refuses("4")) == ("theirs", "theirs")

    class Both(Protocol):
        @prompt(user="{card}")
        def last_four(self, card: str) -> str:
            return card[-4:]

    with pytest.raises(DefinitionError, match="both @prompt and a body"):
        Agent(model).implement(Both)


def test_an_argument_reaches_the_model_whole():
    class Analyst(Protocol):
        @prompt(user="Sum {values}")
        def total(self, values: object) -> str: ...

    model = ScriptedModel("3")
    analyst = Agent(model).implement(Analyst)
    analyst.total(range(3))
    assert model.requests[0].messages[-1].text == "Sum [0,1,2]"
    with pytest.raises(ValueError, match="cannot encode"):
        analyst.total(object())
