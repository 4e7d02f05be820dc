"""Real model servers on loopback. Each fixture gives a base URL, and skips if it cannot start."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support.wire import SHARED

SERVE = SHARED / "local-model" / "serve"
# A first start installs the server and converts its model.
START_SECONDS = 1200


def _answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def _serving(kind, port, folder):
    if not SERVE.exists():
        pytest.skip("no local model servers")
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            pytest.fail(f"port {port} is taken; stop the server that is on it")
    root, log = f"http://127.0.0.1:{port}", folder / "log"

    def ready():
        # Ollama answers before its models are registered.
        return b"ready: " in log.read_bytes() if kind == "ollama" else _answers(f"{root}/health")

    with (
        log.open("wb") as output,
        subprocess.Popen([SERVE, kind], stdout=output, stderr=output, process_group=0) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{kind} did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(0.2)
            yield f"{root}/v1"
        finally:
            if server.poll() is None:
                os.killpg(server.pid, signal.SIGTERM)


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    """llama-server, which takes any model name."""
    with _serving("llama", 18080, tmp_path_factory.mktemp("llama")) as url:
        yield url


@pytest.fixture(scope="session")
def ollama_url(tmp_path_factory):
    """Ollama, with the models `chat` and `embed`."""
    with _serving("ollama", 11435, tmp_path_factory.mktemp("ollama")) as url:
        yield url


@pytest.fixture(scope="session")
def rerank_url(tmp_path_factory):
    """llama-server with a reranking model."""
    with _serving("rerank", 18082, tmp_path_factory.mktemp("rerank")) as url:
        yield url


@pytest.fixture(scope="session", params=["llama", "ollama"])
def server_url(request):
    """Each chat server in turn. Both answer to the model name `chat`."""
    return request.getfixturevalue(f"{request.param}_url")
