"""What history says of a call, however it ended. Each tool call gets exactly one true result."""

from collections.abc import Mapping, Sequence

from .._vocabulary.messages import (
    AssistantMessage,
    AssistantPart,
    Message,
    Text,
    ToolCall,
    ToolResultMessage,
    ToolStatus,
)
from .entries import CallEntry, RoundEntry, RunEntry


def true_result(run: RunEntry) -> ToolResultMessage:
    """What the model was told of a tool run, corrected by what has become of it since."""
    message = run.message
    if message is not None and not (run.effect or run.action or run.calls):
        return message
    status, text = _fate(run)
    if message is not None and not text:
        return message
    parts = [text, "It had answered:", *message.parts] if message else [text]
    return ToolResultMessage(run.request.id, run.request.name, parts, status)


def _fate(run: RunEntry) -> tuple[ToolStatus, str]:
    acted = [it for it in run.runs_within() if it.effect or it.action]
    if run.returned:  # An inner effect that was undone while it went on is no part of what it did.
        kept = {run, *run.through}
        acted = [it for it in acted if it in kept or it.is_unsettled]
    states = {it.effect or it.action for it in acted}
    if "in_doubt" in states:
        return "in_doubt", (
            "This call was interrupted, and its outcome is unknown: it may have taken effect. "
            "Do not repeat it without checking."
        )
    if "undo_failed" in states:
        return "undo_failed", "Reversing this call failed, so its effect still stands."
    if states & {"undone", "dropped"} and (run.returned or run.message is None):
        undone = [it for it in acted if it.effect == "undone" or it.action == "dropped"]
        names = ", ".join(dict.fromkeys(it.ran_as.name for it in undone))
        what = "This call" if run in undone else f"What this call did through {names}"
        return "undone", f"{what} was undone, and is no longer in effect."
    if run.message is not None:
        return "ok", ""
    if run.returned:
        return "ok", "This call ran, but its result could not be recorded."
    if run.started is None:
        return "interrupted", "This call was interrupted before it started, and did nothing."
    if run.ended is not None and run.ended.outcome in ("failed", "did_nothing"):
        return "error", "This call ran, and failed with an internal error."
    if run.started.commit_action is not None and run.started.compensator is None:
        return "interrupted", (
            "This call was interrupted, so its act will not happen unless it is made again."
        )
    return "interrupted", "This call started but was interrupted, so it may have partly run."


def whole(round: RoundEntry) -> list[Message]:
    """A round's message, and one result for each of its tool calls."""
    return [round.message(), *map(true_result, round.runs_in_order())]


def opening(call: CallEntry) -> list[Message]:
    """What comes before the call's first round."""
    if call.reopened is not None:
        return list(call.reopened.messages)
    return [] if call.prompt is None else [call.prompt]


def rounds_so_far(call: CallEntry, after: Mapping[int, Sequence[Message]] = {}) -> list[Message]:
    """The rounds that have ended, without the rejected ones, each followed by what `after` has."""
    messages: list[Message] = []
    for round in call.rounds:
        messages += round.steering
        if round.ended:
            messages += () if round.rejected else whole(round)
            messages += after.get(round.number, ())
    return messages


def turn(call: CallEntry) -> list[Message]:
    """The call's turn as it is to be stored now. It is empty if nothing is worth storing."""
    answer = call.answered
    if call.prompted is None:
        return []
    if answer and answer.finish_reason != "interrupted" and (call.committed or not call.dropped):
        return [*opening(call), *rounds_so_far(call)]
    if call.dropped and call.reopened is not None:
        return []  # The answer that it was to replace stays.
    if call.dropped and not call.committed and not _left_a_trace(call):
        return []
    messages = opening(call)
    for round in call.rounds:
        messages += (
            *round.steering,
            *_as_far_as_it_got(round, parked=not (answer or call.dropped)),
        )
    return [*messages, *call.queued]


def _left_a_trace(call: CallEntry) -> bool:
    return any(
        round.delivered or any(run.started for run in round.runs.values()) for round in call.rounds
    )


def text_delivered(call: CallEntry) -> str:
    """What the reader had of the last round from which it had any."""
    for round in reversed(call.rounds):
        if round.delivered:
            return round.message().text[: round.delivered]
    return ""


def _as_far_as_it_got(round: RoundEntry, *, parked: bool) -> list[Message]:
    """The round with only the text that was delivered, and nothing that is half made."""
    runs = [run for run in round.runs_in_order() if round.response or run.started or parked]
    if not any(run.started or run.message or (parked and run.waiting) for run in runs):
        runs = []
    message, left, cut = round.message(), round.delivered, not (round.response and runs)
    shown = {run.request.id for run in runs}
    parts: list[AssistantPart] = []
    for part in message.parts:
        if type(part) is Text:
            cut |= left < len(part.text)
            if left >= len(part.text):
                parts.append(part)
            elif left:
                parts.append(Text(part.text[:left]))
            left = max(left - len(part.text), 0)
        elif type(part) is not ToolCall or part.id in shown:
            parts.append(part)
    if not runs:
        # Providers refuse a message that ends in reasoning, or in half a provider-side tool's use.
        parts = [part for part in parts if type(part) is Text and part.text]
    if not parts:
        return []
    results = [(parked and _still_waiting(run)) or true_result(run) for run in runs]
    return [AssistantMessage(parts, provider=message.provider, interrupted=cut), *results]


def _still_waiting(run: RunEntry) -> ToolResultMessage | None:
    if run.message is not None or run.stopped:
        return None
    if run.started is None:
        for_what = ""
        if run.waiting is not None:
            for_what = " for its result" if run.waiting.external else " for approval"
        text = (
            f"This call has not run yet. It waits{for_what}, and may still run. Do not repeat it."
        )
    elif run.ended is not None and run.ended.outcome == "suspended":
        inner = list(run.runs_within())[:-1]
        stand = [it.ran_as.name for it in inner if it.returned and it.effect != "undone"]
        wait = [it.ran_as.name for it in inner if it.awaits_decision]
        text = (
            "This call is paused, and may still go on. Do not repeat it. "
            f"It has run: {', '.join(stand) or 'nothing'}. "
            f"It waits for a decision on: {', '.join(wait) or 'nothing'}."
        )
    else:
        return None
    return ToolResultMessage(run.request.id, run.request.name, text, "waiting")
