"""Shows a call's events in the terminal."""

import json
import os
import sys
from collections.abc import Collection, Sequence
from typing import Any, TextIO

from .._vocabulary import events
from .._vocabulary.messages import AssistantMessage, Message, ToolCall, ToolResultMessage
from .._vocabulary.requests import Usage
from ._terminal import EscapeFilter, dollars, one_line, rows_taken, spelled_out

_COLOURS = {"run": 36, "done": 32, "failed": 31, "stop": 33, "undone": 35}
_COLOURS |= dict.fromkeys(["committed", "sent"], _COLOURS["done"])
_DIFF_COLOURS = {"+": 32, "-": 31, "@": 36}
_DIM = 2
_MAX_RESULT = 200
# The arguments of the file tools that a diff shows better.
_IN_THE_DIFF = ("text", "old", "new")


def written(call: ToolCall, without: Collection[str] = ()) -> str:
    """A call with its arguments. What would not show in a terminal is spelled out."""
    arguments = [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in (call.arguments or {}).items()
        if name not in without
    ]
    return spelled_out(f"{call.name}({', '.join(arguments)})")


def short(text: str) -> str:
    line = one_line(text[: _MAX_RESULT * 10])
    return line if len(line) <= _MAX_RESULT else f"{line[:_MAX_RESULT]}..."


class Transcript:
    """Prints the model's text to stdout, and a line for each thing that happens to `notes`.

    `with_diffs` names the tools whose progress is a diff.
    """

    def __init__(self, notes: TextIO, with_diffs: Collection[str] = ()) -> None:
        self._notes, self._with_diffs = notes, with_diffs
        self._colour = notes.isatty() and not os.environ.get("NO_COLOR")
        self._filter = EscapeFilter()
        self._in_line = False
        self._last_printed: list[str] = []  # The round's text, since the last note.
        self._undone: set[str] = set()
        self._spent = 0.0

    def show(self, event: events.Event[Any]) -> None:
        match event:
            case events.PartialResponse(piece):
                if text := self._filter(piece):
                    print(text, end="", flush=True)
                    self._in_line = not text.endswith("\n")
                    self._last_printed.append(text)
            case events.RoundRestarted():
                self._erase_text()
                self.note("again", "the model is asked again, and what it had said is dropped")
            case events.BeforeToolExecution(call):
                self.note_call("run", call)
            case events.ToolProgress(call, progress) if call.name in self._with_diffs:
                self._show_diff(progress)
            case events.ToolProgress(call, progress):
                self.note("progress", f"{call.name}: {short(str(progress))}")
            case events.AfterToolExecution(execution):
                label = "done" if execution.message.status == "ok" else "failed"
                self.note(label, short(f"{execution.name}: {execution.message.text}"))
            case events.ToolCompensated(call):
                self._undone.add(call.id)
                self.note_call("undone", call)
            case events.IntermediateResponse() | events.FinalResponse():
                self.end_line()

    def _show_diff(self, diff: str) -> None:
        for line in diff.split("\n"):
            shown = "\t".join(map(spelled_out, line.split("\t")))
            self.note("", self._coloured(shown, _DIFF_COLOURS.get(line[:1], 0)))

    def _erase_text(self) -> None:
        """A pipe cannot take text back, nor can a terminal what has scrolled off it."""
        if self._last_printed and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            columns = os.get_terminal_size(sys.stdout.fileno()).columns or 80
            rows_up = rows_taken("".join(self._last_printed), columns) - 1
            print("\r", f"\x1b[{rows_up}A" if rows_up else "", "\x1b[J", sep="", end="", flush=True)
            self._in_line = False

    def note_what_is_left(self, messages: Sequence[Message], read_only: Collection[str]) -> None:
        """After a turn that did not commit, say what became of each tool, unless an event has."""
        calls: dict[str, ToolCall] = {}
        for message in messages:
            if isinstance(message, AssistantMessage):
                calls |= {call.id: call for call in message.tool_calls}
            elif not isinstance(message, ToolResultMessage) or message.name in read_only:
                continue
            elif message.status == "undone" and message.call_id not in self._undone:
                self.note_call("undone", calls[message.call_id])
            elif message.status == "ok":
                self.note("stands", f"{message.name} ran, and has no undo")
            elif message.status == "interrupted":
                self.note("stopped", one_line(f"{message.name}: {message.text}"))
        self._undone.clear()

    def note_cost(self, usage: Usage) -> None:
        """Of one call, if its price is known."""
        if (cost := usage.cost) is not None:
            tokens = f"{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
            in_all = f"; {dollars(self._spent + cost)} so far" if self._spent else ""
            self._spent += cost
            self.note("cost", f"{dollars(cost)} for {tokens}{in_all}")

    def note_call(self, label: str, call: ToolCall) -> None:
        self.note(label, written(call, _IN_THE_DIFF if call.name in self._with_diffs else ()))

    def note(self, label: str, text: str) -> None:
        self.end_line()
        label_shown = self._coloured(f"{label:>10}", _COLOURS.get(label, _DIM))
        print(f"{label_shown}  {text}", file=self._notes, flush=True)

    def _coloured(self, text: str, colour: int) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._colour and colour else text

    def end_line(self, *, anyway: bool = False) -> None:
        self._filter, self._last_printed = EscapeFilter(), []
        if self._in_line:
            self._in_line = False
            print(file=sys.stdout, flush=True)
        elif anyway:
            print(file=self._notes, flush=True)
