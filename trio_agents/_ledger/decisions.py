"""Which facts a decision on a stored call comes to."""

from collections.abc import Mapping

from msgspec.structs import replace

from .._vocabulary.errors import UsageError
from .entries import RunEntry
from .facts import Decided, Waiting
from .ledger import Ledger


def decide(ledger: Ledger, state: str, decision: Decided | Mapping[str, Decided]) -> list[Decided]:
    """One for all that wait, or one for each tool call's id. Their keys are not looked at.

    A decision that was made before, and has taken effect, comes to none. Any other that cannot
    take effect raises `UsageError`.
    """
    id = ledger.root.began.id
    waiting = ledger.waiting() if state == "parked" else []
    if isinstance(decision, Decided):
        chosen = [(run, decision) for run in waiting if _suits(decision, run)]
        if not chosen and (waiting or not _repeats(decision, _last_decided(ledger))):
            raise UsageError(_nothing_waits(id, state, waiting, decision))
        if decision.verdict == "answer" and len(chosen) > 1:
            raise UsageError("several tool calls await answers, so give each by its id")
    else:
        chosen, by_id = [], {run.request.id: run for run in waiting}
        decided = {run.request.id: run for run in ledger.runs_under(()) if run.decided}
        for tool_call, it in decision.items():
            if (run := by_id.get(tool_call)) is not None:
                if not _suits(it, run):
                    raise UsageError(_nothing_waits(id, state, [run], it))
                chosen.append((run, it))
            elif tool_call not in decided or not _repeats(it, [decided[tool_call]]):
                if state != "parked":
                    raise UsageError(f"call {id!r} is {state}, not parked")
                raise UsageError(f"no tool call {tool_call!r} awaits approval: {[*by_id]} do")
    return [replace(it, key=run.key) for run, it in chosen]


def _suits(decision: Decided, run: RunEntry) -> bool:
    is_external = run.waiting is not None and run.waiting.external
    return decision.verdict == "deny" or is_external == (decision.verdict == "answer")


def _nothing_waits(id: str, state: str, waiting: list[RunEntry], decision: Decided) -> str:
    if state != "parked":
        return f"call {id!r} is {state}, not parked"
    if not waiting:
        return f"call {id!r} awaits no decision, so resume it with none"
    wanted = "an approval" if decision.verdict == "answer" else "Answer(value) or Deny()"
    return f"{waiting[0].request.name} awaits {wanted}"


def _last_decided(ledger: Ledger) -> list[RunEntry]:
    """Those that were decided on since a tool last began to wait."""
    found: list[RunEntry] = []
    for fact in reversed(ledger.facts):
        if type(fact) is Decided:
            found.append(ledger.run(fact.key))
        elif type(fact) is Waiting and found:
            break
    return found


def _repeats(decision: Decided, runs: list[RunEntry]) -> bool:
    def content(it: Decided | None) -> object:
        return it and (it.verdict, it.arguments, it.reason, it.answer and it.answer.plain())

    return bool(runs) and all(content(run.decided) == content(decision) for run in runs)
