"""JSON in and out, at msgspec's speed, for text that may hold half a surrogate pair."""

import json
import math
from typing import Any, NoReturn

import msgspec

# Far below the stack's own limit, so that what was read can be written inside a larger value.
MAX_DEPTH = 200


def _to_builtin(value: object) -> object:
    if dump := getattr(value, "model_dump", None):
        return dump(mode="json")
    if hasattr(value, "keys"):
        return dict(value)  # type: ignore[call-overload]
    return str(value)


_encode = msgspec.json.Encoder(enc_hook=_to_builtin).encode
_decode = msgspec.json.Decoder().decode


def mend_surrogates(text: str) -> str:
    """Join surrogate pairs, and replace each half that stands alone with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def dumps(value: object) -> bytes:
    """Encode as UTF-8 JSON. An object of an unknown class becomes its `str`."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(value, enc_hook=_to_builtin)
        return mend_surrogates(json.dumps(plain, ensure_ascii=False)).encode()


def copied(value: Any) -> Any:
    """A deep copy of JSON values."""
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if type(value) is list else value


def is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        inside = [
            it.values() if type(it) is dict else it for it in level if type(it) in (dict, list)
        ]
        if not inside:
            return False
        level = [item for items in inside for item in items]
    return True


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {text[:20]} is too large")
    return number


def loads(data: bytes | str) -> Any:
    """Decode JSON, or raise `ValueError`."""
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, UnicodeError):
            # msgspec refuses an escape such as "\ud83d", which models do send.
            text = data.decode("utf-8-sig", "replace") if isinstance(data, bytes) else data
            return json.loads(text, parse_constant=_refuse_constant, parse_float=_finite)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
