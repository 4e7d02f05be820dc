"""Windows, which choose what of a conversation each request holds. None changes the store."""

from ._summary import SummaryWindow
from ._windows import MessageWindow, TokenWindow, estimate_tokens

__all__ = ["MessageWindow", "SummaryWindow", "TokenWindow", "estimate_tokens"]
