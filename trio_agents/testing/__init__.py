"""Tools for testing agents, and the parts that they are built from."""

from ._blocking import RequestBlockedError, block_requests
from ._cassette import Cassette
from ._durable_store_contract import check_durable_store
from ._scripted import Pause, ScriptedModel, tool_call
from ._stalls import LoopStalledError, no_stalls
from ._store_contract import check_store
from ._sweep import SweepPoint, cancellation_sweep

__all__ = [
    "Cassette",
    "LoopStalledError",
    "Pause",
    "RequestBlockedError",
    "ScriptedModel",
    "SweepPoint",
    "block_requests",
    "cancellation_sweep",
    "check_durable_store",
    "check_store",
    "no_stalls",
    "tool_call",
]
