"""Finds the files of a folder that are to be read. Everything here blocks."""

import os
import re
import stat
from collections.abc import Iterable
from fnmatch import translate
from pathlib import Path, PurePosixPath

import trio

from .._vocabulary.errors import DefinitionError
from .._vocabulary.extras import needs_extra
from .._vocabulary.secret_files import SECRET_NAMES
from ._keywords import normalised
from ._reading.formats import kind_of, why_no_reader
from ._reading.outline import ReadOptions, UnreadableError

with needs_extra("rag"):
    from pathspec import GitIgnoreSpec

_BIN = "it is a recycle bin, or the system's own"
_DEPENDENCIES = "it holds a program's dependencies or caches"
_FOLDERS = {
    **dict.fromkeys(
        ("$recycle.bin", "recycler", "#recycle", "@recycle", "@recently-snapshot"), _BIN
    ),
    **dict.fromkeys(("#snapshot", "~snapshot", "@eadir", "__macosx", "lost+found"), _BIN),
    **dict.fromkeys(("system volume information", "network trash folder", "recycle bin"), _BIN),
    **dict.fromkeys(("node_modules", "bower_components", "jspm_packages"), _DEPENDENCIES),
    **dict.fromkeys(("site-packages", "dist-packages", "__pycache__"), _DEPENDENCIES),
}
# A folder may be called Vendor or Env for good reasons, so these are known by what they hold.
_DEPENDENCY_MARKS = {"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
_NAMED_DEPENDENCY_MARKS = {"vendor": {"autoload.php", "modules.txt"}, "pods": {"Manifest.lock"}}
_FILES = {
    "a program generated it": ("*.min.js", "*.min.css", "package-lock.json", "pnpm-lock.yaml"),
    "its name says that it holds secrets": SECRET_NAMES,
}
_FILE_NAMES = {
    cause: re.compile("|".join(map(translate, patterns)), re.IGNORECASE)
    for cause, patterns in _FILES.items()
}


def printable(path: str) -> str:
    """A name that is not UTF-8 keeps its bytes, as escapes."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _comparable(path: str) -> str:
    return normalised("NFC", path).lower()


def patterns_of(patterns: str | Iterable[str], option: str) -> GitIgnoreSpec:
    lines = [patterns] if isinstance(patterns, str) else list(patterns)
    try:
        return GitIgnoreSpec.from_lines(
            _comparable(line).removeprefix("./").replace("#", "[#]") for line in lines
        )
    except (ValueError, TypeError) as error:
        raise DefinitionError(f"{option} takes patterns as in .gitignore: {error}") from None


def _is_hidden(path: str, name: str) -> bool:
    """`~$` starts the name of Word's lock files."""
    if name.startswith((".", "~$")):
        return True
    status = os.lstat(path) if os.name == "nt" else None
    return bool(getattr(status, "st_file_attributes", 0) & stat.FILE_ATTRIBUTE_HIDDEN)


class Folder:
    """Each path within it is one of `files`, or has a cause in one of the other three.

    `closed` could not be looked into, `ignored` have no reader, and `passed_over` are unwanted.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        options: ReadOptions,
        include: GitIgnoreSpec,
        exclude: GitIgnoreSpec,
    ) -> None:
        self.root = Path(folder).expanduser().resolve()
        self.name = printable(str(self.root))
        self._options, self._include, self._exclude = options, include, exclude
        self.files: dict[str, str] = {}
        self.closed: dict[str, str] = {}
        self.ignored: dict[str, str] = {}
        self.passed_over: dict[str, str] = {}
        self._not_included: set[str] = set()
        self._is_empty = True
        self._list()

    def _relative(self, path: str) -> str:
        return printable(Path(path).relative_to(self.root).as_posix())

    def _why_unwanted(self, path: str, *, is_folder: bool) -> str | None:
        name = os.path.basename(path)
        if _is_hidden(path, name):
            return "it is hidden"
        self._is_empty &= is_folder
        if self._exclude.match_file(_comparable(self._relative(path)) + "/" * is_folder):
            self._is_empty = False
            return "it is excluded"
        if is_folder:
            return _FOLDERS.get(name.lower())
        return next((cause for cause, names in _FILE_NAMES.items() if names.match(name)), None)

    def _wanted(self, parent: str, names: list[str], *, is_folder: bool) -> list[str]:
        wanted = []
        for name in sorted(names):
            if cause := self._why_unwanted(path := os.path.join(parent, name), is_folder=is_folder):
                self.passed_over[self._relative(path)] = cause
            else:
                wanted.append(name)
        return wanted

    def _note_file(self, path: str) -> None:
        relative = self._relative(path)
        if len(self._include) and not self._include.match_file(_comparable(relative)):
            self.passed_over[relative] = "it is not included"
            self._not_included.add(relative)
        elif cause := why_no_reader(kind_of(relative), self._options):
            self.ignored[relative] = cause
        else:
            self.files[relative] = path

    def _list(self) -> None:
        def note(error: OSError) -> None:
            if error.filename == str(self.root):
                raise error
            self.closed[self._relative(error.filename)] = f"it cannot be read ({error.strerror})"

        for parent, folders, names in os.walk(self.root, onerror=note):
            trio.from_thread.check_cancelled()
            own = _NAMED_DEPENDENCY_MARKS.get(os.path.basename(parent).lower(), set())
            if parent != str(self.root) and (_DEPENDENCY_MARKS | own) & {*names, *folders}:
                self.passed_over[self._relative(parent)] = _DEPENDENCIES
                folders.clear()
                continue
            folders[:] = self._wanted(parent, folders, is_folder=True)
            for path in (os.path.join(parent, name) for name in folders):
                if os.path.islink(path):
                    self.closed[self._relative(path)] = "it is a link to a folder"
            for name in self._wanted(parent, names, is_folder=False):
                self._note_file(os.path.join(parent, name))

    def has_lost(self, path: str) -> bool:
        """Whether a file is gone or unwanted. An empty folder may be a disk that is not mounted."""
        is_there = path in self.files or path in self.ignored or path in self._not_included
        is_unseen = any(str(parent) in self.closed for parent in PurePosixPath(path).parents)
        return not (self._is_empty or is_there or is_unseen)

    def bytes_of(self, path: str) -> bytes:
        file = Path(os.path.realpath(self.files[path]))
        if not file.is_relative_to(self.root):
            raise UnreadableError("it is a link to a file outside the folder")
        try:
            status = file.stat()
            if not stat.S_ISREG(status.st_mode):
                raise UnreadableError("it is not a regular file")
            if status.st_size > self._options.max_bytes:
                raise self._options.too_large()
            return file.read_bytes()
        except OSError as error:
            raise UnreadableError(f"it cannot be read ({error.strerror})") from error
