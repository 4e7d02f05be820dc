"""The agent loop. Every mode is a view of it, and it goes on from wherever the ledger has it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import trio
from attrs import evolve

from .._ledger import facts, history
from .._ledger.entries import CLEAN_ENDS, CallEntry, RunEntry
from .._ledger.ledger import AskModel, RunTools
from .._offload import maybe_await
from .._tools.toolbox import Toolbox
from .._typing.output import OutputType
from .._vocabulary import errors, events
from .._vocabulary.messages import Message, SystemMessage, UserMessage
from .._vocabulary.requests import ChatRequest, ChatResponse, FinishReason
from .._vocabulary.results import Result
from ..memory import _compaction as compaction
from . import answers, attempts, handoffs, opening, requests, results, spending
from .call import Call
from .control import Suspended
from .plan import Plan, Question
from .recovery import recover_if_due
from .round import Round, with_text_of
from .tool_run import may_run_again

_UNSET: Any = object()


class AgentLoop:
    """The work of an agent's call. `Call` commits, parks or undoes what it does.

    `first` is the agent that was called. `plan` is that of the agent that has the call now.
    """

    _prompting: requests.Prompting
    _toolbox: Toolbox
    _round: Round | None = None
    _cleared: trio.Event | None = None
    _output = _UNSET
    _retries = 0
    _may_have_spoken = False  # In a round that a crash has left no fact of.

    def __init__(self, first: Plan, question: Question) -> None:
        self._first, self._question = first, question
        self._plan, self._lender = question.plan, question.dependencies
        self._targets: dict[str, Plan] = {}
        self._text_starts: dict[int, int] = {}

    @property
    def output_type(self) -> OutputType[Any] | None:
        return self._plan.output

    async def __call__(self, call: Call[Any]) -> Result[Any]:
        if call.entry is None and (stored := await self._open(call)) is not None:
            return stored
        entry, log = call.entry, call.log
        assert entry is not None
        while (step := log.ledger.next_step(entry.key)) is not None:
            call.check_working()
            match step:
                case AskModel():
                    await self._ask_model(call, entry, step)
                case RunTools(round):
                    await self._run_tools(call, entry, round.number)
        self._note_progress(call)
        if self._output is _UNSET:
            self._output = answers.stored_output(log, entry, self._plan.output)[1]
        return results.result(log, entry, self._output, call.observer.usage)

    async def _open(self, call: Call[Any]) -> Result[Any] | None:
        question = self._question
        await recover_if_due(self._first)
        if (stored := await attempts.begin(call, question)) is not None:
            return stored
        entry = call.entry
        assert entry is not None
        self._lender = entry.began.dependencies
        call.on_stop = partial(self._on_stop, call)
        call.log.before_flush[call] = partial(self._note_progress, call)
        if entry.prompted:  # It is resumed, so its reader has nothing to wait for.
            self._may_have_spoken = call.log.ledger.has_crashed and not entry.key
            await self._settle_earlier_life(call, entry)
        self._prompting, self._cleared, plan = await opening.prepare(call, question, self._first)
        await self._put_in_charge(call, entry, plan)
        return None

    async def _settle_earlier_life(self, call: Call[Any], entry: CallEntry) -> None:
        for run in entry.own_runs():  # Doubt that cannot be settled ends it before any hook runs.
            in_doubt = any(it.effect == "in_doubt" for it in run.runs_within())
            if in_doubt and not (run.returned or may_run_again(run, call.log.tool_of(run))):
                call.log.add(facts.Stopped(run.key, "crashed"))
        await call.undo(entry.key)
        if call.unsettled:
            call.abort()
        elif call.channel is not None:
            call.channel.begin()
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _put_in_charge(self, call: Call[Any], entry: CallEntry, agent: Plan) -> None:
        """Give the call to an agent, with its instructions, tools and model."""
        question, observer = self._question, call.observer
        self._plan = plan = handoffs.taking_over(agent, question, self._first)
        if agent.name != call.invocation.name:
            dependencies = call.invocation.dependencies
            if entry.began.dependencies == "none":
                dependencies = agent.dependencies
                self._lender = "none" if dependencies is None else "agent"
            observer.invocation = evolve(
                call.invocation, name=agent.name, dependencies=dependencies
            )
        if agent.name != entry.agent and agent.name is not None:
            call.log.add(facts.HandedOff(entry.key, agent.name))
        invocation, system = call.invocation, plan.system
        system = await maybe_await(system(invocation)) if callable(system) else system
        if plan.prices:
            observer.prices = {**observer.prices, **plan.prices}
        await spending.require_price(call, plan.model)
        self._toolbox = await opening.toolbox_for(call, plan, question)
        instructions = self._toolbox.instruct([SystemMessage(system)] if system else [])
        instructions = plan.output.instruct(instructions) if plan.output else instructions
        self._prompting.system = instructions[0].text if instructions else None
        if plan.handoffs is not None and not question.reopens:
            targets = await plan.handoffs(invocation)
            self._targets = {handoffs.tool_name(it.name): it for it in targets}
            transfers = [handoffs.transfer_tool(it.name) for it in targets]
            self._toolbox = Toolbox(
                [*self._toolbox.by_name.values(), *transfers], has_approver=True
            )

    # A round.

    def _last_round(self, call: Call[Any], entry: CallEntry) -> int:
        """Each message that is sent in gets a round beyond the limit."""
        return call.limits.rounds + entry.messages_sent

    def _round_limit(self, call: Call[Any]) -> errors.RoundLimitError:
        return errors.RoundLimitError(
            f"the model had not answered after {call.limits.rounds} rounds"
        )

    async def _ask_model(self, call: Call[Any], entry: CallEntry, step: AskModel) -> None:
        if step.number > (last := self._last_round(call, entry)):
            raise self._round_limit(call)
        taken, key = entry.queued, (*entry.key, step.number)
        call.log.add(facts.Asked(key))
        again, self._may_have_spoken = step.again or self._may_have_spoken, False
        if call.wants_events and (again or taken):
            await call.emit(*[events.RoundRestarted()] * again, *map(events.MessageTaken, taken))
        response = await call.step(
            partial(self._request, call, entry, key, last), f"round {step.number}"
        )
        spending.check(call)
        round = self._round
        assert round is not None
        is_clean = response.finish_reason in CLEAN_ENDS
        if is_clean and (response.tool_calls or response.finish_reason == "paused"):
            if call.wants_events and step.number < last:
                shown = with_text_of(response, "") if round.holds_text else response
                await call.emit(events.IntermediateResponse(shown))
            return
        await round.wait_for_tools()
        try:
            await self._accept_text(call, entry, round, response)
        except answers.AskAgain as refusal:
            self._reject(call, round, refusal, [response.message], may_retry=is_clean)
            if not round.holds_text:
                await call.emit(events.IntermediateResponse(response))

    async def _request(
        self, call: Call[Any], entry: CallEntry, key: facts.Key, last: int
    ) -> ChatResponse:
        """If the model's context is full, it is asked again with the oldest results left out."""
        plan, prompting = self._plan, self._prompting
        whole = prompting.messages(entry)
        while True:
            shown, toolbox = await prompting.shown(call, plan, whole), self._toolbox
            if shown is not whole and compaction.has_cuts(shown):
                toolbox = self._with_reader(entry)
            spending.check(call)
            self._round = round = Round(
                call,
                plan,
                toolbox,
                key,
                self._lender,
                self._cleared,
                may_start_early=key[-1] < last,
            )
            self._text_starts[key[-1]] = round.text_start
            request = ChatRequest(
                tuple(shown),
                tools=toolbox.specs,
                settings=requests.settings_for(plan, entry),
                output=plan.output.spec if plan.output else None,
                reuse=prompting.reuse(call, whole, shown, bool(toolbox.specs)),
            )
            try:
                return await round.ask(request)
            except errors.ContextLengthError:
                tokens = compaction.smaller_size(shown) if round.can_start_over else None
                if tokens is None:
                    raise
                call.log.add(facts.Overflowed(entry.key, tokens))
                call.log.add(facts.Asked(key))

    def _with_reader(self, entry: CallEntry) -> Toolbox:
        """Once the model has been offered it, it stays, so that the request's start does too."""
        if compaction.READING_TOOL not in self._toolbox.by_name:
            reader = requests.reader_of(self._prompting, self._plan, entry)
            self._toolbox = Toolbox([*self._toolbox.by_name.values(), reader], has_approver=True)
        return self._toolbox

    async def _run_tools(self, call: Call[Any], entry: CallEntry, number: int) -> None:
        key, round = (*entry.key, number), self._round
        runs = call.log.ledger.round(key).runs_to_finish()
        if round is None or round.key != key:  # It is from an earlier life.
            spending.check(call)
            toolbox = self._toolbox
            if any(run.request.name == compaction.READING_TOOL for run in runs):
                toolbox = self._with_reader(entry)
            self._round = round = Round(call, self._plan, toolbox, key, self._lender)
            if (so_far := round.entry).response is None:  # It ends with the tools that began.
                response = ChatResponse(so_far.message(), "tool_calls")
                await call.emit(events.IntermediateResponse(response))
        if number >= self._last_round(call, entry) and not (
            runs and all(run.is_touched or self._ends_call(run) for run in runs)
        ):
            raise self._round_limit(call)
        if not await round.run_tools():
            await trio.lowlevel.checkpoint_if_cancelled()
            call.suspend()
            raise Suspended
        done = [run for run in runs if run.message and history.true_result(run).status == "ok"]
        last = next(filter(self._ends_call, done), None)
        transfers = [run for run in done if run.returned and run.ran_as.name in self._targets]
        for run in transfers[0 if last else 1 :]:
            call.log.add(
                facts.ToolAnswered(run.key, handoffs.passed_over(history.true_result(run)))
            )
        if last:
            try:
                return await self._accept_result(call, entry, round, last)
            except answers.AskAgain as again:
                return self._reject(call, round, again, None, may_retry=True)
        call.log.add(facts.RoundEnded(key))
        if transfers:
            target = self._targets[transfers[0].ran_as.name]
            await self._put_in_charge(call, entry, target)
            call.observer.notify("on_handoff", target.name)
            await call.emit(events.Handoff(target.name or ""))

    # Its answer.

    def _ends_call(self, run: RunEntry) -> bool:
        tool = self._toolbox.by_name.get(run.ran_as.name)
        return tool is not None and tool.ends_call

    async def _accept_text(
        self, call: Call[Any], entry: CallEntry, round: Round, response: ChatResponse
    ) -> None:
        """Text that was held back is recorded and sent once it has passed."""
        plan, text = self._plan, response.text
        is_prose = plan.output is None or plan.output.allows_prose
        if response.finish_reason in CLEAN_ENDS:
            is_last_try = self._retries >= call.limits.output_retries or (
                round.key[-1] >= self._last_round(call, entry)
            )
            # Undoing good work for want of a closing word would be worse.
            if not is_prose or not (is_last_try and any(it.started for it in entry.runs_within())):
                answers.check_not_empty(text)
            if self._toolbox.by_name and not round.has_sent_text and is_prose:
                answers.check_not_a_tool_call(text, self._toolbox.by_name)
        if round.holds_text:
            messages = self._prompting.messages(entry)
            text = await answers.pass_guardrails(plan, text, call.invocation, messages)
        output = answers.parse(plan.output, text)
        await answers.validate(plan, output, call.invocation)
        if round.holds_text:
            round.record(response := with_text_of(response, text), with_text=True)
            if call.channel is not None:
                await call.channel.send([text])
        self._answer(call, entry, round, output, response.finish_reason)
        if entry.queued:
            await call.emit(events.IntermediateResponse(response))

    async def _accept_result(
        self, call: Call[Any], entry: CallEntry, round: Round, run: RunEntry
    ) -> None:
        plan, message = self._plan, run.message
        assert message is not None
        if plan.output_guardrails:
            messages = self._prompting.messages(entry)
            text = await answers.pass_guardrails(plan, message.text, call.invocation, messages)
            if text != message.text:
                call.log.add(facts.ToolAnswered(run.key, evolve(message, parts=text)))
        output = answers.convert(plan.output, call.log, run)
        await answers.validate(plan, output, call.invocation)
        self._answer(call, entry, round, output, "stop", run)

    def _answer(
        self,
        call: Call[Any],
        entry: CallEntry,
        round: Round,
        output: Any,
        reason: FinishReason,
        run: RunEntry | None = None,
    ) -> None:
        self._output, self._retries = output, 0
        call.log.add(facts.RoundEnded(round.key))
        call.log.add(facts.Answered(entry.key, reason, run and run.key))

    def _reject(
        self,
        call: Call[Any],
        round: Round,
        again: answers.AskAgain,
        said: Sequence[Message] | None,
        *,
        may_retry: bool,
    ) -> None:
        """With nothing `said`, it is a tool's result, and its round stays in history."""
        self._retries += 1
        if self._retries > call.limits.output_retries or not may_retry:
            raise again.error from None
        call.log.add(facts.RoundEnded(round.key, rejected=said is not None))
        if again.feedback:
            said = [it for it in said or () if it.text.strip()]
            self._prompting.corrections[round.key[-1]] = [*said, UserMessage(again.feedback)]

    # What reaches it from outside.

    async def steer(self, call: Call[Any], message: UserMessage) -> None:
        """Queue a message for the next request, once it has passed the checks on input."""
        plans = [
            self._question.plan,
            *([self._plan] if self._plan is not self._question.plan else []),
        ]
        entry = call.entry
        if entry is not None and entry.prompted and not call.is_over:
            past = self._prompting.messages(entry) if hasattr(self, "_prompting") else []
            message = await opening.check_sent(plans, entry, message, past, call.invocation)
            if call.steer(facts.Steered(entry.key, message)):
                return
        raise errors.CallStoppedError("it is too late to send a message into this call")

    def _on_stop(self, call: Call[Any]) -> None:
        self._note_progress(call)
        self._round = None  # It refers to the call, which must not wait for the cycle collector.

    def _note_progress(self, call: Call[Any]) -> None:
        """Add the facts that change too often to be added each time."""
        entry, log, observer = call.entry, call.log, call.observer
        assert entry is not None
        if self._round is not None:
            self._round.note_progress()
        if observer.usage != entry.usage:
            log.add(facts.Spent(entry.key, observer.usage))
        if entry.prompted and hasattr(self, "_prompting"):
            passages = self._prompting.augmented if entry.augmented is None else None
            if passages is not None or observer.sources != entry.sources:
                log.add(facts.Retrieved(entry.key, observer.sources, passages))
        if call.channel is not None:
            left = call.channel.text_received
            for number, start in reversed(self._text_starts.items()):
                delivered, left = max(left - start, 0), min(left, start)
                if delivered != entry.rounds[number - 1].delivered:
                    log.add(facts.Delivered((*entry.key, number), delivered))
