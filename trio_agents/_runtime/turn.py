"""What history says of a call, however it ended."""

from typing import Any

from attrs import evolve

from .._vocabulary.messages import (
    AssistantMessage,
    AssistantPart,
    Message,
    Text,
    Thinking,
    ToolCall,
    UserMessage,
)
from .._vocabulary.requests import FinishReason
from .._vocabulary.results import Result
from .call import Call
from .round import Round


class Turn:
    """It is written out only when asked for, so it tells what has become of each effect by then."""

    def __init__(self, call: Call[Any]) -> None:
        self.prompt: UserMessage | None = None
        self.rounds: list[Round] = []
        self.kept = True
        self.finished: list[Message] | None = None
        self._channel = call.channel
        self._observer = call.observer

    def messages(self) -> list[Message]:
        if self.kept and self.finished is not None:
            return self.finished
        received = self._channel.text_received if self._channel else 0
        started = any(run.started for round in self.rounds for run in round.runs.values())
        if self.prompt is None or not (self.kept or started or received):
            return []
        messages: list[Message] = [self.prompt]
        for round in self._shown_rounds():
            since = 0 if round.restored else received  # This reader got none of an earlier life.
            messages += _as_far_as_it_got(round, max(since - round.text_start, 0))
        return messages

    def result(self, output: Any, finish_reason: FinishReason) -> Result[Any]:
        """The result of a call that ran to its end."""
        assert self.prompt is not None
        self.finished = [self.prompt]
        for round in self.rounds:
            self.finished += [] if round.rejected else whole(round)
        return self._result(output, finish_reason)

    def result_so_far(self) -> Result[str]:
        """The result of a call that its reader stops and keeps."""
        assert self._channel is not None
        self.finished = None
        received, text = self._channel.text_received, ""
        for round in self._shown_rounds():
            if received > round.text_start:
                text = round.message_so_far().text[: received - round.text_start]
        return self._result(text, "interrupted")

    def _shown_rounds(self) -> list[Round]:
        """An answer that was asked for again may have been read, unless it was held back."""
        return [round for round in self.rounds if not (round.rejected and round.holds_text)]

    def _result(self, output: Any, finish_reason: FinishReason) -> Result[Any]:
        runs = [run for round in self.rounds for _, run in sorted(round.runs.items())]
        executions = tuple([run.execution() for run in runs if run.started or run.message])
        usage, messages = self._observer.usage, tuple(self.messages())
        return Result(output, usage, messages, finish_reason, executions, self._observer.sources)


def whole(round: Round) -> list[Message]:
    """A finished round's message, and one result for each of its tool calls."""
    assert round.response is not None
    return [round.response.message, *[run.true_result() for _, run in sorted(round.runs.items())]]


def _as_far_as_it_got(round: Round, received: int) -> list[Message]:
    """The round with only the text that was received, and nothing that is half made."""
    message, finished = round.message_so_far(), round.response is not None
    ran = any(run.started or run.message for run in round.runs.values())
    parts: list[AssistantPart] = []
    results: list[Message] = []
    position, cut = -1, not (finished and ran)
    for part in message.parts:
        if type(part) is Text:
            if received >= len(part.text):
                parts.append(part)
            else:
                cut = True
                parts += [Text(part.text[:received])] if received else []
            received = max(received - len(part.text), 0)
        elif type(part) is ToolCall:
            run = round.runs.get(position := position + 1)
            if run is not None and (run.started or (finished and ran)):
                parts.append(evolve(run.request, extra=part.extra))
                results.append(run.true_result())
        elif finished or (type(part) is Thinking and (part.signature or part.extra)):
            parts.append(part)
    if not results:
        # Providers refuse a message that ends in reasoning, or in half a provider-side tool's use.
        parts = [part for part in parts if type(part) is Text and part.text]
    if not parts:
        return []
    return [AssistantMessage(parts, provider=message.provider, interrupted=cut), *results]
