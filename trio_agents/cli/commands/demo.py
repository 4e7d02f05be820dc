"""Book a trip, then stop another and watch it being undone, with its email never sent.

The model is real, and runs on this machine unless --model says otherwise. The bookings and the
emails are not: they are entries in a dict and a list.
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

SYSTEM = "You are a travel agent. You do what the user asks for."
ADDRESS = "ada@example.com"


class Agency:
    """The world that the agent acts on."""

    def __init__(self) -> None:
        self.bookings: dict[str, str] = {}
        self.emails: list[str] = []
        self.transcript = Transcript(sys.stdout)
        self._numbers = itertools.count(101)

    def show(self) -> None:
        self.transcript.note("bookings", one_line("; ".join(self.bookings.values())) or "none")
        self.transcript.note("emails", one_line("; ".join(self.emails)) or "none")

    @tool
    async def book_flight(self, destination: str) -> str:
        """Book a flight to a city."""
        confirmation = f"Booked: flight to {destination}, reference B{next(self._numbers)}"
        self.bookings[confirmation] = f"flight to {destination}"
        return confirmation

    @book_flight.compensate
    async def cancel(self, result: str) -> None:
        del self.bookings[result]

    @tool
    async def send_email(self, to: str, subject: str) -> str:
        """Send an email."""
        return f"Queued: email to {to}"

    @send_email.on_commit
    async def deliver(self, result: str, to: str, subject: str) -> None:
        self.emails.append(f"{subject!r} to {to}")
        self.transcript.note(
            "sent", one_line(f"the email to {to}, now that the call has committed")
        )


def _script() -> ScriptedModel:
    def both(city: str) -> tuple[ToolCall, ToolCall]:
        email = tool_call("send_email", to=ADDRESS, subject=f"Trip to {city}")
        return tool_call("book_flight", destination=city), email

    answer = "Your flight ", "to Munich is ", "booked, and your ", "email is on its way."
    return ScriptedModel(both("Munich"), answer, both("Lisbon"), Pause(60))


async def _book(agent: Agent, agency: Agency, city: str, *, stop: bool) -> None:
    transcript, missing = agency.transcript, {"book_flight", "send_email"}
    email = f'send an email to {ADDRESS} with the subject "Trip to {city}"'
    prompt = f"Book a flight to {city}, and {email}."
    transcript.note("you", prompt)
    async with agent.stream(prompt) as stream:
        async for event in stream:
            transcript.show(event)
            if missing and isinstance(event, events.AfterToolExecution):
                missing -= {event.execution.name} if event.execution.error is None else set()
                if not missing:
                    agency.show()
                    if stop:
                        transcript.note("stop", "stream.cancel()")
                        stream.cancel()
    if missing:
        why = f"the model did not call {min(missing)}; try another with --model"
        raise AnswerError(why, stream.output)
    if stream.committed:
        transcript.note("committed", "the call returned, so its booking stands")
    else:
        transcript.note(
            "stopped", "the call did not commit: its booking is undone, its email unsent"
        )
    agency.show()


async def _demo(args: argparse.Namespace) -> None:
    agency = Agency()
    async with chosen_model(args, scripted=_script()) as model:
        # Whether the small model acts, or asks for dates, is too close a call to leave to it.
        agent = Agent(
            model,
            system=SYSTEM,
            tools=[agency.book_flight, agency.send_email],
            settings=ModelSettings(tool_choice="required") if is_local(args) else None,
            limits=Limits(rounds=6, tool_concurrency=1),
        )
        print("\n1. A call that runs to its end\n")
        await _book(agent, agency, "Munich", stop=False)
        print("\n2. A call that is cancelled once it has booked, and queued its email\n")
        await _book(agent, agency, "Lisbon", stop=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    run_async(_demo, args)
    return 0
