"""`Agent.background`: a nursery for calls."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Generic, TypeVar, Unpack

import trio

from .._calling.caller import reopening
from .._calling.options import DEFAULT, CallOptions, question_for
from .._ledger.records import CallRecord
from .._offload import maybe_await
from .._runtime.lookup import Lending
from .._runtime.outcome import leaves, one_error
from .._runtime.plan import Plan, Question
from .._runtime.stored import Found
from .._vocabulary.errors import UsageError
from .._vocabulary.messages import Prompt
from .handle import CallHandle
from .worker import Worker

T = TypeVar("T", covariant=True)


class Runner(Generic[T]):
    """Starts calls that go on whoever is reading, and finds those of any worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._agent = worker, worker.agent

    @property
    def running(self) -> int:
        """How many calls this worker has now."""
        return len(self._worker.jobs)

    async def start(
        self,
        prompt: Prompt | None = None,
        *,
        output: object = DEFAULT,
        attached: bool = False,
        **options: Unpack[CallOptions],
    ) -> CallHandle[T]:
        """Start a call. It returns once the prompt has passed the checks on input and is stored.

        It refuses options and dependencies that another worker could not make again. With the
        `call_id` of a call that runs or has committed, it gives a handle on that call.

        A call that is `attached` has a handle and can park for a decision, but is otherwise a plain
        one: a model error fails it, and it is undone if its worker dies or leaves.
        """
        options["call_id"] = options.get("call_id") or os.urandom(16).hex()
        question = question_for(self._agent, prompt, output, options)
        return await self._start(question, options, attached)

    async def regenerate(
        self,
        conversation: str,
        /,
        *,
        last: str | None = None,
        attached: bool = False,
        **options: Unpack[CallOptions],
    ) -> CallHandle[T]:
        """Start a call that does what `Agent.regenerate` does."""
        options["call_id"] = options.get("call_id") or os.urandom(16).hex()
        return await self._start(
            reopening(self._agent, conversation, last, DEFAULT, options), options, attached
        )

    async def _start(
        self, question: Question, options: CallOptions, attached: bool
    ) -> CallHandle[T]:
        question.attached = attached
        agent, id = self._agent, options["call_id"] or ""
        if question.lost:
            raise UsageError(
                f"a background call cannot take {question.lost[0]}=, which another worker could "
                "not make again; give it to the agent"
            )
        if options.get("dependencies") is None and agent.dependencies_for is not None:
            conversation, metadata = options.get("conversation"), options.get("metadata") or {}
            record = CallRecord(
                id, "running", agent.name, conversation, 1, 0, None, [], metadata=metadata
            )
            options["dependencies"] = await maybe_await(agent.dependencies_for(record))
        given = options.get("dependencies")
        if given is not None and given is not agent.dependencies:
            if agent.dependencies_for is None and self._worker.lending.rebuild is None:
                raise UsageError(
                    "a background call's dependencies must be the agent's own, or be made again by "
                    "its dependencies_for= from the call's metadata="
                )
            question.dependencies = "call"
        job = await self._worker.start(question, options)
        if not job.has_begun and await Found.load(agent.store, id) is None:
            raise job.error or UsageError(f"call {id!r} did not start")
        return CallHandle(self._worker, id, job if job.has_begun else None)

    async def attach(self, call_id: str, /) -> CallHandle[T]:
        """A handle on one of this agent's calls, wherever it runs, or after its end."""
        if not self._worker.runs(call_id):
            found = await Found.load(self._agent.store, call_id)
            if found is None or found.header.agent != self._agent.name:
                raise UsageError(f"the store has no call {call_id!r} of this agent")
        await trio.lowlevel.checkpoint()
        return CallHandle(self._worker, call_id, self._worker.jobs.get(call_id))


@asynccontextmanager
async def open_runner(agent: Plan, lending: Lending, every: float) -> AsyncIterator[Runner[Any]]:
    """An error in the block comes out as itself."""
    failure = None
    try:
        async with trio.open_nursery() as nursery:
            worker = Worker(agent, lending, nursery)
            posting = trio.CancelScope(shield=True)  # Calls that are handed over still post.

            async def exchange_posts() -> None:
                with posting:
                    await worker.exchange_posts()

            nursery.start_soon(exchange_posts)
            nursery.start_soon(worker.take_up_due_calls, every)
            nursery.start_soon(worker.keep_recovering, every)
            try:
                yield Runner(worker)
            finally:
                nursery.cancel_scope.cancel()
                try:
                    with trio.CancelScope(shield=True):
                        await worker.close()
                finally:
                    posting.cancel()
    except BaseExceptionGroup as group:
        failure = one_error(
            group.exceptions if len(group.exceptions) == 1 else list(leaves(group)),
            (),
            committed=False,
        )
    if failure is not None:
        raise failure
