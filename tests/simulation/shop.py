"""One worker's agents. Their model follows a program, and says what it believes was done."""

import re

import trio

from trio_agents import (
    Agent,
    AssistantMessage,
    Keep,
    Limits,
    ModelError,
    Park,
    ToolContext,
    ToolResultMessage,
    UserMessage,
    VisibleToolError,
    tool,
    transaction,
)
from trio_agents.pipeline import step
from trio_agents.testing import ScriptedModel, tool_call

GRACE = 0.05


def effects_in(text):
    return re.findall(r"(?:paid|queued):n\d+", text)


def believed(messages):
    """The effects of which these messages say that they stand."""
    results = [it for it in messages if type(it) is ToolResultMessage and it.status == "ok"]
    return sorted(effect for it in results for effect in effects_in(it.text))


def model_for(program):
    def answer(request):
        messages = request.messages
        start, task = [
            (at, found[0])
            for at, it in enumerate(messages)
            if type(it) is UserMessage and (found := re.match(r"n\d+", it.text))
        ][-1]
        script = program.scripts[task]
        number = sum(type(it) is AssistantMessage for it in messages[start:])
        if number < len(script.rounds):
            calls = [
                tool_call(name, **{} if task is None else {"task": task})
                for name, task in script.rounds[number]
            ]
            return ["One moment. ", *calls]
        if script.fails:
            script.fails -= 1
            return ["Well, ", ModelError("overloaded", retryable=script.fails == 0)]
        return ["done ", " ".join(believed(messages[start:]))]

    return ScriptedModel(answer, repeat=True)


def _plain_tools(program, reach):
    """`reach` makes a request of the bank."""

    async def pay(task: str, context: ToolContext) -> str:
        await trio.lowlevel.checkpoint()
        answer = reach("charge", task, context.idempotency_key)
        await trio.lowlevel.checkpoint()
        return answer

    async def slow(task: str, context: ToolContext) -> str:
        await trio.sleep(GRACE * 1.5)
        answer = await pay(task, context)
        await trio.sleep(GRACE * 1.5)
        return answer

    async def timeout(task: str, context: ToolContext) -> str:
        await pay(task, context)
        raise TimeoutError

    async def decline(task: str) -> str:
        raise VisibleToolError("declined")

    def threaded(task: str, context: ToolContext) -> str:
        return trio.from_thread.run_sync(reach, "charge", task, context.idempotency_key)

    async def refund(result: str | None, task: str, context: ToolContext) -> None:
        assert result == f"paid:{task}" or (result is None and program.when_unknown)
        await trio.lowlevel.checkpoint()
        reach("refund", task, context.idempotency_key)

    charges = [tool(pay, name="charge"), tool(pay, name="recharge", idempotent=True)]
    charges += [
        tool(pay, name="wire", approval=True),
        *map(tool, [slow, timeout, decline, threaded]),
    ]
    for it in charges:
        it.compensate(
            refund,
            when_unknown=program.when_unknown,
            idempotent=program.idempotent_undo,
            rewind_for=3600,
        )

    @tool
    async def mail(task: str) -> str:
        return f"queued:{task}"

    @mail.on_commit(idempotent=program.idempotent_undo)
    async def send(result: str, task: str, context: ToolContext) -> None:
        await trio.lowlevel.checkpoint()
        reach("mail", task, context.idempotency_key)

    async def nothing(task: str) -> str:
        await trio.lowlevel.checkpoint()
        return "ok"

    others = [tool(nothing, name="note"), tool(nothing, name="look", read_only=True)]
    return [*charges, mail, *others, tool(nothing, name="ask", external=True)]


def _nesting_tools(inner, charge):
    async def by_hand(task: str) -> str:
        return (await inner.run(task, conversation=task)).output

    def from_thread(task: str) -> str:
        return inner.run_sync(task).output

    async def piped(task: str) -> str:
        async def prompt(paid: str) -> str:
            return task

        return f"paid:{task} {await (step(charge) | prompt | inner).invoke(task)}"

    async def block(task: str) -> str:
        async with transaction() as tx:
            return f"{await tx.run(charge, task=task)} {(await inner.run(task)).output}"

    return [inner.as_tool("helper"), by_hand, from_thread, piped, block]


class Shop:
    def __init__(self, program, store, reach):
        async def ask_later(request):
            return Park()

        plain = _plain_tools(program, reach)
        self.charge = plain[0]
        common = {
            "approver": ask_later,
            "limits": Limits(grace=GRACE, tool_concurrency=1 if program.in_order else 8),
            "on_tool_error": (lambda error, call: "It failed.") if program.handles_errors else None,
        }
        model, tools = model_for(program), plain
        inner_store = store if program.inner_store == "same" else None
        for name in ("innermost", "inner"):
            inner = Agent(model, name=name, tools=tools, store=inner_store, **common)
            tools = [*plain, *_nesting_tools(inner, self.charge)]
        second = Agent(model, name="second", tools=tools, **common)
        chosen = {"keep": Keep(), "park": Park(), None: None}[program.on_failure]
        self.agent = Agent(
            model,
            name="shop",
            tools=tools,
            handoffs=[second],
            store=store,
            on_failure=lambda error: chosen,
            **common,
        )
