"""The `--files` option, and those that go with it."""

import argparse
from collections.abc import Sequence

from .._tools.tool import AnyTool
from .._vocabulary.errors import UsageError

# Text has about four characters to a token, so one read fills at most half of the window.
_CHARACTERS_FOR_EACH_TOKEN = 2


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--files",
        metavar="DIR",
        help="let the model read and change the files in this folder; /undo takes changes back",
    )
    parser.add_argument(
        "--hide",
        action="append",
        default=[],
        metavar="NAME",
        help="keep files such as '*.sql' from the model, as .git and .env are; '!.env' shows one",
    )
    parser.add_argument(
        "--code-page", metavar="NAME", help="of files that are not Unicode (default: cp1252)"
    )


async def chosen_file_tools(args: argparse.Namespace, window: int | None) -> Sequence[AnyTool]:
    if args.files is None:
        if args.hide or args.code_page:
            raise UsageError("--hide and --code-page need --files")
        return []
    from ..files._tools import MAX_CHARACTERS, FileTools

    fitting = window * _CHARACTERS_FOR_EACH_TOKEN if window else MAX_CHARACTERS
    return await FileTools(
        args.files,
        hide=args.hide,
        code_page=args.code_page,
        max_characters=min(fitting, MAX_CHARACTERS),
    ).list_tools()
