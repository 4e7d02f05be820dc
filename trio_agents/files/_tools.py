"""`FileTools`."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import trio
from attrs import asdict

from .._per_run import PerRun
from .._tools.context import ToolContext
from .._tools.tool import AnyTool, Approval, Tool
from .._vocabulary.errors import DefinitionError, UnsupportedFeatureError, VisibleToolError
from .._vocabulary.results import Invocation
from .._vocabulary.secret_files import SECRET_NAMES
from ._changes import FileChangedError, from_remembered
from ._folder import Folder
from ._locks import RootLocks
from ._planning import Change, Planner
from ._reading import Reader

T = TypeVar("T")

# A change to the hooks or the settings in .git would run as a program.
_HIDDEN = (".git", *SECRET_NAMES, "!.env.example", "!.env.sample", "!.env.template")
MAX_CHARACTERS = 50_000

# Not Trio's own limiter, whose threads may all be waiting for the calls that use these tools.
_threads = PerRun(partial(trio.CapacityLimiter, 40))


class FileTools:
    """Tools for the files under `root`, and no others: `Agent(model, tools=[FileTools(root)])`.

    Every change is undone with its call, after a crash too, and can be rewound. If someone else
    has changed a file since, it is left as it is, and `CompensationError` names it. After each
    change, a `ToolProgress` event has its unified diff.

    Each tool is also an attribute, to give to an agent alone or to `Transaction.run`.

    Args:
        root: A folder that exists. Only tools with the same root undo each other's changes.
        read_only: Offer only the tools that read, list and search.
        approval: That of each tool that changes something.
        hide: Patterns of names that no tool sees or changes, at any depth, besides `.git` and the
            usual names of secrets, such as `.env`. One that starts with `!` shows names again.
        prefix: Goes before each tool's name, for an agent that has several folders.
        code_page: The encoding of text that is not Unicode. By default it is Windows-1252, and
            the model is told so.
        max_characters: The most that one read, list or search gives the model.
        max_bytes: The largest file that is changed, and how much of a larger one is read.
        rewind_for: For how many seconds after its commit a change can be rewound.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        read_only: bool = False,
        approval: Approval = False,
        hide: Iterable[str] = (),
        prefix: str = "",
        code_page: str | None = None,
        max_characters: int = MAX_CHARACTERS,
        max_bytes: int = 32 * 1024 * 1024,
        rewind_for: float | None = 30 * 86_400.0,
    ) -> None:
        self.root = _checked_root(root)
        _check_options(hide := [hide] if isinstance(hide, str) else [*hide], code_page)
        for name, limit in (("max_characters", max_characters), ("max_bytes", max_bytes)):
            if type(limit) is not int or limit < 1:
                raise DefinitionError(f"{name} must be a whole number above zero, not {limit!r}")
        folder = Folder(self.root, [*_HIDDEN, *hide])
        work = _Work(Reader(folder, code_page, max_bytes, max_characters))
        undo = work.compensator()

        def reading(function: Callable[..., Awaitable[str]]) -> Tool[..., Awaitable[str]]:
            return Tool(function, prefix + function.__name__, read_only=True)

        def changing(function: Callable[..., Awaitable[str]]) -> Tool[..., Awaitable[str]]:
            tool = Tool(function, prefix + function.__name__, approval=approval, sequential=True)
            # Not `idempotent`, which would go on retrying on a file that someone else has changed.
            tool.compensate(undo, when_unknown=True, rewind_for=rewind_for)
            return tool

        self.read_file = reading(work.read_file)
        self.list_files = reading(work.list_files)
        self.search_files = reading(work.search_files)
        self.write_file = changing(work.write_file)
        self.edit_file = changing(work.edit_file)
        self.move_file = changing(work.move_file)
        self.delete_file = changing(work.delete_file)
        self._tools: list[AnyTool] = [self.read_file, self.list_files, self.search_files]
        if not read_only:
            # Unless `write_file` is last, a small model gives it the options of `edit_file`.
            self._tools += [self.edit_file, self.move_file, self.delete_file, self.write_file]

    def __repr__(self) -> str:
        return f"FileTools({str(self.root)!r})"

    async def list_tools(self, invocation: Invocation | None = None, /) -> Sequence[AnyTool]:
        """The tools that an agent gets."""
        return list(self._tools)


def _checked_root(root: str | os.PathLike[str]) -> Path:
    if os.open not in os.supports_dir_fd:
        raise UnsupportedFeatureError("FileTools needs Linux, macOS or another POSIX system")
    # An empty path, as from an unset variable, would be the current folder.
    if not os.path.isdir(path := os.path.expanduser(root)):
        raise DefinitionError(f"there is no folder {os.fspath(root)!r}")
    return Path(os.path.realpath(path))


def _check_options(hide: Sequence[str], code_page: str | None) -> None:
    for pattern in hide:
        if "/" in pattern:
            raise DefinitionError(f"hide takes patterns of names, with no slash, not {pattern!r}")
    try:
        "a".encode(code_page or "ascii")
    except LookupError:
        raise DefinitionError(f"there is no code page {code_page!r}") from None


class _Work:
    """The tools' functions. Their docstrings are for the model."""

    def __init__(self, reader: Reader) -> None:
        self._reader, self._planner = reader, Planner(reader)
        self._locks = RootLocks(reader.folder.root)

    async def read_file(
        self, path: str, line: int = 1, lines: int | None = None, column: int = 1
    ) -> str:
        """Read a text file.

        Args:
            path: A relative path.
            line: The first line to read.
            lines: How many lines to read, if not all.
            column: Where to begin in the first line.
        """
        return await self._read(path, partial(self._reader.read, path, line, lines, column))

    async def list_files(self, path: str = ".", pattern: str = "*") -> str:
        """List the files under a folder.

        Args:
            pattern: Of their names, such as *.py.
        """
        return await self._read(path, partial(self._reader.listing, path, pattern))

    async def search_files(self, text: str, path: str = ".", pattern: str = "*") -> str:
        """Find the lines that have some text, in the files under a folder.

        Args:
            text: Plain text, not a regular expression. Letter case is ignored.
            pattern: Of the files' names, such as *.py.
        """
        return await self._read(path, partial(self._reader.search, text, path, pattern))

    async def write_file(self, path: str, text: str, context: ToolContext) -> str:
        """Create or overwrite a file, at a relative path. Missing directories are created."""
        return await self._change(path, partial(self._planner.write, path, text), context)

    async def edit_file(
        self, path: str, old: str, new: str, context: ToolContext, all_matches: bool = False
    ) -> str:
        """Replace a piece of a file's text.

        Args:
            old: Exactly as it is in the file. It must be there only once, unless all_matches.
        """
        plan = partial(self._planner.edit, path, old, new, all_matches)
        return await self._change(path, plan, context)

    async def move_file(self, source: str, destination: str, context: ToolContext) -> str:
        """Move or rename a file or a folder.

        Args:
            destination: Its whole new path, which must not exist.
        """
        plan = partial(self._planner.move, source, destination)
        return await self._change(f"{source} to {destination}", plan, context)

    async def delete_file(self, path: str, context: ToolContext) -> str:
        """Delete a file, or an empty folder."""
        return await self._change(path, partial(self._planner.delete, path), context)

    async def _read(self, path: str, read: Callable[[], str]) -> str:
        async with self._locks.get().order.get():
            pass  # It sees the changes that began before it, and holds up no later one.
        return await _in_thread(path, read)

    async def _change(self, path: str, plan: Callable[[], Change], context: ToolContext) -> str:
        locks = self._locks.get()
        async with locks.order.get():
            change = await _in_thread(path, plan)
            await context.remember(asdict(change.undo))

            def apply() -> str | None:
                with locks.disk:
                    change.apply()
                return change.diff() if context.emit else None

            if diff := await _in_thread(path, apply):
                await context.progress(diff)
            return change.answer

    def compensator(self) -> Callable[..., None]:
        folder, locks = self._reader.folder, self._locks

        def undo(result: Any, context: ToolContext) -> None:
            if context.remembered is not None:
                with locks.get().disk:
                    from_remembered(context.remembered).undo(folder)

        # Recovery finds a compensator by this name, so it finds none for another root's changes.
        undo.__module__ = "trio_agents.files"
        undo.__qualname__ = f"FileTools({str(folder.root)!r}).undo"
        return undo


async def _in_thread(path: str, function: Callable[[], T]) -> T:
    """The thread is never abandoned, so that no undo runs beside a write."""
    try:
        return await trio.to_thread.run_sync(function, limiter=_threads.get())
    except OSError as error:  # Its own text would tell the model where the root is.
        raise VisibleToolError(f"{path}: {error.strerror}.") from None
    except FileChangedError as error:
        raise VisibleToolError(f"Nothing was done: {error}. Read it again.") from None
