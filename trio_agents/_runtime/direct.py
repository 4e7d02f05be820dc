"""Runs a tool that no model has asked for, as a call with one round."""

from typing import Any, NoReturn

import trio

from .._ledger import facts
from .._tools.approval import Approver
from .._tools.tool import AnyTool
from .._tools.toolbox import Toolbox
from .._typing.plain import to_plain
from .._vocabulary import errors
from .._vocabulary.messages import AssistantMessage, ToolCall
from .._vocabulary.requests import FinishReason
from .._vocabulary.results import Result
from .call import Call
from .limits import Limits
from .plan import ToolPolicy
from .tool_run import ToolRun


def _raise(error: Exception, call: ToolCall) -> NoReturn:
    raise error


async def run_tool(
    tool: AnyTool,
    arguments: dict[str, Any],
    limits: Limits,
    *,
    approver: Approver | None = None,
    conversation: str | None = None,
    dependencies: object = None,
) -> Any:
    """It is part of the call around it. With no model to tell of an error, each is raised."""
    if tool.approval and approver is None:
        raise errors.DefinitionError(
            f"{tool.name} needs approval, so it needs a transaction with approver=, or an agent"
        )
    toolbox = Toolbox([tool], has_approver=True)
    toolbox.check_dependencies(dependencies)
    policy = ToolPolicy(approver=approver, on_tool_error=_raise, on_argument_error=_raise)
    plain = to_plain(arguments)

    async def work(call: Call[Any]) -> Result[Any]:
        is_lent = call.parent and dependencies is call.parent.invocation.dependencies
        entry = call.begin(**{"dependencies": "outer"} if is_lent and dependencies else {})
        log, key, over = call.log, (*entry.key, 1), trio.Event()
        request = ToolCall(f"call_{call.invocation.id[:24]}", tool.name, plain)
        log.add(facts.Asked(key))
        log.add(facts.Responded(key, AssistantMessage([request]), "tool_calls"))
        run = log.ledger.run((*key, 0))

        async def run_it() -> None:
            await ToolRun(call, policy, toolbox, run, entry.began.dependencies).run()
            over.set()

        # In a task of its own, so that this one hears a cancellation through the tool's shield.
        call.spawn(run_it, tool.name)
        await over.wait()
        execution = log.execution(run)
        if not run.returned:
            raise execution.error or errors.ToolError(f"{tool.name} did not run")
        reason: FinishReason = "stop"
        log.add(facts.Answered(entry.key, reason, run.key))
        return Result(execution.result, call.observer.usage, (), reason, (execution,))

    call: Call[Any] = Call(work, limits, {}, conversation=conversation, dependencies=dependencies)
    return (await call.run()).output
