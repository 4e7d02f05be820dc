"""Replies in the Chat Completions format, for `tests.support.server`."""

import json

from .server import chunked, reply, sse

DONE = sse("[DONE]")
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}


def delta(finish=None, **fields):
    return sse({"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]})


def call_delta(index, arguments, name=None, id=None):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": id, "function": function}])


def answer(*pieces, calls=()):
    """Text and `(name, arguments)` calls, streamed or not as the request asks."""
    finish = "tool_calls" if calls else "stop"
    encoded = [
        {"index": at, "id": f"{name}_{at}", "function": {"name": name, "arguments": json.dumps(a)}}
        for at, (name, a) in enumerate(calls)
    ]

    def respond(request):
        if not request.json.get("stream"):
            message = {"content": "".join(pieces), "tool_calls": encoded}
            return reply(
                {"choices": [{"message": message, "finish_reason": finish}], "usage": USAGE}
            )
        events = [delta(content=piece) for piece in pieces]
        events += [delta(tool_calls=[call]) for call in encoded]
        return chunked(*events, delta(finish) + sse({"choices": [], "usage": USAGE}) + DONE)

    return respond
