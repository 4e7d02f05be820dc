"""All that comes before a call's first request: its history, the checks on input, retrieval."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import trio
from attrs import evolve

from .._ledger import facts, history
from .._ledger.entries import CallEntry
from .._tools.tool import Tool
from .._tools.toolbox import Toolbox
from .._vocabulary import errors
from .._vocabulary.events import RetrievedContents
from .._vocabulary.messages import AssistantMessage, Message, ToolResultMessage, UserMessage
from .._vocabulary.results import Invocation
from ..guardrails import GuardrailContext
from ..stores._protocol import History, Turn
from . import handoffs
from .call import Call
from .checks import check_input, moderate
from .conversations import open_conversation, wait_for_earlier
from .lookup import reachable
from .plan import Plan, Question
from .requests import Prompting

MAX_MESSAGES_SENT = 1000


async def prepare(
    call: Call[Any], question: Question, first: Plan
) -> tuple[Prompting, trio.Event | None, Plan]:
    """What to send, the event that moderation sets if it is under way, and the agent to begin."""
    entry, plan, message = call.entry, question.plan, question.message
    assert entry is not None
    plans = await reachable(first, call.invocation) if first.handoffs else [first]
    is_checked = any(it.input_guardrails or it.moderation for it in plans) or question.reopens
    if question.on_accepted and (entry.prompted or not is_checked):
        await _accept(call, question, message)  # Before any wait for the conversation.
    prompting = Prompting(await _read(call, question, plans))
    agent = next((it for it in plans if it.name == entry.agent), first)
    if len(plans) > 1 and not entry.rounds:
        agent = handoffs.last_in_charge(prompting.past.turns, plans) or first
    if question.reopens or entry.reopened:
        _reopen(call, entry, question, prompting)
    elif entry.prompted is None and message is None and not prompting.history():
        raise errors.UsageError("a call with no prompt needs a history to go on from")
    cleared = None
    if entry.prompted is None:
        checking = [plan] if agent is first else [plan, agent]
        if message is not None:
            message = await _guard(checking, message, prompting.history(), call.invocation)
        if message is not None and any(it.moderation for it in checking):
            cleared = trio.Event()
            call.spawn(partial(_moderate, call, question, checking, message, cleared), "moderation")
        else:
            await _accept(call, question, message)
    prompting.opening = history.opening(entry) if entry.prompted else [message] if message else []
    await _retrieve(call, entry, plan if agent is first else agent, prompting)
    return prompting, cleared, agent


async def _read(call: Call[Any], question: Question, plans: Sequence[Plan]) -> History:
    if (conversation := call.invocation.conversation) is None:
        given = question.history
        return History([Turn("", given)], len(given)) if given else History()
    if call.entry and call.entry.began.background:
        await wait_for_earlier(call, question.plan, conversation)
    # After a handoff, another window may want more.
    window = question.plan.window if len({id(it.window) for it in plans}) == 1 else None
    return await open_conversation(call, question.plan, conversation, window)


def _reopen(call: Call[Any], entry: CallEntry, question: Question, prompting: Prompting) -> None:
    """Take the last turn out of the history, to ask for its answer again."""
    turns = prompting.past.turns
    if entry.reopened is None:
        if not turns or not turns[-1].id or turns[-1].details.get("open"):
            raise errors.UsageError("the conversation has no finished turn to answer again")
        turn = turns[-1]
        if question.last not in (None, turn.id, turn.details.get("call")):
            raise errors.UsageError(f"{question.last!r} is not the conversation's last turn")
        messages = list(turn.messages)
        while messages and type(last := messages[-1]) is AssistantMessage and not last.tool_calls:
            messages.pop()
        if not messages:
            raise errors.UsageError("the conversation's last turn has no question")
        call.log.add(facts.Reopened(entry.key, turn.id, tuple(messages), dict(turn.details)))
    assert entry.reopened is not None
    rest = [turn for turn in turns if turn.id != entry.reopened.turn]
    prompting.past = evolve(prompting.past, turns=rest)


async def _guard(
    plans: Sequence[Plan], message: UserMessage, past: Sequence[Message], invocation: Invocation
) -> UserMessage:
    for plan in plans:
        if plan.input_guardrails:
            context = GuardrailContext(invocation, past, plan.model)
            message = await check_input(plan.input_guardrails, message, context)
    return message


async def check_sent(
    plans: Sequence[Plan],
    entry: CallEntry,
    message: UserMessage,
    past: Sequence[Message],
    invocation: Invocation,
) -> UserMessage:
    """A message that is sent into a call, once it has passed guardrails and moderation."""
    if entry.messages_sent >= MAX_MESSAGES_SENT:
        raise errors.LimitError(f"a call takes at most {MAX_MESSAGES_SENT} further messages")
    message = await _guard(plans, message, past, invocation)
    for plan in plans:
        if plan.moderation is not None:
            await moderate(plan.moderation, message)
    return message


async def _moderate(
    call: Call[Any],
    question: Question,
    plans: Sequence[Plan],
    message: UserMessage,
    cleared: trio.Event,
) -> None:
    for plan in plans:
        if plan.moderation is not None:
            await moderate(plan.moderation, message)
    await _accept(call, question, message)
    cleared.set()


async def _accept(call: Call[Any], question: Question, message: UserMessage | None) -> None:
    """Only from here on can the message be stored."""
    assert call.entry is not None
    if call.entry.prompted is None:
        call.log.add(facts.Prompted(call.entry.key, message))
    if question.on_accepted is not None:
        await call.log.flush()
        await question.on_accepted()


async def _retrieve(call: Call[Any], entry: CallEntry, plan: Plan, prompting: Prompting) -> None:
    message, rest = next(iter(prompting.opening), None), prompting.opening[1:]
    if (augmented := entry.augmented) is None:
        if plan.retrieval is None or type(message) is not UserMessage:
            return
        # A turn that is answered again has results, whose passages keep their numbers.
        past = [*prompting.history(), *[it for it in rest if type(it) is ToolResultMessage]]
        augment = partial(plan.retrieval.augment, message, past, call.invocation)
        augmented, sources = await call.step(augment, "retrieval")
        call.observer.sources = tuple(sources)
        await call.emit(RetrievedContents(call.observer.sources))
    prompting.opening = [augmented, *rest]
    prompting.augmented = None if augmented == message else augmented


async def _never_runs(arguments: dict[str, Any]) -> Any:
    raise AssertionError("an external tool does not run")


async def toolbox_for(call: Call[Any], plan: Plan, question: Question) -> Toolbox:
    if question.reopens:
        return Toolbox((), has_approver=True)
    toolbox = plan.tools.fixed
    if plan.tools.varies:
        listed, call.listed = call.listed.get(plan.tools), {}
        toolbox = listed or await plan.tools.for_call(call.invocation)
    toolbox.check_dependencies(call.invocation.dependencies)
    if not question.external_tools:
        return toolbox
    external = [
        Tool.from_schema(
            it.name, it.parameters, _never_runs, description=it.description, external=True
        )
        for it in question.external_tools
        if it.name not in toolbox.by_name and not handoffs.is_transfer(it.name)
    ]
    return Toolbox([*toolbox.by_name.values(), *external], has_approver=True)
