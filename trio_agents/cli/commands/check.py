"""Try a model's features, and print a table of what works.

It makes about ten small requests, and tells the tokens that they spent. A feature that the model
is known to lack is "unsupported", and one that it did not use when asked is "not seen".
The exit code is 1 if any check failed.
"""

import argparse
import json
import secrets
import struct
import sys
import zlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import trio

from ... import (
    Agent,
    AuthenticationError,
    ChatRequest,
    ChatResponse,
    Image,
    Limits,
    Listener,
    Model,
    ModelConnectionError,
    ModelError,
    ModelSettings,
    Reuse,
    SystemMessage,
    TrioAgentsError,
    UnsupportedFeatureError,
    Usage,
    UsageError,
    UserMessage,
)
from ..._models.protocol import full_model
from .._models import chosen_model
from .._running import run_async
from .._terminal import one_line

OK, FAILED, UNSUPPORTED, NOT_SEEN = "ok", "failed", "unsupported", "not seen"
# Room for a model that always thinks, and a bound on what a wrong one can cost.
_SETTINGS = ModelSettings(max_tokens=4000)
_DEGREES = 31
_WEATHER_QUESTION = "What is the weather in Paris?"
# A local server caches a short prefix, and a vendor none under 1,024 to 4,096 tokens.
_CACHED_SENTENCES = (15, 450)


class Row(NamedTuple):
    check: str
    result: str
    detail: str
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass
class Weather:
    city: str
    degrees: int


class _Trial(Listener):
    """One check's use of the model, with the tokens that it spends."""

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self.model = full_model(model)
        self.settings = settings
        self.usage = Usage()
        self.cities: list[str] = []

    def on_response(self, invocation: object, response: ChatResponse) -> None:
        self.usage += response.usage

    def agent(self, *, with_tool: bool = False) -> Agent:
        async def get_weather(city: str) -> str:
            """Get the current weather in a city."""
            self.cities.append(city)
            return f"It is {_DEGREES} degrees in {city}."

        return Agent(
            self.model,
            tools=[get_weather] if with_tool else [],
            settings=self.settings,
            limits=Limits(rounds=5),
            listeners=[self],
        )

    async def chat(self, request: ChatRequest) -> ChatResponse:
        response = await self.model.chat(request)
        self.usage += response.usage
        return response


Verdict = tuple[str, str]


def _expect(word: str, answer: str) -> Verdict:
    return (OK, "") if word in answer.lower() else (FAILED, f"it answered {answer[:80]!r}")


async def _text(trial: _Trial) -> Verdict:
    result = await trial.agent().run("What is the capital of France? Answer in one word.")
    return _expect("paris", result.output)


async def _streaming(trial: _Trial) -> Verdict:
    async with trial.agent().stream_text("Count from 1 to 20, with commas between.") as stream:
        pieces = [piece async for piece in stream if piece]
    if not pieces:
        return FAILED, "no text came"
    return (OK, f"{len(pieces)} pieces") if len(pieces) > 1 else (NOT_SEEN, "it came in one piece")


async def _tool_round(trial: _Trial) -> Verdict:
    result = await trial.agent(with_tool=True).run(_WEATHER_QUESTION)
    if not trial.cities:
        return FAILED, "it answered without calling the tool"
    return _expect(str(_DEGREES), result.output)


async def _typed_output(trial: _Trial) -> Verdict:
    result = await trial.agent(with_tool=True).run(_WEATHER_QUESTION, output=Weather)
    if not trial.cities:
        return FAILED, "it answered without calling the tool"
    if result.output.degrees != _DEGREES:
        return FAILED, f"the tool said {_DEGREES} degrees, and it answered {result.output.degrees}"
    return OK, ""


def _red_square(side: int = 256) -> Image:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    head = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress((b"\0" + b"\xff\0\0" * side) * side))
    return Image(b"\x89PNG\r\n\x1a\n" + head + pixels + chunk(b"IEND", b""), "image/png")


async def _image(trial: _Trial) -> Verdict:
    question = "What colour is this picture? Answer in one word."
    return _expect("red", (await trial.agent().run([_red_square(), question])).output)


async def _thinking(trial: _Trial) -> Verdict:
    """It uses the tool, so that the provider also has to take its thinking back."""
    trial.settings = ModelSettings(max_tokens=trial.settings.max_tokens, reasoning="high")
    result = await trial.agent(with_tool=True).run(f"{_WEATHER_QUESTION} Is that a prime number?")
    thought = any(getattr(message, "thinking", "") for message in result.messages)
    if tokens := trial.usage.reasoning_tokens:
        return OK, f"{tokens} reasoning tokens"
    return (OK, "") if thought else (NOT_SEEN, "no thinking came, and none was counted")


async def _caching(trial: _Trial) -> Verdict:
    nonce = secrets.token_hex(8)
    vendor = getattr(getattr(trial.model, "profile", None), "name", "")
    # The long prompt would pass a small model's context, and take minutes on a CPU.
    for size in _CACHED_SENTENCES[: 1 if vendor in ("ollama", "llamacpp") else None]:
        rules = " ".join([f"Shelf {n} holds the parts for model {n + 7}." for n in range(size)])
        system, reuse = SystemMessage(f"Warehouse {nonce}. {rules}"), Reuse((1,), nonce)
        for word in ("yes", "no"):
            messages = system, UserMessage(f"Answer with the one word: {word}.")
            response = await trial.chat(ChatRequest(messages, settings=trial.settings, reuse=reuse))
        if (usage := response.usage).cached_tokens:
            return OK, f"{usage.cached_tokens} of {usage.input_tokens} tokens were cached"
    return NOT_SEEN, f"a repeated prompt of {usage.input_tokens} tokens was not counted as cached"


_CHECKS: dict[str, Callable[[_Trial], Awaitable[Verdict]]] = {
    "text": _text,
    "streaming": _streaming,
    "tool round": _tool_round,
    "typed output with tools": _typed_output,
    "image": _image,
    "thinking": _thinking,
    "caching": _caching,
}
_WIDTH = max(map(len, _CHECKS))


async def _run_check(name: str, model: Model, args: argparse.Namespace) -> Row:
    """An error that every other check would repeat ends the command."""
    trial = _Trial(model, _SETTINGS | ModelSettings(temperature=args.temperature))
    result, detail = FAILED, f"no answer in {args.timeout:g} s"
    try:
        with trio.move_on_after(args.timeout):
            result, detail = await _CHECKS[name](trial)
    except UnsupportedFeatureError as error:
        result, detail = UNSUPPORTED, str(error)
    except TrioAgentsError as error:
        is_general = isinstance(error, AuthenticationError | ModelConnectionError)
        if name == "text" and (
            is_general or (isinstance(error, ModelError) and error.status == 404)
        ):
            raise
        detail = f"{type(error).__name__}: {error}"
    usage = trial.usage
    return Row(name, result, one_line(detail)[:300], usage.input_tokens, usage.output_tokens)


def _print_row(check: str, result: str, detail: str, given: object, made: object) -> None:
    print(f"{check:{_WIDTH}}  {result:11} {given:>9} {made:>10}  {detail}".rstrip(), flush=True)


async def _check_all(args: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []
    async with chosen_model(args) as model:
        print(f"Checking {one_line(repr(model))}", file=sys.stderr)
        for name in _CHECKS:
            rows.append(await _run_check(name, model, args))
            if not args.json:
                if len(rows) == 1:
                    _print_row("check", "result", "detail", "tokens in", "tokens out")
                _print_row(*rows[-1])
    return rows


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="PROVIDER:NAME", help="such as openai:gpt-6-luna")
    parser.add_argument("--base-url", metavar="URL", help="the provider's address, if not its own")
    parser.add_argument("--temperature", type=float, help="0 makes a small model steadier")
    parser.add_argument(
        "--timeout", type=float, default=180, metavar="SECONDS", help="for each check (180)"
    )
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")


def run(args: argparse.Namespace) -> int:
    if not args.timeout > 0:
        raise UsageError("--timeout must be above zero")
    rows = run_async(_check_all, args)
    if args.json:
        print(json.dumps([row._asdict() for row in rows], indent=1))
    else:
        given, made = sum(it.input_tokens for it in rows), sum(it.output_tokens for it in rows)
        _print_row("total", "", "", given, made)
    return int(any(row.result == FAILED for row in rows))
