import os
from types import SimpleNamespace


def virtual_memory():
    return SimpleNamespace(available=float(os.environ.get("FAKE_FREE_BYTES", "1e12")))
