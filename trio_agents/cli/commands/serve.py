"""Serve an agent over HTTP, with a chat page.

TARGET is module:name or file.py:name. It names an Agent, an AgentApp, or a function that gives
one, directly or as an async context manager. To serve other machines, put a secret in
TRIO_AGENTS_TOKEN. Ctrl-C and SIGTERM park background calls, if the store is durable, for another
worker or the next start. They stop every other call, and wait until it is undone.
"""

import argparse
import gc
import os
from functools import partial
from typing import Any

import trio

from ..._front.agent import Agent
from ..._vocabulary.errors import UsageError
from .._targets import load_target, opened_target

_TOKEN = "TRIO_AGENTS_TOKEN"
# Streams replace their objects all the time and leave no cycles. At Python's usual threshold that
# still sets off a full collection every few seconds, which with 500 streams stops all for 0.3 s.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="such as trips:agent")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=8000, help="0 is any free one (default: %(default)s)")
    names: dict[str, Any] = {"action": "append", "default": []}
    add("--allow-host", metavar="NAME", help="a name by which clients reach the server", **names)
    add("--allow-origin", metavar="URL", help="another site whose pages may call it", **names)


async def _serve(target: Any, args: argparse.Namespace) -> None:
    from ...asyncio import AsyncioAgent
    from ...web import AgentApp, serve

    token = os.environ.get(_TOKEN) or None
    async with opened_target(target) as found:
        if isinstance(found, Agent | AsyncioAgent):
            found = AgentApp(
                found, token=token, allowed_hosts=args.allow_host, allowed_origins=args.allow_origin
            )
        elif not isinstance(found, AgentApp):
            raise UsageError(f"{args.target} is a {type(found).__name__}, not an Agent or AgentApp")
        elif args.allow_host or args.allow_origin or (token and not found._gate.has_credentials):
            raise UsageError(
                f"{args.target} is an AgentApp, so {_TOKEN} and the --allow options do not reach "
                "it; give it token=, allowed_hosts= and allowed_origins="
            )
        async with trio.open_nursery() as nursery:
            url = await nursery.start(partial(serve, found, host=args.host, port=args.port))
            print(f"Serving on {url} (Ctrl-C stops it)", flush=True)


def run(args: argparse.Namespace) -> int:
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)  # Before the import, which may choose its own.
    try:
        trio.run(_serve, load_target(args.target), args)
    finally:
        gc.set_threshold(*usual)
    return 0
