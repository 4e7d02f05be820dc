"""Serve an agent over HTTP, with a chat page.

TARGET is module:name or file.py:name. It names an Agent, an AgentApp, or a function that gives
one, directly or as an async context manager. To serve other machines, put a secret in
TRIO_AGENTS_TOKEN. Ctrl-C and SIGTERM park background calls, if the store is durable, for another
worker or the next start. They stop every other call, and wait until it is undone.
"""

import argparse
import inspect
import os
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import trio

from ..._front.agent import Agent
from ..._vocabulary.errors import UsageError

_TOKEN = "TRIO_AGENTS_TOKEN"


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


def _load(target: str) -> Any:
    module, colon, name = target.rpartition(":")
    if not (module and colon and name) or (module[0] == "." and not module.endswith(".py")):
        raise UsageError(f"name the agent as module:name, such as trips:agent, not {target!r}")
    folder = Path.cwd()
    if module.endswith(".py"):
        file = Path(module)
        folder, module = file.resolve().parent, file.stem
        if not file.is_file():
            raise UsageError(f"there is no file {file}")
        taken = getattr(sys.modules.get(module), "__file__", None)
        if "." in module or (module in sys.modules and taken != str(folder / file.name)):
            raise UsageError(f"Python cannot import {file} under the name {module!r}; rename it")
    sys.path.insert(0, str(folder))
    try:
        loaded = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # It is the module's own import that failed, and the traceback shows where.
        raise UsageError(f"there is no module {module!r} in {folder}, or installed") from None
    try:
        return attrgetter(name)(loaded)
    except AttributeError:
        raise UsageError(f"module {module!r} has no {name!r}") from None


async def _serve(found: Any, args: argparse.Namespace) -> None:
    from ...asyncio import AsyncioAgent
    from ...web import AgentApp, serve

    token = os.environ.get(_TOKEN) or None
    async with AsyncExitStack() as stack:
        if inspect.isroutine(found):
            found = found()
            found = await found if inspect.isawaitable(found) else found
        if isinstance(found, AbstractAsyncContextManager):
            found = await stack.enter_async_context(found)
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
    trio.run(_serve, _load(args.target), args)
    return 0
