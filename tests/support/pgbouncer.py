"""A throw-away PgBouncer in transaction mode, in front of a `PostgresServer`."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.postgres import free_port, without_root

# With round robin, each transaction of a client gets another of the server's connections.
SETTINGS = """\
[databases]
* = host=127.0.0.1 port={server}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
"""


@contextmanager
def pgbouncer(server_port):
    """Gives its port. Skips the test where it is absent, unless `REQUIRE_PGBOUNCER` is set."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        (pytest.fail if os.environ.get("REQUIRE_PGBOUNCER") else pytest.skip)("needs pgbouncer")
    with tempfile.TemporaryDirectory(prefix="trio-agents-pgbouncer-") as folder:
        port, user = free_port(), without_root(folder)
        Path(folder, "users").write_text('"postgres" ""\n')
        Path(folder, "ini").write_text(SETTINGS.format(server=server_port, port=port))
        command = [program, "--quiet", "ini"]
        with subprocess.Popen(command, cwd=folder, **user) as process:
            try:
                while True:
                    assert process.poll() is None, "pgbouncer did not start"
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.02)
                yield port
            finally:
                process.kill()
