"""Each way into a call, with a fault at each of its facts, writes and requests to the bank."""

import pytest

from tests.simulation.programs import Program
from tests.simulation.running import simulate

WAYS = {
    "commit actions": lambda: Program.of("run", ["mail charge", "mail"]),
    "keep": lambda: Program.of("events", ["mail charge"], fails=1, on_failure="keep"),
    "park on failure": lambda: Program.of("text", ["mail charge"], fails=1, on_failure="park"),
    "approval inside": lambda: Program.of("run", ["helper"], inner=["charge wire"]),
    "error inside": lambda: Program.of(
        "run", ["helper"], inner=["charge"], inner_fails=1, on_failure="park", handles_errors=False
    ),
    "external tool": lambda: Program.of("events", ["charge ask"]),
    "handoff": lambda: Program.of("run", ["charge", "transfer_to_second", "charge"]),
    "steering": lambda: Program.of("events", ["charge"], steers=True),
    "transaction": lambda: Program.of("transaction", ["mail charge"]),
    "pipeline": lambda: Program.of("pipeline", ["mail charge"]),
    "background": lambda: Program.of("background", ["charge", "mail"]),
    "rewind": lambda: Program.of("run", ["charge charge"], rewinds=True),
}


# To the database and the bank, all moments between two of their requests are alike.
WHEN = {"cancel": "", "crash": "after", "landed": "before write", "partition": "after"}


@pytest.mark.parametrize("fault", WHEN)
@pytest.mark.parametrize("way", WAYS)
def test_a_call_happens_wholly_or_is_undone(way, fault, slow):
    moments = [at for at, it in enumerate(simulate(WAYS[way](), {})) if WHEN[fault] in it]
    assert len(moments) > 2
    for at in moments:
        simulate(WAYS[way](), {at: fault})
