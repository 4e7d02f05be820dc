"""Stored calls, printed for people or as JSON."""

import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from attrs import asdict

from .._ledger.records import CallRecord, ToolRecord
from .._vocabulary.json import dumps, loads
from ._terminal import dollars, one_line, spelled_out


def state_of(record: CallRecord) -> str:
    return "decided" if record.decided else record.state


def open_tools(record: CallRecord) -> str:
    """Those that wait for a person, or that a failure has left."""
    tools = [*record.unsettled, *record.waiting]
    return ", ".join(f"{tool.call.name} ({tool.state})" for tool in tools)


def print_json(record: CallRecord) -> None:
    # In ASCII, so that nothing in it can act on a terminal.
    print(json.dumps(loads(dumps(asdict(record) | {"decided": record.decided}))))


def print_list(records: Sequence[CallRecord]) -> None:
    rows = [["CALL", "STATE", "AGENT", "UPDATED", "TOOLS"]]
    rows += [
        [it.id, state_of(it), it.agent or "-", _time(it.updated), open_tools(it)] for it in records
    ]
    _print_table(rows)


def print_call(record: CallRecord) -> None:
    usage = record.usage
    _print_fields(
        {
            "call": record.id,
            "state": state_of(record),
            "agent": record.agent,
            "conversation": record.conversation,
            "attempt": record.attempt,
            "updated": _time(record.updated),
            "expires": record.expires and _time(record.expires),
            "prompt": record.prompt and one_line(record.prompt),
            "metadata": record.metadata and _json(record.metadata),
            "tokens": usage.total_tokens and f"{usage.input_tokens} in, {usage.output_tokens} out",
            "cost": usage.cost is not None and dollars(usage.cost),
            "error": record.error,
        }
    )
    for tool in record.tools:
        print()
        _print_tool(tool)
    if record.timeline:
        print()
        _print_table([[_time(it.at), _by(it.text, it.by)] for it in record.timeline])


def _print_tool(tool: ToolRecord) -> None:
    _print_fields(
        {
            "tool": f"{tool.call.name} {_json(tool.call.arguments)}",
            "tool call": tool.call.id,
            "inside": tool.inside,
            "state": tool.state,
            "approver": tool.approver,
            "decision": tool.decision and _by(tool.decision, tool.decided_by),
            "idempotency key": tool.idempotency_key,
            "compensator": tool.compensator,
            "result": tool.result is not None and _json(tool.result),
            "error": tool.error,
        }
    )


def _by(what: str, who: str | None) -> str:
    return f"{what}, by {who}" if who else what


def _json(value: object) -> str:
    return dumps(value).decode()


def _time(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%SZ}"
    except (OverflowError, ValueError):
        return "never"


def _print_fields(fields: Mapping[str, object]) -> None:
    _print_table([[name, str(value)] for name, value in fields.items() if value])


def _print_table(rows: list[list[str]]) -> None:
    # Someone may approve what they see here, so nothing is dropped from it.
    rows = [[spelled_out(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
