import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.web.support import ROOT, asides, serve_command
from tests.web.trips import MARKUP

MODULES = os.environ.get("TRIO_AGENTS_NODE_MODULES")
pytestmark = pytest.mark.skipif(
    not (MODULES and shutil.which("node")), reason="needs node and TRIO_AGENTS_NODE_MODULES"
)


@pytest.fixture(scope="module")
def through():
    def run(protocol):
        script = Path(__file__).with_name("clients.cjs")
        command = ["node", script, url, protocol, "trip", "wait", "stuck", "pay", "delegate"]
        environment = os.environ | {"NODE_PATH": MODULES}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    with serve_command("tests.web.trips:agent", ROOT) as (_, url):
        yield run


def test_ag_ui(through):
    runs = through("ag-ui")
    messages = runs["trip"]["messages"]
    roles = ["user", "reasoning", "assistant", "tool", "tool", "assistant", "tool", "assistant"]
    assert [message["role"] for message in messages] == roles
    said = [message.get("content") for message in messages if message["role"] != "tool"]
    assert said == ["trip", "Two things.", "One moment.", None, "All " + MARKUP]
    asked = {
        call["id"]: json.loads(call["function"]["arguments"])["item"]
        for message in messages
        for call in message.get("toolCalls", ())
    }
    results = {m["toolCallId"]: json.loads(m["content"]) for m in messages if m["role"] == "tool"}
    assert sorted(asked.values()) == ["a", "b", "c"]
    assert results == {id: {"booked": item} for id, item in asked.items()}

    for prompt, count in (("wait", 2), ("delegate", 1)):
        events = runs[prompt]["events"]
        assert events[-1]["outcome"] == {"type": "cancelled"}
        started = [
            it["toolCallId"] for it in asides(events, "tool-started") if it["name"] == "book"
        ]
        undone = [it["toolCallId"] for it in asides(events, "tool-undone")]
        assert sorted(undone) == sorted(started) and len(undone) == count
    assert runs["stuck"]["events"][-1]["code"] == "not_undone"
    assert [message.get("content") for message in runs["pay"]["messages"][-2:]] == [
        "paid",
        "Settled.",
    ]


@pytest.mark.parametrize("client", ["ai-sdk", "ai-sdk-last"])
def test_ai_sdk(through, client):
    runs = through(client)

    def parts(prompt, kind):
        return [part for part in runs[prompt]["parts"] if part["type"] == kind]

    assert [part["text"] for part in parts("trip", "text")] == ["One moment.", "All " + MARKUP]
    assert [part["text"] for part in parts("trip", "reasoning")] == ["Two things."]
    assert [(part["input"], part["output"]) for part in parts("trip", "tool-book")] == [
        ({"item": item}, {"booked": item}) for item in "abc"
    ]
    assert [part["url"] for part in parts("trip", "source-url")] == ["https://rail.example/times"]
    assert len(parts("trip", "step-start")) == 3

    told = [part["errorText"] for part in parts("wait", "tool-book")]
    assert told[:2] == ["This call was undone."] * 2
    assert len(parts("wait", "data-tool-undone")) == 2
    assert parts("pay", "tool-pay")[0]["output"] == "paid"
    assert parts("stuck", "data-failed")[0]["data"]["effects"][0]["arguments"] == {"item": "stuck"}
    assert [prompt for prompt, run in runs.items() if run["error"]] == ["stuck"]
    assert not any(run["clientTools"] for run in runs.values())
