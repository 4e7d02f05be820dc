"""A server of four protocols in a process of its own, scripted by the start of the URL's path.

`/rounds=2,size=10` asks twice for a call of `work_0` with a text of ten characters, and then
answers. So that no client can leave its load out, a request must have `least` bytes, and `size` and
`result` more for each round so far.
"""

import contextlib
import functools
import http.server
import json
import multiprocessing
import re
import sys
from pathlib import Path
from urllib.parse import unquote

from _chat_server import ANSWER

sys.path.append(str(Path(__file__).parents[2]))
from tests.support.protocols import aws_event, typed
from tests.support.server import sse

TOOL = "work_0"
# On Responses a client may have the provider store the conversation, and send only what is new.
STORED = re.compile(rb'"previous_response_id": ?"resp_call_(\d+)"')


def responses(id, arguments, pieces):
    """Each protocol gives its whole reply, and the events of the same as a stream."""
    if arguments:
        item = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": TOOL}
        begun, done = {"arguments": ""}, {"arguments": "".join(pieces)}
        kind, place = "function_call_arguments", {}
    else:
        item = {"type": "message", "id": f"msg_{id}", "role": "assistant"}
        part = {"type": "output_text", "text": "".join(pieces), "annotations": []}
        begun, done = {"content": []}, {"content": [part]}
        kind, place = "output_text", {"content_index": 0, "logprobs": []}
    begun, done = item | begun | {"status": "in_progress"}, item | done | {"status": "completed"}
    usage = {"input_tokens": 5, "output_tokens": 5, "total_tokens": 10}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    opened = {"id": f"resp_{id}", "object": "response", "created_at": 1, "model": "gpt-5"}
    opened |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    whole = opened | {"status": "completed", "output": [done], "usage": usage}
    place |= {"output_index": 0, "item_id": item["id"]}
    events = [
        ("created", {"response": opened | {"status": "in_progress", "output": []}}),
        ("output_item.added", {"output_index": 0, "item": begun}),
        *([] if arguments else [("content_part.added", place | {"part": part | {"text": ""}})]),
        *[(f"{kind}.delta", place | {"delta": piece}) for piece in pieces],
        (f"{kind}.done", place | {"arguments" if arguments else "text": "".join(pieces)}),
        ("output_item.done", {"output_index": 0, "item": done}),
        ("completed", {"response": whole}),
    ]
    return whole, [
        typed(f"response.{name}", sequence_number=number, **fields)
        for number, (name, fields) in enumerate(events)
    ]


def anthropic(id, arguments, pieces):
    if arguments:
        block = {"type": "tool_use", "id": id, "name": TOOL, "input": arguments}
        begun, reason = block | {"input": {}}, "tool_use"
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    else:
        block = {"type": "text", "text": "".join(pieces)}
        begun, reason = block | {"text": ""}, "end_turn"
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    opened = {"id": f"msg_{id}", "type": "message", "role": "assistant", "content": []}
    opened |= {"model": "claude-sonnet-4-5", "usage": {"input_tokens": 5, "output_tokens": 5}}
    end = {"stop_reason": reason, "stop_sequence": None}
    return opened | end | {"content": [block]}, [
        typed("message_start", message=opened),
        typed("content_block_start", index=0, content_block=begun),
        *[typed("content_block_delta", index=0, delta=delta) for delta in deltas],
        typed("content_block_stop", index=0),
        typed("message_delta", delta=end, usage={"output_tokens": 5}),
        typed("message_stop"),
    ]


def gemini(id, arguments, pieces):
    def response(part, **end):
        candidate = {"content": {"role": "model", "parts": [part]}, "index": 0, **end}
        usage = {"promptTokenCount": 5, "candidatesTokenCount": 5, "totalTokenCount": 10}
        return {"candidates": [candidate], "usageMetadata": usage, "modelVersion": "gemini-3-flash"}

    if arguments:  # Gemini sends a call in one event.
        call = {"functionCall": {"name": TOOL, "args": arguments}, "thoughtSignature": "c2lnbmVk"}
        whole = response(call, finishReason="STOP")
        return whole, [sse(whole)]
    *early, last = [{"text": piece} for piece in pieces]
    events = [*map(response, early), response(last, finishReason="STOP")]
    return response({"text": "".join(pieces)}, finishReason="STOP"), [*map(sse, events)]


def bedrock(id, arguments, pieces):
    place, events = {"contentBlockIndex": 0}, [aws_event("messageStart", role="assistant")]
    if arguments:
        call = {"toolUseId": id, "name": TOOL}
        block, reason = {"toolUse": call | {"input": arguments}}, "tool_use"
        deltas = [{"toolUse": {"input": piece}} for piece in pieces]
        events.append(aws_event("contentBlockStart", start={"toolUse": call}, **place))
    else:
        block, reason = {"text": "".join(pieces)}, "end_turn"
        deltas = [{"text": piece} for piece in pieces]
    usage = {"inputTokens": 5, "outputTokens": 5, "totalTokens": 10}
    end = {"usage": usage, "metrics": {"latencyMs": 1}}
    output = {"message": {"role": "assistant", "content": [block]}}
    return {"output": output, "stopReason": reason, **end}, [
        *events,
        *[aws_event("contentBlockDelta", delta=delta, **place) for delta in deltas],
        aws_event("contentBlockStop", **place),
        aws_event("messageStop", stopReason=reason),
        aws_event("metadata", **end),
    ]


# What tells each protocol in a path, and a tool's result in a body.
PROTOCOLS = [
    (responses, "/responses", b'"function_call_output"'),
    (anthropic, "/messages", b'"tool_result"'),
    (gemini, "/models/", b'"functionResponse"'),
    (bedrock, "/converse", b'"toolResult"'),
]


@functools.lru_cache(256)
def reply(protocol, done, size, stream):
    """The reply to a request that holds `done` results. With no `size`, it is the answer."""
    arguments = size and {"task": "x" * size}
    text = json.dumps(arguments)
    pieces = [text[at : at + 100] for at in range(0, len(text), 100)] if size else ANSWER
    whole, events = protocol(f"call_{done}", arguments, pieces)
    if not stream:
        body = json.dumps(whole).encode()
        head = b"content-type: application/json\r\ncontent-length: %d" % len(body)
    else:
        body = b"".join([b"%x\r\n%s\r\n" % (len(event), event) for event in [*events, b""]])
        kind = (
            b"application/vnd.amazon.eventstream" if protocol is bedrock else b"text/event-stream"
        )
        head = b"content-type: %s\r\ntransfer-encoding: chunked" % kind
    return b"HTTP/1.1 200 OK\r\n%s\r\n\r\n%s" % (head, body)


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        pairs = [pair.split("=") for pair in unquote(self.path).split("/")[1].split(",")]
        script = {name: int(value) for name, value in pairs}
        [(protocol, mark)] = [(it, mark) for it, path, mark in PROTOCOLS if path in self.path]
        done = body.count(mark)
        least = script["least"] + done * (script["size"] + script["result"])
        if stored := protocol is responses and STORED.search(body):
            done, least = int(stored[1]) + 1, script["result"]
        if len(body) < least:
            return self.send_error(400, "the request is too short for its job")
        stream = "stream" in self.path or b'"stream":true' in body or b'"stream": true' in body
        self.wfile.write(reply(protocol, done, script["size"] * (done < script["rounds"]), stream))


@contextlib.contextmanager
def running():
    """Start the server, and give its URL."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *details: None  # A client may hang up at the end marker.
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            process.terminate()
            process.join()
