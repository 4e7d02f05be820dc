"""How far a call is, and why it has ended or waits."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from attrs import frozen

from .._ledger.records import CallRecord
from ._failures import INCOMPLETE, PARKED, Cause, cause_of

State: TypeAlias = Literal[
    "running", "undoing", "waiting", "retrying", "moving", "committed", "stopped", "failed"
]

# Who is on record for the stop of a call whose client has gone.
LOST_CONNECTION = "a lost connection"

_STOP, _ABANDON = "asked to stop", "asked to abandon"  # As a timeline words them.

_RESEND = "Send it again when you are ready."
STOPPED = Cause(409, "stopped", "The call was stopped.")
_BY_USER = STOPPED._replace(message="You stopped this.", reason="user")
_BY_OPERATOR = STOPPED._replace(message="An operator stopped this.", reason="operator")
_BY_SHUTDOWN = Cause(
    409, "stopped", "The server shut down before this finished.", _RESEND, "shutdown"
)
_BY_DISCONNECT = Cause(
    409, "stopped", "The connection was lost before this finished.", _RESEND, "disconnect"
)
_CRASHED = Cause(500, "crashed", "The server went down before this finished.", _RESEND)
_EXPIRED = Cause(409, "expired", "Nobody answered in time.", _RESEND)
_REWOUND = STOPPED._replace(message="This turn was being taken back.", reason="rewound")
MOVING = Cause(
    503, "shutting_down", "The server is shutting down.", "Reconnect to follow the call."
)


@frozen
class Status:
    """`until` is when a wait expires or a retry is due.

    A call is `moving` while it has no worker. One that has `committed` with a cause was kept
    although it failed, or has a commit action that did.
    """

    state: State
    cause: Cause | None = None
    until: float | None = None

    @property
    def is_final(self) -> bool:
        return self.state in ("committed", "stopped", "failed")


RUNNING, COMMITTED = Status("running"), Status("committed")


def of_record(record: CallRecord) -> Status:
    failure = cause_of(record.error_kind) if record.error_kind else None
    match record.state:
        case "running":
            return Status("undoing") if record.stopped else RUNNING
        case "dead":
            return Status("undoing")
        case "committed":
            has_failed = any(it.state == "action_failed" for it in record.tools)
            return Status("committed", INCOMPLETE if has_failed else failure)
        case "parked" if record.due is None:
            return Status("waiting", failure or PARKED, record.expires)
        case "parked" if failure is not None:
            return Status("retrying", failure, record.due)
        case "parked" | "resumable":
            return RUNNING if record.decided else Status("moving")
    if record.stopped == "cancelled":
        return Status("stopped", _who_stopped(record))
    return _ended(record.stopped, failure)


def _who_stopped(record: CallRecord) -> Cause:
    asked = next((it for it in record.timeline if it.text in (_STOP, _ABANDON)), None)
    if asked is None or asked.by is None:
        # A runner that is left stops its calls in nobody's name.
        return _BY_SHUTDOWN if asked and asked.text == _STOP else STOPPED
    if asked.by == record.metadata.get("user"):
        return _BY_USER
    return _BY_DISCONNECT if asked.by == LOST_CONNECTION else _BY_OPERATOR


def of_details(details: Mapping[str, Any]) -> Status:
    """From a stored turn, whose call the store may have forgotten."""
    failure = cause_of(details["error"][0]) if "error" in details else None
    ended = details.get("ended", "committed")
    if ended in ("committed", "interrupted"):
        return Status("committed", failure)
    return Status("waiting", PARKED) if ended == "parked" else _ended(ended, failure)


def _ended(reason: str | None, failure: Cause | None) -> Status:
    if reason in ("cancelled", "rewound", None):
        return Status("stopped", _REWOUND if reason == "rewound" else STOPPED)
    causes = {"crashed": _CRASHED, "expired": _EXPIRED}
    return Status("failed", causes.get(reason or "") or failure or cause_of(None))
