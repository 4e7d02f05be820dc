"""`trio-agents calls`, on calls that a shop has left in each state."""

import json
import sys
import types
from contextlib import asynccontextmanager, suppress

import pytest
import trio

from tests.support.bank import APPROVAL, Bank, charging, mailing
from tests.support.world import Place, by_round, die_during
from trio_agents import (
    Agent,
    CallParkedError,
    CompensationError,
    ModelError,
    OnCommitError,
    Usage,
    tool,
)
from trio_agents.asyncio import AsyncioAgent
from trio_agents.cli import main
from trio_agents.deltas import Finish
from trio_agents.testing import Pause, tool_call

DOWN = ModelError("down")


@tool(external=True)
async def locate(order: int) -> str:
    """Ask the warehouse."""


class Shop:
    """The user's program, as the module `shop`, and the command beside it."""

    def __init__(self, place, monkeypatch, capsys):
        self.place, self.bank, self._capsys = place, Bank(), capsys
        self.module = types.ModuleType("shop")
        self.module.agent = lambda: self.agent()
        monkeypatch.setitem(sys.modules, "shop", self.module)
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setenv("TRIO_AGENTS_STORE", place.address)
        monkeypatch.setenv("LOGNAME", "dana")

    def agent(self, *rounds, **options):
        tools = [*self.bank.tools, locate]
        return self.bank.agent(*rounds, store=self.place.store(**options), tools=tools)

    def call(self, id, *rounds, prompt="go", **options):
        async def make():
            agent = self.agent(*rounds)
            async with agent.store:
                with suppress(CallParkedError, CompensationError, OnCommitError):
                    await agent.run(prompt, call_id=id, **options)

        trio.run(make)

    def resume(self, id, *rounds):
        async def resume():
            agent = self.agent(*rounds)
            async with agent.store:
                return await agent.resume(id)

        return trio.run(resume)

    def __call__(self, *words, code=0):
        assert main(["calls", *words]) == code
        return "".join(self._capsys.readouterr())

    def record(self, id):
        return json.loads(self("show", id, "--json"))

    def listed(self, *words):
        return [json.loads(line)["id"] for line in self("--json", *words).splitlines()]


@pytest.fixture
def shop(file, monkeypatch, capsys):
    return Shop(file, monkeypatch, capsys)


@pytest.fixture
def each_shop(place, monkeypatch, capsys):
    return Shop(place, monkeypatch, capsys)


def test_lists_by_state(each_shop):
    shop = each_shop
    shop.call("early", "Done.")
    assert shop() == "No call is open or unsettled.\n"
    shop.bank.down = ["refund", "mail ada"]
    shop.call("waits", APPROVAL, conversation="c")
    shop.call("approved", APPROVAL)
    shop.call("stuck", charging(5), DOWN)
    shop.call("unsent", mailing("ada"), "Done.")
    shop("approve", "approved")
    rows = {
        row.split()[0]: " ".join(row.split()[1:2] + row.split()[5:])
        for row in shop().split("\n")[1:-1]
    }
    assert rows == {
        "waits": "parked wire (awaiting_approval)",
        "approved": "decided",
        "stuck": "unsettled charge (undo_failed)",
        "unsent": "committed mail (action_failed)",
    }
    assert shop.listed("--state", "decided") == ["approved"]
    assert shop.listed("--state", "unsettled") == ["stuck", "unsent"]
    assert shop.listed("--state", "committed") == ["early", "unsent"]
    assert shop.listed("--conversation", "c") == ["waits"]
    assert shop("--state", "dead") == "No call is dead.\n"


def test_show_has_all_that_is_known_and_nothing_that_acts_on_a_terminal(shop):
    spent = [APPROVAL, Usage(100, 20, cost=0.0125), Finish("tool_calls")]
    rounds = mailing("\x1b[2Jada\u202e"), spent
    shop.call("id", *rounds, prompt="Pay\nup \x1b[2J", metadata={"user": 7})
    shop("approve", "id", "--by", "the manager")
    shown = [" ".join(line.split()) for line in shop("show", "id").splitlines()]
    assert {"state decided", "prompt Pay up", 'metadata {"user":7}', "cost $0.0125"} <= {*shown}
    assert {"tokens 100 in, 20 out", "decision allow, by the manager"} <= {*shown}
    assert r'tool mail {"to":"\u001b[2Jada\u202e"}' in shown
    assert all(line.isprintable() for line in shown)
    record = shop.record("id")
    assert (record["decided"], record["usage"]["cost"]) == (True, 0.0125)
    assert shop("show", "id", "--json").isascii()


def test_decisions_are_recorded_with_who_made_them(each_shop):
    shop, rounds = each_shop, ([APPROVAL, APPROVAL], "Done.")
    shop.call("id", *rounds)
    first, second = [tool["call"]["id"] for tool in shop.record("id")["tools"]]
    assert "still has wire (awaiting_approval)" in shop("approve", "id", "--tool-call", first)
    denied = shop("deny", "id", "--tool-call", second, "--reason", "Not today.", "--by", "lee")
    assert "goes on when" in denied
    assert [tool["decided_by"] for tool in shop.record("id")["tools"]] == ["dana", "lee"]
    assert "Not today." in shop.resume("id", *rounds).tool_executions[1].message.text
    assert shop.bank.standing == [9000]
    assert "not parked" in shop("approve", "id", code=2)


@pytest.mark.parametrize(
    ("words", "told"),
    [(["--text", "shelf 4"], "shelf 4"), (["--value", '{"shelf": 4}'], '{"shelf":4}')],
)
def test_answers_an_external_tool(shop, words, told):
    rounds = tool_call("locate", order=1), "Done."
    shop.call("id", *rounds)
    assert "locate (awaiting_answer)" in shop()
    assert "--text" in shop("answer", "id", "--value", "shelf 4", code=2)
    shop("approve", "id", code=2)
    shop("answer", "id", *words)
    assert shop.resume("id", *rounds).tool_executions[0].message.text == told


def test_retries_an_undo(each_shop):
    shop = each_shop
    shop.bank.down = ["refund"] * 2
    shop.call("id", charging(5), DOWN)
    assert "refund is down" in shop("retry", "id", "--agent", "shop:agent", code=4)
    assert "is undone" in shop("retry", "id", "--agent", "shop:agent")
    assert (shop.bank.standing, shop.listed()) == ([], [])
    assert shop("show", "id").count("asked to retry, by dana") == 2


def test_retries_a_commit_action_with_no_store_named(shop, monkeypatch):
    @asynccontextmanager
    async def opened():
        agent = shop.agent()
        async with agent.store:
            yield agent

    shop.bank.down, shop.module.opened = ["mail ada"] * 2, opened
    shop.call("id", mailing("ada"), "Done.")
    monkeypatch.delenv("TRIO_AGENTS_STORE")
    assert "committed, but" in shop("retry", "id", "--agent", "shop:opened", code=6)
    record = json.loads(shop("retry", "id", "--agent", "shop:opened", "--json"))
    assert (record["state"], shop.bank.mails) == ("committed", ["ada"])


def test_abandons(shop):
    for id in ("one", "two"):
        shop.call(id, charging(5), APPROVAL)
    shop.call("over", charging(7), "Done.")
    assert "is undone" in shop("abandon", "one", "--agent", "shop:agent")
    shop.bank.down = ["refund"]
    assert "not undone" in shop("abandon", "two", "--agent", "shop:agent", code=4)
    assert "stands" in shop("abandon", "over", "--agent", "shop:agent", code=2)
    assert shop.bank.standing == [5, 7]


def test_an_agent_on_another_store_than_the_named_one_does_nothing(shop, tmp_path):
    shop.call("id", charging(5), APPROVAL)
    shop.place = Place(tmp_path, str(tmp_path / "production.db"))
    shop.call("id", charging(7), APPROVAL)
    assert "another store" in shop("abandon", "id", "--agent", "shop:agent", code=2)
    assert shop.bank.standing == [5, 7]


def test_an_asyncio_agent_is_undone_on_asyncio(shop):
    import asyncio

    tries = []

    @tool
    async def book() -> None: ...

    @book.compensate
    async def unbook(result):
        tries.append(await asyncio.sleep(0.001))
        if len(tries) == 1:
            raise OSError("down")

    model = by_round(tool_call("book"), DOWN)
    shop.module.agent = agent = AsyncioAgent(model, tools=[book], store=shop.place.store())
    with pytest.raises(CompensationError):
        asyncio.run(agent.run("go", call_id="id"))
    assert "is undone" in shop("retry", "id", "--agent", "shop:agent")
    assert len(tries) == 2


def test_resolves(each_shop):
    async def die():
        agent = shop.agent(charging(7), Pause(600), resumable_for=0)
        async with die_during(agent, call_id="dead"):
            pass

    shop = each_shop
    shop.bank.down = ["refund"]
    shop.call("stuck", charging(5), DOWN)
    trio.run(die)
    assert "new attempt with this id may repeat charge" in shop("resolve", "stuck")
    for action in ("retry", "abandon"):
        told = shop(action, "stuck", "--agent", "shop:agent")
        assert "has not undone charge (undo_failed)" in told and 5 in shop.bank.standing
    assert "resolved, by dana" in shop("show", "stuck")
    assert "by force" in shop("resolve", "dead", code=2)
    shop("resolve", "dead", "--force")
    assert shop.listed() == []


def test_backs_up_to_a_new_file(each_shop, tmp_path):
    shop, copy = each_shop, str(tmp_path / "copy.db")
    if shop.place.is_postgres:
        assert "pg_dump" in shop("backup", copy, code=2)
        return
    shop.call("id", APPROVAL)
    shop("backup", copy)
    shop("deny", "id")
    assert "exists already" in shop("backup", copy, code=1)
    assert "no/copy.db" in shop("backup", str(tmp_path / "no/copy.db"), code=1)
    assert "awaiting_approval" in shop("--store", copy)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("show", "a call id"),
        ("show other", "no call 'other'"),
        ("list id", "no call id"),
        ("backup", "a file"),
        ("answer id", "--value"),
        ("retry id", "--agent"),
        ("retry id --agent shop:agent", "resume or abandon"),
        ("retry id --agent shop:agent --tool-call x", "no --tool-call"),
        ("retry other --agent shop:agent", "no call 'other'"),
        ("retry id --agent shop:__name__", "not an Agent"),
        ("abandon id --agent shop:stranger", "belongs to"),
        ("abandon id --agent shop:storeless", "another store"),
        ("approve id --state parked", "no --state"),
        ("approve id --tool-call=", "empty"),
        ("--store typo.db", "no file"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(shop, words, message):
    shop.module.stranger = Agent(by_round(), store=shop.place.store())
    shop.module.storeless = Agent(by_round())
    shop.call("id", APPROVAL)
    before = shop.record("id")
    [line] = shop(*words.split(), code=2).splitlines()
    assert message in line and shop.record("id") == before
