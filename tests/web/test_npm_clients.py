"""The newest `ai` and `@ag-ui/client`, and `ai` 6. The scenarios are in `clients.mjs`."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.web.support import MODULES, Trips


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    trips = Trips(tmp_path_factory.mktemp("trips"))
    with trips.serve(store="db") as (_, trips.url):
        yield trips


@pytest.mark.parametrize("sdk", ["ai", "ai6"])
def test_each_protocols_own_ways_work(sdk, request):
    if not (MODULES and shutil.which("node") and Path(MODULES, sdk).exists()):
        pytest.skip(f"needs node, and {sdk} in TRIO_AGENTS_NODE_MODULES")
    trips, script = request.getfixturevalue("trips"), Path(__file__).with_name("clients.mjs")
    command = ["node", script, trips.url, trips.folder, MODULES, sdk]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    faults = [f"{name}\n{outcome}" for name, outcome in report.items() if outcome != "ok"]
    assert not faults, "\n\n".join(faults)
    assert len(report) > 15 and "[ag-ui]" not in done.stderr
