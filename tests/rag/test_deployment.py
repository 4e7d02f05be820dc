"""Indexes and local models behind poolers and proxies, and in forked workers."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.rag.helpers import WordEmbedder, everything
from tests.support.postgres import free_port
from trio_agents import StoreError, rag
from trio_agents.rag import Content


def settings_of(dsn):
    return pytest.importorskip("psycopg.conninfo").conninfo_to_dict(dsn)


@pytest.fixture
def pooled_dsn(pgvector_dsn):
    """PgBouncer in transaction mode, with no support for prepared statements."""
    if (program := shutil.which("pgbouncer")) is None:
        pytest.skip("pgbouncer is not on PATH")
    behind, port = settings_of(pgvector_dsn), free_port()
    with tempfile.TemporaryDirectory() as name:
        (home := Path(name)).chmod(0o755)
        (home / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={behind['port']} user=postgres\n[pgbouncer]\n"
            f"listen_addr=127.0.0.1\nlisten_port={port}\nunix_socket_dir=\nauth_type=any\n"
            "pool_mode=transaction\ndefault_pool_size=2\nserver_round_robin=1\n"
        )
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        with subprocess.Popen([program, "-q", "ini"], cwd=home, **user) as server:
            try:
                for _ in range(200):
                    with socket.socket() as probe:
                        if not probe.connect_ex(("127.0.0.1", port)):
                            break
                    time.sleep(0.05)
                yield pgvector_dsn.replace(behind["port"], str(port))
            finally:
                server.kill()


async def test_through_pgbouncer_in_transaction_mode(pooled_dsn):
    async def use(tenant):
        for number in range(8):
            await index.upsert([Content("a word", id=str(number), metadata={"tenant": tenant})])
            assert len(await index.search("word", top=9, where={"tenant": tenant})) == number + 1

    async with rag.PostgresIndex(pooled_dsn, WordEmbedder()) as index, trio.open_nursery() as tasks:
        for tenant in "abcd":
            tasks.start_soon(use, tenant)
    with pytest.importorskip("psycopg").connect(pooled_dsn, autocommit=True) as other:
        for _ in range(2):  # Nothing was left in either of the server's sessions.
            assert other.execute("SHOW statement_timeout").fetchone() == ("0",)
            assert not other.execute("TABLE pg_prepared_statements").fetchall()


class Proxy:
    """Cuts its connections, or keeps them and relays nothing, as a firewall that forgot them."""

    def __init__(self):
        self.open, self.silent, self.silent_from = [], set(), None

    async def relay(self, port, client):
        async def copy(source, sink):
            async for data in source:
                if self.silent_from is not None and self.silent_from in data:
                    self.silent.add(scope)
                if scope not in self.silent:
                    await sink.send_all(data)
            if scope not in self.silent:
                scope.cancel()

        try:
            server = await trio.open_tcp_stream("127.0.0.1", port)
            async with server, trio.open_nursery() as nursery:
                self.open.append(scope := nursery.cancel_scope)
                nursery.start_soon(copy, client, server)
                nursery.start_soon(copy, server, client)
        except* trio.BrokenResourceError:
            pass


@pytest.fixture
async def proxy(pgvector_dsn, nursery):
    proxy, port = Proxy(), settings_of(pgvector_dsn)["port"]
    serve = partial(trio.serve_tcp, partial(proxy.relay, int(port)), 0, host="127.0.0.1")
    [listener] = await nursery.start(serve)
    proxy.dsn = pgvector_dsn.replace(port, str(listener.socket.getsockname()[1]))
    return proxy


async def test_idle_connections_may_be_cut_or_silently_dropped(proxy, monkeypatch):
    monkeypatch.setattr("trio_agents.rag._postgres._GREETING_SECONDS", 0.3)
    async with rag.PostgresIndex(proxy.dsn, WordEmbedder()) as index:
        for id, spoil in (("a", trio.CancelScope.cancel), ("b", proxy.silent.add)):
            for connection in proxy.open:
                spoil(connection)
            await index.upsert([Content("word", id=id)])
        proxy.silent.update(proxy.open)
        assert len(await everything(index)) == 2


async def test_a_write_that_loses_its_connection_ends_and_frees_the_lock(proxy):
    async with rag.PostgresIndex(proxy.dsn, WordEmbedder(), timeout=1) as index:
        await index.upsert([Content("one")])
        proxy.silent_from = b"INSERT"
        with pytest.raises(StoreError, match="silent for 1 s"):
            await index.upsert([Content("two")])
        proxy.silent_from = None
        await index.upsert([Content("three")])
        assert await index.count() == 2


async def test_waits_for_a_lock_and_for_a_server_end(pgvector_dsn):
    async with rag.PostgresIndex(pgvector_dsn, WordEmbedder(), timeout=0.5) as index:
        with pytest.importorskip("psycopg").connect(pgvector_dsn) as other:
            other.execute("LOCK rag_passages")
            with pytest.raises(StoreError, match=r"timeout|silent"):
                await index.count()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        dsn = f"postgresql://127.0.0.1:{mute.getsockname()[1]}/a"
        with pytest.raises(StoreError, match=r"no connection in 0\.2 s"):
            await rag.PostgresIndex(dsn, WordEmbedder(), timeout=0.2).count()


def script(code, *arguments):
    start = "import os, sys, threading, time, trio\nfrom trio_agents.rag import *\n"
    start += "from tests.rag.helpers import WordEmbedder\n"
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, check=True, timeout=90, stdout=subprocess.PIPE).stdout


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
DAEMON = """
index = SQLiteIndex(sys.argv[1], WordEmbedder())
trio.run(index.upsert, [Content("parent")])
parent, (wait, started) = os.getpid(), os.pipe()
if os.fork():
    os.read(wait, 1)
    trio.run(index.upsert, [Content("parent again")])
    sys.exit(trio.run(index.aclose))
own = index if sys.argv[2] == "inherited" else SQLiteIndex(sys.argv[1], WordEmbedder())
trio.run(own.upsert, [Content("child")])
os.write(started, b".")
while os.getppid() == parent:
    time.sleep(0.01)
trio.run(own.upsert, [Content("orphan")])
os._exit(0)
"""


@forks
@pytest.mark.parametrize("which", ["inherited", "new"])
async def test_sqlite_loses_no_commit_of_a_child_that_outlives_its_parent(new_index, which):
    script(DAEMON, new_index().path, which)
    async with new_index() as index:
        assert await index.count() == 4


BUSY = """
embedder = LocalEmbeddings() if sys.argv[1] == "local" else WordEmbedder()
index = MemoryIndex(embedder) if sys.argv[1] in ("local", "memory") else SQLiteIndex(
    sys.argv[1], embedder)

async def use(text):
    await index.upsert([Content(text, id=text)])
    assert (await index.search(text))[0].text == text

async def keep_busy():
    while not done.is_set():
        await use("parent")

trio.run(use, "first")
done = threading.Event()
threading.Thread(target=trio.run, args=[keep_busy], daemon=True).start()
for number in range(10):
    time.sleep(0.01)
    if not os.fork():
        trio.run(use, f"child{number}")
        os._exit(0)
    assert os.wait()[1] == 0
print(trio.run(index.count), flush=True)
os._exit(0)
"""


@forks
@pytest.mark.parametrize(("kind", "count"), [("memory", 2), ("local", 2), ("file", 12)])
def test_a_fork_while_another_thread_is_at_work(tmp_path, kind, count):
    pytest.importorskip("onnxruntime")
    assert int(script(BUSY, tmp_path / "kb.db" if kind == "file" else kind)) == count
