"""The ids that clients see. Any worker derives the same ones, and none needs a table.

call        A digest each of the client's id for the message, of its content and of its run,
            and then a random part. History keeps it, so a repeated message finds its turn.
prompt      `CALL-user`, where the server is the one to name a user's message.
tool call   `CALL-2_0` is the first of round 2, and `CALL-2_0_1` the second within that.
decision    `TOOL.SEAL`.
"""

import hashlib
import os
import re
from typing import NamedTuple

from .._vocabulary.json import dumps
from .._vocabulary.messages import UserMessage

_PROMPT_ID = re.compile(r"[0-9a-f]{32,40}-user")


def digest(*values: object, length: int = 16) -> str:
    return hashlib.sha256(dumps(values)).hexdigest()[:length]


def new_id() -> str:
    return os.urandom(16).hex()


def prompt_id(call: str) -> str:
    return f"{call}-user"


def key_of(call: str) -> str:
    """What the calls for one message, however it was edited, have in common."""
    return call[:16]


class Origin(NamedTuple):
    """The message that a call answers, as its client knows it."""

    message_id: str
    key: str
    content: str
    run: str

    @classmethod
    def of(cls, conversation: str, id: str, message: UserMessage, run: str) -> "Origin":
        parts = [
            it if isinstance(it, str) else hashlib.sha256(it.data or b"").hexdigest()
            for it in message.parts
        ]
        key = key_of(id) if _PROMPT_ID.fullmatch(id) else digest(conversation, id)
        content = digest(conversation, parts, length=8)
        return cls(id, key, content, digest(run, length=8))

    def call_id(self, *, repeatable: bool) -> str:
        """A request that is `repeatable` gets the same one each time, and so runs only once."""
        return self.key + self.content + self.run + ("" if repeatable else os.urandom(4).hex())

    def began(self, call: str) -> bool:
        return key_of(call) == self.key or self.message_id == prompt_id(call)

    def has_content_of(self, call: str) -> bool:
        return call[16:24] == self.content

    def has_run_of(self, call: str) -> bool:
        return call[24:32] == self.run


def call_of(id: str) -> str:
    """From the id of a part or of a decision."""
    return id.rpartition("-")[0]


def round_of(tool: str) -> int:
    number = tool.rpartition("-")[2].partition("_")[0]
    return int(number) if number.isdecimal() and len(number) < 10 else 0


def decision_id(tool: str, seal: str) -> str:
    return f"{tool}.{seal}"


def split_decision(id: str) -> tuple[str, str]:
    tool, _, seal = id.rpartition(".")
    return tool, seal
