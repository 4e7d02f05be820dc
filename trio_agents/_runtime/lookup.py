"""Finds again the code and the dependencies that a stored call ran on."""

from collections.abc import Sequence
from typing import Any

import trio
from attrs import evolve, frozen

from .._ledger.entries import CallEntry, RunEntry
from .._ledger.facts import Key, Lender, ToolStarted
from .._offload import maybe_await
from .._tools.context import LostDependencies, NoDependenciesError
from .._tools.signatures import Compensator
from .._tools.tool import AnyTool
from .._tools.toolbox import ToolSupply
from .._vocabulary import errors
from .._vocabulary.listening import Observer, logger
from .._vocabulary.results import Invocation
from ..stores._protocol import DurableStore
from .log import Binding, Log
from .plan import DependenciesFor, Plan, qualified_name
from .settling import needs_dependencies, values_of
from .stored import Found

_SCRIPTS = ("__main__", "__mp_main__")


def _is_same(function: Compensator | None, recorded: str | None) -> bool:
    """A script's module has another name when it is imported, so there only the rest counts."""
    if recorded is None:
        return True
    module, _, name = (qualified_name(function) or "").partition(":")
    was_in, _, was_named = recorded.partition(":")
    return name == was_named and (module == was_in or module in _SCRIPTS or was_in in _SCRIPTS)


@frozen
class Lending:
    """What a recovery brings. Dependencies are lent only if someone has `asked` for it.

    With `is_own`, they were given for this very call, and so come before `dependencies_for`.
    `rebuild` stands in for that, for calls that had dependencies of their own.
    """

    asked: bool = False
    dependencies: Any = None
    tools: ToolSupply | None = None
    is_own: bool = False
    rebuild: DependenciesFor | None = None


async def reachable(plan: Plan, invocation: Invocation) -> list[Plan]:
    """An agent, and all that its handoffs lead to. By name, as a function may make them anew."""
    plans, names = [plan], {plan.name}
    for it in plans:
        for other in await it.handoffs(invocation) if it.handoffs else ():
            plans += [] if other.name in names else [other]
            names.add(other.name)
    return plans


class Lookup:
    """For one stored call. It asks tool sources and `dependencies_for` only as it has to.

    `failure` is what one of those has raised. It may pass, so the call is worth another look.
    """

    def __init__(self, plan: Plan, found: Found, lending: Lending) -> None:
        self._plan, self._found, self._lending = plan, found, lending
        self._dependencies: dict[tuple[Key, str | None, Lender], Any] = {}
        self._listed: dict[tuple[Key, ToolSupply], Sequence[AnyTool]] = {}
        self._plans: list[Plan] = []
        self._handed_to: set[str | None] = set()
        self._kept = plan.shared.inner_bindings.get(found.header.id, {})
        self.failure: Exception | None = None

    async def plans(self) -> list[Plan]:
        """The agent, and those that it is known to use or hand to."""
        if not self._plans:
            extra = self._lending.tools.fixed.by_name.values() if self._lending.tools else ()
            await self._learn_of([self._plan, *[tool.agent_plan for tool in extra]])
        return self._plans

    async def _learn_of(self, plans: list[Plan | None]) -> None:
        invocation = _invocation(self._found.ledger.root, self._lending.dependencies)
        for plan in plans:
            if plan is not None and plan not in self._plans:
                self._plans.append(plan)
                plans += [tool.agent_plan for tool in plan.tools.fixed.by_name.values()]
                try:
                    targets = await plan.handoffs(invocation) if plan.handoffs else ()
                    plans += [it for it in targets if it.name not in self._handed_to]
                    self._handed_to.update([it.name for it in targets])
                except Exception as error:  # Their tools then count as missing.
                    self.failure = error

    async def _named(self, name: str | None, call: CallEntry) -> list[Plan]:
        if not call.key and name == call.began.agent == self._plan.name:
            return [self._plan]
        found = [plan for plan in await self.plans() if plan.name == name]
        others = [it for it in list(self._plan.shared.plans) if it.name == name and it not in found]
        return found if found and name is not None else found + others

    async def dependencies(self, call: CallEntry, agent: str | None, lender: Lender) -> Any:
        """Those of that very call, or else `LostDependencies`."""
        if lender == "none":
            return None
        if (key := (call.key, agent, lender)) not in self._dependencies:
            found = await self._find_dependencies(call, agent, lender)
            self._dependencies[key] = LostDependencies() if found is None else found
        return self._dependencies[key]

    async def _find_dependencies(self, call: CallEntry, agent: str | None, lender: Lender) -> Any:
        ledger, lending = self._found.ledger, self._lending
        if lender == "outer" and call.key:
            outer = ledger.calls[call.key[:-3]]
            started = ledger.run(call.key[:-1]).started if call.key[-3] else None
            if started is not None:
                return await self.dependencies(outer, started.agent, started.dependencies)
            return await self.dependencies(outer, outer.began.agent, outer.began.dependencies)
        is_first = not call.key and agent == call.began.agent
        if lending.is_own and lending.dependencies is not None and is_first:
            return lending.dependencies
        plans = await self._named(agent, call)
        own = {id(it.dependencies): it.dependencies for it in plans if it.dependencies is not None}
        # Agents that are built for each request may be any tenant's.
        its_own = next(iter(own.values())) if len(own) == 1 and lender == "agent" else None
        rebuilders = [it.dependencies_for for it in plans]
        rebuilders += [] if lender == "agent" and not is_first else [self._plan.dependencies_for]
        rebuilders += [lending.rebuild] if lender == "call" and is_first else []
        if rebuild := next(filter(None, rebuilders), None):
            record = evolve(self._found.record(), metadata=call.began.metadata)
            try:
                return await maybe_await(rebuild(record))
            except Exception as error:
                logger.exception("dependencies_for failed for call %r", record.id)
                self.failure = error
                return None
        if not lending.asked:
            return None
        choices = (lending.dependencies, its_own) if is_first else (its_own, lending.dependencies)
        return next((it for it in choices if it is not None), None)

    async def tool(self, call: CallEntry, run: RunEntry) -> AnyTool | str:
        """The tool of a run that has started or waits, or why there is none."""
        started, waiting = run.started, run.waiting
        if started and started.idempotency_key in self._kept:
            return self._kept[started.idempotency_key][0]
        name = waiting.call.name if waiting and not started else run.ran_as.name
        agent = started.agent if started else waiting.agent if waiting else call.agent
        compensator, action = (
            (started.compensator, started.commit_action) if started else (None, None)
        )

        def fits(tool: AnyTool) -> bool:
            same = _is_same(tool.compensator, compensator) and _is_same(tool.commit_action, action)
            return tool.name == name and same

        for supply in await self._supplies(agent, call):
            if (tool := supply.fixed.by_name.get(name)) is not None and fits(tool):
                return tool
        if compensator or action or not (run.message or run.stopped):
            lender = started.dependencies if started else call.began.dependencies
            around = await self._listed_around(run)
            for supply in await self._supplies(agent, call):
                if tool := next(filter(fits, await self._list(supply, call, agent, lender)), None):
                    return tool
            if tool := next(filter(fits, around), None):
                return tool
        wanted = f"the compensator {compensator}" if compensator else f"the commit action {action}"
        why = f" ({self.failure!r})" if self.failure else ""
        with_what = f" with {wanted}" if compensator or action else ""
        return f"the recovering agent has no tool {name}{with_what}{why}"

    async def _supplies(self, agent: str | None, call: CallEntry) -> list[ToolSupply]:
        supplies = [plan.tools for plan in (*await self._named(agent, call), *await self.plans())]
        return list(dict.fromkeys([*supplies, *filter(None, [self._lending.tools])]))

    async def _listed_around(self, run: RunEntry) -> list[AnyTool]:
        """The tools of each call around its own, as that call had them. They lead to its agent."""
        ledger, tools = self._found.ledger, list[AnyTool]()
        for key in [run.key[:size] for size in range(2, len(run.key), 3)]:
            call, started = ledger.calls[key[:-2]], ledger.run(key).started if key[-2] else None
            it = started or call.began
            for plan in await self._named(it.agent, call):
                tools += await self._list(plan.tools, call, it.agent, it.dependencies)
        return tools

    async def _list(
        self, supply: ToolSupply, call: CallEntry, agent: str | None, lender: Lender
    ) -> Sequence[AnyTool]:
        """The agents among them are known from then on."""
        if not supply.varies:
            return list(supply.fixed.by_name.values())
        if (key := (call.key, supply)) not in self._listed:
            self._listed[key] = tools = list[AnyTool]()
            invocation = _invocation(call, await self.dependencies(call, agent, lender))
            try:
                with trio.fail_after(self._plan.limits.store_timeout):
                    tools += (await supply.for_call(invocation)).by_name.values()
            except Exception as error:
                self.failure = error
            await self._learn_of([tool.agent_plan for tool in tools])
        return self._listed[key]

    async def missing(self) -> dict[Key, str]:
        """Why each tool that waits, and each effect or commit action, cannot run here."""
        ledger, found = self._found.ledger, {}
        for run in ledger.runs_under(()) if ledger.calls else ():
            call = ledger.call_of(run)
            waits = run.awaits_decision and not call.dropped
            if waits and run.waiting and run.waiting.external and _is_lent(ledger.root, run):
                continue
            is_open = waits or run.is_unsettled or run.action in ("pending", "failed")
            if is_open and (why := await self._obstacle(call, run)):
                found[run.key] = why
        return found

    async def _obstacle(self, call: CallEntry, run: RunEntry) -> str | None:
        if isinstance(tool := await self.tool(call, run), str):
            return tool
        try:
            if run.started is not None:
                values_of(run, tool)
            elif run.waiting is not None:
                tool.convert(run.waiting.call)
        except (errors.FormatError, errors.ToolArgumentsError) as error:
            return str(error)
        except Exception as error:  # A validator's own failure must not stop other calls' recovery.
            return f"converting its arguments raised {type(error).__name__}"
        if run.started and needs_dependencies(run):
            dependencies = await self._dependencies_of(call, run.started)
            if type(dependencies) is LostDependencies:
                return str(NoDependenciesError())
        return None

    async def _dependencies_of(self, call: CallEntry, run: ToolStarted) -> Any:
        if run.dependencies == "call" and run.idempotency_key in self._kept:
            return self._kept[run.idempotency_key][1]
        return await self.dependencies(call, run.agent, run.dependencies)

    async def bindings(
        self, observer: Observer, *, to_run: bool = True
    ) -> dict[Key, Binding | str]:
        """Unless they are `to_run`, they only give results their types."""
        ledger, bound = self._found.ledger, dict[Key, Binding | str]()
        for run in ledger.runs_under(()):
            if (started := run.started) is None:
                continue
            call = ledger.call_of(run)
            if isinstance(tool := await self.tool(call, run), str):
                bound[run.key] = tool
                continue
            dependencies = None
            if to_run and (run.is_unsettled or run.action in ("pending", "failed")):
                dependencies = await self._dependencies_of(call, started)
            invocation = evolve(_invocation(call, dependencies), name=started.agent)
            bound[run.key] = Binding(tool, invocation, observer)
        return bound

    async def log_for_reading(self, observer: Observer) -> Log:
        """It gives the stored call's results their types, and is never written."""
        log = Log(0)
        log.ledger, log.bindings = self._found.ledger, await self.bindings(observer, to_run=False)
        return log

    async def stores(self) -> dict[int, DurableStore]:
        """Those of the inner calls' agents that are known here, by their numbers."""
        found = {}
        for call in self._found.ledger.calls.values():
            began = call.began
            if call.key and began.store is not None and began.lasting:
                stores = {id(it.store): it.store for it in await self._named(began.agent, call)}
                stores.pop(id(self._plan.store), None)
                if len(stores) == 1:
                    [found[began.store]] = stores.values()
        return found


def _is_lent(root: CallEntry, run: RunEntry) -> bool:
    """Whether it is an external tool of the call's own, which is stored with the call."""
    return any(
        it["name"] == run.request.name for it in root.began.options.get("external_tools", ())
    )


def _invocation(call: CallEntry, dependencies: Any) -> Invocation:
    it = call.began
    return Invocation(it.id, it.parent_id, it.conversation, dependencies, it.agent, it.metadata)
