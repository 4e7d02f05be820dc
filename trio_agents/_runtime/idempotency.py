"""Idempotency keys. Each attempt has a new prefix, and only effects that stand lend their keys."""

import hashlib
import os
from functools import cache

from .._ledger.entries import RunEntry
from .._vocabulary.messages import ToolCall
from ..stores._protocol import DurableStore
from .log import Log

_FILTER_BYTES = 4 * 1024 * 1024


@cache
def _used() -> bytearray:
    """A Bloom filter of the prefixes that this process has given out. It never grows."""
    return bytearray(_FILTER_BYTES)


def _is_first_use(prefix: str) -> bool:
    """It errs only towards `False`: for one prefix in a thousand, after a million."""
    used, is_first = _used(), False
    digest = hashlib.blake2b(prefix.encode(errors="surrogatepass"), digest_size=12).digest()
    for start in (0, 4, 8):
        byte, bit = divmod(int.from_bytes(digest[start : start + 4]) % (8 * _FILTER_BYTES), 8)
        is_first |= not used[byte] >> bit & 1
        used[byte] |= 1 << bit
    return is_first


def key_prefix(call_id: str, attempt: int, store: DurableStore) -> str:
    """A store may have forgotten an id, so a prefix has a random part.

    The exception is the first use in a process that has no persistent store. There, equal keys
    are all that keeps a request that is repeated on another worker from charging twice.
    """
    prefix = f"{call_id}:{attempt}"
    if not store.persistent and _is_first_use(prefix):
        return prefix
    return f"{prefix}-{os.urandom(6).hex()}"


def key_for(log: Log, run: RunEntry, request: ToolCall) -> str:
    """The one that it had, or that of an equal effect that stands, or else a new one."""
    if run.started is not None:
        return run.started.idempotency_key
    for earlier in log.spare_keys:
        if (earlier.call.name, earlier.call.arguments) == (request.name, request.arguments):
            return earlier.idempotency_key
    began, (number, position) = log.ledger.call_of(run).began, run.key[-2:]
    return f"{began.keys or began.id + ':1'}:{number}.{position}"
