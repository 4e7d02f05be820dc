"""Calls that outlive their caller, seen from their own worker and from another."""

import logging

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, charging, eventually, mailing
from tests.support.trips import statuses
from tests.support.world import by_round
from trio_agents import (
    Agent,
    Allow,
    CallParkedError,
    Calls,
    CallStoppedError,
    CompensationError,
    Deny,
    InputRejectedError,
    Limits,
    ModelError,
    OnCommitError,
    Park,
    RateLimitError,
    ToolContext,
    UsageError,
    outcome_of,
    tool,
    transaction,
)
from trio_agents.events import (
    AfterToolExecution,
    FinalResponse,
    MessageTaken,
    PartialResponse,
    RoundRestarted,
    ToolCompensated,
    ToolProgress,
)
from trio_agents.guardrails import Reject, Rewrite
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call

HANG = Pause(1000)


async def read(handle, after=0):
    async with handle.events(after=after) as events:
        return [pair async for pair in events]


async def until(handle, kind):
    async with handle.events() as events:
        async for number, event in events:
            if type(event) is kind:
                return number


def text_of(pairs):
    return "".join(event.text for _, event in pairs if type(event) is PartialResponse)


def gated():
    """A tool that waits until it is let go."""
    gate = trio.Event()

    @tool(read_only=True)
    async def wait() -> str:
        await gate.wait()
        return "ready"

    return wait, gate


async def test_it_commits_with_nobody_reading(store, bank):
    agent = bank.agent([charging(5), mailing("ann")], "Paid.", store=store)
    async with agent.background() as runner:
        handle = await runner.start("Pay", conversation="c")
        await eventually(lambda: bank.mails)
        assert (await handle.result()).output == "Paid."
    assert (bank.standing, statuses(await store.read("c"))) == ([5], ["ok", "ok"])


async def test_any_worker_gets_the_same_events_from_any_number_on(new_store, bank):
    rounds = ["One. ", charging(5)], ["Paid ", Pause(0.15), "in ", "full."]
    async with (
        bank.agent(*rounds, store=new_store()).background() as ours,
        bank.agent(store=new_store()).background() as theirs,
    ):
        handle = await ours.start("Pay")
        far = await theirs.attach(handle.id)
        seen, here = await read(far), await read(handle)
        assert seen == here and text_of(seen) == "One. Paid in full."
        assert [number for number, _ in seen] == sorted({number for number, _ in seen})
        assert type(seen[-1][1]) is FinalResponse
        for at, (number, _) in enumerate(seen):
            assert await read(far, number) == seen[at + 1 :]
        assert await far.result() == await handle.result()


async def test_a_reader_who_leaves_or_stalls_holds_nothing_up(autojump_clock, bank):
    agent = bank.agent(charging(5), ["word "] * 500, limits=Limits(buffer=8))
    async with agent.background() as runner:
        handle = await runner.start("Pay")
        async with handle.events() as events:
            await anext(events)
            assert (await handle.result()).output == "word " * 500
            assert text_of([pair async for pair in events]) == "word " * 500


async def test_the_replay_is_bounded_and_joined_text_is_cut_exactly(autojump_clock):
    async def work(context: ToolContext) -> str:
        for step in range(3000):
            await context.progress(step)
        return "done"

    pieces = [f"{number} " for number in range(3000)]
    agent = Agent(by_round(tool_call("work"), pieces), tools=[work], limits=Limits(buffer=50))
    async with agent.background() as runner:
        handle = await runner.start("go")
        async with handle.events() as events:
            await handle.result()
            replay = [pair async for pair in events]
            assert len(replay) < 200 and text_of(replay) == "".join(pieces)
            assert sum(type(event) is ToolProgress for _, event in replay) < 100
            last = replay[-3][0]  # That of the last piece but for any that came after it.
            for back in (1, 700, 2999):
                shown = text_of(await read(handle, last - back))
                assert "".join(pieces).endswith(shown) and abs(len(shown.split()) - back) <= 1


async def test_a_stop_from_another_worker_undoes_it(new_store, bank):
    async with (
        bank.agent(charging(5), HANG, store=new_store()).background() as ours,
        bank.agent(store=new_store()).background() as theirs,
    ):
        handle = await ours.start("Pay", conversation="c")
        far = await theirs.attach(handle.id)
        await until(far, AfterToolExecution)
        assert await far.stop(by="ann") is True
        assert bank.standing == []
        for it in handle, far:
            assert type((await read(it))[-1][1]) is ToolCompensated
            with pytest.raises(CallStoppedError):
                await it.result()
    timeline = (await Calls(new_store()).get(handle.id)).timeline
    assert ("asked to stop", "ann") in [(it.text, it.by) for it in timeline]


async def test_a_stop_says_when_it_is_too_late_or_could_not_undo(store, bank):
    async with bank.agent(charging(5), "Paid.", store=store).background() as runner:
        handle = await runner.start("Pay")
        await handle.result()
        assert (await handle.stop(), bank.standing) == (False, [5])
    bank.down = ["refund"]
    async with bank.agent(charging(7), HANG, store=store).background() as runner:
        handle = await runner.start("Pay")
        await until(handle, AfterToolExecution)
        with pytest.raises(CompensationError, match="refund is down"):
            await handle.stop()


async def test_a_message_reaches_it_from_any_worker_unless_it_is_refused(new_store):
    async def polite(text, context):
        return Reject("rude") if "idiot" in text else None

    wait, gate = gated()
    model = ScriptedModel(tool_call("wait"), "Done.")
    options = {"tools": [wait], "input_guardrails": [polite]}
    async with (
        Agent(model, store=new_store(), **options).background() as ours,
        Agent(ScriptedModel(), store=new_store(), **options).background() as theirs,
    ):
        handle = await ours.start("Book", conversation="c")
        far = await theirs.attach(handle.id)
        await eventually(lambda: model.requests)
        await handle.send("A window seat")
        await far.send("And a meal")
        with pytest.raises(InputRejectedError, match="rude"):
            await far.send("You idiot")
        gate.set()
        taken = [it.message.text for _, it in await read(far) if type(it) is MessageTaken]
        for it in handle, far:
            with pytest.raises(CallStoppedError, match="too late"):
                await it.send("One more")
    assert taken == [it.text for it in model.requests[1].messages[-2:]]
    assert taken == ["A window seat", "And a meal"]


@pytest.mark.parametrize("decision", [Allow(), Deny("no")])
async def test_an_approval_parks_it_and_any_worker_decides(new_store, bank, decision):
    rounds = charging(5), APPROVAL, "Done."
    async with bank.agent(*rounds, store=new_store()).background() as ours:
        handle = await ours.start("Pay")
        with pytest.raises(CallParkedError) as parked:
            await handle.result()
    assert [call.name for call in parked.value.tool_calls] == ["wire"]
    async with bank.agent(*rounds, store=new_store()).background() as theirs:
        far = await theirs.attach(handle.id)
        with pytest.raises(CallParkedError):
            await read(far)
        await far.decide(decision, by="boss")
        events = await read(far)
    assert sum(type(event) is AfterToolExecution for _, event in events) == 2
    assert events[-1][1].result.output == "Done."
    assert bank.standing == ([5, 9000] if decision == Allow() else [5])


async def test_a_parked_call_takes_a_message_and_a_stop(store, bank):
    agent = bank.agent(charging(5), APPROVAL, store=store)
    async with agent.background() as runner:
        handle = await runner.start("Pay", conversation="c")
        with pytest.raises(CallParkedError):
            await handle.result()
        await handle.send("Hurry")
        assert (await store.read("c"))[-1].text == "Hurry"
        assert await handle.stop()
        assert [type(event) for _, event in await read(handle)][-1] is ToolCompensated
    assert bank.standing == []


async def test_leaving_hands_it_to_another_runner_which_starts_the_round_again(place):
    bank = Bank(seconds=0.05)
    async with place.store() as first, place.store() as second:
        old = bank.agent(charging(5), ["Pai", HANG], store=first)
        async with bank.agent(charging(5), "Paid.", store=second).background() as theirs:
            async with old.background() as ours:
                handle = await ours.start("Pay", conversation="c", limits=Limits(rounds=7))
                seen = await until(handle, PartialResponse)
            events = [it for _, it in await read(await theirs.attach(handle.id), seen)]
        assert events[:2] == [RoundRestarted(), PartialResponse("Paid.")]
        assert [it.text for it in await second.read("c")][-1] == "Paid."
    assert (bank.standing, len(bank.charges)) == ([5], 1)


async def test_leaving_gives_a_running_tool_its_grace_and_a_sub_agent_goes_on(file):
    bank, runs = Bank(), []

    async def plain() -> str:
        runs.append("began")
        await trio.sleep(0.05)
        return "done"

    def build(store):
        inner = bank.agent(charging(5), tool_call("plain"), "Paid.", tools=[bank.charge, plain])
        rounds = tool_call("cashier", task="Pay"), "Done."
        return bank.agent(*rounds, tools=[inner.as_tool("cashier")], store=store)

    async with file.store() as store:
        async with build(store).background() as runner:
            handle = await runner.start("Pay")
            await eventually(lambda: runs)
        assert ((await Calls(store).get(handle.id)).state, bank.standing) == ("parked", [5])
        async with build(store).background() as runner:
            assert (await (await runner.attach(handle.id)).result()).output == "Done."
    assert (runs, bank.standing, len(bank.charges)) == (["began"], [5], 1)


async def test_on_a_memory_store_leaving_undoes_it(bank):
    async with bank.agent(charging(5), HANG).background() as runner:
        await until(await runner.start("Pay"), AfterToolExecution)
    assert (len(bank.charges), bank.standing) == (1, [])


async def test_a_dead_workers_call_goes_on_with_higher_numbers(place, bank):
    dying = place.store()
    async with place.store() as store:
        logging.disable()
        async with bank.agent(charging(5), ["Pai", HANG], store=dying).background() as ours:
            handle = await ours.start("Pay")
            seen = await until(handle, PartialResponse)
            await dying.aclose()
            async with bank.agent(charging(5), "Paid.", store=store).background() as theirs:
                events = await read(await theirs.attach(handle.id), seen)
        logging.disable(logging.NOTSET)
        await dying.aclose()
    assert [event for _, event in events][:2] == [RoundRestarted(), PartialResponse("Paid.")]
    assert (bank.standing, len(bank.charges)) == ([5], 1)


async def test_an_error_that_may_pass_parks_it_until_it_passes_or_expires(autojump_clock, bank):
    busy = RateLimitError("busy", status=429, retryable=True)
    model = ScriptedModel(charging(5), busy, busy, busy, "Paid.", charging(7), *[busy] * 99)
    agent = Agent(model, tools=[bank.charge], store=MemoryStore(resumable_for=100))
    async with agent.background() as runner:
        began = trio.current_time()
        assert (await (await runner.start("Pay")).result()).output == "Paid."
        assert 7 <= trio.current_time() - began < 9
        with pytest.raises(RateLimitError):
            await (await runner.start("Pay")).result()
    assert bank.standing == [5]


async def test_another_worker_gets_an_error_of_the_same_kind_and_its_outcome(new_store, bank):
    rounds = charging(5), ModelError("bad request", status=400)
    async with (
        bank.agent(*rounds, store=new_store()).background() as ours,
        bank.agent(store=new_store()).background() as theirs,
    ):
        far = await theirs.attach((await ours.start("Pay")).id)
        with pytest.raises(ModelError, match="bad request") as caught:
            await far.result()
        assert (caught.value.status, len(outcome_of(caught.value).undone)) == (400, 1)
        bank.down = ["mail ann"]
    async with bank.agent(mailing("ann"), "Sent.", store=new_store()).background() as ours:
        handle = await ours.start("Write")
        for it in handle, await ours.attach(handle.id):
            with pytest.raises(OnCommitError) as failed:
                await it.result()
            assert failed.value.result.output == "Sent."


async def test_it_refuses_what_another_worker_could_not_make_again(bank):
    async def extra() -> None: ...

    agent = bank.agent("Hello.")
    async with agent.background() as runner:
        for options in (
            {"dependencies": object()},
            {"output": int},
            {"tools": [extra]},
            {"model": ScriptedModel()},
            {"system": lambda invocation: ""},
            {"on_failure": lambda error: None},
        ):
            with pytest.raises(UsageError, match="background call"):
                await runner.start("Hi", **options)
        handle = await runner.start("Hi", tools=[bank.mail], system="Be brief.")
        assert (await handle.result()).output == "Hello."
    assert [spec.name for spec in agent.model.requests[0].tools] == ["mail"]


async def test_its_dependencies_and_tools_are_made_again_from_what_is_stored(store):
    got = []

    @tool(approval=True)
    async def wire(cents: int, context: ToolContext[str]) -> None:
        got.append(context.dependencies)

    bank = Bank()
    agent = bank.agent(
        APPROVAL,
        "Done.",
        tools=[wire, bank.charge],
        store=store,
        dependencies_for=lambda record: f"the account of {record.metadata['user']}",
    )
    async with agent.background() as runner:
        handle = await runner.start("Pay", metadata={"user": "ann"}, tools=[wire])
        with pytest.raises(CallParkedError):
            await handle.result()
        await Calls(store).decide(handle.id, Allow())
        await handle.result()
    assert got == ["the account of ann"]
    assert [spec.name for spec in agent.model.requests[-1].tools] == ["wire"]


async def test_a_rejected_prompt_is_raised_by_start_and_is_not_stored(store):
    async def refuse(text, context):
        return Reject("no")

    agent = Agent(ScriptedModel(), store=store, input_guardrails=[refuse])
    async with agent.background() as runner:
        with pytest.raises(InputRejectedError):
            await runner.start("my secret", call_id="id")
    assert "secret" not in repr(await store.load(["id"]))


async def test_starting_an_id_again_gives_the_same_call(new_store, bank):
    wait, gate = gated()
    rounds, tools = ([charging(5), tool_call("wait")], "Paid."), [bank.charge, wait]
    async with (
        bank.agent(*rounds, tools=tools, store=new_store()).background() as ours,
        bank.agent(*rounds, tools=tools, store=new_store()).background() as theirs,
    ):
        handles = [await runner.start("Pay", call_id="order") for runner in (ours, ours, theirs)]
        await eventually(lambda: bank.charges)
        with pytest.raises(UsageError, match="another prompt"):
            await theirs.start("Pay twice", call_id="order")
        gate.set()
        assert {(await it.result()).output for it in handles} == {"Paid."}
        assert text_of(await read(await theirs.start("Pay", call_id="order"))) == "Paid."
    assert len(bank.charges) == 1


async def test_it_never_joins_the_transaction_around_its_start(bank):
    async with bank.agent(charging(5), "Paid.").background() as runner:
        with pytest.raises(ZeroDivisionError):
            async with transaction():
                await (await runner.start("Pay")).result()
                raise ZeroDivisionError
    assert bank.standing == [5]


async def test_regenerating_replaces_only_the_answer(store, bank):
    model = ScriptedModel(charging(5), "Paid.", "It is paid.")
    async with Agent(model, tools=[bank.charge], store=store).background() as runner:
        first = await runner.start("Pay", conversation="c")
        await first.result()
        await (await runner.regenerate("c", last=first.id)).result()
    assert [it.text for it in await store.read("c")] == ["Pay", "", "paid 5", "It is paid."]


@pytest.mark.parametrize("how", ["leave", "stop"])
async def test_at_any_point_it_is_all_or_nothing(autojump_clock, how):
    async def scenario(point):
        bank, result = Bank(), None
        agent = bank.agent([charging(5), mailing("ann")], charging(7), "Paid.")
        with point:
            async with agent.background() as runner:
                handle = await runner.start("Pay", conversation="c")
                if how == "stop":
                    point.action = (waiting := trio.CancelScope()).cancel
                    with waiting:
                        await handle.result()
                    result = not await handle.stop()
                else:
                    await handle.result()
        committed = statuses(await agent.store.read("c")) == ["ok"] * 3
        assert (bank.standing, bank.mails) == (([5, 7], ["ann"]) if committed else ([], []))
        assert result in (None, committed) and not await Calls(agent.store).list()

    assert await cancellation_sweep(scenario) > 30


async def test_errors_on_any_worker_say_what_stands_and_why(new_store, bank):
    options = {"on_failure": lambda error: Park()}
    agents = [
        bank.agent(charging(5), ModelError("fatal"), store=new_store(), **options) for _ in "ab"
    ]
    async with agents[0].background() as first, agents[1].background() as second:
        started = await first.start("Pay")
        for handle in started, await second.attach(started.id):
            with pytest.raises(CallParkedError) as parked:
                await handle.result()
            assert str(parked.value.__cause__) == "fatal"
            assert [it.name for it in outcome_of(parked.value).standing] == ["charge"]
        await handle.stop()
        with pytest.raises(CallStoppedError) as stopped:
            await handle.result()
        assert [it.name for it in outcome_of(stopped.value).undone] == ["charge"]


async def test_turns_keep_their_order_when_one_waits_out_an_outage(bank, autojump_clock):
    agent = Agent(ScriptedModel(RateLimitError("busy", retryable=True), *"abc"))
    async with agent.background() as runner:
        handles = [await runner.start(prompt, conversation="c") for prompt in "123"]
        for handle in handles:
            await handle.result()
    assert [it.text for it in await agent.store.read("c")] == [*"1a2b3c"]


async def test_a_message_from_another_worker_is_checked_before_it_is_stored(file):
    async def hide(text, context):
        return Reject("no") if "rude" in text else Rewrite(text.replace("4242", "[card]"))

    wait, gate = gated()
    model = ScriptedModel(tool_call("wait"), "Done.")
    async with file.store() as one, file.store() as other:
        agents = [
            Agent(model, tools=[wait], input_guardrails=[hide], store=it) for it in (one, other)
        ]
        async with agents[0].background() as first, agents[1].background() as second:
            handle = await second.attach((await first.start("Go")).id)
            await eventually(lambda: model.requests)
            with pytest.raises(InputRejectedError):
                await handle.send("Something rude")
            await handle.send("Use card 4242 please")
            gate.set()
            assert "Use card [card] please" in [it.text for it in (await handle.result()).messages]
        stored = b"".join(
            path.read_bytes() for path in file.folder.glob("agents.db*") if path.is_file()
        )
    assert b"[card]" in stored and b"rude" not in stored and b"card 4242" not in stored


async def test_it_goes_on_by_itself_when_on_failure_parks_an_error_that_may_pass(autojump_clock):
    model = ScriptedModel(RateLimitError("busy", retryable=True), "Hello.")
    async with Agent(model, on_failure=lambda error: Park(expires_in=600)).background() as runner:
        assert (await (await runner.start("Hi")).result()).output == "Hello."


async def test_the_replay_of_progress_is_bounded_in_bytes():
    async def report(context: ToolContext) -> None:
        for _ in range(100):
            await context.progress("x" * 1000)

    agent = Agent(
        ScriptedModel(tool_call("report"), "Done."),
        tools=[report],
        limits=Limits(buffer_bytes=5000),
    )
    async with agent.background() as runner:
        handle = await runner.start("Go")
        async with handle.events() as events:
            await handle.result()
            assert 0 < sum([type(event) is ToolProgress async for _, event in events]) <= 20


async def test_two_reasons_to_resume_do_not_ask_the_approver_twice(bank, autojump_clock):
    class Slow(MemoryStore):
        async def load(self, ids, /):
            found = await super().load(ids)
            await trio.sleep(0.6)
            return found

    async def approver(request):
        asked.append(request)
        await trio.sleep(1)
        return Park()

    asked, busy = [], RateLimitError("busy", retryable=True, retry_after=0)
    model = ScriptedModel(busy, APPROVAL)
    async with Agent(
        model, tools=bank.tools, approver=approver, store=Slow()
    ).background() as runner:
        handle = await runner.start("Pay")
        await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(handle.decide, {})
        await trio.sleep(10)
    assert len(asked) == 1


async def test_a_reader_elsewhere_gets_the_events_that_are_posted_after_the_commit():
    class Slow(MemoryStore):
        async def post(self, posts, /):
            await trio.sleep(0.2)
            await super().post(posts)

    agent = Agent(ScriptedModel(["All ", "done."]), store=Slow())
    async with agent.background() as first, agent.background() as second:
        handle = await second.attach((await first.start("Go")).id)
        await trio.sleep(0.02)
        assert text_of(await read(handle)) == "All done."
