"""Which tool calls wait, and who may decide on each."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from attrs import frozen

from .._ledger.records import CallRecord, ToolRecord
from .._tools.approval import Answer, ApprovalRequest, Decision, Deny, Park
from .._vocabulary.json import dumps

BROWSER = "browser"


async def ask_browser(request: ApprovalRequest) -> Park | Deny:
    """An approver that parks the call until its web client decides. With no client, it denies."""
    web = request.invocation.metadata.get("web")
    if not (isinstance(web, dict) and (seconds := web.get("approval_timeout"))):
        return Deny("Nobody is there to approve it.")
    return Park(expires_in=seconds, approver=BROWSER)


@frozen
class Wait:
    """What a tool call waits for: its user's approval or answer, or someone else's decision.

    Models repeat their ids, so a decision quotes the `seal`, which fits only this one tool call.
    """

    need: Literal["approval", "answer", "operator"]
    seal: str
    tool: ToolRecord

    def is_open_to_user(self, decision: Decision) -> bool:
        if self.need == "answer":
            return isinstance(decision, Answer | Deny)
        return self.need == "approval" and not isinstance(decision, Answer)


def waits(record: CallRecord) -> Iterator[Wait]:
    seen = Counter[str]()
    for tool in record.tools if record.state == "parked" else ():
        call = tool.call
        seen[call.id] += 1
        if tool.state in ("awaiting_approval", "awaiting_answer"):
            facts = [record.attempt, call.id, seen[call.id], call.name, call.arguments, tool.state]
            seal = hashlib.sha256(dumps(facts)).hexdigest()[:16]
            if tool.state == "awaiting_answer":
                yield Wait("answer", seal, tool)
            else:
                yield Wait("approval" if tool.approver == BROWSER else "operator", seal, tool)
