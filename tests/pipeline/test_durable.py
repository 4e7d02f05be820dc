"""A pipeline is a transaction: its tool steps are journaled, and act on commit."""

import pytest

from tests.support.trips import Ledger
from trio_agents import Agent, OnCommitError, Park, ToolContext, UsageError, tool
from trio_agents.pipeline import parallel, step
from trio_agents.stores import SQLiteStore
from trio_agents.testing import ScriptedModel, tool_call


def crash_into(copy, store):
    """A step that leaves in `copy` what a `kill -9` at that moment would leave."""

    async def crash(whole):
        await store.backup(copy)
        raise ZeroDivisionError

    return crash


def booking(ledger, store, **options):
    model = ScriptedModel(tool_call("book", item="agent"), "after")
    return Agent(model, tools=[ledger.book], store=store, **options)


@pytest.mark.parametrize("reached_agent", [False, True])
async def test_tool_steps_on_each_side_of_a_durable_agent_are_recovered(reached_agent, tmp_path):
    ledger, later = Ledger(), Ledger()
    async with SQLiteStore(tmp_path / "live.db") as store:
        agent, crash = booking(ledger, store, name="desk"), crash_into(tmp_path / "dead.db", store)
        middle = agent | step(ledger.book) | crash if reached_agent else crash | parallel(x=agent)
        with pytest.raises(ZeroDivisionError):
            await (ledger.book | middle).invoke("before")
    async with SQLiteStore(tmp_path / "dead.db") as store:
        report = await booking(later, store, name="desk").recover()
    assert later.undone == (["after", "agent", "before"] if reached_agent else ["before"])
    assert len(report.undone) == 1


async def test_a_store_and_metadata_serve_a_pipeline_with_no_agent(tmp_path):
    refunds = []

    @tool
    async def charge(amount: int) -> str:
        """Charge."""
        return "paid"

    @charge.compensate
    async def refund(result: str, amount: int, context: ToolContext[str]) -> None:
        refunds.append((context.dependencies, amount))

    async with SQLiteStore(tmp_path / "live.db") as store:
        with pytest.raises(ZeroDivisionError):
            await (step(charge) | crash_into(tmp_path / "dead.db", store)).invoke(
                5, store=store, dependencies="live", metadata={"account": "ada"}
            )
    async with SQLiteStore(tmp_path / "dead.db") as store:
        await Agent(
            ScriptedModel(),
            tools=[charge],
            store=store,
            dependencies_for=lambda record: record.metadata["account"],
        ).recover()
    assert refunds == [("live", 5), ("ada", 5)]


@pytest.mark.parametrize("text", ["7", "seven", "13"])
async def test_a_commit_action_runs_only_if_the_pipeline_commits(text):
    sent = []

    @tool
    async def mail(text: str) -> str:
        """Queue a mail."""
        return text

    @mail.on_commit
    async def send(result: str) -> None:
        if result == "13":
            raise OSError("no mail server")
        sent.append(result)

    try:
        outcome = await (step(mail) | int).invoke(text)
    except ValueError:
        outcome = "undone"
    except OnCommitError as error:
        outcome = error.result.output
    assert (outcome, sent) == {"7": (7, ["7"]), "seven": ("undone", []), "13": (13, [])}[text]


async def test_a_step_cannot_park():
    async def approver(request):
        return Park()

    ledger = Ledger()
    asking = step(tool(ledger.book.function, approval=True), approver=approver)
    with pytest.raises(UsageError, match="cannot park"):
        await (ledger.book | asking).invoke("a")
    assert ledger.booked == ledger.undone == ["a"]
