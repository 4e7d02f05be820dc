"""What a call has done, as facts, and all that follows from them. No Trio, and no I/O."""
