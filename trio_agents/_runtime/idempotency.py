"""How the idempotency keys of an attempt at a `call_id` begin, so that none is used twice."""

import hashlib
import os
from functools import cache

from ..stores._protocol import DurableStore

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
