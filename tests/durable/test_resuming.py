"""A `call_id` on a durable store, and parking for approval."""

import pytest
import trio

from tests.durable.world import Booking, booking, by_round, die_during
from tests.support.trips import MODES, Ledger, assert_valid, by_text, statuses
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CallStoppedError,
    Deny,
    Edit,
    InputRejectedError,
    Limits,
    ModelError,
    Park,
    Usage,
    UsageError,
    UserMessage,
    tool,
)
from trio_agents.guardrails import Reject, Rewrite
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call


async def test_after_a_commit_the_same_id_gives_the_stored_result(place, world):
    model = by_round(booking("a"), [Usage(3, 4), '{"item": "a", "day": "2030-01-02"}'])
    results = []

    async def ask():
        async with place.store() as store:
            agent = Agent(model, tools=[world.book], store=store)
            results.append(await agent.run("go", output=Booking, conversation="c", call_id="id"))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask)
        nursery.start_soon(ask)
    await ask()
    assert results[0] == results[1] == results[2]
    assert sorted(it.replayed for it in results) == [False, True, True]
    assert (len(model.requests), len(world.lines("book")), results[2].usage) == (2, 1, Usage(3, 4))
    assert place.sql("SELECT count(*) FROM trio_agents_history") == [(1,)]


async def test_an_id_belongs_to_one_prompt_conversation_and_agent(file, world):
    async with file.store() as store:
        agent, received = world.trip(store), []
        await agent.run("go", conversation="c", call_id="id")
        await by_text(agent, "go", received, conversation="c", call_id="id")
        assert received == ["Done."]
        for prompt, conversation in [("stop", "c"), ("go", "d"), ("go", None)]:
            with pytest.raises(UsageError, match="another prompt or conversation"):
                await agent.run(prompt, conversation=conversation, call_id="id")
        with pytest.raises(UsageError, match="belongs to the agent"):
            await world.trip(store, name="other").run("go", conversation="c", call_id="id")
        await store.delete("c")
        with pytest.raises(UsageError, match="deleted with its conversation"):
            await agent.run("go", conversation="c", call_id="id")
    assert len(world.lines("book")) == 3


async def test_a_call_that_was_undone_is_retried_with_new_keys(place, world):
    async with place.store() as store:
        with pytest.raises(ModelError):
            await world.trip(store, fails=True).run("go", call_id="id")
        await world.trip(store).run("go", call_id="id")
    keys = [f"id:{attempt}:{at}" for attempt in (1, 2) for at in ("1.0", "1.1", "2.0")]
    assert sorted(world.keys()) == keys
    assert world.standing == ["a", "b", "c"]


async def test_finished_calls_are_pruned(place, world):
    async with place.store(keep_results_for=0) as store:
        await world.trip(store).run("go", call_id="id")
        await world.trip(store).run("go")
    assert (place.sql("SELECT id FROM trio_agents_headers"), place.open_rows()) == ([("id",)], 0)
    async with place.store() as store:
        await world.trip(store).recover()
    assert place.sql("SELECT id FROM trio_agents_headers") == []


@pytest.mark.parametrize("expired", [False, True])
async def test_recovery_leaves_a_resumable_call_until_it_expires(file, world, expired):
    store = file.store(resumable_for=0 if expired else 60)
    agent = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=store)
    async with die_during(agent, call_id="id"):
        pass
    async with file.store() as store:
        report = await world.trip(store).recover()
        assert (len(report.undone), len(report.waiting)) == (expired, not expired)
        assert (await world.trip(store).abandon("id")).state == "undone"
    assert world.lines("unbook") == world.lines("book")


async def test_resuming_a_dead_workers_calls_does_not_read_them_all_for_each(file, world):
    async def run(prompt):
        await dying.run(prompt, call_id=(id := next(unused)), conversation=id)

    ids, read = [str(number) for number in range(20)], []
    unused = iter(ids)
    dying = Agent(by_round(booking("a"), Pause(1000)), tools=[world.book], store=file.store())
    async with die_during(dying, calls=len(ids), run=run):
        pass
    async with file.store() as store:
        agent = Agent(by_round(booking("a"), "Done."), tools=[world.book], store=store)
        load, store.load = store.load, lambda calls: read.extend(calls) or load(calls)
        for id in ids:
            await agent.resume(id)
    assert len(read) <= 4 * len(ids)


async def test_only_a_prompt_that_passed_the_guardrails_is_stored(file, world):
    async def redact(text, context):
        return Reject("no") if "bad" in text else Rewrite("a card")

    async with file.store() as store:
        with pytest.raises(InputRejectedError):
            await world.trip(store, input_guardrails=[redact]).run("bad 4111", call_id="bad")
        with pytest.raises(CallParkedError):
            await Shop(store, input_guardrails=[redact]).agent.run("card 4111", call_id="id")
        assert "4111" not in str(file.sql("SELECT data FROM trio_agents_facts"))
        result = await Shop(store).agent.resume("id", Allow())
    assert result.messages[0] == UserMessage("a card")


class Shop:
    """Its call books a, and then books b and asks to pay, which parks it."""

    def __init__(self, store, ledger=None, park=None, last="Done.", **options):
        self.ledger, self.paid = ledger or Ledger(), []

        @tool(approval=True)
        async def pay(amount: int) -> str:
            """Pay."""
            self.paid.append(amount)
            return "paid"

        async def approver(request):
            return park or Park()

        second = ["Paying. ", tool_call("pay", amount=10), tool_call("book", item="b")]
        model, tools = (
            by_round(tool_call("book", item="a"), second, last),
            [self.ledger.book, pay],
        )
        self.agent = Agent(model, tools=tools, store=store, approver=approver, **options)


@pytest.mark.parametrize("mode", MODES)
async def test_a_call_parks_holding_nothing_and_is_approved_elsewhere(place, mode):
    async with place.store() as store:
        first, tasks = Shop(store), trio.lowlevel.current_statistics().tasks_living
        with pytest.raises(CallParkedError) as caught:
            await mode(first.agent, "go", [], conversation="c")
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        assert place.sql("SELECT * FROM trio_agents_conversations WHERE token IS NOT NULL") == []
    assert [call.name for call in caught.value.tool_calls] == ["pay"]
    async with place.store() as store:
        second = Shop(store, first.ledger)
        assert [record.state for record in (await second.agent.recover()).waiting] == ["parked"]
        result = await second.agent.resume(caught.value.call_id, Edit({"amount": 7}))
        assert await store.read("c") == list(result.messages)
        assert await second.agent.resume(caught.value.call_id) == result
    assert (first.paid, second.paid, first.ledger.standing) == ([], [7], ["a", "b"])
    assert len(second.agent.model.requests) == 1
    assert "changed the arguments" in result.messages[4].text


async def test_tools_in_strict_order_wait_behind_one_that_parks(file):
    async with file.store() as store:
        shop = Shop(store, limits=Limits(tool_concurrency=1))
        for _ in range(2):
            with pytest.raises(CallParkedError):
                await shop.agent.run("go", call_id="id")
            assert shop.ledger.ran == ["a"]
        with pytest.raises(UsageError, match="no tool call 'x' awaits"):
            await shop.agent.resume("id", {"x": Allow()})
        result = await shop.agent.resume("id", Deny("Too dear."))
    assert (shop.paid, statuses(result.messages)) == ([], ["ok", "error", "ok"])


async def test_an_expired_call_is_undone_and_cannot_be_approved(file):
    async with file.store() as store:
        shop = Shop(store, park=Park(expires_in=1e-6))
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", conversation="c", call_id="id")
        with pytest.raises(CallStoppedError, match="expired"):
            await shop.agent.resume("id", Allow())
        assert statuses(await store.read("c")) == ["undone", "interrupted", "undone"]
    assert (shop.paid, shop.ledger.undone) == ([], ["b", "a"])


async def test_history_must_be_given_again(file):
    async with file.store() as store:
        shop = Shop(store)
        with pytest.raises(CallParkedError):
            await shop.agent.run("go", call_id="id", history=[UserMessage("earlier")])
        with pytest.raises(UsageError, match="1 messages as history"):
            await shop.agent.resume("id", Allow())
        assert (await Calls(store).get("id")).waiting
        result = await shop.agent.resume("id", Allow(), history=[UserMessage("earlier")])
    assert result.output == "Done."


async def test_a_finished_sub_agents_effects_and_turn_survive_a_resume(file, world):
    def build(store, last):
        inner = Agent(by_round(booking("a"), "ok"), tools=[world.book], store=store)

        async def helper() -> str:
            """Help."""
            return (await inner.run("go", conversation="inner")).output

        return Agent(by_round(tool_call("helper"), last), tools=[helper], store=store)

    for id, last in [("kept", "Done."), ("undone", ModelError("down"))]:
        async with die_during(build(file.store(), Pause(1000)), call_id=id):
            pass
        async with file.store() as store:
            try:
                await build(store, last).run("go", call_id=id)
            except ModelError:
                assert id == "undone"
            history = await store.read("inner")
    assert (statuses(history), history[3].text) == (["ok", "undone"], "ok")
    assert (len(world.lines("book")), world.standing) == (2, ["a"])


@pytest.mark.parametrize("phase", ["parking", "resuming"])
async def test_the_cancellation_sweep_holds_around_a_parked_call(slow, file, phase):
    async def scenario(point):
        shop, id, ended = Shop(store), f"id{point.step}", None
        options = {"conversation": id, "call_id": id}
        if phase == "resuming":
            with pytest.raises(CallParkedError):
                await shop.agent.run("go", **options)
            await Calls(store).decide(id, True)
        try:
            with point:
                await by_text(shop.agent, "go", [], **options)
                ended = "committed"
        except CallParkedError:
            ended = "parked"
        record = await Calls(store).get(id)
        state = record.state if record else "undone"
        assert state == ended or (
            not ended and state in ("undone", phase == "resuming" and "parked")
        )
        assert sorted(shop.ledger.standing) == ([] if state == "undone" else ["a", "b"])
        assert_valid(await store.read(id))

    async with file.store() as store:
        assert await cancellation_sweep(scenario) > 20


async def test_a_call_with_no_tools_or_conversation_writes_nothing(file):
    async with file.store() as store:
        await Agent(ScriptedModel("hi"), store=store).run("hello")
        assert file.sql("SELECT * FROM trio_agents_headers") == []
