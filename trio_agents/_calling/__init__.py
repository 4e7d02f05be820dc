"""Making one call: its options, its streams, and blocking callers."""
