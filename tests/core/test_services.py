"""Services: the four modes, declarations and adapters."""

import contextvars
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Generic, Protocol, TypeVar

import pytest
import trio

from tests.support.trips import Ledger, assert_valid, statuses
from trio_agents import (
    Agent,
    Attachment,
    CompensationError,
    Conversation,
    DefinitionError,
    Dependencies,
    EventStream,
    Image,
    ModelError,
    ReentrantCallError,
    Result,
    TextStream,
    TokenStream,
    ToolContext,
    prompt,
    tool,
)
from trio_agents._calling import blocking
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call

Chat = Annotated[str, Conversation]


class Trips(Protocol):
    def blocking(self, text: str, chat: Chat) -> str: ...
    def callbacks(self, text: str, chat: Chat) -> TokenStream: ...
    async def answer(self, text: str, chat: Chat) -> Result[str]: ...
    def text(self, text: str, chat: Chat) -> TextStream: ...
    def events(self, text: str, chat: Chat) -> EventStream[str]: ...


async def by_blocking(service):
    return await trio.to_thread.run_sync(service.blocking, "go", "c")


async def by_callbacks(service):
    return (await service.callbacks("go", "c").run()).output


async def by_blocking_callbacks(service):
    return (await trio.to_thread.run_sync(service.callbacks("go", "c").run_sync)).output


async def by_answer(service):
    return (await service.answer("go", chat="c")).output


async def read(stream):
    async with stream:
        async for _ in stream:
            pass
    return stream.output


async def by_text(service):
    return await read(service.text("go", "c"))


async def by_events(service):
    return await read(service.events("go", "c"))


ON_THE_LOOP = [by_callbacks, by_answer, by_text, by_events]


def trip(last):
    ledger = Ledger()
    model = ScriptedModel(tool_call("book", item="a"), tool_call("book", item="b"), last)
    return Agent(model, tools=[ledger.book]), ledger


@pytest.mark.parametrize("mode", [by_blocking, by_blocking_callbacks, *ON_THE_LOOP])
async def test_every_mode_gives_the_same_answer_history_and_undoing(mode):
    agent, _ = trip(["All ", "done."])
    expected = await agent.run("go")
    agent, ledger = trip(["All ", "done."])
    assert await mode(agent.implement(Trips)) == expected.output
    assert (await agent.store.read("c"), ledger.undone) == (list(expected.messages), [])

    agent, ledger = trip(ModelError("down"))
    with pytest.raises(ModelError):
        await mode(agent.implement(Trips))
    assert (statuses(await agent.store.read("c")), ledger.undone) == (["undone"] * 2, ["b", "a"])


async def assert_all_or_nothing(agent, ledger, committed):
    history = await agent.store.read("c")
    assert_valid(history)
    assert ledger.standing == (["a", "b"] if committed else [])
    assert statuses(history).count("ok") == len(ledger.standing)


@pytest.mark.parametrize("mode", ON_THE_LOOP)
async def test_sweep(mode):
    async def scenario(point):
        (agent, ledger), output = trip("Done."), None
        with point:
            output = await mode(agent.implement(Trips))
        await assert_all_or_nothing(agent, ledger, output is not None)

    assert await cancellation_sweep(scenario) > 15


async def test_sweep_of_a_token_streams_own_cancel():
    async def scenario(point):
        agent, ledger = trip("Done.")
        stream = agent.implement(Trips).callbacks("go", "c")
        point.action = stream.cancel
        with point:
            result = await stream.run()
        await assert_all_or_nothing(agent, ledger, result is not None)

    assert await cancellation_sweep(scenario) > 15


def test_sweep_of_the_blocking_mode_by_ctrl_c():
    """A real SIGINT reaches the caller at each scheduling point of the background thread."""
    caller, token = threading.get_ident(), blocking._background.token()

    class Interrupter(trio.abc.Instrument):
        def __init__(self, steps):
            self.steps, self.heard, self.armed = steps, threading.Event(), True

        def before_task_step(self, task):
            if task.name.startswith(("trio_agents", "round", "book")):
                self.steps -= 1
                while self.steps == -1 and not self.heard.is_set():
                    signal.pthread_kill(caller, signal.SIGINT)
                    self.heard.wait(0.05)

        def on_signal(self, *details):
            if not self.heard.is_set():
                self.heard.set()
                raise KeyboardInterrupt

    previous = signal.getsignal(signal.SIGINT)
    for point in range(200):
        (agent, ledger), interrupter = trip("Done."), Interrupter(point)
        signal.signal(signal.SIGINT, interrupter.on_signal)
        trio.from_thread.run_sync(trio.lowlevel.add_instrument, interrupter, trio_token=token)
        try:
            committed = agent.implement(Trips).blocking("go", "c") == "Done."
        except KeyboardInterrupt as interrupt:
            committed = "had committed" in str(getattr(interrupt, "__notes__", ""))
        finally:
            trio.from_thread.run_sync(
                trio.lowlevel.remove_instrument, interrupter, trio_token=token
            )
            signal.signal(signal.SIGINT, previous)
        trio.run(assert_all_or_nothing, agent, ledger, committed)
        if not interrupter.heard.is_set():
            break
    assert 15 < point < 199


async def test_blocking_inside_trio_raises():
    with pytest.raises(ReentrantCallError, match="inside Trio"):
        Agent(ScriptedModel()).implement(Trips).blocking("go", "c")


def test_blocking_callers_share_one_loop_and_keep_their_context():
    who, threads = contextvars.ContextVar("who"), set()

    async def whoami() -> str:
        threads.add(threading.get_ident())
        return who.get()

    def ask(name):
        who.set(name)
        agent = Agent(ScriptedModel(tool_call("whoami"), "ok"), tools=[whoami])
        return agent.run_sync("go").tool_executions[0].result

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, "abcdef")) == list("abcdef")
    assert len(threads) == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_loop():
    agent = Agent(ScriptedModel("ok", repeat=True))
    agent.run_sync("go")
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(agent.run_sync("go").output != "ok")
    assert os.waitpid(child, 0)[1] == 0


async def test_the_intermediate_response_comes_before_an_early_tool(autojump_clock):
    log = []
    model = ScriptedModel([tool_call("book", item="a"), Pause(1), "late"], "Done.")
    stream = Agent(model, tools=[Ledger().book]).implement(Trips).callbacks("go", "c")
    await (
        stream.on_partial_response(log.append)
        .on_intermediate_response(lambda response: log.append("intermediate"))
        .before_tool_execution(lambda call: log.append("before"))
        .on_tool_executed(lambda execution: log.append(execution.result))
        .on_complete_response(lambda result: log.append("complete"))
        .run()
    )
    assert log == ["late", "intermediate", "before", "booked a", "Done.", "complete"]


async def test_on_error_takes_errors_but_a_failed_undo_is_still_raised():
    errors = []
    agent, ledger = trip("Done.")
    stream = agent.implement(Trips).callbacks("go", "c").on_error(errors.append)
    assert await stream.on_partial_response(lambda text: 1 / 0).run() is None
    assert (type(errors[0]), ledger.standing) == (ZeroDivisionError, [])

    model = ScriptedModel(tool_call("book", item="a"), ModelError("down"))
    service = Agent(model, tools=[Ledger(undo_fails=["a"]).book]).implement(Trips)
    with pytest.raises(CompensationError):
        await service.callbacks("go", "c").on_error(errors.append).run()
    assert type(errors[1]) is CompensationError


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


T = TypeVar("T")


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


async def test_an_early_tool_is_reported_although_its_round_fails(autojump_clock):
    log = []
    look = tool(trio.lowlevel.checkpoint, name="look", read_only=True)
    model = ScriptedModel([tool_call("look"), Pause(1), ModelError("down")])
    stream = Agent(model, tools=[look]).implement(Trips).callbacks("go", "c")
    await stream.on_tool_executed(log.append).on_error(log.append).run()
    assert [type(entry).__name__ for entry in log] == ["ToolExecution", "ModelError"]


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
