"""A database, and a world outside it that outlives any process."""

from pathlib import Path

from trio_agents import stores


class Place:
    def __init__(self, folder, address):
        self.folder, self.address = Path(folder), address
        self.is_postgres = address.startswith("postgresql://")

    def store(self, **options):
        kind = stores.PostgresStore if self.is_postgres else stores.SQLiteStore
        return kind(self.address, **options)

    def sql(self, statement):
        if self.is_postgres:
            import psycopg

            connection = psycopg.connect(self.address, autocommit=True)
        else:
            import sqlite3

            connection = sqlite3.connect(self.address, isolation_level=None)
        try:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else []
        finally:
            connection.close()
