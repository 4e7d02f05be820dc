"""Fuzzes a parser of ours with atheris: `python fuzz.py TARGET -max_total_time=60`.

A finding is an exception that is not the parser's own, a run of over 5 s, or 1 GiB of memory.
Recorded traffic in ../shared/wire seeds the providers' decoders where it is present.
"""

import base64
import json
import random
import re
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Literal

import atheris
import httpx

with atheris.instrument_imports(include=["trio_agents"]):
    import trio_agents as ta
    from trio_agents import providers
    from trio_agents._http.exchange import Exchange
    from trio_agents._http.failures import error_from_response
    from trio_agents._http.service import SHAPE_ERRORS
    from trio_agents._typing.conversion import MismatchError
    from trio_agents._typing.docstrings import parse_docstring
    from trio_agents._typing.output import OutputType
    from trio_agents._typing.partial import PartialJSON
    from trio_agents._vocabulary.assembly import ResponseBuilder
    from trio_agents._vocabulary.templates import Template

    MODELS = {
        "openai-chat": providers.OpenAIChat("m", api_key="k"),
        "openai-responses": providers.OpenAIResponses("m", api_key="k"),
        "anthropic": providers.Anthropic("m", api_key="k"),
        "gemini": providers.Gemini("m", api_key="k"),
        "bedrock": providers.Bedrock("m", api_key="k", region="us-east-1"),
    }

WIRE = Path(__file__).parents[3] / "shared" / "wire"


def pieces(data):
    size = len(data) % 97 + 1
    return [data[at : at + size] for at in range(0, len(data), size)]


def decoder_of(model):
    def decode(data):
        """What a decoder lets through must assemble, serialise and encode again."""
        decoder = model._decoder()
        try:
            if data.startswith(b"{"):
                decoder.whole(data)
                decoder.ended = True
            else:
                for piece in pieces(data):
                    decoder.feed(piece)
            decoder.close()
        except (ta.ModelError, *SHAPE_ERRORS):  # The shared class turns these into ModelError.
            error_from_response(httpx.Response(400), data)
            return
        builder = ResponseBuilder()
        builder.extend(decoder.take())
        for draft in builder.drafts.values():
            draft.is_whole()
        response = builder.response()
        assert isinstance(response.text + response.thinking + response.refusal, str)
        assert isinstance((response.usage + response.usage).total_tokens, int)
        assert all(isinstance(call.id + call.name, str) for call in response.tool_calls)
        ta.messages_from_json(ta.messages_to_json([response.message]))

    return decode


def http(data):
    class Recorded:
        rest = iter(pieces(data))

        async def receive(self, patience):
            return next(self.rest, b"")

        async def send(self, data, patience): ...
        def end_response(self): ...
        def close(self): ...

    async def read():
        exchange = Exchange(httpx.Request("POST", "http://unused"), Recorded(), id)
        error_from_response(await exchange.start(b""), b"")
        while await exchange.read():
            pass

    with suppress(StopIteration, httpx.TransportError):
        read().send(None)


@dataclass
class Node:
    kind: Literal["a", "b"]
    when: datetime | timedelta | Decimal | float | None = None
    more: "list[Node] | dict[str, tuple[int, bool]] | None" = None


OUTPUT = OutputType(list[Node])


def text(data):
    """The parsers of text: structured and partial output, stored messages and declarations."""
    string = data.decode("utf-8", "replace")
    with suppress(MismatchError):
        OUTPUT.parse(string)
    with suppress(ta.TrioAgentsError):
        parser = PartialJSON(arrays=True)
        for piece in pieces(string):
            parser.feed(piece)
    with suppress(ta.FormatError):
        ta.messages_to_json(ta.messages_from_json(data))
    with suppress(ta.DefinitionError):
        template = Template(string)
        template.render(dict.fromkeys(template.names, "x"))
    parse_docstring(string)


TARGETS = {"http": http, "text": text} | {name: decoder_of(it) for name, it in MODELS.items()}
SEEDS = {
    "http": [
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\nx: y\r\n\r\n",
        b"HTTP/1.1 429 X\r\nretry-after: Sat, 02 Jan 2027 03:04:05 GMT\r\n\r\na",
    ],
    "text": [
        b'```json\n{"value": [{"kind": "a", "when": 1, "more": {"\\ud83d": [1e3, true]}}]}\n```',
        b"Do {it}.\n\nArgs:\n    a (int): b\n\n:param c: d\nReturns\n---\ne",
        ta.messages_to_json(
            [ta.UserMessage(ta.Image(b"x", "a/b")), ta.AssistantMessage([ta.ToolCall("1", "f")])]
        ).encode(),
    ],
}


def recorded(protocol):
    for file in sorted((WIRE / protocol).glob("*.json")):
        response = json.loads(file.read_bytes())["response"]
        yield response.get("body", "").encode() or base64.b64decode(response.get("body_base64", ""))


VALUE = re.compile(rb'(?<=:) ?("(?:[^"\\]|\\.)*"|[-\d.]+|null|true|false|\[[^][]*]|{[^{}]*})')
OTHERS = [b"null", b"true", b"-1", b"1e999", b'""', rb'"\ud83d"', b"[]", b"[1]", b"{}", b'{"a":1}']


def mutate(data, max_size, seed):
    """Half the time, give a JSON value another type, which changing bytes seldom does."""
    chance = random.Random(seed)
    if chance.random() < 0.5 and (values := list(VALUE.finditer(data))):
        start, end = chance.choice(values).span()
        return (data[:start] + chance.choice(OTHERS) + data[end:])[:max_size]
    return atheris.Mutate(data, max_size)


if __name__ == "__main__":
    target, *flags = sys.argv[1:]
    corpus = Path(tempfile.mkdtemp())
    for number, seed in enumerate(SEEDS.get(target) or recorded(target)):
        (corpus / str(number)).write_bytes(seed)
    bounds = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=6000", "-max_total_time=60"]
    atheris.Setup(
        [sys.argv[0], *bounds, *flags, str(corpus)], TARGETS[target], custom_mutator=mutate
    )
    atheris.Fuzz()
