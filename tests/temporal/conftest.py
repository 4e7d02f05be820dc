import shutil
import subprocess

import pytest

from tests.support.postgres import free_port


@pytest.fixture(scope="module")
def temporal():
    """The address of a dev server."""
    from tests.temporal.support import wait_until

    if shutil.which("temporal") is None:
        pytest.skip("the temporal command is not on PATH")
    port = free_port()
    command = f"temporal server start-dev --ip 127.0.0.1 --port {port} --headless --log-level never"
    # It listens a little before it answers.
    probe = f"temporal operator namespace describe -n default --address 127.0.0.1:{port}"
    with subprocess.Popen(command.split(), stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: not subprocess.run(probe.split(), capture_output=True).returncode)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
