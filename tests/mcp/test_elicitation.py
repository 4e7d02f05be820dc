"""A server's questions to the user, and sign-ins. The time that they take is not silence."""

from types import SimpleNamespace

import pytest
import trio

pytest.importorskip("mcp.client")

import httpx2
from mcp import types
from mcp.server.lowlevel import Server
from mcp.shared.message import SessionMessage

from tests.mcp.airline import Airline, text
from tests.mcp.connect import in_memory, listening, replying
from trio_agents import Agent, BlockingComponentError, UsageError
from trio_agents.mcp import MCPServerError, MCPTools
from trio_agents.mcp._waits import current_wait
from trio_agents.testing import ScriptedModel, cancellation_sweep, tool_call

FORM = {
    "type": "object",
    "properties": {"seat": {"type": "string"}, "bags": {"type": "integer", "default": 1}},
    "required": ["seat"],
}


async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="book", input_schema={"type": "object"})])


async def ask_in_2025(context, params):
    await trio.sleep(0.01)  # So that calls made together are all open by then.
    current_wait.set(None)  # In memory, the client's context would come along with the question.
    answer = await context.session.elicit_form("Which seat?", FORM, context.request_id)
    return text(f"{answer.action} {answer.content}")


async def ask_in_2026(context, params):
    if answer := (params.input_responses or {}).get("seat"):
        return text(f"{answer.action} {answer.content}")
    question = types.ElicitRequestFormParams(message="Which seat?", requested_schema=FORM)
    return types.InputRequiredResult(input_requests={"seat": types.ElicitRequest(params=question)})


def asking(era, handler):
    if era == 2026:
        return in_memory(
            Server("a", on_list_tools=list_tools, on_call_tool=ask_in_2026), on_elicitation=handler
        )
    server = Server("a", on_list_tools=list_tools, on_call_tool=ask_in_2025)

    async def run(read, write, options):
        probe = (await read.receive()).message
        error = types.ErrorData(code=types.METHOD_NOT_FOUND, message="")
        await write.send(
            SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=probe.id, error=error))
        )
        await server.run(read, write, server.create_initialization_options())

    return in_memory(
        SimpleNamespace(run=run, create_initialization_options=dict), on_elicitation=handler
    )


async def book(server, user="kim"):
    agent = Agent(ScriptedModel(tool_call("book"), "Done."), tools=[server])
    return (await agent.run("Go", dependencies=user)).tool_executions[0].message.text


@pytest.fixture(params=[2025, 2026])
def era(request):
    return request.param


@pytest.mark.parametrize(
    ("given", "told"),
    [
        ({"seat": "1A"}, "accept {'bags': 1, 'seat': '1A'}"),
        (False, "decline None"),
        (None, "cancel None"),
    ],
)
async def test_the_user_may_take_longer_than_the_timeout(autojump_clock, era, given, told):
    async def handler(question):
        assert (question.message, question.schema) == ("Which seat?", FORM)
        assert question.context.dependencies == "kim"
        await trio.sleep(3600)
        return given

    async with asking(era, handler) as server:
        assert await book(server) == told


async def test_a_question_is_never_put_down_to_another_user(autojump_clock, era, caplog):
    async def handler(question):
        await trio.sleep(1)
        return {"seat": question.context.dependencies}

    async def ask_for(user):
        seats[user] = await book(server, user)

    seats = {}
    async with asking(era, handler) as server, trio.open_nursery() as nursery:
        for user in ("kim", "lee"):
            nursery.start_soon(ask_for, user)
    assert "lee" not in seats["kim"] and "kim" not in seats["lee"]
    assert era == 2025 or ("kim" in seats["kim"] and "lee" in seats["lee"])
    assert era == 2026 or "dismissed, as it does not say for which call" in caplog.text
    assert "on_elicitation failed" not in caplog.text


async def test_a_handlers_mistake_fails_the_call(era):
    async def wrong(question):
        return {"seat": 12}

    async with asking(era, wrong) as server:
        with pytest.raises(UsageError, match=r"\$\.seat"):
            await book(server)
    with pytest.raises(BlockingComponentError):
        asking(era, lambda question: True)


async def test_sweep_the_handler_ends_with_its_call(autojump_clock, era):
    async def handler(question):
        open_questions.append(question)
        try:
            await trio.sleep(100)
        finally:
            open_questions.remove(question)
        return False

    async def scenario(point):
        with point:
            await server.call("book")
        await trio.sleep(1)
        assert not open_questions

    open_questions = []
    async with asking(era, handler) as server:
        assert await cancellation_sweep(scenario) > 10


async def test_a_refusal_until_a_page_is_visited():
    async def handler(question):
        visited.append(question.url)
        return True

    visit = {"mode": "url", "message": "Pay", "url": "https://example.com/p", "elicitationId": "1"}
    refusal = {"error": {"code": -32042, "message": "Visit", "data": {"elicitations": [visit]}}}
    replies, visited = {"tools/list": {"tools": [{"name": "book"}]}, "tools/call": refusal}, []
    async with replying(replies) as server:
        assert visit["url"] in await book(server)
    async with replying(replies, on_elicitation=handler) as server:
        server.compensate("book")(lambda result: pytest.fail("there is nothing to undo"))
        assert "call it again" in await book(server)
    assert visited == [visit["url"]]


async def test_a_sign_in_may_take_longer_than_the_timeout(mock_clock):
    class SlowSignIn(httpx2.Auth):
        signed_in = False

        async def async_auth_flow(self, request):
            if not self.signed_in:
                mock_clock.jump(3600)
                await trio.lowlevel.checkpoint()
                self.signed_in = True
            request.headers["authorization"] = "Bearer a"
            yield request

    async def stay_silent():
        await airline.waiting.wait()
        mock_clock.jump(121)

    airline, auth, mock_clock.rate = Airline(), SlowSignIn(), 1
    async with (
        listening(airline.server, token="Bearer a") as url,
        MCPTools.http(url, auth=auth) as server,
        trio.open_nursery() as nursery,
    ):
        auth.signed_in = False
        assert await server.call("seats") == "seats: []"
        nursery.start_soon(stay_silent)
        with pytest.raises(MCPServerError, match="silent"):
            await server.call("wait")
