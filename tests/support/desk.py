"""A customer's day at the example support desk, on whichever model is given."""

import json
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from tests.web.support import serve_command

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "support_desk"


def say(client, text, thread, after_tool=None):
    """The tool results of one message. Each approval is given."""
    message, results = {"id": "1", "role": "user", "content": text}, []
    run = {"threadId": thread, "runId": "1", "messages": [message]}
    with client.stream("POST", "/ag-ui", json=run) as response:
        for line in response.iter_lines():
            event = json.loads(line[5:]) if line.startswith("data:") else {"type": ""}
            assert event["type"] != "RUN_ERROR", event
            if event.get("name") == "tool-approval":
                client.post(
                    "/approve", json={"approval": event["value"]["approval"], "allow": True}
                )
            elif event["type"] == "TOOL_CALL_RESULT":
                results.append(event["content"])
                if after_tool and after_tool():
                    break
    return " ".join(results)


def visit(model_url, data):
    def refunds():
        with closing(sqlite3.connect(data / "orders.db")) as database:
            return [number for (number,) in database.execute("SELECT number FROM refunds")]

    @contextmanager
    def desk():
        settings = {"DESK_MODEL": "openai:chat", "DESK_URL": model_url, "DESK_DATA": str(data)}
        with (
            serve_command("desk:app", EXAMPLE, **settings) as (process, url),
            httpx.Client(base_url=url, timeout=200, trust_env=False) as client,
        ):
            yield process, client

    def stop():
        assert refunds() == [1001]
        client.post("/stop", json={"conversation": "stopped"})

    with desk() as (process, client):
        assert "Refunded" in say(client, "Refund order 1001.", "stopped", stop)
        assert refunds() == []
        say(client, "Refund order 1001.", "killed", lambda: process.kill() or True)
    assert refunds() == [1001]
    with desk() as (process, client):
        assert refunds() == []
        assert "no order 1002" in say(client, "Refund order 1002.", "other")
        assert "Refunded" in say(client, "Refund order 1001.", "kept")
        assert refunds() == [1001]
        return say(client, "Ask the policy question: how much does shipping cost?", "policy")
