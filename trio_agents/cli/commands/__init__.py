"""Each module here is a command.

Its docstring is its help, and it has `add_arguments(parser)` and `run(args) -> int`. All are
imported for `--help`, so they import their extras inside `run`.
"""
