"""The client that `@modelcontextprotocol/conformance` runs: `ours` or `sdk`, then a URL."""

import json
import os
import sys

import httpx2
import trio
from mcp import Client, types
from mcp.client import oauth
from mcp.client.auth import OAuthClientProvider
from mcp.client.auth.extensions.client_credentials import SignedJWTParameters
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from trio_agents import Agent
from trio_agents.mcp import MCPTools
from trio_agents.testing import ScriptedModel, tool_call

WHOSE, URL = sys.argv[1:]
SCENARIO = os.environ["MCP_CONFORMANCE_SCENARIO"]
GIVEN = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
ARGUMENTS = {"add_numbers": {"a": 2, "b": 3}}
# The suite expects this as a client's id. Nobody fetches it.
CLIENT_DOCUMENT = "https://conformance-test.local/client-metadata.json"


async def stay_on_loopback(request):
    assert request.url.host in ("localhost", "127.0.0.1")


def web():
    hooks = {"request": [stay_on_loopback]}
    return httpx2.AsyncClient(event_hooks=hooks, trust_env=False)


async def issuer():
    path = f"/.well-known/oauth-protected-resource{httpx2.URL(URL).path}"
    async with web() as client:
        return (await client.get(httpx2.URL(URL).join(path))).json()["authorization_servers"][0]


async def exchange_id_token(grant):
    form = {
        "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
        "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
        "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
        "subject_token": GIVEN["idp_id_token"],
        "client_id": GIVEN["idp_client_id"],
        "audience": await issuer(),
        "resource": URL,
    }
    async with web() as client:
        return (await client.post(GIVEN["idp_token_endpoint"], data=form)).json()["access_token"]


def older_auth():
    """The SDK's provider from before `BrowserAuth`, which programs may still pass."""
    kept = {}

    class Storage:
        async def get_tokens(self): ...
        async def set_tokens(self, tokens): ...
        async def get_client_info(self): ...
        async def set_client_info(self, info): ...

    async def redirect(url):
        async with web() as client:
            kept.update(httpx2.URL((await client.get(url)).headers["location"]).params)

    async def callback():
        return AuthorizationCodeResult(code=kept["code"], state=kept["state"])

    metadata = OAuthClientMetadata(redirect_uris=["http://localhost/callback"])
    return OAuthClientProvider(URL, metadata, Storage(), redirect, callback)


async def make_auth(nursery):
    async def browse(url):
        async with web() as client:
            await client.get(url, follow_redirects=True)

    async def open_url(url):
        nursery.start_soon(browse, url)

    if "endpoint-auth-post" in SCENARIO:
        return older_auth()
    settings = {}
    if "client_id" in GIVEN:
        id, secret = GIVEN["client_id"], GIVEN.get("client_secret")
        key = GIVEN.get("private_key_pem")
        signed = key and SignedJWTParameters(
            issuer=id, subject=id, signing_key=key, signing_algorithm=GIVEN["signing_algorithm"]
        )
        settings["client"] = oauth.RegisteredClient(
            issuer=await issuer(),
            client_id=id,
            client_secret=secret,
            assertion_provider=signed and signed.create_assertion_provider(),
        )
    if "client-credentials" in SCENARIO:
        settings.update(grant=oauth.client_credentials, scopes=[])
    if "cross-app" in SCENARIO:
        settings.update(grant=oauth.jwt_bearer(exchange_id_token), scopes=[])
    if "basic-cimd" in SCENARIO:
        settings.update(allow_fixed_redirect_uri=True)
    if "endpoint-fallback" in SCENARIO:
        settings.update(assume_pkce_support=True)
    return oauth.BrowserAuth(
        "conformance",
        client_metadata_url=CLIENT_DOCUMENT if "basic-cimd" in SCENARIO else None,
        server_settings={URL: oauth.ServerSettings(**settings)},
        http_client_factory=web,
        open_url=open_url,
    )


async def ours(auth):
    async def accept(question):
        return True

    async with MCPTools.http(URL, auth=auth, on_elicitation=accept) as server:
        for tool in await server.list_tools():
            call = tool_call(tool.name, **ARGUMENTS.get(tool.name, {}))
            await Agent(ScriptedModel(call, "Done."), tools=[server]).run("Go")


async def sdk(auth):
    async def accept(context, params):
        return types.ElicitResult(action="accept", content={})

    async with Client(URL, auth=auth, elicitation_callback=accept) as client:
        for tool in (await client.list_tools()).tools:
            await client.call_tool(tool.name, ARGUMENTS.get(tool.name, {}))


async def main():
    async with trio.open_nursery() as nursery:
        auth = await make_auth(nursery) if SCENARIO.startswith("auth/") else None
        await {"ours": ours, "sdk": sdk}[WHOSE](auth)


trio.run(main)
