"""A conversation with an agent, in a terminal or a pipe."""

import io
import json
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TextIO

import trio

from .. import Agent, Allow, ApprovalRequest, ContextLengthError, Deny, TrioAgentsError, UsageError
from ._failures import INTERRUPTED, NOT_APPROVED, NOT_UNDONE, report
from ._transcript import Transcript, written

_HELP = "Ctrl-C stops an answer. /clear forgets the conversation. /exit or Ctrl-D leaves."
_LINES_AHEAD = 1000


def _own_stdin() -> TextIO:
    # A thread that still waits on `sys.stdin` would abort the interpreter as it exits.
    data = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    if not (start := data.peek()):  # A terminal says only once that its input has ended.
        data.close()
        return io.StringIO()
    return io.TextIOWrapper(data, json.detect_encoding(start), errors="replace")


class Chat:
    """Answers go to stdout, and all else to stderr. With a `prompt` there is one turn."""

    def __init__(self, conversation: str, allowed: Sequence[str], prompt: str | None) -> None:
        self._conversation, self._allowed, self._prompt = conversation, list(allowed), prompt
        if sys.stdin is None:
            raise UsageError("standard input is closed, so there is nothing to read")
        self._at_terminal = sys.stdin.isatty()
        self._interactive = self._at_terminal and prompt is None
        self._transcript = Transcript(sys.stderr)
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
        with self._typed:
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
        if self._prompt is not None:
            piped = "" if self._at_terminal else "".join([line async for line in self._lines])
            return await self._turn(agent, f"{self._prompt}\n\n{piped}".strip())
        if self._interactive:
            if earlier := await agent.store.read(self._conversation):
                _say(f"Going on with {self._conversation}, which has {len(earlier)} messages.\n")
            _say(f"{_HELP}\n")
        while self._interactive or self._code in (0, NOT_APPROVED):
            if self._interactive:
                _say("\n> ")
            line = self._typed_early.popleft() if self._typed_early else await self._next_line()
            if line is None:
                return _say("\n" if self._interactive else "")
            # Piped text is data: a line of it must not be able to delete a saved conversation.
            match line.strip() if self._interactive else None:
                case "/exit" | "/quit":
                    return
                case "/help":
                    _say(f"{_HELP}\n")
                case "/clear":
                    await agent.store.delete(self._conversation)
                case _ if line.strip():
                    await self._turn(agent, line.strip())

    async def _turn(self, agent: Agent, prompt: str) -> None:
        stream = agent.stream(prompt, conversation=self._conversation)
        self._stop_turn, failure = stream.cancel, None
        try:
            async with stream:
                async for event in stream:
                    self._transcript.show(event)
        except TrioAgentsError as error:
            failure = error
        self._stop_turn = None
        self._transcript.end_line()
        if not stream.committed:
            self._transcript.note_what_stands(stream.messages)
        if failure is not None:
            if isinstance(failure, ContextLengthError) and self._interactive:
                failure.add_note("(/clear starts again.)")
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
