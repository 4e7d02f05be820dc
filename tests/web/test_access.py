import httpx
import pytest
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from tests.web.support import FOREVER, PATHS, TOKEN, Client, served, until
from trio_agents import Agent, DefinitionError, ToolContext, UsageError, UserMessage
from trio_agents.testing import ScriptedModel, tool_call
from trio_agents.web import AgentApp, User, serve

BEARER = {"authorization": f"Bearer {TOKEN}"}
ELSEWHERE = "192.0.2.7"  # Only ever a label on a request that is handed straight to the app.


def agent():
    return Agent(ScriptedModel("hi", repeat=True))


def client_of(app, peer="127.0.0.1"):
    transport = httpx.ASGITransport(app, client=(peer, 1))
    return Client(transport=transport, base_url="http://localhost:8000")


@pytest.mark.parametrize(
    ("options", "peer", "headers", "status"),
    [
        ({}, "127.0.0.1", {}, 200),
        ({}, "::ffff:127.0.0.1", {"host": "[::1]:8000"}, 200),
        ({}, ELSEWHERE, {}, 403),
        ({}, "127.0.0.1", {"x-forwarded-for": f"127.0.0.1, {ELSEWHERE}"}, 403),
        ({}, "127.0.0.1", {"forwarded": f"for={ELSEWHERE}"}, 403),
        ({}, "127.0.0.1", {"host": "localhost.example"}, 403),
        ({}, "127.0.0.1", {"host": "[bad"}, 403),
        ({}, "127.0.0.1", {"host": ELSEWHERE}, 403),
        ({}, "127.0.0.1", {"origin": "http://localhost:8000"}, 200),
        ({}, "127.0.0.1", {"origin": "http://localhost:3000"}, 403),
        ({}, "127.0.0.1", {"origin": "null"}, 403),
        ({"allowed_hosts": ["App.example"]}, "127.0.0.1", {"host": "app.example:80"}, 200),
        ({"allowed_hosts": ["app.example"]}, ELSEWHERE, {"host": "app.example"}, 403),
        ({"token": TOKEN}, "127.0.0.1", {}, 401),
        ({"token": TOKEN}, ELSEWHERE, {"authorization": b"Bearer \xe9"}, 401),
        ({"token": TOKEN}, ELSEWHERE, BEARER | {"host": ELSEWHERE}, 200),
        ({"token": TOKEN}, ELSEWHERE, BEARER | {"host": "app.example"}, 403),
        ({"token": TOKEN}, ELSEWHERE, BEARER | {"origin": "https://other.example"}, 403),
    ],
)
async def test_who_gets_in(options, peer, headers, status):
    async with client_of(AgentApp(agent(), **options), peer) as client:
        for path in PATHS:
            assert (await client.ask(path, headers=headers)).status_code == status
        for path in ("/stop", "/history", "/conversations", "/retry", "/delete"):
            response = await client.post(path, json={"conversation": "c"}, headers=headers)
            assert response.status_code == status
        assert (await client.get("/ai-sdk/c/messages", headers=headers)).status_code == status


async def test_an_allowed_origin_gets_cors():
    origin = "http://localhost:3000"
    async with client_of(AgentApp(agent(), token=TOKEN, allowed_origins=[origin + "/"])) as client:
        asks = {"origin": origin, "access-control-request-method": "POST"}
        preflight = await client.options("/ai-sdk", headers=asks)
        response = await client.ask("/ai-sdk", headers=BEARER | {"origin": origin})
    for it in (preflight, response):
        assert (it.status_code, it.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", ELSEWHERE])
async def test_another_address_is_refused_without_credentials(host, monkeypatch):
    monkeypatch.setattr("trio_agents.web._serve._listen", lambda *_: pytest.fail("it listened"))
    with pytest.raises(UsageError, match="token"):
        await serve(agent(), host=host)


@pytest.mark.parametrize(
    "options",
    [
        {"token": ""},
        {"token": " " * 20},
        {"allowed_hosts": "app.example"},
        {"allowed_origins": ["*"]},
        {"max_calls": 0},
        {"auth": lambda request: "ada"},
    ],
)
def test_unsafe_options_are_refused(options):
    with pytest.raises((DefinitionError, UsageError)):
        AgentApp(agent(), **options)


@pytest.mark.parametrize(
    ("gives", "status"),
    [(None, 401), ("", 401), (True, 500), (HTTPException(403), 403), (KeyError("secret"), 500)],
)
async def test_an_auth_hook_that_names_nobody_lets_nobody_in(gives, status):
    async def auth(request):
        if isinstance(gives, Exception):
            raise gives
        return gives

    async with client_of(AgentApp(agent(), auth=auth)) as client:
        response = await client.ask("/run")
    assert response.status_code == status and "secret" not in response.text


async def test_users_cannot_reach_each_others_conversations():
    async def auth(request):
        return User(
            request.headers["user"], dependencies=f"the account of {request.headers['user']}"
        )

    async def whose(context: ToolContext) -> str:
        return context.dependencies

    model = ScriptedModel(tool_call("whose"), "noted", "hello", "hello", FOREVER)
    shared = Agent(model, tools=[whose])
    await shared.store.add("b/c", [UserMessage("the program's own")])
    ada, bob = {"user": "a"}, {"user": "a/b"}
    async with served(shared, auth=auth) as client, trio.open_nursery() as nursery:
        await client.ask("/run", "private", "b/c", headers=ada)
        assert model.requests[1].messages[-1].text == "the account of a"
        for conversation in ("c", "b/c"):
            seen = await client.post("/history", json={"conversation": conversation}, headers=bob)
            assert seen.json()["messages"] == []
            await client.ask("/run", "mine", conversation, headers=bob)
            assert [message.text for message in model.requests[-1].messages] == ["mine"]
        nursery.start_soon(lambda: client.ask("/run", "wait", "b/c", headers=ada))
        await until(lambda: len(model.requests) == 5)
        for user, stopped in ((bob, 0), (ada, 1)):
            response = await client.post("/stop", json={"conversation": "b/c"}, headers=user)
            assert response.json() == {"stopped": stopped}


async def test_it_can_be_mounted():
    site = Starlette(routes=[Mount("/agent", AgentApp(agent()))])
    async with client_of(site) as client:
        page = await client.get("/agent", follow_redirects=True)
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert (await client.get(page.url.join("chat.js"))).status_code == 200
        assert (await client.post("/agent/run", json={"prompt": "go"})).json()["output"] == "hi"
    async with client_of(AgentApp(agent(), page=False)) as client:
        assert (await client.get("/")).status_code == 404
