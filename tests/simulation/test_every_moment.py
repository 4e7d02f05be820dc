"""Each way into a call, with a fault at each of its facts, writes and requests to the bank."""

import pytest

from tests.simulation.programs import Program
from tests.simulation.running import simulate

WAYS = {
    "commit actions": lambda: Program.of("run", ["mail charge", "mail"]),
    "keep": lambda: Program.of("events", ["mail charge"], fails=1, on_failure="keep"),
    "park on failure": lambda: Program.of("text", ["mail charge"], fails=1, on_failure="park"),
    "approval inside": lambda: Program.of("run", ["helper"], inner=["charge wire"]),
    "external tool": lambda: Program.of("events", ["charge ask"]),
    "handoff": lambda: Program.of("run", ["charge", "transfer_to_second", "charge"]),
    "steering": lambda: Program.of("events", ["charge"], steers=True),
    "transaction": lambda: Program.of("transaction", ["mail charge"]),
    "pipeline": lambda: Program.of("pipeline", ["mail charge"]),
    "background": lambda: Program.of("background", ["charge", "mail"]),
    "rewind": lambda: Program.of("run", ["charge charge"], rewinds=True),
}


@pytest.mark.parametrize("fault", ["cancel", "crash", "landed", "partition"])
@pytest.mark.parametrize("way", WAYS)
def test_a_call_happens_wholly_or_is_undone(way, fault, request):
    if fault in ("landed", "partition"):
        request.getfixturevalue("slow")
    moments = simulate(WAYS[way](), {})
    assert moments > 20
    for at in range(moments):
        simulate(WAYS[way](), {at: fault})
