"""A trial for each row of docs/limits.md."""
