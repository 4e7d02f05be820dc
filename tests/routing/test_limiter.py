import httpx
import pytest
import trio

from tests.support.protocols import CHAT
from tests.support.requests import request
from tests.support.trips import MODES
from trio_agents import (
    Agent,
    DefinitionError,
    ModelError,
    RateLimitError,
    Usage,
    UserMessage,
    tool,
)
from trio_agents.routing import Limiter
from trio_agents.testing import Pause, ScriptedModel, tool_call


async def by_chat(model, request):
    await model.chat(request)


async def by_stream(model, request):
    async with model.stream(request) as chunks:
        async for _ in chunks:
            pass


both_ways = pytest.mark.parametrize("ask", [by_chat, by_stream])


async def starts(ask, prompts, *answers, **limits):
    """When the model gets each prompt, if all are sent in order at once."""
    began, answers = {}, list(answers)

    def answer(request):
        began[request.messages[0].text] = trio.current_time()
        return answers.pop(0) if len(answers) > 1 else answers[0]

    async def send(prompt):
        try:
            await ask(model, request(UserMessage(prompt)))
        except ModelError:
            return

    model = Limiter(ScriptedModel(answer, repeat=True), **limits)
    async with trio.open_nursery() as nursery:
        for prompt in prompts:
            nursery.start_soon(send, prompt)
            await trio.testing.wait_all_tasks_blocked()
    return [began[prompt] for prompt in prompts]


@both_ways
async def test_concurrency_is_first_come_first_served(ask, autojump_clock):
    assert await starts(ask, "abcde", ["x", Pause(1)], concurrency=2) == [0, 0, 1, 1, 2]


@both_ways
async def test_requests_a_minute(ask, autojump_clock):
    assert await starts(ask, "abcde", "x", requests_per_minute=2) == [0, 0, 60, 60, 120]


TOKENS = {"tokens_per_minute": 100, "estimate": lambda request: int(request.messages[0].text)}


@both_ways
@pytest.mark.parametrize(
    ("prompts", "answer", "expected"),
    [
        (["60", "70", "1"], "x", [0, 60, 60]),  # The small one does not overtake.
        (["60", "500", "1"], "x", [0, 60, 120]),  # One over the whole limit goes alone.
        (["90", "80"], [Pause(2), "x", Usage(5, 5)], [0, 2]),
        (["10", "20"], ["x", Usage(90, 5)], [0, 60]),
        (["90", "80"], [Pause(2), ModelError("refused", status=400)], [0, 2]),
    ],
)
async def test_tokens_a_minute(ask, prompts, answer, expected, autojump_clock):
    assert await starts(ask, prompts, answer, **TOKENS) == expected


async def test_the_default_estimate_counts_the_prompt(autojump_clock):
    prompts = ["a" * 240, "b" * 240, "c"]
    assert await starts(by_chat, prompts, "x", tokens_per_minute=100) == [0, 60, 60]


@both_ways
@pytest.mark.parametrize("before", [[], ["Half"]])
async def test_a_429_pauses_every_caller(ask, before, autojump_clock):
    throttled = [*before, RateLimitError("slow down", retry_after=7)]
    assert await starts(ask, "abc", throttled, "x") == [0, 7, 7]


@both_ways
async def test_a_429_that_the_model_retries_pauses_the_others_and_the_retry_counts(
    ask, autojump_clock
):
    def answer(request):
        sent.append(trio.current_time())
        if len(sent) == 1:
            return httpx.Response(429, headers={"retry-after": "7"})
        return httpx.Response(200, json=CHAT.whole("ok", []))

    sent = []
    async with httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client:
        model = Limiter(CHAT.open(http_client=client), concurrency=2, requests_per_minute=3)
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(ask, model, request())
                await trio.sleep(1)
    assert sent == [0, 7, 7, 60]


@both_ways
async def test_a_cancelled_waiter_uses_nothing(ask, autojump_clock):
    inner = ScriptedModel("x", repeat=True)
    model = Limiter(inner, concurrency=1, requests_per_minute=1)
    await ask(model, request())
    with trio.move_on_after(5):
        await ask(model, request())
    await ask(model, request())
    assert (trio.current_time(), len(inner.requests)) == (60, 2)


@pytest.mark.parametrize("mode", MODES)
async def test_a_slot_covers_only_the_request(mode, autojump_clock):
    model = Limiter(ScriptedModel([tool_call("inner"), Pause(1)], "deep", "done"), concurrency=1)

    @tool(read_only=True)
    async def inner() -> str:
        """Ask the same model."""
        return (await Agent(model).run("go")).output

    with trio.fail_after(5):
        assert (await mode(Agent(model, tools=[inner]), "go", [])).output == "done"


def test_a_limit_must_be_positive():
    with pytest.raises(DefinitionError, match="concurrency"):
        Limiter(ScriptedModel(), concurrency=0)
