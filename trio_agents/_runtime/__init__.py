"""One call: its rounds, its tools, its undo log and its events."""
