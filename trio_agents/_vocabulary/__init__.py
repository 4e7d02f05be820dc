"""Plain data that every layer shares. Nothing here does I/O or knows of Trio."""
