"""The shop's own database, and the tools that reach it."""

import sqlite3
from contextlib import closing
from pathlib import Path

from trio_agents import ToolContext, VisibleToolError, tool

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (number INTEGER PRIMARY KEY, customer TEXT, item TEXT, euros INT);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, number INTEGER UNIQUE);
CREATE TABLE IF NOT EXISTS emails (key TEXT PRIMARY KEY, customer TEXT, text TEXT);
INSERT OR IGNORE INTO orders VALUES
    (1001, 'ada', 'kettle', 40), (1002, 'bo', 'lamp', 65), (1003, 'ada', 'toaster', 35),
    (1004, 'ada', 'coffee machine', 420);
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

    def of(self, customer: str) -> dict[int, dict]:
        rows = self.query(
            "SELECT number, item, euros, iif(key IS NULL, 'paid', 'refunded')"
            " FROM orders LEFT JOIN refunds USING (number) WHERE customer = ?",
            customer,
        )
        names = "number", "item", "euros", "state"
        return {row[0]: dict(zip(names, row, strict=True)) for row in rows}

    def _own(self, number: int, customer: str) -> dict:
        if (order := self.of(customer).get(number)) is None:
            raise VisibleToolError(f"This customer has no order {number}.")
        return order

    @tool(read_only=True)
    def list_orders(self, context: ToolContext[str]) -> list[dict]:
        """List the customer's orders."""
        return list(self.of(context.dependencies).values())

    @tool(approval=True)
    def refund_order(self, number: int, context: ToolContext[str]) -> str:
        """Refund an order by its number."""
        euros = self._own(number, context.dependencies)["euros"]
        try:
            self.query("INSERT INTO refunds VALUES (?, ?)", context.idempotency_key, number)
        except sqlite3.IntegrityError:
            raise VisibleToolError(f"Order {number} was refunded before.") from None
        return f"Refunded {euros} euros for order {number}."

    @refund_order.compensate(when_unknown=True, idempotent=True)
    def reverse_refund(self, result: str | None, context: ToolContext[str]) -> None:
        # By key, so it is right whether the refund was made or not, and however often it runs.
        self.query("DELETE FROM refunds WHERE key = ?", context.idempotency_key)

    @refund_order.on_commit(idempotent=True)
    def send_email(self, result: str, context: ToolContext[str]) -> None:
        # An email cannot be undone, so it waits for the commit. A real shop calls its mail service.
        email = context.idempotency_key, context.dependencies, result
        self.query("INSERT OR IGNORE INTO emails VALUES (?, ?, ?)", *email)
