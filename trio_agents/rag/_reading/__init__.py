"""Reads each kind of file into an `Outline`. Everything here blocks.

`formats` chooses a reader, whose module is imported only then.
"""
