"""Makes each round's request: what fits, and what the provider can cache for the next."""

import hashlib
from collections.abc import Sequence
from typing import Any

from attrs import define, evolve, field

from .._ledger import facts, history
from .._ledger.entries import CallEntry
from .._tools.tool import AnyTool
from .._vocabulary.json import dumps
from .._vocabulary.messages import Message, SystemMessage, UserMessage
from .._vocabulary.requests import NOT_FORCED, ModelSettings, Reuse
from ..memory import _compaction as compaction
from ..memory._transcript import Transcript
from ..stores._protocol import History
from .call import Call
from .plan import Plan


@define
class Prompting:
    """What a call sends beside its own rounds, which are in the ledger.

    Attributes:
        opening: What stands before the first round, with any retrieved passages.
        augmented: The message that has those passages.
        corrections: For a round whose answer was rejected: it and the feedback. They are kept
            nowhere else, as a guardrail may have refused that answer.
    """

    past: History
    system: str | None = None
    opening: Sequence[Message] = ()
    augmented: UserMessage | None = None
    corrections: dict[int, Sequence[Message]] = field(factory=dict)

    def history(self) -> list[Message]:
        return [*self.past.system, *[it for turn in self.past.turns for it in turn.messages]]

    def messages(self, entry: CallEntry) -> list[Message]:
        """All that the call has at hand."""
        system = [SystemMessage(self.system)] if self.system else []
        rounds = history.rounds_so_far(entry, self.corrections)
        return [*system, *self.history(), *self._opening(entry), *rounds]

    def _opening(self, entry: CallEntry) -> Sequence[Message]:
        if (
            not entry.earlier
            or not self.opening
            or type(first := self.opening[0]) is not UserMessage
        ):
            return self.opening
        done = [
            {"tool": it.call.name, "arguments": it.call.arguments, "result": it.message.text}
            for it in entry.earlier
        ]
        note = (
            "[An earlier attempt at this request did not finish. These tool calls of it were not "
            f"undone, and need not be made again: {dumps(done).decode()}]"
        )
        return [UserMessage([*first.parts, note]), *self.opening[1:]]

    async def shown(self, call: Call[Any], plan: Plan, whole: list[Message]) -> Sequence[Message]:
        """What the window lets through, and what of that the model is known to hold."""
        entry, shown = call.entry, whole
        assert entry is not None
        if plan.window is not None:
            before = bool(self.system) + len(self.past.system)
            transcript = Transcript.of(whole, self.past, before, entry.summary)
            shown = list(await plan.window.shape(transcript, call.invocation))
            if (made := transcript.new_summary) is not None:
                call.log.add(facts.Summarised(entry.key, *made))
        if entry.context_tokens is not None:
            return compaction.compact(shown, entry.context_tokens)
        return shown

    def reuse(
        self, call: Call[Any], whole: list[Message], shown: Sequence[Message], has_tools: bool
    ) -> Reuse | None:
        """A lone request would only pay for writing to the cache."""
        conversation, past = call.invocation.conversation, len(self.history())
        if not (has_tools or past or conversation is not None):
            return None
        system = int(bool(self.system))
        prefixes = [system]
        if past and system + past < len(whole):
            first = whole[system + past]
            prefixes += [at for at, message in enumerate(shown) if message is first][:1]
        # History does not keep the passages, so only a next round could use them.
        if has_tools or self.augmented is None:
            prefixes.append(len(shown))
        name = dumps(["trio_agents cache key", conversation])
        key = None if conversation is None else hashlib.sha256(name).hexdigest()[:32]
        return Reuse(tuple(sorted({at for at in prefixes if at})), key)


def reader_of(prompting: Prompting, plan: Plan, entry: CallEntry) -> AnyTool:
    """The tool by which the model reads on in a result that it was not shown whole."""

    def at_hand() -> tuple[list[Message], int | None]:
        sizes = [entry.context_tokens, getattr(plan.window, "max_tokens", None)]
        return prompting.messages(entry), min(filter(None, sizes), default=None)

    return compaction.reading_tool(at_hand)


def settings_for(plan: Plan, entry: CallEntry) -> ModelSettings:
    """A model that had to call a tool in every round could never answer."""
    if not any(round.runs and round.ended for round in entry.rounds):
        return plan.settings
    forced = (plan.model.settings | plan.settings).tool_choice not in NOT_FORCED
    return evolve(plan.settings, tool_choice="auto") if forced else plan.settings
