import httpx
import pytest
import trio

from tests.support.protocols import ANTHROPIC, CHAT, GEMINI
from tests.support.requests import assert_acceptable, request
from tests.support.server import reply
from tests.support.trips import MODES, Ledger, by_text
from trio_agents import (
    Agent,
    AssistantMessage,
    BlockingComponentError,
    ChatResponse,
    DefinitionError,
    IncompleteResponseError,
    ModelError,
    ModelSettings,
    RateLimitError,
    UnsupportedFeatureError,
    Usage,
)
from trio_agents.routing import Fallback, Limiter
from trio_agents.testing import Pause, ScriptedModel, tool_call


def down(message="down"):
    return ModelError(message, status=503, retryable=True)


def always(answer):
    return ScriptedModel(answer, repeat=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("failure", [down(), [Usage(9), down()], UnsupportedFeatureError("no")])
async def test_it_switches_while_nothing_has_reached_the_reader(mode, failure):
    first, second = ScriptedModel(failure), ScriptedModel(["Hel", "lo"])
    result = await mode(Agent(Fallback(first, second)), "go", [])
    assert (result.output, result.usage) == ("Hello", Usage())
    assert first.open_streams == second.open_streams == 0


@pytest.mark.parametrize("begun", ["Half", tool_call("book", item="a")])
async def test_it_never_switches_after_text_or_a_tool_call(begun, autojump_clock):
    ledger, backup = Ledger(), always("other")
    model = Fallback(ScriptedModel([begun, Pause(1), down()]), backup)
    with pytest.raises(ModelError, match="down"):
        await by_text(Agent(model, tools=[ledger.book]), "go", [])
    assert not backup.requests
    assert ledger.undone == ([] if begun == "Half" else ["a"])


async def test_a_bug_and_the_readers_own_error_lead_nowhere():
    backup = always("other")
    with pytest.raises(ZeroDivisionError):
        await Fallback(ScriptedModel(ZeroDivisionError()), backup).chat(request())
    with pytest.raises(ModelError, match="mine"):
        async with Fallback(always("ok"), backup).stream(request()):
            raise down("mine")
    assert not backup.requests
    chosen = Fallback(ScriptedModel(KeyError()), backup, when=lambda e: isinstance(e, KeyError))
    assert (await chosen.chat(request())).text == "other"


@pytest.mark.parametrize("mode", MODES)
async def test_when_all_fail_the_first_error_comes_out_as_itself(mode):
    model = Fallback(ScriptedModel(RateLimitError("first")), ScriptedModel(down("second")))
    with pytest.raises(RateLimitError) as caught:
        await mode(Agent(model), "go", [])
    assert "second" in caught.value.__notes__[0]


@pytest.mark.parametrize("mode", MODES)
async def test_the_breaker_opens_lets_one_probe_through_and_closes(mode, autojump_clock):
    healthy = False
    first = always(lambda request: [Pause(1), "first" if healthy else down()])
    agent = Agent(Fallback(first, always("second"), failures=2, cooldown=10))

    async def five_at_once():
        before = len(first.requests)
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(mode, agent, "go", [])
        return len(first.requests) - before

    for _ in range(4):
        assert (await mode(agent, "go", [])).output == "second"
    assert len(first.requests) == 2
    await trio.sleep(10)
    assert [await five_at_once(), await five_at_once()] == [1, 0]
    healthy = True
    await trio.sleep(10)
    assert [await five_at_once(), await five_at_once()] == [1, 5]


@pytest.mark.parametrize(
    ("answer", "asked"),
    [
        (ModelError("your request is bad", status=400), 3),
        (["Half", IncompleteResponseError("cut", status=200, retryable=True)], 1),
    ],
)
async def test_only_the_models_own_failures_open_the_breaker(answer, asked):
    first = always(answer)
    agent = Agent(Fallback(first, always("second"), failures=1))
    for _ in range(3):
        try:
            await by_text(agent, "go", [])
        except IncompleteResponseError:
            continue
    assert len(first.requests) == asked


async def test_a_model_that_was_down_is_the_last_resort():
    model = Fallback(ScriptedModel(down(), "back"), ScriptedModel("second", down()), failures=1)
    assert [(await model.chat(request())).text for _ in range(2)] == ["second", "back"]


def test_a_breaker_does_not_outlive_its_clock():
    model = Fallback(ScriptedModel(down(), "back"), always("second"), failures=1, cooldown=1e9)
    assert [trio.run(model.chat, request()).text for _ in range(2)] == ["second", "back"]


async def test_a_long_retry_is_not_waited_for_while_there_is_another_model(autojump_clock):
    def throttle(request):
        sent.append(trio.current_time())
        return httpx.Response(429, headers={"retry-after": "30"})

    sent = []
    async with httpx.AsyncClient(transport=httpx.MockTransport(throttle)) as client:
        model = Fallback(CHAT.open(http_client=client), CHAT.open(http_client=client))
        with pytest.raises(RateLimitError):
            await model.chat(request())
    assert sent == [0, 0, 30, 60]


async def test_a_turn_goes_on_with_another_vendor_and_its_tool_runs_once():
    ledger, calls = Ledger(), ANTHROPIC.answer(calls=[("book", {"item": "a"})])
    async with (
        ANTHROPIC.served(calls, reply({"message": "overloaded"}, 529), retries=0) as (_, first),
        GEMINI.served(GEMINI.answer("Booked.")) as (server, second),
    ):
        result = await by_text(Agent(Fallback(first, second), tools=[ledger.book]), "go", [])
    assert (result.output, ledger.standing, ledger.ran) == ("Booked.", ["a"], ["a"])
    assert_acceptable(GEMINI, server.requests[0].json)


async def test_it_takes_a_model_with_only_chat_and_opens_each_model_once():
    log = []

    class Minimal:
        async def chat(self, request):
            return ChatResponse(AssistantMessage('{"value": 3}'))

        async def __aenter__(self):
            log.append("open")

        async def __aexit__(self, *exception):
            log.append("close")

    minimal = Minimal()
    async with Fallback(always(down()), minimal, minimal) as model:
        assert (await Agent(model).run("go", output=int)).output == 3
    assert log == ["open", "close"]


async def test_a_tool_that_a_backup_forces_is_forced_once():
    forced = ModelSettings(tool_choice="book")
    backup = ScriptedModel(tool_call("book", item="a"), "done", settings=forced)
    await Agent(Fallback(always(down()), backup), tools=[Ledger().book]).run("go")
    assert backup.requests[1].settings.tool_choice == "auto"


def test_bad_definitions():
    class Blocking:
        def chat(self, request): ...

    with pytest.raises(BlockingComponentError):
        Fallback(always("ok"), Blocking())
    with pytest.raises(DefinitionError, match="at least one"):
        Fallback()
    with pytest.raises(DefinitionError, match="cooldown"):
        Fallback(always("ok"), cooldown=0)


@pytest.mark.parametrize("mode", MODES)
async def test_a_model_that_asks_for_a_long_pause_is_passed_over_till_it_ends(mode, autojump_clock):
    first = ScriptedModel([Pause(2), "early"], RateLimitError("wait", retry_after=60), "back")
    agent = Agent(Fallback(Limiter(first), Limiter(always("second"))))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(mode, agent, "go", [])  # Its success does not end the pause.
        await trio.sleep(1)
        assert (await mode(agent, "go", [])).output == "second"
    assert ((await mode(agent, "go", [])).output, trio.current_time()) == ("second", 2)
    await trio.sleep(59)
    assert (await mode(agent, "go", [])).output == "back"
