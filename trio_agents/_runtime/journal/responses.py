"""What the journal keeps of a model's response, which may still be arriving."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from ..._vocabulary.messages import Text, ToolCall
from ..round import CLEAN_ENDS, Round
from .entries import part_to_data


class Responses:
    """`whole` has the rounds of which nothing more is to be written."""

    def __init__(self) -> None:
        self.whole: set[Round] = set()
        self._parts: dict[Round, Sequence[object]] = {}

    def news(self, round: Round) -> dict[str, Any]:
        """Only the parts that have changed, or many early tools would take quadratic room."""
        message, position = round.message_so_far(), -1
        parts: list[Any] = []
        for part in message.parts:
            if type(part) is ToolCall:
                run = round.runs.get(position := position + 1)
                parts.append(
                    run and (part if part.id == run.request.id else evolve(part, id=run.request.id))
                )
            elif not (round.holds_text and type(part) is Text):
                parts.append(part)
        before, self._parts[round] = self._parts.get(round, ()), parts
        changed = {
            str(at): part and part_to_data(part)
            for at, part in enumerate(parts)
            if at >= len(before) or part != before[at]
        }
        whole = round.response is not None and round.response.finish_reason in CLEAN_ENDS
        if whole:
            self.whole.add(round)
        return {"provider": message.provider, "parts": len(parts), "whole": whole, **changed}
