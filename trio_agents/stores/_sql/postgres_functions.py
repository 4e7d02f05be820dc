"""The statements as two functions in PostgreSQL, one that writes and one that reads.

A transaction is then a single statement. It takes one round trip, cannot be cut in half, and has
its plans cached by the server, where a pooler would lose prepared statements. The functions are
named for their text, so that workers of two releases can run side by side.
"""

import hashlib
from collections.abc import Iterable, Sequence

from ..._vocabulary.errors import StoreError
from ..._vocabulary.json import dumps, loads
from .driver import Row, Statement, Work

REFUSED = "TA001"  # The SQLSTATE of a guard that has changed no row.
# The server would hang up on a message of 1 GiB, which looks like an outage.
_MAX_BYTES = 10**9

_SETTINGS = {
    "lock_timeout": 250,
    # A plan that is made while a table is empty must still look rows up by key once it is full.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
    "extra_float_digits": 3,  # Some hosts round them.
}
# Each step is the number of a statement, its place in the work, and then its row.
_BODY = """(_steps jsonb, _values bytea) RETURNS TABLE (_place int, _row text, _value bytea)
LANGUAGE plpgsql {volatility} {settings} AS $$
DECLARE _step jsonb; _statement int; _at int;
BEGIN
FOR _index IN 0 .. jsonb_array_length(_steps) - 1 LOOP
_step := _steps -> _index; _statement := _step ->> 0; _at := _step ->> 1;
{choice}
END LOOP;
END $$"""


def _parameter(at: int, kind: str) -> str:
    if kind == "bytea":
        return f"substr(_values, (_step -> {at + 2} ->> 0)::int, (_step -> {at + 2} ->> 1)::int)"
    return f"(_step ->> {at + 2})::{kind}"


def _code(statement: Statement) -> str:
    sql = statement.with_parameters(_parameter)
    if statement.gives_values:
        return f"RETURN QUERY SELECT _at, id::text, data FROM ({sql}) AS found (id, data);"
    if statement.is_query:
        row = "to_json(ROW(found.*))::text"
        return f"RETURN QUERY SELECT _at, {row}, NULL::bytea FROM ({sql}) AS found;"
    refusal = f"RAISE SQLSTATE '{REFUSED}' USING MESSAGE = 'trio_agents: a claim was lost'"
    return f"{sql};" + (f"\nIF NOT FOUND THEN {refusal}; END IF;" if statement.guard else "")


def _choice(statements: Sequence[Statement], first: int) -> str:
    """A binary search, as PL/pgSQL would try the arms of a `CASE` one by one."""
    if not (half := len(statements) // 2):
        return _code(statements[0])
    low, high = _choice(statements[:half], first), _choice(statements[half:], first + half)
    return f"IF _statement < {first + half} THEN\n{low}\nELSE\n{high}\nEND IF;"


class Function:
    """All the queries of one that is `STABLE` see one state of the database."""

    def __init__(self, verb: str, volatility: str, statements: Iterable[Statement]) -> None:
        self._numbers = {statement: at for at, statement in enumerate(statements)}
        settings = " ".join(f"SET {name} = {value}" for name, value in _SETTINGS.items())
        choice = _choice([*self._numbers], 0)
        body = _BODY.format(volatility=volatility, settings=settings, choice=choice)
        self.name = f"trio_agents_{verb}_{hashlib.sha256(body.encode()).hexdigest()[:12]}"
        self.definition = f"CREATE FUNCTION {self.name}{body}"
        self.call = f"SELECT * FROM {self.name}($1::jsonb, $2::bytea)".encode()

    def arguments(self, work: Work) -> tuple[str, bytes]:
        """Bytes go beside the JSON, which says where each value starts and how long it is."""
        steps: list[Row] = []
        values, start = [], 1
        for place, (statement, rows) in enumerate(work):
            number = self._numbers[statement]
            if not statement.columns.endswith("bytea"):
                steps += [(number, place, *row) for row in rows]
                continue
            for *row, value in rows:
                steps.append((number, place, *row, (start, len(value))))
                values.append(value)
                start += len(value)
        if len(text := dumps(steps)) + start > _MAX_BYTES:
            raise StoreError(f"PostgreSQL takes at most {_MAX_BYTES:,} bytes in one write")
        return text.decode(), b"".join(values)

    def results(self, work: Work, found: Iterable[Row]) -> list[list[Row]]:
        results: list[list[Row]] = [[] for _ in work]
        for place, row, value in found:
            is_value = work[place][0].gives_values
            results[place].append((int(row), value) if is_value else [*loads(row).values()])
        return results
