"""A model's connections: through closing, proxies, threads, forks and bursts."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import trio
import trio.testing

from tests.http.test_transport import AUTHORITY, server_tls
from tests.support.openai_chat import DONE, delta
from tests.support.protocols import CHAT, PROTOCOLS
from tests.support.requests import Retries, request
from tests.support.server import CLOSE, RESET, STALL, chunked, serve
from trio_agents import Agent, ModelConnectionError, UsageError, UserMessage
from trio_agents.routing import Fallback, Hedge, Limiter


def echo(sent):
    return [0.01, *CHAT.answer(sent.json["messages"][-1]["content"])(sent)]


@pytest.fixture(params=["direct", "proxied"])
def route(request, monkeypatch):
    """With a proxy, the test's server is that too."""

    def route(server):
        monkeypatch.setenv("no_proxy", "other.test")
        monkeypatch.setenv("http_proxy", server.url * (request.param == "proxied"))
        return server.url

    return route


async def test_a_proxy_is_used_unless_the_host_is_exempt(monkeypatch):
    async with serve(CHAT.answer("proxied")) as proxy, serve(CHAT.answer("direct")) as server:
        monkeypatch.setenv("http_proxy", proxy.url.removeprefix("http://"))
        for no_proxy, expected in (("other.test", "proxied"), ("127.0.0.1", "direct")):
            monkeypatch.setenv("no_proxy", no_proxy)
            async with CHAT.open(server.url) as model:
                assert (await model.chat(request())).text == expected


async def test_a_model_closes_with_its_last_block_and_opens_again(route):
    async with serve(echo) as server:
        model = CHAT.open(route(server))
        for _ in range(2):
            async with model:
                async with model:
                    await model.chat(request())
                await model.chat(request())
            await server.all_closed()
    assert (len(server.requests), server.accepted) == (4, 2)


async def test_each_trio_thread_gets_its_own_answers(route):
    async def ask(name):
        async def once(text):
            assert (await model.chat(request(UserMessage(text)))).text == text

        async with model, trio.open_nursery() as nursery:
            for number in range(8):
                nursery.start_soon(once, f"{name} {number}")

    async with serve(echo) as server:
        inner = CHAT.open(route(server), retries=0)
        model = Fallback(Limiter(Hedge(inner, delay=30), concurrency=3))
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(trio.to_thread.run_sync, trio.run, ask, name)
        await server.all_closed()
    assert len(server.requests) == 24


FORKING = """
import os, sys, warnings, httpx
from trio_agents import Agent, UsageError
from trio_agents.providers import OpenAIChat
from trio_agents.routing import Fallback, Limiter
warnings.simplefilter("ignore")
client = httpx.AsyncClient() if sys.argv[2] == "lent" else None
model = OpenAIChat("m", base_url=sys.argv[1], http_client=client, retries=0)
agent = Agent(Fallback(Limiter(model, concurrency=1)))
def ask(name):
    try:
        os.write(1, f"{name}={agent.run_sync(name).output}\\n".encode())
    except UsageError as error:
        os.write(1, f"{name}:{'fork' in str(error)}\\n".encode())
ask("parent")
for name in "abc":
    if not os.fork():
        ask(name)
        os._exit(0)
for name in "abc":
    os.wait()
ask("parent")
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("client", ["own", "lent"])
async def test_forked_workers_get_their_own_answers_or_a_refusal(route, client):
    async with serve(echo) as server:
        command = [sys.executable, "-c", FORKING, route(server), client]
        done = await trio.run_process(command, capture_stdout=True, stderr=subprocess.DEVNULL)
    children = [f"{it}={it}" if client == "own" else f"{it}:True" for it in "abc"]
    assert sorted(done.stdout.decode().split()) == [*children, "parent=parent", "parent=parent"]
    assert server.accepted == (4 if client == "own" else 1)


async def test_a_lent_client_serves_one_thread_at_a_time():
    replies = chunked(delta(content="a"), STALL), CHAT.answer("ok")
    async with httpx.AsyncClient(trust_env=False) as client, serve(*replies) as server:
        model, other = (CHAT.open(server.url, http_client=client) for _ in range(2))
        async with model.stream(request()):
            with pytest.raises(UsageError, match="another Trio thread"):
                await trio.to_thread.run_sync(trio.run, other.chat, request())
        assert (await trio.to_thread.run_sync(trio.run, other.chat, request())).text == "ok"


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
async def test_a_socket_has_keep_alive(route):
    async with serve(CHAT.answer("ok")) as server, CHAT.open(route(server)) as model:
        await model.chat(request())
        found = []
        for name in os.listdir("/proc/self/fd"):
            if Path(f"/proc/self/fd/{name}").is_socket():  # noqa: ASYNC240
                with socket.socket(fileno=os.dup(int(name))) as it:
                    listens = it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if it.family == socket.AF_INET and not listens and is_to(it, server):
                        alive = it.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                        found.append((alive, it.getsockopt(socket.SOL_TCP, socket.TCP_KEEPIDLE)))
    assert found == [(1, 60)]


def is_to(connection, server):
    try:
        return server.url.endswith(f":{connection.getpeername()[1]}")
    except OSError:
        return False


@pytest.mark.parametrize("hang_up", [CLOSE, RESET])
@pytest.mark.parametrize("retries", [0, 1])
async def test_a_close_that_crosses_a_request_is_a_retry_like_any_other(hang_up, retries):
    ok, listener = CHAT.answer("ok"), Retries()
    async with CHAT.served(ok, [hang_up], ok, retries=retries) as (server, model):
        agent = Agent(model, listeners=[listener])
        await agent.run("first")
        if retries:
            assert (await agent.run("second")).output == "ok"
        else:
            with pytest.raises(ModelConnectionError):
                await agent.run("second")
    assert len(server.requests) == 2 + retries
    assert [delay for _, delay in listener.seen] == [0] * retries


async def test_a_burst_to_a_distant_server_waits_in_no_queue(monkeypatch, tmp_path):
    """The server answers no greeting until it has them all, and the host is looked up once."""

    def look_up(host, port, family=0, kind=0, proto=0, flags=0):
        if host == b"localhost" and not flags & socket.AI_NUMERICHOST:
            lookups.append(host)
            time.sleep(0.05)
        return real(host, port, socket.AF_INET, kind, proto, flags)

    async def distant(stream):
        await trio.lowlevel.wait_readable(stream.socket)
        greeted.append(stream)
        if len(greeted) == 30:
            all_greeted.set()
        await all_greeted.wait()
        await server.handle(stream)

    lookups, greeted, all_greeted, real = [], [], trio.Event(), socket.getaddrinfo
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr("trio_agents._http.transport.MAX_HANDSHAKES", 3)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    model = CHAT.open(f"https://localhost:{listener.socket.getsockname()[1]}", retries=0)
    async with (
        serve(CHAT.answer("ok"), tls=server_tls("localhost")) as server,
        trio.open_nursery() as serving,
    ):
        serving.start_soon(trio.serve_listeners, distant, [listener])
        async with model, trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(model.chat, request())
        serving.cancel_scope.cancel()
    assert (len(server.requests), lookups) == (30, [b"localhost"])


@pytest.mark.parametrize("ending", ["error", "cancelled", "both", "whole"])
async def test_the_stall_timer_is_a_child_of_the_stream(ending):
    def timers(task):
        children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        return [
            it
            for child in children
            for it in [child][: child.name == "stall timer"] + timers(child)
        ]

    turns, task = trio.Semaphore(0), trio.lowlevel.current_task()
    steps = [step for _ in range(8) for step in (delta(content="x"), turns.acquire)]
    async with CHAT.served(chunked(*steps, DONE)) as (_, model):
        try:
            with trio.CancelScope() as scope:
                async with model.stream(request()) as chunks:
                    for _ in range(8):
                        await anext(chunks)
                        turns.release()
                    assert timers(task) == timers(trio.lowlevel.current_root_task()) != []
                    if ending in ("cancelled", "both"):
                        scope.cancel()
                    if ending in ("error", "both"):
                        raise KeyError("the reader's own")
                    assert [chunk async for chunk in chunks]
        except KeyError:
            assert ending in ("error", "both")
        else:
            assert scope.cancelled_caught == (ending == "cancelled") and ending != "both"
        assert timers(trio.lowlevel.current_root_task()) == []


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
@pytest.mark.parametrize(
    ("settings", "options", "streamed"),
    [
        ({"max_tokens": 21_333}, {}, False),
        ({"max_tokens": 21_334}, {}, True),
        ({"reasoning": "xhigh"}, {}, True),
        ({"max_tokens": 60_000}, {"streaming": False}, False),
    ],
)
async def test_a_long_answer_is_streamed_inside_chat(protocol, settings, options, streamed):
    async with protocol.served(protocol.answer("a", "b"), **options) as (server, model):
        assert (await model.chat(request(**settings))).text == "ab"
    assert bool(protocol.streams(server.requests[0])) == streamed


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
async def test_such_an_answer_is_retried_though_half_of_it_came(protocol, monkeypatch):
    monkeypatch.setattr("trio_agents._http.retry.FIRST_DELAY", 0)
    half = protocol.stream(*protocol.unfinished("Half"), CLOSE)
    async with protocol.served(half, half, half, protocol.answer("ok"), retries=1) as (
        server,
        model,
    ):
        with pytest.raises(ModelConnectionError):
            await model.chat(request(max_tokens=30_000))
        assert len(server.requests) == 2
        assert (await model.chat(request(max_tokens=30_000))).text == "ok"
