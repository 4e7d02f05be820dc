"""Rebuilds a call's rounds, tool runs and effects from its journal."""

import math
import sys
from collections import defaultdict
from collections.abc import Sequence
from operator import index
from typing import Any, NamedTuple, cast

from ..._tools.context import LostDependencies, ToolContext
from ..._tools.signatures import Compensator
from ..._tools.tool import AnyTool
from ..._tools.toolbox import Toolbox
from ..._vocabulary.errors import FormatError, ToolError
from ..._vocabulary.messages import AssistantMessage, Text, Thinking, ToolCall
from ..._vocabulary.requests import ChatResponse, Usage
from ..._vocabulary.results import Invocation
from ..._vocabulary.serialise import message_from_data
from ...stores._tables import CallRow
from ..call import Call
from ..plan import Plan
from ..round import Round
from ..tool_run import ToolRun
from ..turn import Turn
from ..undo import Effect
from .entries import part_from_data, tool_entries
from .typed import is_compensated_by, result_reader, typed_if_possible
from .writing import Journal

Entry = dict[str, Any]


class Kit(NamedTuple):
    """The tools that one journaled call may have used, and the dependencies to give them."""

    tools: Sequence[AnyTool] = ()
    dependencies: Any = None

    def tool_for(self, entry: Entry) -> AnyTool | str:
        """The tool whose compensator undoes this entry, or why there is none."""
        name, recorded = entry["call"]["name"], entry["compensator"]
        for tool in self.tools:
            if tool.name == name and is_compensated_by(tool, recorded):
                return tool
        return f"the recovering agent has no tool {name} with the compensator {recorded}"


def invocation_of(page: Entry, dependencies: Any) -> Invocation:
    return Invocation(
        page["id"], page["parent_id"], page["conversation"], dependencies, page["name"]
    )


def _failing(error: Exception, when_unknown: bool) -> Compensator:
    async def fail(result: object) -> None:
        raise error

    return Compensator(fail, when_unknown, True, False, (), {})


class Restoration:
    """Puts what the journal has into `journal.root`, as if that call had just done it.

    `unfinished` has the call's own tool runs whose outcome is unknown, and `unmatched` the
    effects for which `kits` has no compensator.
    """

    def __init__(self, journal: Journal, plan: Plan, kits: dict[str, Kit]) -> None:
        self.unfinished: list[ToolRun] = []
        self.unmatched: list[Effect] = []
        self._journal, self._plan, self._kits = journal, plan, defaultdict(Kit, kits)
        self._call: Call[Any] = journal.root
        self._entries = journal.entries
        self._runs: dict[str, ToolRun] = {}
        self._rounds: defaultdict[str, list[Round]] = defaultdict(list)
        self._pages: defaultdict[str | None, list[str]] = defaultdict(list)

    def restore(self) -> None:
        call, entries = self._call, self._entries
        for key, entry in entries.items():
            if "/" not in key:
                self._pages[entry["inside"]].append(key)
            elif "." not in key:
                self._restore_round(key, entry)
        # An effect's place is when its tool ended. Those that had not are the newest.
        with_effects = [(key, entry) for key, entry in tool_entries(entries) if entry.get("effect")]
        for key, entry in sorted(with_effects, key=lambda it: it[1].get("order", math.inf)):
            self._restore_effect(key, entry)
        for page in self._pages[None]:
            call.effects += self._gather(page, kept=True)
        if entries:
            self._journal.pages[call] = "0"
            call.observer.count(Usage(*map(index, entries["0"].get("usage", ()))))
            call.tool_calls = index(entries["0"].get("tool_calls", 0))

    def _restore_round(self, key: str, entry: Entry) -> None:
        page, _, number = key.partition("/")
        round = Round(self._call, self._plan, Toolbox((), has_approver=False), int(number), None)
        parts: list[Any] = []
        position, whole = -1, entry["whole"]
        for data in (entry[str(at)] for at in range(entry["parts"])):
            part = data and part_from_data(data)
            if part is None or type(part) is ToolCall:
                position += 1
                known = self._entries.get(f"{key}.{position}", {})
                # A response that was still arriving ends with the tools that had been started.
                if part and (whole or known):
                    run = round.runs[position] = self._restore_run(key, position, part, known)
                    if run.started or run.message:
                        round.launched.add(position)
                    parts.append(part)
            elif whole or type(part) is Text or _is_signed(part):
                parts.append(part)
        message = AssistantMessage(parts, provider=entry["provider"])
        received = entry.get("received", 0)
        round.response, round.restored = ChatResponse(message, "tool_calls"), True
        round.text_start = -received if received > 0 else sys.maxsize
        if round.runs or whole:
            self._rounds[page].append(round)

    def _restore_run(self, round: str, position: int, request: ToolCall, entry: Entry) -> ToolRun:
        page, _, number = round.partition("/")
        run = ToolRun(self._call, self._plan, request, f"{number}.{position}")
        self._runs[f"{round}.{position}"] = run
        run.started, run.returned = entry.get("started", False), entry.get("returned", False)
        if run.started and (ran_as := part_from_data(entry["call"])).arguments != request.arguments:
            run.ran_as = ran_as
        if "message" in entry:
            run.message = cast(Any, message_from_data(entry["message"]))
        elif run.started and not run.returned and page == "0":
            self.unfinished.append(run)
        if "result" in entry:
            run.result = typed_if_possible(self._kits[page].tools, request.name, entry["result"])
        return run

    def _restore_effect(self, key: str, entry: Entry) -> None:
        page, run = key.partition("/")[0], self._runs[key]
        kit, state = self._kits[page], entry["effect"]
        lost = kit.dependencies is None and self._entries[page]["has_dependencies"]
        given = LostDependencies() if lost else kit.dependencies
        invocation = invocation_of(self._entries[page], given)
        context = ToolContext(invocation, run.ran_as, entry["key"])
        tool, arguments = kit.tool_for(entry), {}
        if isinstance(tool, str):
            compensator = _failing(ToolError(tool), when_unknown=True)
        else:
            assert tool.compensator is not None
            compensator = tool.compensator
            try:
                arguments = tool.convert(run.ran_as)
                if run.returned:
                    run.result = result_reader(tool)(entry["result"])
            except Exception as error:
                why = f"its stored arguments or result do not fit {tool.name}: {error}"
                compensator = _failing(FormatError(why), compensator.when_unknown)
        effect = run.effect = Effect(
            compensator, arguments, context, self._call.observer, state, run.result
        )
        self._journal.effects[effect] = key
        if state in ("undone", "undo_failed"):
            effect.claim()
        elif isinstance(tool, str):
            self.unmatched.append(effect)

    def _gather(self, page: str, *, kept: bool) -> list[Effect]:
        """A call's effects, handed outwards as `ToolRun` does when a tool ends."""
        effects: list[Effect] = []
        for round in self._rounds[page]:
            for run in round.runs.values():
                for inner in self._pages[f"{page}/{run.position}"]:
                    handed = self._gather(inner, kept=kept and run.returned)
                    run.effects += [it for it in handed if not self._was_dropped(it)]
                if (own := run.effect) is not None:
                    if run.returned:
                        own.replaces, run.effects = run.effects, []
                    own.put_before(run.effects)
                    run.effects.append(own)
                for effect in run.effects:
                    effect.abandoned |= not run.returned
                effects += run.effects
        self._restore_turn(page, kept and all(effect.state != "undone" for effect in effects))
        return effects

    def _was_dropped(self, effect: Effect) -> bool:
        """Whether it was undone while its call went on."""
        entry = self._entries[self._journal.effects[effect]]
        return effect.state == "undone" and bool(entry["dropped"])

    def _restore_turn(self, page: str, kept: bool) -> None:
        entry = self._entries[page]
        turn = cast(Turn, self._call.turn) if page == "0" else Turn(self._call)
        turn.prompt = entry["prompt"] and cast(Any, message_from_data(entry["prompt"]))
        turn.rounds = self._rounds[page]
        if page != "0":
            turn.kept = kept and "turn" in entry
            turn.finished = [message_from_data(message) for message in entry.get("turn", ())]
        if kept and "record" in entry:
            self._journal.inner_ids.results.append((None, CallRow(*entry["record"])))
        if entry["stores_turn"]:
            self._journal.restored_turns.append((entry["conversation"], turn))


def _is_signed(part: object) -> bool:
    return type(part) is Thinking and bool(part.signature or part.extra)
