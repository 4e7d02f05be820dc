"""What `SQLiteStore` and `PostgresStore` are made of."""
