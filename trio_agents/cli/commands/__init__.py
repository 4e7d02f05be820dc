"""Each module here is a command.

Its docstring is its help, and it has `add_arguments(parser)` and `run(args) -> int`. It enters Trio
with `run_async`, so that a signal undoes its calls. All are imported for `--help`, so they import
their extras inside `run`.
"""
