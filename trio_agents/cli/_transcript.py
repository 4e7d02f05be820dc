"""Shows a call's events in the terminal."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from .._vocabulary import events
from .._vocabulary.messages import Message, ToolCall, ToolResultMessage
from ..rag._injection import short_names
from ._terminal import EscapeFilter, one_line

_COLOURS = {"run": 36, "done": 32, "committed": 32, "failed": 31, "stop": 33, "undone": 35}
_DIM = 2
_MAX_RESULT = 200


def written(call: ToolCall) -> str:
    """A call with all its arguments. What would not show in a terminal is spelled out."""
    arguments = [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in (call.arguments or {}).items()
    ]
    text = f"{call.name}({', '.join(arguments)})"
    return "".join([char if char.isprintable() else ascii(char)[1:-1] for char in text])


def _short(text: str) -> str:
    line = one_line(text[: _MAX_RESULT * 10])
    return line if len(line) <= _MAX_RESULT else f"{line[:_MAX_RESULT]}..."


class Transcript:
    """Prints the model's text to stdout, and a line for each thing that happens to `notes`."""

    def __init__(self, notes: TextIO) -> None:
        self._notes = notes
        self._colour = notes.isatty() and not os.environ.get("NO_COLOR")
        self._filter = EscapeFilter()
        self._in_line = False

    def show(self, event: events.Event[Any]) -> None:
        match event:
            case events.PartialResponse(piece):
                if text := self._filter(piece):
                    print(text, end="", flush=True)
                    self._in_line = not text.endswith("\n")
            case events.BeforeToolExecution(call):
                self.note("run", written(call))
            case events.ToolProgress(call, progress):
                self.note("progress", f"{call.name}: {_short(str(progress))}")
            case events.AfterToolExecution(execution):
                label = "done" if execution.message.status == "ok" else "failed"
                self.note(label, _short(f"{execution.name}: {execution.message.text}"))
            case events.ToolCompensated(call):
                self.note("undone", written(call))
            case events.RetrievedContents(contents):
                files = [(c.source, str(c.metadata.get("collection", ""))) for c in contents]
                folders = short_names([folder for _, folder in files])
                for source, folder in dict.fromkeys(file for file in files if file[0]):
                    where = f" (in {folders[folder]})" if folder in folders else ""
                    self.note("source", one_line(f"{source}{where}"))
            case events.IntermediateResponse() | events.FinalResponse():
                self.end_line()

    def note_what_stands(self, messages: Sequence[Message]) -> None:
        """After a turn that did not commit, name the tools that nothing could undo."""
        for message in messages:
            if isinstance(message, ToolResultMessage) and message.status == "ok":
                self.note("stands", f"{message.name} ran, and has no undo")
            elif isinstance(message, ToolResultMessage) and message.status == "interrupted":
                self.note("stopped", one_line(f"{message.name}: {message.text}"))

    def note(self, label: str, text: str) -> None:
        self.end_line()
        label_shown = f"{label:>10}"
        if self._colour:
            label_shown = f"\x1b[{_COLOURS.get(label, _DIM)}m{label_shown}\x1b[0m"
        print(f"{label_shown}  {text}", file=self._notes, flush=True)

    def end_line(self, *, anyway: bool = False) -> None:
        self._filter = EscapeFilter()
        if self._in_line:
            self._in_line = False
            print(file=sys.stdout, flush=True)
        elif anyway:
            print(file=self._notes, flush=True)
