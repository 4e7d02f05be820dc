"""When to send a failed request again. The numbers are those of OpenAI's SDK."""

import random

import trio

from .._vocabulary.errors import ModelError
from .._vocabulary.listening import notify

FIRST_DELAY = 0.5
MAX_DELAY = 8.0
MAX_RETRY_AFTER = 120.0


async def wait_to_retry(error: ModelError, retries_made: int, retries_allowed: int) -> bool:
    """Wait until the next attempt is due, or return `False` at once if there is to be none."""
    asked = error.retry_after or 0.0
    if not error.retryable or retries_made >= retries_allowed or asked > MAX_RETRY_AFTER:
        return False
    backoff = min(FIRST_DELAY * 2 ** min(retries_made, 16), MAX_DELAY)
    delay = asked or backoff * random.uniform(0.75, 1.0)
    notify("on_retry", error, delay)
    await trio.sleep(delay)
    return True
