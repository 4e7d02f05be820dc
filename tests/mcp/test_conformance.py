"""The client scenarios of npm's `@modelcontextprotocol/conformance`, on loopback."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mcp.client")

HERE = Path(__file__).parent
MODULES = Path(os.environ.get("TRIO_AGENTS_NODE_MODULES", "absent"))
SUITE = MODULES / "@modelcontextprotocol/conformance/dist/index.js"


def node(*arguments, cwd=None):
    command = ["node", "--require", HERE / "on_loopback.cjs", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)


def scenarios():
    if not (SUITE.exists() and shutil.which("node")) or int(node("-v").stdout[1:3]) < 22:
        reason = "needs Node.js 22, and the suite in TRIO_AGENTS_NODE_MODULES"
        return [pytest.param("", marks=pytest.mark.skip(reason=reason))]
    found = re.findall(r"^  - (\S+)", node(SUITE, "list", "--client").stdout, re.MULTILINE)
    assert found
    return found


@pytest.mark.parametrize("scenario", scenarios())
def test_what_the_bare_sdk_passes(scenario, tmp_path):
    def run(whose):
        client = shlex.join([sys.executable, str(HERE / "conformance_client.py"), whose])
        return node(SUITE, "client", "--command", client, "--scenario", scenario, cwd=tmp_path)

    ours = run("ours")
    if ours.returncode and scenario == "sse-retry":  # It times a reconnection to within 200 ms.
        ours = run("ours")
    if ours.returncode and scenario.startswith("auth/") and run("sdk").returncode:
        pytest.xfail("the bare SDK fails it too")
    assert ours.returncode == 0, ours.stdout + ours.stderr
