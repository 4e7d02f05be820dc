"""Fuzzing of the parsers that this library has of its own."""
