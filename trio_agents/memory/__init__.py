"""Windows, which choose what of a conversation each request holds. None changes the store."""

from ._summary import SummaryWindow
from ._tokens import estimate_tokens
from ._windows import MessageWindow, TokenWindow

__all__ = ["MessageWindow", "SummaryWindow", "TokenWindow", "estimate_tokens"]
