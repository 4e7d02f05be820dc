"""List, show and resolve the calls on record in a durable store.

STORE is a SQLite file or a postgresql:// URL. Without --store it is taken from the variable
TRIO_AGENTS_STORE, which keeps a password out of the process list.
"""

import argparse
import json
import os
from datetime import UTC, datetime
from pathlib import Path

from attrs import asdict

from ... import stores
from ..._front.calls import Calls
from ..._ledger.records import CallRecord
from ..._tools.approval import Allow, Deny
from ..._vocabulary.errors import UsageError
from ..._vocabulary.json import dumps, loads
from ...stores._sql.store import SQLStore
from .._running import run_async
from .._terminal import one_line

_ACTIONS = {
    "list": "list the calls that are not over (the default)",
    "show": "show a call and its tools",
    "resolve": "close the record of a call whose effects you have settled by hand",
    "approve": "allow the tool calls that a parked call waits on",
    "deny": "refuse them",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = "; ".join(f"{name}: {text}" for name, text in _ACTIONS.items())
    parser.add_argument("action", nargs="?", choices=_ACTIONS, default="list", help=actions)
    parser.add_argument("call_id", nargs="?", help="the call, for every action but list")
    parser.add_argument("--store", default=None, help="a SQLite file or a postgresql:// URL")
    parser.add_argument("--json", action="store_true", help="print each call as a line of JSON")
    parser.add_argument("--tool-call", metavar="ID", help="approve or deny only this tool call")
    parser.add_argument("--reason", default="", help="what the model is told of a denial")
    parser.add_argument("--force", action="store_true", help="resolve a dead call, undoing nothing")


def _store(address: str | None) -> SQLStore:
    if not address:
        raise UsageError("name the store with --store, or in TRIO_AGENTS_STORE")
    if "://" in address or ("=" in address and not Path(address).exists()):
        return stores.PostgresStore(address)
    if not Path(address).expanduser().is_file():
        raise UsageError(f"there is no file {address}")
    return stores.SQLiteStore(address)


def _time(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%SZ}"
    except (OverflowError, ValueError):
        return "never"


def _print_table(rows: list[list[str]]) -> None:
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _print_list(records: list[CallRecord]) -> None:
    if not records:
        return print("No call is open or unsettled.")
    rows = [["CALL", "STATE", "AGENT", "UPDATED", "TOOLS"]]
    for it in records:
        open_tools = [t for t in it.tools if t in it.unsettled or t.state == "awaiting_approval"]
        tools = ", ".join(f"{tool.call.name} ({tool.state})" for tool in open_tools)
        rows.append([it.id, it.state, it.agent or "-", _time(it.updated), tools])
    _print_table(rows)


def _print_call(record: CallRecord) -> None:
    facts = {
        "call": record.id,
        "state": record.state,
        "agent": record.agent,
        "conversation": record.conversation,
        "attempt": record.attempt,
        "updated": _time(record.updated),
        "expires": record.expires and _time(record.expires),
    }
    _print_table([[name, str(value)] for name, value in facts.items() if value])
    for tool in record.tools:
        print()
        facts = {
            "tool": f"{tool.call.name} {dumps(tool.call.arguments).decode()}",
            "tool call": tool.call.id,
            "state": tool.state,
            "idempotency key": tool.idempotency_key,
            "compensator": tool.compensator,
            "result": None if tool.result is None else dumps(tool.result).decode(),
            "error": tool.error,
        }
        _print_table([[name, str(value)] for name, value in facts.items() if value])


async def _act(args: argparse.Namespace) -> list[CallRecord]:
    async with _store(args.store or os.environ.get("TRIO_AGENTS_STORE")) as store:
        calls = Calls(store)
        if args.action == "list":
            return await calls.list()
        if args.action == "resolve":
            await calls.resolve(args.call_id, force=args.force)
        elif args.action != "show":
            decision = Allow() if args.action == "approve" else Deny(args.reason)
            await calls.decide(
                args.call_id, {args.tool_call: decision} if args.tool_call else decision
            )
        record = await calls.get(args.call_id)
        if record is None and args.action == "show":
            raise UsageError(f"the store has no call {args.call_id!r}")
        return [record] if record else []


def run(args: argparse.Namespace) -> int:
    if (args.call_id is None) != (args.action == "list"):
        raise UsageError(f"{args.action} takes {'no' if args.call_id else 'a'} call id")
    records = run_async(_act, args)
    if args.json:
        for record in records:
            # In ASCII, so that nothing in it can act on a terminal.
            print(json.dumps(loads(dumps(asdict(record)))))
    elif args.action == "list":
        _print_list(records)
    elif args.action == "show":
        _print_call(records[0])
    else:
        then = "may run again" if args.action == "resolve" else "goes on when it is resumed"
        print(one_line(f"Recorded. Call {args.call_id} {then}."))
    return 0
