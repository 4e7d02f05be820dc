"""The one account of a tree of calls. Live calls, recovery and records all read it.

A live call applies each fact as it happens, and recovery applies the stored ones in order. So
whatever is asked of the ledger has the same answer before and after a crash.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from . import facts
from .entries import CallEntry, EffectState, RoundEntry, RunEntry
from .facts import Fact, Key


class AskModel(NamedTuple):
    """It is asked `again` if this round had begun before, and came to nothing."""

    number: int
    again: bool = False


class RunTools(NamedTuple):
    round: RoundEntry


class Ledger:
    """`facts` has all that were applied. `lives` counts the workers that have had the call."""

    journaled: facts.JournaledIn | None = None
    parked: facts.Parked | None = None
    rewinding: facts.Rewinding | None = None
    late: facts.CameLate | None = None
    inside: facts.Inside | None = None
    resolved: facts.Resolved | None = None
    # Whether any tool has had an effect or a commit action, and whether the call was ever parked.
    has_acted = has_parked = has_decisions = False
    is_newly_decided = False  # Since it was last parked.
    has_crashed = False  # In its last life.
    lives = 1
    _facts_by_call: defaultdict[Key, list[Fact]] | None = None

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self.calls: dict[Key, CallEntry] = {}

    @classmethod
    def replay(cls, stored: Iterable[Fact]) -> Self:
        ledger = cls()
        for fact in stored:
            ledger.apply(fact)
        return ledger

    def apply(self, fact: Fact) -> None:
        """The only way to change a ledger."""
        _RULES[type(fact)](self, fact)
        self.facts.append(fact)

    # Looking things up.

    @property
    def root(self) -> CallEntry:
        return self.calls[()]

    def round(self, key: Key) -> RoundEntry:
        return self.calls[key[:-1]].rounds[key[-1] - 1]

    def run(self, key: Key) -> RunEntry:
        return self.calls[key[:-2]].rounds[key[-2] - 1].runs[key[-1]]

    def call_of(self, run: RunEntry) -> CallEntry:
        return self.calls[run.key[:-2]]

    def calls_in(self, place: Key) -> list[CallEntry]:
        """Those in a tool run, or in round 0 of a call."""
        return self.run(place).calls if place[-2] else self.calls[place[:-2]].calls

    def runs_under(self, key: Key) -> Iterable[RunEntry]:
        """All the tool runs within a call or a tool run."""
        return self.run(key).runs_within() if len(key) % 3 else self.calls[key].runs_within()

    def _is_given_up(self, run: RunEntry) -> bool:
        return run.stopped or self.call_of(run).dropped

    # What is to be done.

    def next_step(self, call: Key) -> AskModel | RunTools | None:
        """`None` once the call has its answer."""
        entry = self.calls[call]
        if entry.answered and not entry.queued:
            return None
        if not entry.rounds or (last := entry.rounds[-1]).ended:
            return AskModel(len(entry.rounds) + 1)
        if last.runs_to_finish() or (last.response and last.response.finish_reason == "paused"):
            return RunTools(last)
        return AskModel(last.number, again=True)

    def to_undo(self, under: Key = ()) -> list[RunEntry]:
        """The effects that have been given up and are not undone, newest first."""
        if not self.has_acted:
            return []
        runs = [it for it in self.runs_under(under) if it.is_unsettled and self._is_given_up(it)]
        return sorted(runs, key=_undo_order)[::-1]

    def to_act(self) -> list[RunEntry]:
        """The commit actions that have yet to succeed, in the order of their tool calls."""
        runs = self.runs_under(()) if self.has_acted else ()
        return [run for run in runs if run.action in ("pending", "failed")]

    def waiting(self, under: Key = ()) -> list[RunEntry]:
        """The tool runs that are parked on someone's word."""
        runs = self.runs_under(under)
        return [run for run in runs if run.awaits_decision and not self.call_of(run).dropped]

    def facts_within(self, call: Key, new_key: Key) -> list[Fact]:
        """The facts of a call and of those inside it, moved to another key."""
        by_call = self._facts_by_call = self._facts_by_call or defaultdict(list)
        for fact in self.facts[len(by_call[()]) :]:  # A commit asks this of each of its calls.
            for size in range(0, len(fact.key) + 1, 3):
                by_call[fact.key[:size]].append(fact)
        return [
            replace(fact, key=new_key + fact.key[len(call) :]) if call != new_key else fact
            for fact in by_call[call]
            if type(fact) not in _OF_THE_RECORD
        ]

    # The rules. Each is named for its fact.

    def _began(self, fact: facts.Began) -> None:
        entry = self.calls[fact.key] = CallEntry(fact.key, fact, fact.agent)
        if fact.key:
            self.calls_in(fact.key[:-1]).append(entry)

    def _journaled_in(self, fact: facts.JournaledIn) -> None:
        self.journaled = fact

    def _still_stands(self, fact: facts.StillStands) -> None:
        self.calls[fact.key].earlier += (fact,)

    def _prompted(self, fact: facts.Prompted) -> None:
        self.calls[fact.key].prompted = fact

    def _reopened(self, fact: facts.Reopened) -> None:
        self.calls[fact.key].reopened = fact

    def _retrieved(self, fact: facts.Retrieved) -> None:
        call = self.calls[fact.key]
        call.sources, call.augmented = fact.sources, fact.message or call.augmented

    def _summarised(self, fact: facts.Summarised) -> None:
        self.calls[fact.key].summary = fact

    def _overflowed(self, fact: facts.Overflowed) -> None:
        self.calls[fact.key].context_tokens = fact.tokens

    def _steered(self, fact: facts.Steered) -> None:
        call = self.calls[fact.key]
        call.queued += (fact.message,)
        call.messages_sent += 1

    def _handed_off(self, fact: facts.HandedOff) -> None:
        self.calls[fact.key].agent = fact.agent

    def _spent(self, fact: facts.Spent) -> None:
        self.calls[fact.key].usage = fact.usage

    def _answered(self, fact: facts.Answered) -> None:
        self.calls[fact.key].answered = fact

    def _stopped(self, fact: facts.Stopped) -> None:
        if len(fact.key) % 3:
            run = self.run(fact.key)
            run.stopped = True
            run.action = run.action and "dropped"
            _drop(run.calls)
        else:
            call = self.calls[fact.key]
            call.stopped = call.stopped or fact
            _drop([call])

    def _parked(self, fact: facts.Parked) -> None:
        self.parked, self.has_parked, self.is_newly_decided = fact, True, False

    def _resumed(self, fact: facts.Resumed) -> None:
        self.has_crashed, self.parked, self.lives = self.parked is None, None, self.lives + 1

    def _committed(self, fact: facts.Committed) -> None:
        for call in self.calls[fact.key].calls_within():
            call.committed = None if call.dropped else fact

    def _turn_stored(self, fact: facts.TurnStored) -> None:
        self.calls[fact.key].turn_stored = fact

    def _rewinding(self, fact: facts.Rewinding) -> None:
        self.rewinding = fact

    def _came_late(self, fact: facts.CameLate) -> None:
        self.late = fact

    def _inside(self, fact: facts.Inside) -> None:
        self.inside = fact

    def _resolved(self, fact: facts.Resolved) -> None:
        self.resolved = fact

    def _intervened(self, fact: facts.Intervened) -> None:
        """It is only for the record."""

    def _asked(self, fact: facts.Asked) -> None:
        call, number = self.calls[fact.key[:-1]], fact.key[-1]
        before = [it for round in call.rounds[number - 1 :] for it in round.steering]
        call.rounds[number - 1 :] = [RoundEntry(fact.key, (*before, *call.queued), len(self.facts))]
        call.queued, call.answered = (), None
        if len(call.rounds) != number:
            raise IndexError(f"round {number} follows round {len(call.rounds) - 1}")

    def _responding(self, fact: facts.Responding) -> None:
        round = self.round(fact.key)
        round.parts = round.parts[: fact.start] + fact.message.parts
        round.provider = fact.message.provider

    def _responded(self, fact: facts.Responded) -> None:
        round = self.round(fact.key)
        round.response, round.parts = fact, ()
        round.take_tool_calls(fact.message)

    def _delivered(self, fact: facts.Delivered) -> None:
        self.round(fact.key).delivered = fact.characters

    def _round_ended(self, fact: facts.RoundEnded) -> None:
        round = self.round(fact.key)
        round.ended, round.rejected = True, fact.rejected

    def _tool_requested(self, fact: facts.ToolRequested) -> None:
        self.round(fact.key[:-1]).runs[fact.key[-1]] = RunEntry(fact.key, fact.call)

    def _waiting(self, fact: facts.Waiting) -> None:
        run = self.run(fact.key)
        run.waiting, run.decided = fact, None

    def _decided(self, fact: facts.Decided) -> None:
        self.run(fact.key).decided = fact
        self.has_decisions = self.is_newly_decided = True

    def _tool_started(self, fact: facts.ToolStarted) -> None:
        run = self.run(fact.key)
        run.started, run.ended, run.doubted = fact, None, run.effect == "in_doubt"
        if fact.compensator is not None:
            run.effect = "in_doubt"
        if fact.compensator or fact.commit_action:
            self.has_acted = True

    def _remembered(self, fact: facts.Remembered) -> None:
        self.run(fact.key).remembered = fact.value

    def _tool_ended(self, fact: facts.ToolEnded) -> None:
        run = self.run(fact.key)
        started = run.started
        assert started is not None
        run.ended, run.order, run.attempt = fact, len(self.facts), None
        if fact.outcome == "returned":
            if run.calls:
                inside = [it for call in run.calls for it in call.runs_within()]
                run.through = tuple([it for it in inside if not self._is_given_up(it)])
            if started.commit_action is not None:
                run.action = "dropped" if self.call_of(run).dropped else "pending"
            if started.compensator is not None:
                run.replaces = tuple(filter(_stands, run.through))
                for inner in run.replaces:
                    inner.is_replaced = True
                run.effect = "standing"
            return
        if fact.outcome != "suspended":
            _drop(run.calls)
        if fact.outcome in ("not_started", "did_nothing") or (
            fact.outcome == "suspended" and started.delegates
        ):
            # That this run did nothing says nothing of an earlier one that is in doubt.
            run.effect = "in_doubt" if run.doubted else None
            if fact.outcome == "not_started" and not (run.doubted or run.calls):
                run.started = run.ended = None

    def _tool_answered(self, fact: facts.ToolAnswered) -> None:
        run = self.run(fact.key)
        run.message, run.told_of = fact.message, fact.error

    def _left_standing(self, fact: facts.LeftStanding) -> None:
        run = self.run(fact.key)
        run.effect = run.action = None

    def _undo_ended(self, fact: facts.UndoEnded) -> None:
        run = self.run(fact.key)
        run.attempt = fact if fact.error else None
        if fact.error is None:
            _become(run, "undone")
        elif fact.started and run.effect == "standing":
            _become(run, "undo_failed")

    def _action_ended(self, fact: facts.ActionEnded) -> None:
        run = self.run(fact.key)
        run.attempt = fact if fact.error else None
        if fact.started:
            run.action = "failed" if fact.error else "done"


def _drop(calls: Iterable[CallEntry]) -> None:
    for outer in calls:
        for call in outer.calls_within():
            call.dropped = True
            for run in call.own_runs():
                if run.action in ("pending", "failed"):
                    run.action = "dropped"


def _stands(run: RunEntry) -> bool:
    return run.effect == "standing" and not run.is_replaced


def _become(run: RunEntry, state: EffectState) -> None:
    run.effect = state
    for inner in run.replaces:
        _become(inner, state)


def _undo_order(run: RunEntry) -> tuple[float, int]:
    """A doubt is settled after the known effects inside it, or it might undo them too."""
    if run.returned:
        return run.order, len(run.key)
    return min(inner.order for inner in run.runs_within()), len(run.key)


def _rule_name(fact: type[Fact]) -> str:
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in fact.__name__)


FACT_TYPES: dict[str, type[Fact]] = {
    name: kind
    for name, kind in vars(facts).items()
    if isinstance(kind, type) and issubclass(kind, Fact) and kind is not Fact
}
_RULES: dict[type[Fact], Callable[[Ledger, Any], None]] = {
    kind: getattr(Ledger, _rule_name(kind)) for kind in FACT_TYPES.values()
}
# These are about the stored record as a whole, and not about any one call in it.
_OF_THE_RECORD = (
    facts.JournaledIn,
    facts.Parked,
    facts.Resumed,
    facts.Rewinding,
    facts.CameLate,
    facts.Inside,
    facts.Resolved,
    facts.Intervened,
)
