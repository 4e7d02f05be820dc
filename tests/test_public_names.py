"""What importing the package gives, and what it does not load."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import trio_agents


@pytest.mark.parametrize(
    "name",
    ["", *(f".{m.name}" for m in pkgutil.iter_modules(trio_agents.__path__) if m.name[0] != "_")],
)
def test_every_public_name_exists(name):
    try:
        module = importlib.import_module(f"trio_agents{name}")
        names = [getattr(module, public) for public in module.__all__]
    except trio_agents.MissingExtraError:
        pytest.skip("needs an extra")
    assert names


def test_importing_loads_no_provider_and_no_extra():
    code = "import sys, trio_agents; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"httpx", "pydantic", "sqlite3", "numpy", "trio_agents.providers"}
