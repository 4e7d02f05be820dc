"""The `--mcp` and `--undo` options."""

import argparse
import json
import os
import re
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec

from .. import mcp
from .._vocabulary.errors import UsageError

_UNDO = re.compile(r"\s*([^\s=()]+)\s*=\s*([^\s=()]+)\s*\(([^()]*)\)\s*")


def add_mcp_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="SERVER",
        help="an MCP server's command or URL, or a JSON file with mcpServers; may be repeated",
    )
    parser.add_argument(
        "--undo",
        action="append",
        default=[],
        metavar="RULE",
        help="how to undo an MCP tool when its turn is stopped, as in 'book=cancel(id)': "
        "cancel gets the id of book's structured result, or else of book's arguments",
    )


class _Server(msgspec.Struct):
    command: str = ""
    args: list[str] = []
    env: dict[str, str | bool | int | float] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    disabled: bool = False


def _expand(text: str) -> str:
    def value(found: re.Match[str]) -> str:
        if (known := os.environ.get(found[1], found[2])) is None:
            raise UsageError(f"an MCP server's settings use ${{{found[1]}}}, which is not set")
        return known

    return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}", value, text)


def _expanded(settings: Mapping[str, object]) -> dict[str, str]:
    return {
        name: _expand(value) if isinstance(value, str) else json.dumps(value)
        for name, value in settings.items()
    }


def _from_file(path: Path) -> list[tuple[str, _Server]]:
    try:
        listed = json.loads(path.read_bytes())["mcpServers"]
        servers = {name: msgspec.convert(entry, _Server) for name, entry in listed.items()}
    except (KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} must hold an object named mcpServers") from None
    except (ValueError, OSError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None
    enabled = [(name, server) for name, server in servers.items() if not server.disabled]
    for name, server in enabled:
        if server.type == "sse" or bool(server.command) == bool(server.url):
            raise UsageError(f"{name} in {path} needs either a command or a Streamable HTTP url")
        server.command, server.url = _expand(server.command), _expand(server.url)
        server.args = [_expand(arg) for arg in server.args]
        server.cwd = os.path.expanduser(_expand(server.cwd)) if server.cwd else None
    return enabled


def _named_by(option: str) -> list[tuple[str, _Server]]:
    if option.startswith(("http://", "https://")):
        return [("", _Server(url=option))]
    path = os.path.expanduser(option)
    if option.lower().endswith(".json") and (" " not in option or os.path.isfile(path)):
        return _from_file(Path(path))
    try:
        command, *args = shlex.split(option, posix=os.name == "posix")
    except ValueError:
        raise UsageError("--mcp is empty, or has a quote that is not closed") from None
    return [("", _Server(command, args))]


def _tools(server: _Server, prefix: str) -> "mcp.MCPTools":
    options = mcp.MCPOptions(prefix=prefix, approval=True)
    if server.url:
        return mcp.MCPTools.http(server.url, headers=_expanded(server.headers), **options)
    env = _expanded(server.env)
    return mcp.MCPTools.stdio(server.command, *server.args, env=env, cwd=server.cwd, **options)


def _attach_undo(rule: str, servers: Sequence["mcp.MCPTools"]) -> None:
    if not (parts := _UNDO.fullmatch(rule)):
        raise UsageError(f"--undo takes a rule such as 'book=cancel(id)', not {rule!r}")
    name, undo, listed = parts.groups()
    # Each is `field`, or `parameter=field`.
    fields = [field.split("=") for field in listed.replace(" ", "").split(",") if field]

    def arguments(result: Any, own: dict[str, Any]) -> dict[str, Any]:
        known = own | result if isinstance(result, dict) else own
        if missing := [field[-1] for field in fields if field[-1] not in known]:
            raise UsageError(f"neither the result nor the arguments of {name} have {missing[0]!r}")
        return {field[0]: known[field[-1]] for field in fields}

    owners = [server for server in servers if {name, undo} <= server.names]
    if not owners:
        raise UsageError(f"--undo: no MCP server has both {name} and {undo}")
    for server in owners:
        server.compensate_with(name, undo, arguments)


@asynccontextmanager
async def chosen_servers(args: argparse.Namespace) -> AsyncIterator[list["mcp.MCPTools"]]:
    """Connect to the servers. If there are several, each one's name is the prefix of its tools."""
    named = [server for option in args.mcp for server in _named_by(option)]
    servers = [
        _tools(server, f"{name or f'mcp{number}'}_" if len(named) > 1 else "")
        for number, (name, server) in enumerate(named, 1)
    ]
    async with AsyncExitStack() as stack:
        for tools in servers:
            await stack.enter_async_context(tools)
            await tools.list_tools()
        for rule in args.undo:
            _attach_undo(rule, servers)
        yield servers
