"""Index a folder of documents, spreadsheets, slides, mail and code.

Running it again embeds only what has changed, and removes the files that were deleted.
If a file cannot be read, it is named, the rest go on, and the exit code is 1.
"""

import argparse
import os
import sys

import trio

from ... import rag
from ..._vocabulary.errors import UsageError
from ..._vocabulary.extras import needs_extra
from .._running import run_async
from .._terminal import one_line
from ._knowledge import add_index_arguments, chosen_index, chosen_metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder")
    add_index_arguments(parser)
    parser.add_argument(
        "--collection",
        metavar="NAME",
        help="what the index knows the folder by, so that it can move (default: its absolute path)",
    )
    for option, value, meaning in (
        ("--metadata", "KEY=VALUE", "give every passage this metadata, for --where"),
        ("--include", "PATTERN", "read only the files that match, as in .gitignore: '*.pdf'"),
        ("--exclude", "PATTERN", "leave out the files and folders that match: 'drafts/'"),
    ):
        parser.add_argument(option, action="append", default=[], metavar=value, help=meaning)
    parser.add_argument(
        "--list-unread", action="store_true", help="list each file that is not read, and why"
    )
    parser.add_argument(
        "--code-page", metavar="NAME", help="of files that are not Unicode (default: detected)"
    )
    parser.add_argument(
        "--remove",
        action="store_true",
        help="take the folder's documents out of the index instead; it need not exist any more",
    )


async def _remove(args: argparse.Namespace, name: str) -> int:
    async with chosen_index(args, create=False) as index:
        if not (removed := await index.delete_collection(name)):
            held = ", ".join(await index.collections()) or "none"
            raise UsageError(f"the index holds nothing from {name}; its folders are: {held}")
        return removed


def _note_missing_folders(collections: list[str]) -> None:
    """Their passages are still found."""
    from ...rag._ingest import missing_folders

    for name in missing_folders(collections):
        note = f"The index also holds {name}, which is not there. If it has moved or is gone,"
        print(one_line(f"{note} run ingest on that path with --remove."), file=sys.stderr)


async def _ingest(args: argparse.Namespace) -> "rag.IngestReport":
    with needs_extra("rag"):
        from tqdm import tqdm

    def show(report: "rag.IngestReport") -> None:
        bar.total = report.total
        bar.update(report.done - bar.n)

    metadata = chosen_metadata(args)
    async with chosen_index(args, create=True) as index:
        seconds = 0.1 if sys.stderr.isatty() else 10  # A log needs fewer lines.
        with tqdm(desc="Indexing", unit=" files", mininterval=seconds, miniters=0) as bar:
            report = await rag.ingest(
                args.folder,
                index,
                metadata=metadata,
                collection=args.collection,
                include=args.include,
                exclude=args.exclude,
                code_page=args.code_page,
                progress=show,
            )
        if report.added:
            await trio.to_thread.run_sync(_note_missing_folders, await index.collections())
        return report


def run(args: argparse.Namespace) -> int:
    if args.remove:
        if args.include or args.exclude or args.metadata:
            raise UsageError(
                "--remove takes out a whole folder, so it takes no pattern or metadata"
            )
        name = args.collection or os.path.realpath(os.path.expanduser(args.folder))
        print(f"{run_async(_remove, args, name)} removed")
        return 0
    if not os.path.isdir(os.path.expanduser(args.folder)):  # Before an empty index is made.
        hint = "; for one file, name its folder and --include it" * os.path.isfile(args.folder)
        raise NotADirectoryError(f"there is no such folder: {args.folder}{hint}")
    report = run_async(_ingest, args)
    for earlier in report.moved_from:
        print(one_line(f"It has moved from {earlier}, which is now removed."), file=sys.stderr)
    for label, causes in (("Skipped", report.skipped), ("Note on", report.warnings)):
        for path, cause in sorted(causes.items()):
            print(one_line(f"{label} {path}: {cause}"), file=sys.stderr)
    if args.list_unread:
        for path, cause in sorted(report.unread.items()):
            print(one_line(f"Not read: {path}: {cause}"))
    elif report.unread.keys() - report.skipped.keys():
        print(
            f"Not read: {len(report.unread)}; --list-unread says which, and why.", file=sys.stderr
        )
    if not report.total and not report.removed:
        print("The folder has no documents, so nothing was changed.", file=sys.stderr)
    print(
        f"{len(report.added)} added, {len(report.updated)} updated, "
        f"{len(report.unchanged)} unchanged, {len(report.removed)} removed, "
        f"{len(report.skipped)} skipped, {len(report.ignored)} of other types; "
        f"{report.passages} passages written"
    )
    return 1 if report.skipped else 0
