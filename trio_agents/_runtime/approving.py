"""Asks the approver about a tool call, and puts the call off if the answer is to come later."""

import time
from typing import Any, NoReturn

from .._ledger import facts
from .._ledger.entries import RunEntry
from .._tools.approval import Allow, ApprovalRequest, Deny, Edit, Park
from .._vocabulary.errors import UsageError
from .._vocabulary.messages import ToolCall
from .call import Call
from .plan import ToolPolicy


class PutOff(BaseException):
    """The run goes on when the call is resumed."""


async def ask_approver(
    call: Call[Any], plan: ToolPolicy, run: RunEntry, request: ToolCall
) -> facts.Decided:
    assert plan.approver is not None
    match await plan.approver(ApprovalRequest(request, call.invocation)):
        case Allow() | True:
            return facts.Decided((), "allow")
        case Edit(edited):
            return facts.Decided((), "edit", edited)
        case Deny() | False as denial:
            return facts.Decided((), "deny", reason=getattr(denial, "reason", ""))
        case Park() as park:
            put_off(call, plan, run, request, park, external=False)
        case other:
            raise UsageError(f"an approver returns Allow, Edit, Deny or Park, not {other!r}")


def put_off(
    call: Call[Any],
    plan: ToolPolicy,
    run: RunEntry,
    request: ToolCall,
    park: Park,
    *,
    external: bool,
) -> NoReturn:
    """Record that it waits. Raises `UsageError` if the calls around it cannot park."""
    for inner in call.lineage():
        is_agents = inner.entry is not None and inner.entry.began.store is not None
        if inner.is_outermost and is_agents:
            break
        if inner.is_outermost or (inner.parent and inner.frame is inner.parent.own_frame):
            raise UsageError(
                f"{request.name} cannot park, as its call is in a transaction or a pipeline"
            )
        if inner.frame is None or not inner.frame.resumable:
            raise UsageError(
                f"{request.name} cannot park, as the tool around its call would run twice; "
                "use Agent.as_tool, or mark that tool idempotent=True"
            )
    if run.waiting is None or run.waiting.external != external:
        until = time.time() + park.expires_in
        call.log.add(facts.Waiting(run.key, request, until, plan.name, external, park.approver))
    raise PutOff
