"""The bounds on one call."""

from attrs import fields, frozen

from .._vocabulary.errors import DefinitionError

_MAY_BE_ZERO = ("grace", "slow_consumer_timeout", "output_retries", "tool_calls", "depth")


@frozen(kw_only=True)
class Limits:
    """Times are in seconds. `tool_calls`, `tokens`, `cost` and `depth` cover inner calls too.

    Attributes:
        rounds: Requests to the model.
        output_retries: Further answers to ask for after an invalid or refused one.
        tool_concurrency: Tools running at once. With 1 they run strictly in order.
        tool_calls: Tool calls that the model may make.
        tokens: Input and output tokens, checked as each response ends.
        cost: Dollars, checked as each response ends. It needs the model's price.
        depth: Levels of calls inside this one.
        grace: What a tool that is unsafe to interrupt gets to finish, once the call stops.
        undo_timeout: What each compensator gets.
        store_timeout: What each write to the store gets.
        wait_timeout: How long a call waits for another worker to finish with its conversation or
            its `call_id`. One whose outer call holds a conversation waits only `store_timeout`.
        buffer: Events that wait for the reader.
        buffer_bytes: Their size, counting a byte for each character.
        slow_consumer_timeout: How long the buffer may stay full. With 0 that fails at once.
    """

    rounds: int = 25
    output_retries: int = 2
    tool_concurrency: int | None = None
    tool_calls: int = 10_000
    tokens: int | None = None
    cost: float | None = None
    depth: int = 16
    grace: float = 5.0
    undo_timeout: float = 30.0
    store_timeout: float = 30.0
    wait_timeout: float = 600.0
    buffer: int = 16_384
    buffer_bytes: int = 16 * 1024 * 1024
    slow_consumer_timeout: float = 60.0

    def __attrs_post_init__(self) -> None:
        for limit in fields(Limits):
            value = getattr(self, limit.name)
            if value is None and limit.default is None:
                continue
            number = isinstance(value, int | float if limit.type in (float, float | None) else int)
            if not number or not (value >= 0 if limit.name in _MAY_BE_ZERO else value > 0):
                raise DefinitionError(f"Limits.{limit.name} cannot be {value!r}")


DEFAULT_LIMITS = Limits()
