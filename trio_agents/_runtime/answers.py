"""Decides whether what the model said, or what a tool gave, is the call's output."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from attrs import evolve

from .._ledger import history
from .._ledger.entries import CLEAN_ENDS, CallEntry, RunEntry
from .._tools.results import render
from .._typing.mismatch import MismatchError
from .._typing.output import OutputType
from .._vocabulary import errors
from .._vocabulary.json import loads
from .._vocabulary.messages import Message
from .._vocabulary.requests import ChatResponse, ModelSettings
from .._vocabulary.results import Invocation
from ..guardrails import GuardrailContext, Reject, Reprompt, Retry
from .checks import check_output, no_verdict
from .log import Log
from .plan import Plan

# What models put around a tool call that their server has failed to recognise.
_MARKS = re.compile(r"^\s*(?:```\w*|\[TOOL_CALLS\]|<\|python_tag\|>|functools)|```\s*$")
_TAGGED = re.compile(
    r"<tool_call>\s*(?:\{\s*\"name\"\s*:\s*\"|<function=)([^\">]+)|^\s*<function=([^>]+)>"
)


class AskAgain(Exception):
    """The answer will not do. `error` is raised if the model has had all its tries."""

    def __init__(self, error: Exception, feedback: str | None) -> None:
        self.error = error
        self.feedback = feedback


def reached_own_limit(response: ChatResponse, settings: ModelSettings) -> bool:
    """Whether plain text ended at a token limit that the caller set."""
    limit = response.max_tokens or settings.max_tokens
    return response.finish_reason == "length" and bool(limit) and not response.tool_calls


def check_not_cut_off(plan: Plan, response: ChatResponse) -> None:
    """Raises unless it ended cleanly, or is wanted as it is."""
    if (reason := response.finish_reason) in CLEAN_ENDS or plan.accept_incomplete:
        return
    if plan.output or not reached_own_limit(response, plan.model.settings | plan.settings):
        text = "" if plan.output_guardrails else response.text
        raise errors.IncompleteAnswerError(text or response.refusal, reason)


def check_not_empty(text: str) -> None:
    if not text or text.isspace():
        error = errors.OutputError("the model's answer was empty", text)
        raise AskAgain(error, "Your answer was empty. Answer again.")


def check_not_a_tool_call(text: str, tools: Collection[str]) -> None:
    if (name := _tool_called_in(text)) in tools:
        raise AskAgain(
            errors.OutputError(
                f"the model wrote a call of {name} as text, so it did not run", text
            ),
            f"You wrote the call of {name} as text, so it did not run. Make a real tool call.",
        )


def _tool_called_in(text: str) -> str | None:
    if "<" in text and (tagged := _TAGGED.search(text)):
        return tagged[1] or tagged[2]
    if '"name"' not in text:
        return None
    try:
        value = loads(_MARKS.sub("", text))
    except ValueError:
        return None
    value = value[0] if type(value) is list and value else value
    match value:
        case {"function": {"name": str(name)}} | {"name": str(name), "arguments": _}:
            return name
        case {"name": str(name), "parameters": dict(parameters)} if "properties" not in parameters:
            return name
    return None


async def pass_guardrails(
    plan: Plan, text: str, invocation: Invocation, messages: Sequence[Message]
) -> str:
    context = GuardrailContext(invocation, tuple(messages), plan.model)
    match await check_output(plan.output_guardrails, text, context):
        case Retry(reason):
            raise AskAgain(errors.OutputRejectedError(reason), None)
        case Reprompt(feedback):
            raise AskAgain(errors.OutputRejectedError(feedback), feedback)
        case passed:
            return str(passed)


def parse(output: OutputType[Any] | None, text: str) -> Any:
    try:
        return text if output is None else output.parse(text)
    except MismatchError as fault:
        error = errors.OutputError(f"the answer does not fit the output type: {fault}", text)
        feedback = f"That answer is not valid. {fault}. Answer again with the corrected JSON only."
        raise AskAgain(error, feedback) from None


def convert(output: OutputType[Any] | None, log: Log, run: RunEntry) -> Any:
    """The result of a tool that ends the call, as the call's output."""
    assert run.message is not None
    if output is None:
        return run.message.text
    try:
        result = log.execution(run).result
        # Middleware or a guardrail may have put something else in the place of the result.
        is_own = run.returned and evolve(run.message, parts=render(result)) == run.message
        return output.convert(result) if is_own else output.parse(run.message.text)
    except MismatchError as fault:
        why = f"the result of {run.ran_as.name} does not fit the output type: {fault}"
        raise errors.OutputError(why, run.message.text) from None


async def validate(plan: Plan, output: Any, invocation: Invocation) -> None:
    if plan.output_validator is not None:
        match await plan.output_validator(output, invocation):
            case None:
                pass
            case Reprompt(feedback):
                raise AskAgain(errors.OutputRejectedError(feedback), feedback)
            case Reject(reason):
                raise errors.OutputRejectedError(reason)
            case other:
                raise no_verdict(plan.output_validator, other)


def stored_output(log: Log, call: CallEntry, output: OutputType[Any] | None) -> tuple[str, Any]:
    """The text and the output of a call that has its answer."""
    answer = call.answered
    assert answer is not None
    if answer.finish_reason == "interrupted":
        return (text := history.text_delivered(call)), text
    if answer.run is not None:
        return "", convert(output, log, log.ledger.run(answer.run))
    text = call.rounds[-1].message().text
    try:
        return text, parse(output, text)
    except AskAgain as again:
        raise errors.OutputError(f"of the stored call, {again.error}", text) from None
