"""Tools that work on the files in one folder, and whose every change can be taken back."""

from ._tools import FileTools

__all__ = ["FileTools"]
