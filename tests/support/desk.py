"""A customer's day at the example support desk, on whichever model is given."""

import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from tests.web.support import events_in, serve_command, tools_in

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "support_desk"
MANAGER = ("manager", "a-password-for-these-tests")


def follow(client, conversation, call, while_answering=None):
    """The turn, once it has ended or parked."""
    events = []
    with client.stream("POST", "/follow", json={"conversation": conversation, "call": call}) as it:
        for line in it.iter_lines():
            events += events_in(line)
            if (
                while_answering
                and "Refunded" in "".join(map(str, events))
                and '"growing":true' in line
            ):
                return while_answering()
    return events[-1]["turn"]


def say(client, conversation, text):
    call = client.post("/send", json={"conversation": conversation, "text": text}).json()["call"]
    return follow(client, conversation, call)


def refund(client, conversation, number, while_answering=None):
    turn = say(client, conversation, f"Refund order {number}.")
    approval = {"approval": tools_in(turn)[-1]["decision"], "allow": True}
    client.post("/approve", json=approval).raise_for_status()
    return follow(client, conversation, turn["id"], while_answering) or turn


def visit(model_url, data):
    """Gives the passages that the policy question was answered from."""

    def books():
        with closing(sqlite3.connect(data / "orders.db")) as database:
            refunds = [number for (number,) in database.execute("SELECT number FROM refunds")]
            return sorted(refunds), database.execute("SELECT count(*) FROM emails").fetchone()[0]

    @contextmanager
    def desk():
        settings = {"MODEL": "openai:chat", "URL": model_url, "DATA": data, "PASSWORD": MANAGER[1]}
        settings = {f"DESK_{name}": str(it) for name, it in settings.items()}
        with (
            serve_command("desk:app", EXAMPLE, **settings) as (process, url),
            httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
        ):
            yield process, client

    def stop():
        assert books() == ([1001], 0)
        assert client.post("/stop", json={"conversation": "stopped"}).json() == {"stopped": 1}

    with desk() as (process, client):
        refund(client, "stopped", 1001, stop)
        assert books() == ([], 0)
        killed = refund(client, "killed", 1001, process.kill)["id"]
    assert books() == ([1001], 0)
    with desk() as (process, client):
        assert follow(client, "killed", killed)["state"] == "committed"
        assert books() == ([1001], 1)
        assert "no order 1002" in tools_in(refund(client, "other", 1002))[0]["result"]["text"]
        listed = tools_in(say(client, "list", "List my orders."))[0]["result"]["text"]
        assert "toaster" in listed and "lamp" not in listed

        large = say(client, "large", "Refund order 1004.")
        assert tools_in(large)[0]["waits_for"] == "operator"
        call = {"call": large["id"]}
        [waiting] = client.post("/console/call", json=call, auth=MANAGER).json()["tools"]
        decision = call | {"seal": waiting["seal"], "allow": True}
        client.post("/console/decide", json=decision, auth=MANAGER).raise_for_status()
        assert follow(client, "large", large["id"])["state"] == "committed"
        assert books() == ([1001, 1004], 2)

        turn = say(client, "policy", "Ask the policy question: how much does shipping cost?")
        return " ".join(it["excerpt"] for part in turn["parts"] for it in part.get("sources", ()))
