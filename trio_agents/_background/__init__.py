"""Calls that outlive their callers. Workers meet only in the store."""
