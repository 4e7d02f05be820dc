"""The agent loop. Every mode is a view of `converse`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import trio
from attrs import evolve

from .._typing.conversion import MismatchError
from .._vocabulary import errors
from .._vocabulary.events import IntermediateResponse, RetrievedContents
from .._vocabulary.messages import Message, SystemMessage, UserMessage
from .._vocabulary.requests import NOT_FORCED, ChatRequest, ChatResponse, ModelSettings
from .._vocabulary.results import Result
from ..guardrails import GuardrailContext, Reprompt, Retry
from .call import Call
from .checks import check_input, check_output, moderate
from .plan import Plan, Question
from .round import CLEAN_ENDS, Round
from .tool_run import settled
from .turn import Turn, whole


async def converse(plan: Plan, question: Question, call: Call[Any]) -> Result[Any]:
    """Ask the model and run its tools until it answers. `Call` commits or undoes what this does."""
    call.turn = turn = Turn(call)
    call.result_so_far = turn.result_so_far
    if plan.durability and (stored := await plan.durability.begin(call, question)):
        return stored
    invocation, limits, settings = call.invocation, call.limits, question.settings
    messages, cleared = await _open(plan, question, call, turn)
    toolbox = await plan.tools.for_call(invocation) if plan.tools.varies else plan.tools.fixed
    output = question.output.spec if question.output else None
    retries, first = 0, 1

    for round in turn.rounds:  # A resumed call has some already.
        await round.resume(toolbox)
        messages += whole(round)
        settings, first = _free_to_answer(plan, settings), round.number + 1

    for number in range(first, limits.rounds + 1):
        shown = await plan.window.shape(messages, invocation) if plan.window else messages
        check_tokens(call)
        round = Round(call, plan, toolbox, number, cleared)
        turn.rounds.append(round)
        request = ChatRequest(tuple(shown), tools=toolbox.specs, settings=settings, output=output)
        response = await round.ask(request)
        check_tokens(call)
        cut_off = _is_cut_off(plan, question, response)

        if (round.runs or response.finish_reason == "paused") and not cut_off:
            if not round.may_run_tools:
                break  # It was the last round.
            if plan.output_guardrails:
                response = round.replace_text("")  # Only an answer is judged, so only it is kept.
            if call.wants_events:
                await call.emit(IntermediateResponse(response))
            await round.run_tools()
            messages += whole(round)
            settings = _free_to_answer(plan, settings)
            continue

        await round.wait_for_tools()
        try:
            return turn.result(
                await _accept(plan, question, call, round, messages), response.finish_reason
            )
        except _AskAgain as again:
            if (retries := retries + 1) > limits.output_retries or cut_off:
                raise again.error from None
            round.rejected = True
            if again.feedback:
                messages += response.message, UserMessage(again.feedback)
            if not plan.output_guardrails:
                await call.emit(IntermediateResponse(response))

    raise errors.RoundLimitError(f"the model had not answered after {limits.rounds} rounds")


async def _open(
    plan: Plan, question: Question, call: Call[Any], turn: Turn
) -> tuple[list[Message], trio.Event | None]:
    """The first request's messages, and the event that moderation sets if there is any."""
    invocation, history = call.invocation, question.history
    message, passed = turn.prompt or question.message, turn.prompt is not None
    if invocation.conversation is not None:
        history = await call.open_conversation(plan.store, invocation.conversation)
    if plan.input_guardrails and not passed:
        context = GuardrailContext(invocation, history, plan.model)
        message = await check_input(plan.input_guardrails, message, context)
    turn.prompt, cleared = message, None
    if plan.moderation is not None and not passed:
        cleared = trio.Event()
        call.spawn(partial(moderate, plan.moderation, message, cleared), "moderation")
    if plan.retrieval is not None:
        message, sources = await plan.retrieval.augment(message, history, invocation)
        call.observer.sources = tuple(sources)
        await call.emit(RetrievedContents(call.observer.sources))
    system = question.system
    if callable(system):
        system = await settled(system(invocation))
    return [SystemMessage(system), *history, message] if system else [*history, message], cleared


def _free_to_answer(plan: Plan, settings: ModelSettings) -> ModelSettings:
    """A model that had to call a tool in every round could never answer."""
    forced = (plan.model.settings | settings).tool_choice not in NOT_FORCED
    return evolve(settings, tool_choice="auto") if forced else settings


def check_tokens(call: Call[Any]) -> None:
    for outer in call.lineage():
        limit = outer.limits.tokens
        if limit is not None and outer.observer.usage.total_tokens > limit:
            raise errors.LimitError(f"the call passed Limits.tokens ({limit})")


def reached_own_limit(response: ChatResponse, settings: ModelSettings) -> bool:
    """Whether plain text ended at a token limit that the caller set."""
    limit = response.max_tokens or settings.max_tokens
    return response.finish_reason == "length" and bool(limit) and not response.tool_calls


def _is_cut_off(plan: Plan, question: Question, response: ChatResponse) -> bool:
    """Whether the answer was cut off and is to be returned so. Raises if it is not to be."""
    reason = response.finish_reason
    if reason in CLEAN_ENDS:
        return False
    as_asked = not question.output and reached_own_limit(
        response, plan.model.settings | question.settings
    )
    if as_asked or question.accept_incomplete:
        return True
    text = "" if plan.output_guardrails else response.text
    raise errors.IncompleteAnswerError(text or response.refusal, reason)


class _AskAgain(Exception):
    """The answer will not do. `error` is raised if the model has had all its tries."""

    def __init__(self, error: Exception, feedback: str | None) -> None:
        self.error = error
        self.feedback = feedback


async def _accept(
    plan: Plan, question: Question, call: Call[Any], round: Round, messages: Sequence[Message]
) -> Any:
    """The output of a round that answered. Text that was held back is sent once it has passed."""
    assert round.response is not None
    text = round.response.text
    if plan.output_guardrails:
        context = GuardrailContext(call.invocation, tuple(messages), plan.model)
        match await check_output(plan.output_guardrails, text, context):
            case Retry(reason):
                raise _AskAgain(errors.OutputRejectedError(reason), None)
            case Reprompt(feedback):
                raise _AskAgain(errors.OutputRejectedError(feedback), feedback)
            case str(passed) if passed != text:
                text = round.replace_text(passed).text
    try:
        output = text if question.output is None else question.output.parse(text)
    except MismatchError as fault:
        error = errors.OutputError(f"the answer does not fit the output type: {fault}", text)
        feedback = f"That answer is not valid. {fault}. Answer again with the corrected JSON only."
        raise _AskAgain(error, feedback) from None
    if plan.output_guardrails and call.channel is not None:
        await call.channel.send([text])
    return output
