"""A stdio MCP server that starts at once: `python _mcp_tools.py TOOLS ARGUMENTS RESULT IMAGE TALLY`

It has the tools of a `Job` with those sizes, and adds a byte to the file TALLY for each right call.
"""

import base64
import json
import sys

tools, arguments, result, image = map(int, sys.argv[1:5])
schema = {"type": "object", "properties": {"task": {"type": "string"}}, "required": ["task"]}
tool = {"description": "Do a task.", "inputSchema": schema}
data = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(image)).decode()
picture = [{"type": "image", "mimeType": "image/png", "data": data}] if image else []
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "work", "version": "1"},
    },
    "ping": {},
    "tools/list": {"tools": [{"name": f"work_{number}", **tool} for number in range(tools)]},
    "tools/call": {"content": [{"type": "text", "text": "r" * result}, *picture]},
}

with open(sys.argv[5], "ab", buffering=0) as tally:
    for request in map(json.loads, sys.stdin):
        method = request["method"]
        if method == "tools/call" and len(request["params"]["arguments"]["task"]) == arguments:
            tally.write(b".")
        if "id" in request:
            unknown = {"error": {"code": -32601, "message": "Method not found"}}
            reply = {"result": RESULTS[method]} if method in RESULTS else unknown
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
