"""A server's questions to the user."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import trio
from attrs import field, frozen

from .._tools.context import ToolContext
from .._typing.foreign_schemas import mended
from .._typing.mismatch import MismatchError
from .._typing.validation import Validator
from .._vocabulary.errors import UsageError
from .._vocabulary.extras import needs_extra
from .._vocabulary.listening import logger
from ._waits import Wait, current_wait, paused

with needs_extra("mcp"):
    from mcp import types


@frozen
class Elicitation:
    """A server asks the user to fill in the form `schema`, or to visit `url`.

    `context` is that of the tool that the question is for. It is `None` outside an agent, and if
    a server of a protocol before 2026 asks while it runs several tools of one call.
    """

    message: str
    schema: Mapping[str, Any] | None = None
    url: str | None = None
    context: ToolContext | None = field(default=None, repr=False)


# It gives the form's values or `True` to accept, `False` to decline, or `None` to dismiss.
ElicitationHandler: TypeAlias = Callable[[Elicitation], Awaitable[Mapping[str, Any] | bool | None]]


async def answer(
    handler: ElicitationHandler, waiting: set[Wait], params: types.ElicitRequestParams
) -> types.ElicitResult:
    """The handler is cancelled once no request that may have led to the question is left."""
    own = current_wait.get()
    askers = [own] if own in waiting and own else [wait for wait in waiting if wait.may_ask]
    result = types.ElicitResult(action="cancel")
    if len({wait.context and wait.context.invocation.id for wait in askers}) > 1:
        # It could be shown to the wrong user.
        logger.warning("an MCP server's question is dismissed, as it does not say for which call")
        return result

    async def cancel_when_unwanted() -> None:
        for wait in askers:
            await wait.ended.wait()
        nursery.cancel_scope.cancel()

    with paused(askers):
        async with trio.open_nursery() as nursery:
            if askers:
                nursery.start_soon(cancel_when_unwanted)
            try:
                result = await _ask(
                    handler, params, askers[0].context if len(askers) == 1 else None
                )
            except Exception as error:
                if len(askers) == 1:
                    askers[0].handler_error = error
                    askers[0].give_up(error)
                else:
                    logger.exception("on_elicitation failed, so the question is dismissed")
            nursery.cancel_scope.cancel()
    for wait in askers:
        wait.heard()
    return result


async def _ask(
    handler: ElicitationHandler, params: types.ElicitRequestParams, context: ToolContext | None
) -> types.ElicitResult:
    schema, url = getattr(params, "requested_schema", None), getattr(params, "url", None)
    given = await handler(Elicitation(params.message, schema, url, context))
    if given is None or given is False:
        return types.ElicitResult(action="cancel" if given is None else "decline")
    if not (given is True or isinstance(given, Mapping)):
        raise UsageError("on_elicitation returns a dict, True, False or None")
    if schema is None:
        return types.ElicitResult(action="accept")
    fields = schema.get("properties", {})
    content = {name: it["default"] for name, it in fields.items() if it.get("default") is not None}
    content.update({} if given is True else given)
    try:
        Validator(mended(schema)[0]).check(content)
    except MismatchError as error:
        raise UsageError(f"the answer of on_elicitation does not fit the form: {error}") from None
    return types.ElicitResult(action="accept", content=content)
