"""The shop's own database, and the tools that reach it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from trio_agents import ToolContext, VisibleToolError, tool

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (number INTEGER PRIMARY KEY, customer TEXT, item TEXT, euros INT);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, number INTEGER UNIQUE);
INSERT OR IGNORE INTO orders VALUES (1001, 'ada', 'kettle', 40), (1002, 'bo', 'lamp', 65);
"""


class Orders:
    """The tools are plain functions, so they run in threads. Dependencies name the customer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with closing(sqlite3.connect(path)) as database:
            database.executescript(SCHEMA)

    def query(self, sql: str, *values: object) -> list[tuple]:
        with closing(sqlite3.connect(self._path)) as database, database:
            return database.execute(sql, values).fetchall()

    def _own(self, number: int, customer: str) -> tuple[str, int, bool]:
        rows = self.query(
            "SELECT item, euros, key IS NOT NULL FROM orders LEFT JOIN refunds USING (number)"
            " WHERE number = ? AND customer = ?",
            number,
            customer,
        )
        if not rows:
            raise VisibleToolError(f"This customer has no order {number}.")
        return rows[0]

    @tool(read_only=True)
    def find_order(self, number: int, context: ToolContext[str]) -> str:
        """Look up an order by its number."""
        item, euros, refunded = self._own(number, context.dependencies)
        return f"Order {number}: a {item} for {euros} euros, {'refunded' if refunded else 'paid'}."

    @tool(approval=True)
    def refund_order(self, number: int, context: ToolContext[str]) -> str:
        """Refund an order by its number."""
        _, euros, _ = self._own(number, context.dependencies)
        try:
            self.query("INSERT INTO refunds VALUES (?, ?)", context.idempotency_key, number)
        except sqlite3.IntegrityError:
            raise VisibleToolError(f"Order {number} was refunded before.") from None
        return f"Refunded {euros} euros for order {number}."

    @refund_order.compensate(when_unknown=True)
    def reverse_refund(self, result: str | None, context: ToolContext[str]) -> None:
        # By key, so it is right whether the refund was made or not, and however often it runs.
        self.query("DELETE FROM refunds WHERE key = ?", context.idempotency_key)
