"""Chat with a model, a folder's files, MCP servers' tools and your documents.

Ctrl-C stops a turn and undoes it, and the chat goes on. /undo takes back the last turn. In a pipe
each line is a turn; with a PROMPT there is one turn, and piped text is added to it. Only answers
go to stdout.
"""

import argparse
import os
from contextlib import AsyncExitStack
from pathlib import Path

from ... import Agent, Limits, UsageError, rag, stores
from ...memory import TokenWindow
from .._chat import Chat
from .._file_options import add_file_arguments, chosen_file_tools
from .._mcp_options import add_mcp_arguments, chosen_servers
from .._models import add_model_arguments, chosen_model, is_local
from .._running import run_async
from ._knowledge import (
    add_filter_argument,
    add_index_arguments,
    chosen_filter,
    chosen_index,
    folder_names,
    require_passages,
)

# Half the local model's context. Tools and the answer need the rest.
LOCAL_WINDOW = 4000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="answer this, and exit")
    add_model_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="instructions for the model")
    parser.add_argument(
        "--window",
        type=int,
        metavar="TOKENS",
        help=f"send only the latest turns that fit (default: {LOCAL_WINDOW} if local, else all)",
    )
    parser.add_argument(
        "--rounds",
        type=int,
        default=Limits().rounds,
        metavar="N",
        help="requests to the model in one turn (default: %(default)s)",
    )
    add_file_arguments(parser)
    add_mcp_arguments(parser)
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="TOOL",
        help="run this tool without asking; takes patterns such as 'read_*'",
    )
    add_index_arguments(parser, default_db=None)
    add_filter_argument(parser)
    parser.add_argument(
        "-c", "--conversation", metavar="NAME", help="save under this name, or go on with it"
    )
    parser.add_argument(
        "--store",
        type=Path,
        metavar="FILE",
        help="where conversations are saved (default: ~/.local/share/trio-agents/chat.db)",
    )


def _store(args: argparse.Namespace) -> "stores.MemoryStore | stores.SQLiteStore":
    if args.store is not None:
        return stores.SQLiteStore(args.store)
    if args.conversation is None:
        return stores.MemoryStore()
    folder = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "trio-agents")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    return stores.SQLiteStore(folder / "chat.db")


async def _chat(args: argparse.Namespace) -> int:
    store, tokens = _store(args), args.window
    if tokens is None and is_local(args):
        tokens = LOCAL_WINDOW
    window = None if tokens is None else TokenWindow(tokens)
    file_tools = await chosen_file_tools(args, tokens)
    chat = Chat(args.conversation or "chat", args.allow, args.prompt, file_tools)
    limits = Limits(rounds=args.rounds, tool_concurrency=1)  # One question at a time.
    async with AsyncExitStack() as stack:
        # The model is opened last, so that a mistake in an option does not wait for it to load.
        await stack.enter_async_context(store)
        servers = await stack.enter_async_context(chosen_servers(args))
        retrieval = None
        if args.db is not None:
            index = await stack.enter_async_context(chosen_index(args, create=False))
            await require_passages(index, where := chosen_filter(args))
            chat.folders = await folder_names(index)
            retriever = index.retriever(where=where)
            retrieval = rag.Retrieval([retriever], transform=rag.follow_up, top=10)
        agent = Agent(
            await stack.enter_async_context(chosen_model(args)),
            system=args.system,
            tools=[*file_tools, *servers],
            store=store,
            window=window,
            retrieval=retrieval,
            approver=chat.approve,
            limits=limits,
        )
        return await chat.run(agent)


def run(args: argparse.Namespace) -> int:
    if any(text is not None and not text.strip() for text in (args.prompt, args.conversation)):
        raise UsageError("the prompt or the conversation's name is empty")
    if args.where and args.db is None:
        raise UsageError("--where needs --db")
    return run_async(_chat, args)
