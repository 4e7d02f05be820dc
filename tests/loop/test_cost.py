"""What a call costs, and the limit on that."""

from functools import partial

import pytest
import trio

from trio_agents import (
    Agent,
    CallParkedError,
    DefinitionError,
    LimitError,
    Limits,
    ModelError,
    ModelSettings,
    Park,
    Price,
    UnsupportedFeatureError,
    Usage,
    outcome_of,
)
from trio_agents.deltas import Origin
from trio_agents.routing import Fallback
from trio_agents.testing import Pause, ScriptedModel, tool_call

PRICES = {"scripted": Price(input=2, output=10, cached=0.2, cache_write=2.5)}
MILLION = Usage(1_000_000, 0)


def named(name, *answers, provider="openai-chat@127.0.0.1", answers_as=None):
    origin = Origin(provider, answers_as or name)
    model = ScriptedModel(*[[origin, *answer] for answer in answers])
    model.name, model.provider = name, provider
    return model


async def cost_of(model, **options):
    return (await Agent(model, **options).run("hi")).usage.cost


async def test_each_kind_of_token_has_its_own_price():
    usage = Usage(1000, 100, cached_tokens=600, cache_write_tokens=300)
    cost = await cost_of(ScriptedModel(["hi", usage]), prices=PRICES)
    assert cost == pytest.approx((100 * 2 + 600 * 0.2 + 300 * 2.5 + 100 * 10) / 1e6)


async def test_an_unknown_price_is_none_and_not_zero():
    assert await cost_of(ScriptedModel(["hi", MILLION])) is None


async def test_sub_agents_count_and_take_their_prices_from_the_call_around_them():
    helper = Agent(ScriptedModel(["found", MILLION]), name="helper").as_tool()
    model = ScriptedModel([tool_call("helper", task="look"), MILLION], ["hi", MILLION])
    assert await cost_of(model, tools=[helper], prices=PRICES) == 6


async def test_a_failed_call_has_its_cost_with_that_of_the_stream_that_broke(bank):
    model = ScriptedModel([tool_call("charge", cents=1), MILLION], [MILLION, "So", ModelError("x")])
    with pytest.raises(ModelError) as caught:
        async with Agent(model, tools=[bank.charge], prices=PRICES).stream_text("hi") as pieces:
            async for _ in pieces:
                pass
    assert outcome_of(caught.value).usage.cost == 4


async def test_a_cancelled_sub_agent_counts_for_the_call_that_goes_on(autojump_clock):
    inner = Agent(ScriptedModel([MILLION, "So", Pause(60), "far"]))

    async def hurried() -> str:
        with trio.move_on_after(1):
            async with inner.stream_text("look") as pieces:
                async for _ in pieces:
                    pass
        return "nothing found"

    assert (
        await cost_of(ScriptedModel(tool_call("hurried"), "hi"), tools=[hurried], prices=PRICES)
        == 2
    )


async def test_the_model_that_answered_sets_the_price():
    down = named("big", [ModelError("down", retryable=True)])
    model = Fallback(down, named("big-mini", ["hi", MILLION], answers_as="big-mini-2030"))
    prices = {"big": Price(input=9, output=9), "big-mini": Price(input=1, output=1)}
    assert await cost_of(model, prices=prices) == 1


async def test_a_call_past_its_limit_fails_and_is_undone(bank):
    model = ScriptedModel([tool_call("charge", cents=1), MILLION], repeat=True)
    agent = Agent(model, tools=[bank.charge], prices=PRICES, limits=Limits(cost=5))
    with pytest.raises(LimitError, match=r"\$5"):
        await agent.run("hi")
    assert (len(model.requests), bank.standing) == (3, [])


@pytest.mark.parametrize("how", ["itself", "fallback", "inside"])
async def test_a_limit_on_a_model_with_no_price_is_refused_before_it_is_asked(how):
    unknown = named("home-made", ["hi"])
    helper = Agent(unknown, name="helper").as_tool()
    priced = ScriptedModel(tool_call("helper", task="look"))
    model = {"itself": unknown, "fallback": Fallback(priced, unknown), "inside": priced}[how]
    with pytest.raises(UnsupportedFeatureError, match="home-made"):
        await cost_of(model, tools=[helper], prices=PRICES, limits=Limits(cost=1))
    assert not unknown.requests


def test_prices_that_make_no_sense_are_refused():
    with pytest.raises(DefinitionError, match="Price"):
        Agent(ScriptedModel(), prices={"m": 3})
    with pytest.raises(ValueError, match="input"):
        Price(input=-1, output=1)


@pytest.mark.parametrize(
    ("name", "host", "ttl", "dollars"),
    [
        ("gpt-4o-mini", "api.openai.com", None, 300 * 0.15 + 700 * 0.075 + 100 * 0.6),
        ("gpt-4o-mini", "127.0.0.1", None, 300 * 0.15 + 700 * 0.075 + 100 * 0.6),
        ("claude-haiku-4-5", "api.anthropic.com", None, 100 + 700 * 0.1 + 200 * 1.25 + 100 * 5),
        ("claude-haiku-4-5", "api.anthropic.com", 3600, 100 + 700 * 0.1 + 200 * 2 + 100 * 5),
        ("anthropic/claude-haiku-4-5", "gateway.example.com", None, 100 + 70 + 250 + 500),
        ("gpt-oss-20b", "localhost", None, None),
        ("mistral-small-latest", "gpu.example.com", None, None),
    ],
)
async def test_the_vendors_list_is_used_where_it_applies(name, host, ttl, dollars):
    pytest.importorskip("genai_prices")
    usage = Usage(1000, 100, cached_tokens=700, cache_write_tokens=200)
    model = named(name, ["hi", usage], provider=f"any@{host}")
    cost = await cost_of(model, settings=ModelSettings(cache_ttl=ttl))
    assert cost == (dollars and pytest.approx(dollars / 1e6))


async def test_a_call_parked_at_its_limit_runs_no_tool_until_that_is_raised(bank):
    model = ScriptedModel([tool_call("mail", to="ann"), MILLION], "Sent.")
    agent = Agent(model, tools=[bank.mail], prices=PRICES, on_failure=lambda error: Park())
    for go in partial(agent.run, "hi", call_id="id"), partial(agent.resume, "id"):
        with pytest.raises(CallParkedError) as parked:
            await go(limits=Limits(cost=1))
        assert outcome_of(parked.value).standing == ()
    await agent.resume("id", limits=Limits(cost=5))
    assert bank.mails == ["ann"]
