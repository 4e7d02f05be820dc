"""When to send a failed request again. The numbers are those of OpenAI's SDK."""

import random
from contextvars import ContextVar
from typing import Protocol

import trio

from .._vocabulary.errors import ModelError
from .._vocabulary.listening import notify
from .failures import STALE_CONNECTION

FIRST_DELAY = 0.5
MAX_DELAY = 8.0
MAX_RETRY_AFTER = 120.0


class Supervisor(Protocol):
    """A wrapping model's say in the retries of the models inside it."""

    def allows_retry(self, error: ModelError, delay: float) -> bool:
        """It is asked at every failure, even one that would not be retried."""

    async def before_retry(self) -> None:
        """Wait, after the delay, until the request may go."""


supervisors: ContextVar[tuple[Supervisor, ...]] = ContextVar("trio_agents.supervisors", default=())


async def wait_to_retry(error: ModelError, retries_made: int, retries_allowed: int) -> bool:
    """Wait until the next attempt is due, or return `False` at once if there is to be none."""
    backoff = min(FIRST_DELAY * 2 ** min(retries_made, 16), MAX_DELAY)
    delay = error.retry_after or backoff * random.uniform(0.75, 1.0)
    if error.code == STALE_CONNECTION:
        delay = 0.0
    verdicts = [supervisor.allows_retry(error, delay) for supervisor in supervisors.get()]
    if not error.retryable or retries_made >= retries_allowed:
        return False
    if delay > MAX_RETRY_AFTER or not all(verdicts):
        return False
    await announce_retry(error, delay)
    return True


async def announce_retry(error: ModelError, delay: float) -> None:
    """Tell listeners that the request goes again, and wait until it may. Every resend does."""
    notify("on_retry", error, delay)
    await trio.sleep(delay)
    for supervisor in supervisors.get():
        await supervisor.before_retry()
