"""List, decide on, retry and resolve the calls on record in a durable store.

actions:
  list            the calls that are not over, or those in one --state (the default)
  show CALL       its prompt, metadata, cost, tools, decisions and timeline
  approve CALL    allow the tool calls that a parked call waits on
  deny CALL       refuse them
  answer CALL     give an external tool its result, with --value or --text
  retry CALL      run again its failed compensators or commit actions, with --agent
  abandon CALL    undo a parked or resumable call now, with --agent
  resolve CALL    close the record of a call whose effects you have settled by hand
  backup FILE     copy a SQLite store to a new file, while calls go on

STORE is a SQLite file or a postgresql:// URL. Without --store it is taken from the variable
TRIO_AGENTS_STORE, which keeps a password out of the process list. Only retry and abandon run your
code, and they use the agent's own store.
"""

import argparse
import getpass
import os
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from pathlib import Path
from typing import Any, get_args

import trio

from ... import stores
from ..._front.agent import Agent
from ..._front.calls import Calls
from ..._ledger.records import CallRecord, RecordState
from ..._runtime.recovery import still_unsettled
from ..._tools.approval import Allow, Answer, Decision, Deny
from ..._vocabulary.errors import UsageError
from ..._vocabulary.json import loads
from ...stores._sql.store import SQLStore
from .._records import open_tools, print_call, print_json, print_list, state_of
from .._running import run_async
from .._targets import load_target, opened_target
from .._terminal import one_line

_DECISIONS = ("approve", "deny", "answer")
_WITH_AGENT = ("retry", "abandon")
_ACTIONS = ("list", "show", *_DECISIONS, *_WITH_AGENT, "resolve", "backup")
# These say what is acted on, so no other action may pass over one.
_ONLY_FOR = {
    "tool_call": (*_DECISIONS, "list", "show", "resolve"),
    "agent": _WITH_AGENT,
    "value": ("answer",),
    "text": ("answer",),
    "state": ("list",),
    "conversation": ("list",),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=_ACTIONS, default="list", metavar="ACTION", help="see above")
    add("subject", nargs="?", metavar="CALL", help="the call's id, or the file of a backup")
    add("--store", help="a SQLite file or a postgresql:// URL")
    add("--json", action="store_true", help="print each call as a line of JSON")
    states = [*get_args(RecordState), "decided"]
    add("--state", choices=states, metavar="STATE", help=f"list only these: {', '.join(states)}")
    add("--conversation", metavar="ID", help="list only this conversation's calls")
    add("--by", metavar="NAME", help="who is recorded as acting (default: your login name)")
    add("--tool-call", metavar="ID", help="approve, deny or answer only this tool call")
    add("--reason", default="", help="what the model is told of a denial")
    answer = parser.add_mutually_exclusive_group().add_argument
    answer("--value", metavar="JSON", help="the external tool's result")
    answer("--text", help="that result, if it is plain text")
    add("--agent", metavar="TARGET", help="module:name or file.py:name, such as trips:agent")
    add("--force", action="store_true", help="resolve a dead call, undoing nothing")


def _check(args: argparse.Namespace) -> None:
    action = args.action
    if (args.subject is None) != (action == "list"):
        what = "file" if action == "backup" else "call id"
        raise UsageError(f"{action} takes {'a' if args.subject is None else 'no'} {what}")
    for option, actions in _ONLY_FOR.items():
        if getattr(args, option) is not None and action not in actions:
            raise UsageError(f"{action} takes no --{option.replace('_', '-')}")
    if args.tool_call == "":
        raise UsageError("--tool-call is empty")
    if action in _WITH_AGENT and not args.agent:
        raise UsageError(f"{action} runs the agent's own code, so name it: --agent module:name")


def _address(args: argparse.Namespace) -> str | None:
    return args.store or os.environ.get("TRIO_AGENTS_STORE")


def _store(args: argparse.Namespace) -> SQLStore:
    if not (address := _address(args)):
        raise UsageError("name the store with --store, or in TRIO_AGENTS_STORE")
    if "://" in address or ("=" in address and not Path(address).exists()):
        return stores.PostgresStore(address)
    if not Path(address).expanduser().is_file():
        raise UsageError(f"there is no file {address}")
    return stores.SQLiteStore(address)


def _who(args: argparse.Namespace) -> str | None:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return args.by or getpass.getuser()
    return None


def _decision(args: argparse.Namespace) -> Decision:
    if args.action != "answer":
        return Allow() if args.action == "approve" else Deny(args.reason)
    if args.text is not None:
        return Answer(args.text)
    if args.value is None:
        raise UsageError("answer takes --value JSON or --text TEXT")
    try:
        return Answer(loads(args.value))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--value is not JSON ({error}); for plain text use --text") from None


async def _get(calls: Calls, call_id: str) -> CallRecord:
    if (record := await calls.get(call_id)) is None:
        raise UsageError(f"the store has no call {call_id!r}")
    return record


async def _backup(args: argparse.Namespace) -> None:
    if not isinstance(store := _store(args), stores.SQLiteStore):
        raise UsageError("backup is for a SQLite store; PostgreSQL has pg_dump")
    async with store:
        await store.backup(args.subject)


async def _on_store(args: argparse.Namespace) -> list[CallRecord]:
    async with _store(args) as store:
        calls, id = Calls(store), args.subject
        if args.action == "list":
            return await calls.list(args.state, conversation=args.conversation)
        if args.action == "resolve":
            await calls.resolve(id, force=args.force, by=_who(args))
            return [*filter(None, [await calls.get(id)])]  # One with no `call_id` is now forgotten.
        if args.action in _DECISIONS:
            decision = _decision(args)
            decisions = {args.tool_call: decision} if args.tool_call else decision
            await calls.decide(id, decisions, by=_who(args))
        return [await _get(calls, id)]


async def _on_agent(target: object, args: argparse.Namespace) -> list[CallRecord]:
    async with AsyncExitStack() as stack:
        found = await stack.enter_async_context(opened_target(target))
        agent = getattr(found, "agent", found)  # That of an `AgentApp` or an `AsyncioAgent`.
        if not isinstance(agent, Agent):
            raise UsageError(f"{args.agent} is a {type(found).__name__}, not an Agent")
        if isinstance(agent.store, AbstractAsyncContextManager):
            await stack.enter_async_context(agent.store)
        before = await Calls(agent.store).get(args.subject)
        if _address(args):
            # Two stores may each have a call with this id, as those of staging and production do.
            async with _store(args) as named:
                if _began(await Calls(named).get(args.subject)) != _began(before):
                    raise UsageError(f"{args.agent} has another store than the one that is named")
        if before is None:
            raise UsageError(f"the store of {args.agent} has no call {args.subject!r}")
        record = await _intervene(found, agent, args) or before
    if record.state in ("dead", "unsettled"):
        raise still_unsettled(record)
    if record.state == "committed" and args.action == "abandon":
        raise UsageError(f"call {record.id!r} has committed, so it stands")
    return [record]


def _began(record: CallRecord | None) -> object:
    return record and record.timeline[:1]


async def _intervene(found: Any, agent: Agent, args: argparse.Namespace) -> CallRecord | None:
    record: CallRecord | None
    if found is agent or not hasattr(found, "abandon"):
        record = await getattr(agent, args.action)(args.subject, by=_who(args))
    else:  # An `AsyncioAgent`, whose compensators need a loop of their own kind.
        import asyncio

        work = getattr(found, args.action)(args.subject, by=_who(args))
        record = await trio.to_thread.run_sync(asyncio.run, work)
    return record


def _outcome(args: argparse.Namespace, record: CallRecord | None) -> str:
    if record is None or args.action == "resolve":
        return f"Recorded. Call {args.subject} is resolved. {_after_resolving(record)}"
    if args.action in _WITH_AGENT:
        # A record also says `undone` once it is resolved, and if a tool has no compensator.
        if record.state == "undone" and (standing := _standing(record)):
            return f"Call {record.id} is over, but its agent has not undone {standing}."
        return f"Call {record.id} is {record.state}, and nothing of it is left to do."
    if record.state == "parked" and record.waiting:
        return f"Recorded. Call {record.id} still has {open_tools(record)}."
    if record.decided:
        return f"Recorded. Call {record.id} goes on when a worker resumes it."
    return f"Recorded. Call {record.id} is {state_of(record)}."


def _after_resolving(record: CallRecord | None) -> str:
    if record and record.state == "undone" and (standing := _standing(record)):
        return f"Nothing was undone, and a new attempt with this id may repeat {standing}."
    return "No compensator or commit action was run."


def _standing(record: CallRecord) -> str:
    return ", ".join(f"{it.call.name} ({it.state})" for it in record.tools if it.stands)


def run(args: argparse.Namespace) -> int:
    _check(args)
    if args.action == "backup":
        run_async(_backup, args)
        print(one_line(f"Copied the store to {args.subject}."), file=sys.stderr)
        return 0
    if args.action in _WITH_AGENT:
        records = run_async(_on_agent, load_target(args.agent), args)
    else:
        records = run_async(_on_store, args)
    if args.json:
        for record in records:
            print_json(record)
    elif args.action == "show":
        print_call(records[0])
    elif args.action != "list":
        print(one_line(_outcome(args, records[0] if records else None)))
    elif records:
        print_list(records)
    else:
        print(f"No call is {args.state or 'open or unsettled'}.")
    return 0
