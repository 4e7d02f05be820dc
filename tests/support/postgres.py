"""A throw-away PostgreSQL server. Tests import `postgres_dsn`, which gives an empty database."""

import atexit
import functools
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def without_root(folder):
    """Options for `subprocess` to run a server in this folder. None of ours runs as root."""
    if not hasattr(os, "geteuid") or os.geteuid():
        return {}
    shutil.chown(folder, "nobody")
    return {"user": "nobody", "extra_groups": []}


class PostgresServer:
    """It listens on loopback only. Unless it `flushes`, it survives only crashes of its own."""

    def __init__(self, *, flushes=False):
        self._fsync = "on" if flushes else "off"
        self._programs = Path(shutil.which("initdb")).resolve().parent
        self._folder = Path(tempfile.mkdtemp(prefix="trio-agents-postgres-"))
        self._user = without_root(self._folder)
        self._numbers = itertools.count()
        self.port = free_port()
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        self.start()

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", self._folder / "data", *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._user
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories= -c fsync={self._fsync}"
        self.running = True
        self._run("pg_ctl", "-w", "-l", self._folder / "log", "-o", options, "start")

    def stop(self, mode="fast"):
        """The mode `immediate` is as good as a crash."""
        self.running = False
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    def remove(self):
        if self.running:
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def new_database(self):
        import psycopg

        name, server = f"test_{next(self._numbers)}", f"postgresql://postgres@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
            connection.execute("CHECKPOINT")  # Or a restart would make every database again.
        return f"{server}/{name}"


@functools.cache
def shared_server():
    """The one server of this process. Skips the test where there can be none."""
    pytest.importorskip("psycopg")
    pytest.importorskip("psycopg_pool")
    if shutil.which("initdb") is None:
        pytest.skip("PostgreSQL's initdb is not on PATH")
    server = PostgresServer(flushes="PYTEST_CURRENT_TEST" not in os.environ)  # Benchmarks need to.
    atexit.register(server.remove)
    return server


@pytest.fixture
def postgres_dsn():
    return shared_server().new_database()
