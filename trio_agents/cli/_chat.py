"""A conversation with an agent, in a terminal or a pipe."""

import io
import json
import math
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TextIO

import trio

from .. import (
    Agent,
    Allow,
    ApprovalRequest,
    ContextLengthError,
    Deny,
    Tool,
    TrioAgentsError,
    Usage,
    UsageError,
    events,
    outcome_of,
)
from ._citations import citations
from ._failures import INTERRUPTED, NOT_APPROVED, NOT_COMPLETED, NOT_UNDONE, report
from ._rewinding import Rewinder
from ._transcript import Transcript, written

_HELP = (
    "Ctrl-C stops an answer. /undo takes back the last turn. /clear forgets the conversation.\n"
    "/exit or Ctrl-D leaves."
)
_LINES_AHEAD = 1000


def _own_stdin() -> TextIO:
    # A thread that still waits on `sys.stdin` would abort the interpreter as it exits.
    data = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    if not (start := data.peek()):  # A terminal says only once that its input has ended.
        data.close()
        return io.StringIO()
    return io.TextIOWrapper(data, json.detect_encoding(start), errors="replace")


class Chat:
    """Answers go to stdout, and all else to stderr. With a `prompt` there is one turn.

    Attributes:
        folders: The names by which an index's folders are cited, or `None` with no index.
    """

    folders: Mapping[str, str] | None = None

    def __init__(
        self,
        conversation: str,
        allowed: Sequence[str],
        prompt: str | None,
        file_tools: Sequence[Tool[..., object]] = (),
    ) -> None:
        self._conversation, self._allowed, self._prompt = conversation, list(allowed), prompt
        if sys.stdin is None:
            raise UsageError("standard input is closed, so there is nothing to read")
        self._at_terminal = sys.stdin.isatty()
        self._interactive = self._at_terminal and prompt is None
        self._has_files = bool(file_tools)
        self._read_only = {tool.name for tool in file_tools if tool.read_only}
        self._transcript = Transcript(sys.stderr, {it.name for it in file_tools} - self._read_only)
        self._typed, self._lines = trio.open_memory_channel[str](_LINES_AHEAD)
        self._typed_early: deque[str] = deque()
        self._stop_turn: Callable[[], None] | None = None
        self._code = 0

    async def run(self, agent: Agent) -> int:
        """Talk until the input ends, and return the exit code."""
        with trio.open_signal_receiver(signal.SIGINT) as interrupts:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._watch, interrupts, nursery.cancel_scope)
                nursery.start_soon(self._read_input)
                await self._converse(agent)
                nursery.cancel_scope.cancel()
        return self._code

    async def _read_input(self) -> None:
        stdin = await trio.to_thread.run_sync(_own_stdin, abandon_on_cancel=True)
        # Text that is piped after a prompt is one piece, and a thread for each line is slow.
        read = stdin.readline if self._prompt is None or self._at_terminal else stdin.read
        # A terminal that has gone fails a read, and the SIGHUP that comes with it ends the chat.
        with self._typed, suppress(*[OSError] * self._at_terminal):
            while text := await trio.to_thread.run_sync(read, abandon_on_cancel=True):
                await self._typed.send(text)

    async def _watch(self, interrupts: AsyncIterator[int], everything: trio.CancelScope) -> None:
        async for _ in interrupts:
            if self._at_terminal:
                self._transcript.end_line(anyway=True)  # The terminal has echoed ^C.
            if not self._interactive:
                self._code = INTERRUPTED
            if self._stop_turn is not None:
                self._transcript.note("stop", "stopping this turn")
                self._stop_turn()
            elif self._interactive:
                _say(f"{_HELP}\n> ")
            else:
                everything.cancel()

    async def _next_line(self) -> str | None:
        try:
            return await self._lines.receive()
        except trio.EndOfChannel:
            return None

    async def _converse(self, agent: Agent) -> None:
        rewinder = Rewinder(agent, self._conversation, self._transcript)
        await rewinder.recover()
        await rewinder.catch_up()
        if self._prompt is not None:
            if self._at_terminal or self._command(self._prompt):
                return await self._answer(agent, rewinder, self._prompt)
            piped = "".join([line async for line in self._lines])
            return await self._turn(agent, f"{self._prompt}\n\n{piped}".strip())
        if self._interactive:
            if earlier := await agent.store.read(self._conversation):
                _say(f"Going on with {self._conversation}, which has {len(earlier)} messages.\n")
            _say(f"{_HELP}\n")
        while self._interactive or self._code in (0, NOT_APPROVED, NOT_COMPLETED):
            if self._interactive:
                _say("\n> ")
            line = self._typed_early.popleft() if self._typed_early else await self._next_line()
            if line is None:
                return _say("\n" if self._interactive else "")
            if self._command(line) in ("/exit", "/quit"):
                return
            await self._answer(agent, rewinder, line)

    def _command(self, line: str) -> str | None:
        """Piped text is data: a line of it must not be able to delete a saved conversation.

        With `--files` it directs the changes to a folder anyway, so it may also take them back.
        So may the prompt, which is not piped.
        """
        words = " ".join(line.lower().split()) if line.lstrip().startswith("/") else ""
        may_undo = self._has_files or self._prompt is not None
        is_undo = words.partition(" ")[0] == "/undo"
        return words if words and (self._interactive or (may_undo and is_undo)) else None

    async def _answer(self, agent: Agent, rewinder: Rewinder, line: str) -> None:
        match command := self._command(line):
            case "/help":
                _say(f"{_HELP}\n")
            case "/clear":
                await agent.store.delete(self._conversation)
                await rewinder.catch_up()
            case "/undo" | "/undo force":
                try:
                    await rewinder.undo(force=command != "/undo")
                except TrioAgentsError as error:
                    self._report(error)
            case str() if command.startswith("/undo"):
                self._report(UsageError("Type /undo, or /undo force."))
            case _ if line.strip():
                if line.split()[0] == "/undo":
                    self._transcript.note("undo", "is only text in a pipe, without --files")
                await self._turn(agent, line.strip())
                if self._prompt is None:
                    await rewinder.catch_up()

    async def _turn(self, agent: Agent, prompt: str) -> None:
        stream = agent.stream(prompt, conversation=self._conversation)
        self._stop_turn, failure, usage = stream.cancel, None, Usage()
        try:
            async with stream:
                async for event in stream:
                    self._transcript.show(event)
                    if isinstance(event, events.IntermediateResponse):
                        usage += event.response.usage  # All that is known if it is stopped.
        except TrioAgentsError as error:
            failure = error
        finally:
            self._stop_turn = None
            self._transcript.end_line()
            if not stream.committed:
                self._transcript.note_what_is_left(stream.messages, self._read_only)
        if stream.committed and self.folders is not None:
            for line in citations(stream.result, self.folders) or ["the answer cites no passage"]:
                self._transcript.note("source", line)
        ended = stream.result if stream.committed else failure and outcome_of(failure)
        self._transcript.note_cost(ended.usage if ended else usage)
        if failure is not None:
            if isinstance(failure, ContextLengthError) and self._interactive:
                failure.add_note("(/clear starts again.)")
            self._report(failure)

    def _report(self, failure: TrioAgentsError) -> None:
        if trio.current_effective_deadline() == -math.inf:
            raise failure  # A signal is ending the chat, and must not hide it from the exit code.
        if (code := report(failure)) == NOT_UNDONE or not self._interactive:
            self._code = code

    async def approve(self, request: ApprovalRequest) -> Allow | Deny:
        """Asks at the terminal. With none, only the allowed tools run."""
        call = request.call
        if any(fnmatchcase(call.name, pattern) for pattern in self._allowed):
            return Allow()
        await trio.sleep(0.05)  # Earlier events are shown before the question.
        if not self._at_terminal:
            self._transcript.note("refused", f"{written(call)} needs --allow {call.name}")
            self._code = self._code or NOT_APPROVED
            return Deny("Nobody was there to approve it.")
        # What was typed before the question is no answer to it.
        with suppress(trio.WouldBlock, trio.EndOfChannel):
            while True:
                self._typed_early.append(self._lines.receive_nowait())
        self._transcript.note("asks", written(call))
        _say(f"Run it? [y]es, [n]o, or [a]lways run {call.name}: ")
        answer = (await self._next_line() or "").strip().lower()
        if answer in ("a", "always"):
            self._allowed.append(call.name)
        return Allow() if answer in ("y", "yes", "a", "always") else Deny()


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
