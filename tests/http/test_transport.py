"""One behaviour suite, for our transport and for httpx's own."""

import gzip
import os
import ssl
from contextlib import asynccontextmanager, nullcontext

import httpx
import pytest
import trio
import trustme

from tests.support.server import CLOSE, RESET, STALL, chunked, head, reply, serve
from trio_agents import ModelTimeoutError
from trio_agents._http.body import Body
from trio_agents._http.reply import Reply
from trio_agents._http.transport import TrioTransport
from trio_agents.testing import cancellation_sweep

AUTHORITY = trustme.CA()
OK = reply(b"ok")


def server_tls(name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert(name).configure_cert(context)
    return context


TLS, TRUSTING = server_tls(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
AUTHORITY.configure_trust(TRUSTING)


@pytest.fixture(params=[TrioTransport, httpx.AsyncHTTPTransport], ids=["ours", "httpx"])
def transport(request):
    return request.param


@pytest.fixture(params=[None, TLS], ids=["plain", "tls"])
def talk(request, transport):
    @asynccontextmanager
    async def talk(*replies):
        async with (
            serve(*replies, tls=request.param) as server,
            httpx.AsyncClient(transport=transport(verify=TRUSTING), base_url=server.url) as client,
        ):
            yield client, server

    return talk


async def test_bodies_of_every_framing_and_one_connection(talk):
    large = os.urandom(300_000)
    replies = [
        reply(large),
        [*chunked(b"a", b"b")[:-1], b"0\r\nx-trailer: 1\r\n\r\n"],
        [b"HTTP/1.1 100 Continue\r\n\r\n", *OK],
        [head(204)],
        reply(gzip.compress(b"zip"), headers={"content-encoding": "gzip"}),
        [head(200), b"until ", b"closed", CLOSE],
    ]
    async with talk(*replies) as (client, server):
        bodies = [(await client.post("/a b?c=d", content=large)).content for _ in replies]
    assert bodies == [large, b"ab", b"ok", b"", b"zip", b"until closed"]
    assert (server.accepted, server.requests[0].path) == (1, "/a%20b?c=d")
    assert server.requests[0].body == large


@pytest.mark.parametrize("first", [[*OK, CLOSE], reply(b"ok", headers={"connection": "close"})])
async def test_a_connection_that_the_server_closed_is_replaced(talk, first):
    async with talk(first, OK) as (client, server):
        await client.post("/")
        await server.all_closed()
        assert (await client.post("/")).text == "ok"
    assert server.accepted == 2


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        ([CLOSE], httpx.RemoteProtocolError),
        ([b"SSH-2.0\r\n\r\n", STALL], httpx.RemoteProtocolError),
        ([head(200, {"content-length": 9}), b"half", CLOSE], httpx.RemoteProtocolError),
        ([*chunked(b"half")[:-1], CLOSE], httpx.RemoteProtocolError),
        ([b"HTTP/1.1 200 OK\r\nx: " + b"a" * 300_000, STALL], httpx.RemoteProtocolError),
        ([RESET], httpx.ReadError),
        ([STALL], httpx.ReadTimeout),
        (chunked(b"half", STALL), httpx.ReadTimeout),
    ],
)
async def test_failures(talk, steps, error):
    timeout = httpx.Timeout(10, read=0.03 if error is httpx.ReadTimeout else 10)
    async with talk(steps) as (client, server):
        with pytest.raises(error):
            await client.post("/", timeout=timeout)
        await server.all_closed()


@pytest.mark.parametrize("value", ["a\r\nx-injected: 1", "a\nb", "a\0"])
async def test_a_header_cannot_break_out(talk, value):
    async with talk(OK) as (client, server):
        with pytest.raises(httpx.LocalProtocolError):
            await client.get("/", headers={"x": value})
    assert not server.requests


async def test_connect_and_write_failures(transport):
    async with httpx.AsyncClient(transport=transport(verify=TRUSTING)) as client:
        with trio.socket.socket() as deaf:
            await deaf.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{deaf.getsockname()[1]}"
            with pytest.raises(httpx.ConnectError):
                await client.get(f"http://{address}")
            deaf.listen()
            with pytest.raises(httpx.ConnectTimeout):
                await client.get(f"https://{address}", timeout=0.03)
            with pytest.raises(httpx.WriteTimeout):
                slow = httpx.Timeout(10, write=0.03)
                request = client.build_request(
                    "POST", f"http://{address}", content=bytes(30_000_000), timeout=slow
                )
                request.stream = Body(request.content)
                await client.send(request)
        with pytest.raises(httpx.UnsupportedProtocol):
            await client.get(f"ftp://{address}")


@pytest.mark.parametrize(
    ("trusted", "name"), [(1, "127.0.0.1"), (0, "127.0.0.1"), (1, "other.test")]
)
async def test_certificates_are_verified(transport, trusted, name, monkeypatch, tmp_path):
    (AUTHORITY if trusted else trustme.CA()).cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with (
        serve(OK, tls=server_tls(name)) as server,
        httpx.AsyncClient(transport=transport()) as client,
    ):
        if trusted and name == "127.0.0.1":
            assert (await client.get(server.url)).text == "ok"
        else:
            with pytest.raises(httpx.ConnectError):
                await client.get(server.url)
            assert not server.requests


async def test_leaving_a_body_closes_its_connection_and_leaks_no_generator(talk):
    async with talk(chunked(b"a", b"b", STALL)) as (client, server):
        body = Reply(await client.send(client.build_request("GET", "/"), stream=True))
        assert (await body.read()).startswith(b"a")
        await body.aclose()
        await server.all_closed()


@pytest.mark.parametrize("tls", [None, TLS])
async def test_no_connection_is_lost_wherever_it_is_cancelled(tls):
    async def scenario(point):
        async with httpx.AsyncClient(transport=TrioTransport(verify=TRUSTING)) as client:
            with point:
                for _ in range(2):
                    assert (await client.post(server.url, content=b"x")).text == "ab"
            assert (await client.post(server.url)).text == "ab"
        await server.all_closed()

    async with serve(chunked(b"a", b"b"), tls=tls) as server:
        assert await cancellation_sweep(scenario) > 10


async def test_a_forked_child_takes_none_of_its_parents_connections(monkeypatch):
    async with serve(OK) as server, httpx.AsyncClient(transport=TrioTransport()) as client:
        await client.get(server.url)
        monkeypatch.setattr(os, "getpid", lambda: -1)
        await client.get(server.url)
    assert server.accepted == 2


@pytest.mark.parametrize("stalls", [False, True])
async def test_the_read_timeout_of_a_live_stream_counts_each_wait_alone(talk, stalls, mock_clock):
    turns = trio.Semaphore(0)
    steps = [step for _ in range(20) for step in (b"x", turns.acquire)]
    async with talk(chunked(*steps, *[STALL] * stalls)) as (client, _):
        got = b""
        response = await client.send(client.build_request("GET", "/", timeout=5), stream=True)
        body = Reply(response)
        async with trio.open_nursery() as nursery:
            body.use_nursery(nursery)

            async def pass_time(seconds):
                await trio.testing.wait_all_tasks_blocked()
                mock_clock.jump(seconds)
                await trio.testing.wait_all_tasks_blocked()
                turns.release()

            async def read():
                nonlocal got
                while piece := await body.read():
                    got += piece
                    mock_clock.jump(100)  # A slow reader is no stall.
                    nursery.start_soon(pass_time, 6 if stalls and len(got) == 20 else 4)

            with pytest.raises(ModelTimeoutError) if stalls else nullcontext():
                await read()
            await body.aclose()
        assert len(got) == 20


async def test_a_host_is_reached_by_its_name(transport):
    async with serve(OK) as server, httpx.AsyncClient(transport=transport()) as client:
        assert (await client.get(server.url.replace("127.0.0.1", "localhost"))).text == "ok"


async def test_more_connections_than_handshakes_at_once(monkeypatch):
    monkeypatch.setattr("trio_agents._http.transport.MAX_HANDSHAKES", 2)
    async with (
        serve(OK, tls=TLS) as server,
        httpx.AsyncClient(transport=TrioTransport(verify=TRUSTING)) as client,
        trio.open_nursery() as nursery,
    ):
        for _ in range(6):
            nursery.start_soon(client.get, server.url)
    assert len(server.requests) == 6
