"""Answers `/run` with a call's result."""

from collections.abc import Sequence
from typing import Any

import trio
from attrs import asdict
from starlette.responses import Response

from .._vocabulary import errors
from .._vocabulary.messages import UserMessage
from .._vocabulary.results import NO_PASSAGE, Result, UnsettledEffect
from ._asking import Asking
from ._calls import UserCalls
from ._failures import Refusal, json_response, named, report
from ._following import Client, let_go, look_up, watch
from ._ids import new_id
from ._questions import Question
from ._status import COMMITTED, STOPPED


async def answer(
    calls: UserCalls, client: Client, message: UserMessage, conversation: str | None
) -> Response | None:
    """Gives `None` if the client has left."""
    response = None
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch, client.receive, nursery.cancel_scope)
        try:
            if conversation is None:
                response = _summary(await _run_unstored(calls, client, message))
            else:
                response = _summary(await _run(calls, client, Question(conversation, message)))
        except errors.OnCommitError as error:
            response = _summary(error.result, error.effects)
        except Exception as error:
            response = report(error).response()
        nursery.cancel_scope.cancel()
    return response


async def _run_unstored(calls: UserCalls, client: Client, message: UserMessage) -> Result[Any]:
    await calls.admit()
    options = calls.call_options(client.user)
    with trio.CancelScope() as scope:
        calls.host.unstored[scope] = over = trio.Event()
        try:
            return await calls.agent.run(message, output=calls.options.output, **options)
        except errors.OnCommitError as error:
            report(error)
            raise
        finally:
            del calls.host.unstored[scope]
            over.set()
    raise Refusal.of(STOPPED)


async def _run(calls: UserCalls, client: Client, question: Question) -> Result[Any]:
    with trio.CancelScope(shield=client.background):
        attached = not client.background
        opened = await Asking(calls).start(
            client.user, question, new_id(), attached=attached, asks=False
        )
    transcript = opened.transcript
    try:
        result = await opened.handle.result()
        transcript.status = COMMITTED
        return result
    except errors.OnCommitError:
        transcript.status = COMMITTED
        raise
    except Exception:  # Its worker has logged it, and its record tells what stands.
        await look_up(calls, transcript)
        if failure := transcript.failure():
            raise failure from None
        raise
    finally:
        await let_go(calls, opened)


def _summary(result: Result[Any], incomplete: Sequence[UnsettledEffect] | None = None) -> Response:
    summary = {
        "output": result.output,
        "finish_reason": result.finish_reason,
        "usage": asdict(result.usage),
        "tools": [
            {"name": it.name, "arguments": it.call.arguments, "status": it.message.status}
            for it in result.tool_executions
        ],
        "sources": [
            {"number": number, "source": it.source, "text": it.text}
            for number, it in enumerate(result.sources, 1)
            if it != NO_PASSAGE
        ],
    }
    return json_response(
        summary if incomplete is None else summary | {"incomplete": named(incomplete)}
    )
