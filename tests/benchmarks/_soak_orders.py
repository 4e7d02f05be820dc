"""The soak's second kind of call: an order, which meets every feature that outlasts a round."""

import random
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import trio

import trio_agents as ta
from trio_agents.files import FileTools
from trio_agents.testing import Pause, ScriptedModel, tool_call

chance, seen = random.Random(3), Counter()
held, mailed = defaultdict(set), Counter()
MORE = "And one more thing."


@ta.tool
async def hold(order: str, context: ta.ToolContext) -> None:
    await context.remember(order)
    held[order].add(context.idempotency_key)


@hold.compensate(when_unknown=True, idempotent=True, rewind_for=3600)
async def release(result: None, order: str, context: ta.ToolContext) -> None:
    if chance.random() < 0.05:
        raise OSError("try again")
    held[order].discard(context.idempotency_key)


@ta.tool(approval=lambda arguments: arguments["ask"])
async def mail(order: str, ask: bool) -> None: ...


@mail.on_commit(idempotent=True)
async def send(result: None, order: str) -> None:
    if chance.random() < 0.05:
        raise OSError("try again")
    mailed[order] += 1


async def park(request):
    return ta.Park()


class Model(ScriptedModel):
    def __init__(self):
        super().__init__(self.answer, repeat=True)

    def answer(self, request):
        self.requests.clear()
        order, *wishes = request.messages[0].text.split()
        rounds = [
            [
                tool_call("hold", order=order),
                *[tool_call("write_file", path=order, text="a")] * ("file" in wishes),
            ],
            [tool_call("transfer_to_clerk")] * ("handoff" in wishes),
            [tool_call("mail", order=order, ask="approval" in wishes)] * ("mail" in wishes),
        ]
        done = sum(bool(getattr(it, "tool_calls", ())) for it in request.messages)
        steps = [*filter(None, rounds), ["Do", Pause(0), "ne."]][done]
        if chance.random() < 0.04:
            steps = [ta.ModelError("down", retryable=chance.random() < 0.5)]
        return [Pause(chance.random() * 0.01), *steps]


class Orders:
    """`runner` is to be set, to one of `agent`."""

    def __init__(self, store, folder):
        self.store, self.folder = store, Path(folder)
        options = {"tools": [hold, mail, FileTools(folder)], "approver": park, "store": store}
        clerk = ta.Agent(Model(), name="clerk", **options)
        self.agent = ta.Agent(Model(), name="desk", handoffs=[clerk], **options)

    async def directly(self, prompt, order, sent):
        try:
            async with self.agent.stream(prompt, conversation=order, call_id=order) as events:
                with suppress(ta.CallStoppedError):
                    if chance.random() < 0.3:
                        await events.send(MORE)
                        sent.append(MORE)
                async for _ in events:
                    pass
        except ta.CallParkedError:
            seen["parked"] += 1
            if chance.random() < 0.8:
                await self.agent.resume(order, ta.Allow())

    async def in_background(self, prompt, order, sent):
        handle = await self.runner.start(prompt, conversation=order, call_id=order)
        with suppress(ta.CallStoppedError):
            if chance.random() < 0.3:
                await handle.send(MORE)
                sent.append(MORE)
        try:
            async with handle.events() as events:
                async for _ in events:
                    if chance.random() < 0.02:
                        await handle.stop()
        except ta.CallParkedError:
            seen["parked"] += 1
            await handle.decide(ta.Allow())
            await (await self.runner.attach(order)).result()

    async def in_transaction(self, prompt, order, sent):
        async with ta.transaction(store=self.store):
            await self.agent.run(prompt.replace("approval", ""), conversation=order)
            if chance.random() < 0.2:
                raise ta.ModelError("a change of mind")

    async def one(self, order):
        wishes = [it for it in ("file", "handoff", "mail", "approval") if chance.random() < 0.5]
        way, sent = chance.choice([self.directly, self.in_background, self.in_transaction]), []
        patience = chance.random() ** 2 * 2 if chance.random() < 0.2 else 600
        with trio.move_on_after(patience) as scope, suppress(ta.ModelError, ta.CallStoppedError):
            await way(" ".join([order, *wishes]), order, sent)
        assert patience < 600 or not scope.cancelled_caught, f"{order} hangs"
        record = await ta.Calls(self.store).get(order)
        # A background call that nobody waited for may still be in its commit actions.
        if record and (scope.cancelled_caught or record.state not in ("committed", "undone")):
            await (await self.runner.attach(order)).stop()
        history = await self.store.read(order)
        results = [it for it in history if isinstance(it, ta.ToolResultMessage)]
        asked = [call.id for it in history for call in getattr(it, "tool_calls", ())]
        assert asked == [it.call_id for it in results]
        committed = any(it.name == "hold" and it.status == "ok" for it in results)
        seen[f"{way.__name__}, {'committed' if committed else 'undone'}"] += 1
        assert mailed.pop(order, 0) == (committed and "mail" in wishes), order
        if committed:
            assert history[-1].text == "Done.", order
            assert [it.text for it in history if it.text == MORE] == sent or scope.cancelled_caught
            seen["steered"] += len(sent)
        if rewinds := committed and chance.random() < 0.3:
            rewound = await self.agent.rewind(order, force=True)
            assert [it.name for it in rewound.standing] == ["mail"] * ("mail" in wishes), order
            seen["rewound"] += 1
        stands = committed and not rewinds
        assert len(held.pop(order, ())) == stands, order
        assert (self.folder / order).exists() == (stands and "file" in wishes), order
        (self.folder / order).unlink(missing_ok=True)
        await self.store.delete(order)
