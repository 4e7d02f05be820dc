"""Book a trip, then stop another half way and watch it being undone.

The model is real, and runs on this machine unless --model says otherwise. The bookings are not:
they are entries in a dict.
"""

import argparse
import itertools
import sys

from ... import Agent, AnswerError, Limits, ModelSettings, ToolCall, events, tool
from ...testing import Pause, ScriptedModel, tool_call
from .._models import add_model_arguments, chosen_model, is_local
from .._running import run_async
from .._terminal import one_line
from .._transcript import Transcript

SYSTEM = "You are a travel agent. You book what the user asks for."


class Bookings:
    """The world that the agent acts on."""

    def __init__(self) -> None:
        self.standing: dict[str, str] = {}
        self._numbers = itertools.count(101)

    def __str__(self) -> str:
        return one_line("; ".join(self.standing.values()))

    def _add(self, what: str) -> str:
        confirmation = f"Booked: {what}, reference B{next(self._numbers)}"
        self.standing[confirmation] = what
        return confirmation

    @tool
    async def book_flight(self, destination: str) -> str:
        """Book a flight to a city."""
        return self._add(f"flight to {destination}")

    @tool
    async def book_hotel(self, city: str, nights: int) -> str:
        """Book a hotel room in a city."""
        return self._add(f"hotel in {city} for {nights} nights")

    @book_flight.compensate
    @book_hotel.compensate
    async def cancel(self, result: str) -> None:
        del self.standing[result]


def _script() -> ScriptedModel:
    def both(city: str, nights: int) -> tuple[ToolCall, Pause, ToolCall]:
        flight = tool_call("book_flight", destination=city)
        return flight, Pause(0.05), tool_call("book_hotel", city=city, nights=nights)

    answer = "Your flight ", "to Munich and ", "your hotel ", "are booked."
    return ScriptedModel(both("Munich", 2), answer, both("Lisbon", 3))


async def _book(agent: Agent, bookings: Bookings, city: str, nights: int, *, stop: bool) -> None:
    transcript = Transcript(sys.stdout)
    prompt = f"Book a flight to {city}, and book a hotel in {city} for {nights} nights."
    transcript.note("you", prompt)
    booked = False
    async with agent.stream(prompt) as stream:
        async for event in stream:
            transcript.show(event)
            if isinstance(event, events.AfterToolExecution) and not booked:
                booked = event.execution.message.status == "ok"
                if booked and stop:
                    transcript.note("bookings", str(bookings))
                    transcript.note("stop", "stream.cancel()")
                    stream.cancel()
    if not booked:
        raise AnswerError("the model booked nothing; try another with --model", stream.output)
    if stream.committed:
        transcript.note("committed", "the call returned, so its bookings stand")
    else:
        transcript.note("stopped", "the call did not commit, so its bookings were undone")
    transcript.note("bookings", str(bookings))


async def _demo(args: argparse.Namespace) -> None:
    bookings = Bookings()
    async with chosen_model(args, scripted=_script()) as model:
        # Whether the small model acts, or asks for dates, is too close a call to leave to it.
        agent = Agent(
            model,
            system=SYSTEM,
            tools=[bookings.book_flight, bookings.book_hotel],
            settings=ModelSettings(tool_choice="required") if is_local(args) else None,
            limits=Limits(rounds=6),
        )
        print("\n1. A call that runs to its end\n")
        await _book(agent, bookings, "Munich", 2, stop=False)
        print("\n2. A call that is cancelled after its first booking\n")
        await _book(agent, bookings, "Lisbon", 3, stop=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    run_async(_demo, args)
    return 0
