"""A bank that replays a known idempotency key as Stripe does, and the tools of a shop on it."""

import trio

from tests.support.world import by_round
from trio_agents import Agent, Park, ToolContext, tool
from trio_agents.testing import tool_call


def charging(cents):
    return tool_call("charge", cents=cents)


def mailing(to):
    return tool_call("mail", to=to)


APPROVAL = tool_call("wire", cents=9000)


async def ask_later(request):
    return Park()


async def eventually(condition, seconds=20):
    with trio.fail_after(seconds):
        while not await _value(condition()):  # noqa: ASYNC110 (nothing signals it)
            await trio.sleep(0.005)


async def _value(result):
    return await result if hasattr(result, "__await__") else result


class Bank:
    """`down` has the names of what is to fail, once for each time that it is there."""

    def __init__(self, *, seconds=0, rewind_for=3600, **undo):
        self.charges, self.refunds, self.mails, self.down = {}, [], [], []

        async def pay(cents: int, context: ToolContext) -> str:
            await trio.sleep(seconds)
            self.charges.setdefault(context.idempotency_key, cents)
            self._fail_if_down("charge")
            return f"paid {cents}"

        async def refund(result: str | None, context: ToolContext) -> None:
            await trio.lowlevel.checkpoint()
            self._fail_if_down("refund")
            if context.idempotency_key in self.charges:
                self.refunds.append(context.idempotency_key)

        self.charge, self.wire = tool(pay, name="charge"), tool(pay, name="wire", approval=True)
        for it in self.charge, self.wire:
            it.compensate(refund, rewind_for=rewind_for, **undo)

        @tool
        async def mail(to: str) -> str:
            """Queue an email."""
            return "queued"

        @mail.on_commit(idempotent=undo.get("idempotent", False))
        async def send(result: str, to: str, context: ToolContext) -> None:
            await trio.lowlevel.checkpoint()
            self._fail_if_down(f"mail {to}")
            self.mails.append(to)

        self.mail = mail
        self.tools = [self.charge, self.wire, mail]

    def _fail_if_down(self, name):
        if name in self.down:
            self.down.remove(name)
            raise OSError(f"{name} is down")

    @property
    def standing(self):
        return sorted(cents for key, cents in self.charges.items() if key not in self.refunds)

    def agent(self, *rounds, **options):
        options = {"name": "shop", "tools": self.tools, "approver": ask_later} | options
        return Agent(by_round(*rounds), **options)
