import os
import signal

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

# A shell starts a background job deaf to these, and our tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, lambda number, frame: None)

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true")


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch):
    """No test may pick up a real key, or be sent to another host."""
    for name in list(os.environ):
        if name.upper().endswith(
            (
                "_API_KEY",
                "_BASE_URL",
                "_AUTH_TOKEN",
                "_BEDROCK",
                "_OPENAI_ENDPOINT",
                "_BEDROCK_RUNTIME",
            )
        ):
            monkeypatch.delenv(name)


pytest_plugins = ["tests.support.fixtures"]
