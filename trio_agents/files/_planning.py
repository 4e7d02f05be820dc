"""Works out each change from what is in the folder now, touching nothing. These block."""

import os
from collections.abc import Callable
from functools import partial

from attrs import frozen

from .._vocabulary.errors import VisibleToolError
from ._changes import MoveBack, Restore
from ._diffs import diff, diff_of_move
from ._entries import Entry, digest, look
from ._folder import Names, shown
from ._reading import Reader, require_file
from ._text import TextFile


@frozen
class Change:
    """`answer` is for the model, and `diff` gives the change for people."""

    answer: str
    undo: Restore | MoveBack
    apply: Callable[[], None]
    diff: Callable[[], str]


class Planner:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._folder = reader, reader.folder

    def write(self, path: str, text: str) -> Change:
        names = self._folder.resolve(path)
        _require_name(path)
        _require_unicode(text)
        file, answer = TextFile(), f"Wrote {shown(names)}."
        if before := look(self._folder, names, self._reader.max_bytes):
            require_file(names, before)
            self._require_small(names, len(before.data) + before.unread)
            file = TextFile.decode(before.data, self._reader.code_page) or file
        try:
            data = file.rewritten(text)
        except UnicodeEncodeError:
            data = file.in_utf_8().rewritten(text)
            answer += f" It is now in UTF-8, as {file.encoding} cannot hold this text."
        return self._replace(answer, names, before, Entry("file", data))

    def edit(self, path: str, old: str, new: str, all_matches: bool) -> Change:
        if not (old := old.replace("\r\n", "\n")):
            raise VisibleToolError("old is empty. Give the text that is to be replaced.")
        _require_unicode(new)
        before = self._reader.find(names := self._folder.resolve(path))
        file = self._reader.text_of(names, before)
        self._require_small(names, len(before.data) + before.unread)
        if not (count := file.text.count(old := file.spelling_of(old))):
            raise VisibleToolError(
                f"{shown(names)} does not have that text. Read it, and give old exactly as it "
                "stands there, spaces too."
            )
        if count > 1 and not all_matches:
            raise VisibleToolError(
                f"{shown(names)} has that text {count} times. Give more of what is around it, or "
                "pass all_matches=true."
            )
        self._require_small(names, count * len(new))  # Before so much is built.
        try:
            data = file.edited(old, new)
        except UnicodeEncodeError as error:
            raise VisibleToolError(
                f"{shown(names)} is in {file.encoding}, which has no {error.object[error.start]!r}."
            ) from None
        answer = f"Edited {shown(names)}" + (f" in {count} places." if count > 1 else ".")
        return self._replace(answer, names, before, Entry("file", data))

    def delete(self, path: str) -> Change:
        names, before = self._existing(path)
        self._require_small(names, len(before.data) + before.unread)
        return self._replace(f"Deleted {shown(names)}.", names, before, None)

    def move(self, source: str, destination: str) -> Change:
        old, entry = self._existing(source)
        new = self._folder.resolve(destination, follow=False)
        if look(self._folder, new, 0):
            raise VisibleToolError(f"{shown(new)} exists already. Give the whole of a new path.")
        if new[: len(old)] == old:
            raise VisibleToolError(f"{shown(old)} cannot be moved into itself.")
        if entry.kind != "folder":
            _require_name(destination)
        undo = MoveBack(
            path=new,
            new_folders=self._folder.count_missing(new[:-1]),
            source=old,
            moved=digest(entry),
            max_bytes=self._reader.max_bytes,
        )
        return Change(
            f"Moved {shown(old)} to {shown(new)}.",
            undo,
            partial(undo.apply, self._folder),
            partial(diff_of_move, shown(old), shown(new)),
        )

    def _existing(self, path: str) -> tuple[Names, Entry]:
        """A file, a link or a folder, to move or delete."""
        if not (names := self._folder.resolve(path, follow=False)):
            raise VisibleToolError("The folder itself cannot be moved or deleted.")
        if (entry := self._reader.find(names)).kind == "special":
            require_file(names, entry)
        return names, entry

    def _replace(
        self, answer: str, names: Names, before: Entry | None, after: Entry | None
    ) -> Change:
        self._require_small(names, len(after.data) if after else 0)
        if before and before.kind == "file":
            # A rename asks only for the folder's permission.
            with self._folder.open(names[:-1]) as parent:
                if not os.access(names[-1], os.W_OK, dir_fd=parent):
                    raise VisibleToolError(f"{shown(names)} is read-only.")
        undo = Restore.of(self._folder, names, before, after)
        return Change(
            answer,
            undo,
            partial(undo.apply, self._folder, after),
            partial(diff, shown(names), before, after, self._reader.code_page),
        )

    def _require_small(self, names: Names, size: int) -> None:
        if size > (limit := self._reader.max_bytes):
            raise VisibleToolError(
                f"{shown(names)} is, or would be, too large: a file that is changed may have "
                f"{limit} bytes."
            )


def _require_name(path: str) -> None:
    if path.endswith("/"):
        raise VisibleToolError(f"{path} ends in a slash. Give the name of the file too.")


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise VisibleToolError(f"The text has half a character at {error.start}.") from None
