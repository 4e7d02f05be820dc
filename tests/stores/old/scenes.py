"""Leaves calls in every state in a store, and later goes on with them. Any release can run it.

    python tests/stores/old/scenes.py NAME POSTGRES_URL

With a release installed, and an empty database at the URL, that writes three files beside this:
NAME.sqlite.gz, NAME.sql.gz (by `pg_dump`), and NAME.json, which is what that same release made
of its own data. Never write those of a published release again; add others.
"""

import gzip
import hashlib
import json
import logging
import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from pathlib import Path

import trio

import trio_agents as ta
from trio_agents import Agent, ToolContext, stores, tool
from trio_agents.guardrails import Reprompt
from trio_agents.pipeline import step
from trio_agents.rag import Content, Retrieval
from trio_agents.testing import Pause, ScriptedModel

FOREVER = 1e11
PICTURE = ta.Image(bytes(range(256)) * 400, "image/png")
HAS_LEDGER = hasattr(ta, "transaction")  # What 0.2.0 lacks.
done: list[str] = []
refunded: set[str] = set()
is_first_life = True


def die():
    if is_first_life:
        os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class Receipt:
    key: str
    day: date
    amount: Decimal


async def pay(item: str, context: ToolContext, day: date = date(2030, 1, 2)) -> Receipt:
    if item == "declined":
        raise ta.VisibleToolError("declined")
    if item == "timeout":
        raise TimeoutError
    assert context.idempotency_key not in refunded
    done.append(f"pay {item} {context.idempotency_key}")
    if item == "fatal":
        await trio.sleep(0.3)
        die()
    return Receipt(context.idempotency_key, day, Decimal("1.10"))


async def refund(result: Receipt | None, item: str, day: date, context: ToolContext) -> None:
    assert result in (None, Receipt(context.idempotency_key, day, Decimal("1.10")))
    assert type(day) is date
    if item == "stuck" and is_first_life:
        raise OSError("the bank is down")
    if item == "fatal refund":
        die()
    if item == "tenant's":
        item += f" for {context.dependencies}"
    refunded.add(context.idempotency_key)
    done.append(f"refund {item} {context.idempotency_key}" + " unknown" * (result is None))


@tool
async def photo() -> ta.Image:
    return PICTURE


@tool
async def long_text() -> str:
    return "long " * 5000


@long_text.compensate
async def retract(result: str) -> None:
    done.append(f"retract {len(result)}")


TOOLS = [photo, long_text, tool(pay, name="plain"), tool(pay, name="look", read_only=True)]
for name, options, undo in [
    ("pay", {}, {}),
    ("wire", {"approval": True}, {}),
    ("unsure", {}, {"when_unknown": True}),
    ("repeatable", {"idempotent": True}, {}),
    *[("returnable", {}, {"rewind_for": FOREVER})] * HAS_LEDGER,
]:
    TOOLS.append(it := tool(pay, name=name, **options))
    it.compensate(refund, **undo)
if HAS_LEDGER:

    @tool
    async def mail(item: str, context: ToolContext) -> str:
        await context.remember({"draft": date(2030, 1, 2)})
        return "queued"

    @mail.on_commit
    async def send(result: str, item: str, context: ToolContext) -> None:
        die()
        done.append(f"send {item} {context.remembered}")

    TOOLS.append(mail)


def call(name, item=None, **arguments):
    return ta.ToolCall(f"{name}-{item}", name, {"item": item, **arguments} if item else arguments)


A, B, WIRE = call("pay", "a"), call("pay", "b", day="2031-05-06"), call("wire", "w")
HELPER = call("helper", task="help")
DOWN = ta.ModelError("down")


def model(*rounds):
    """A round that is `die` is the end of the first life, and the answer in the second."""

    def answer(request):
        messages = request.messages
        users = [at for at, it in enumerate(messages) if type(it) is ta.UserMessage]
        asked = max(at for at in users if messages[at].text != "Try again.")
        found = rounds[sum(type(it) is ta.AssistantMessage for it in messages[asked:])]
        if found is die or (found is DOWN and not is_first_life):
            die()
            return "Done."
        return found

    return ScriptedModel(answer, repeat=True)


@dataclass
class Scene:
    """The scene's name is that of its agent and conversation, and its `call_id` if it `has_id`.

    `inner` are the rounds of the agent behind the tool `helper`, which is used as `helper` says.
    """

    rounds: list
    has_id: bool = True
    inner: list = field(default_factory=list)
    helper: str = "as_tool"
    prompt: object = "go"
    run_by: str = "run"
    call: dict = field(default_factory=dict)
    agent: dict = field(default_factory=dict)
    expires_in: float = FOREVER
    decision: object = None
    is_deleted: bool = False


async def handbook(query):
    return [Content("Refunds take 14 days.", source="handbook", metadata={"page": 3})]


async def is_polite(text, context):
    return Reprompt("Try again.") if text == "No." else None


SCENES = {
    "committed": Scene([["Paying. ", A, B], call("photo"), "Done."], prompt=["go", PICTURE]),
    "committed, no id": Scene([A, "Done."], has_id=False),
    "committed, typed": Scene(['{"value": 3}'], call={"output": int}),
    "committed, errors": Scene(
        [[call("pay", "declined"), call("pay"), call("absent"), A], "Done."]
    ),
    "committed, sources": Scene(["Done."], agent={"retrieval": Retrieval([handbook])}),
    "committed, asked again": Scene(["No.", "Done."], agent={"output_guardrails": [is_polite]}),
    "committed, cut short": Scene([A, ["Half", Pause(1000)]], run_by="finish"),
    "committed, approved": Scene([WIRE, "Done."], run_by="approve"),
    "committed, deleted": Scene([A, "Done."], is_deleted=True),
    "undone": Scene([A, DOWN]),
    "parked": Scene([A, ["Wait. ", B, WIRE], "Done."], prompt=["go", PICTURE]),
    "parked, no id": Scene([A, WIRE, "Done."], has_id=False),
    "parked, history": Scene([WIRE, "Done."], call={"history": [ta.SystemMessage("Be brief.")]}),
    "parked, allowed": Scene([A, WIRE, "Done."], decision=ta.Allow()),
    "parked, edited": Scene([WIRE, "Done."], decision=ta.Edit({"item": "less"})),
    "parked, denied": Scene([A, WIRE, "Done."], decision=ta.Deny("too much")),
    "parked, half decided": Scene([[WIRE, call("wire", "x")], "Done."], decision={"wire-w": False}),
    "parked, expired": Scene([A, WIRE, "Done."], expires_in=0.001),
    "parked, deleted": Scene([A, WIRE, "Done."], is_deleted=True),
    "resumable": Scene([["Paying. ", A, B], [call("photo"), call("long_text")], die]),
    "resumable, no tool": Scene([die]),
    "resumable, approved": Scene([WIRE, die], run_by="approve"),
    "resumable, asked again": Scene(["No.", A, die], agent={"output_guardrails": [is_polite]}),
    "resumable, errors": Scene([[call("pay", "declined"), call("pay"), call("absent"), A], die]),
    "resumable, streaming": Scene(
        [["Paying. ", call("repeatable", "fatal"), Pause(9)], "Done."], run_by="stream"
    ),
    **{
        f"resumable, in {name}": Scene([A, [B, call(name, "fatal")], "Done."])
        for name in ("pay", "unsure", "repeatable", "plain", "look")
    },
    "dead": Scene([["Paying. ", A], [B], call("long_text"), die], has_id=False, run_by="stream"),
    "dead, in doubt": Scene([A, call("pay", "fatal")], has_id=False),
    "dead, settled doubt": Scene([A, call("unsure", "fatal")], has_id=False),
    "dead, dependencies": Scene(
        [call("pay", "tenant's"), die], False, call={"dependencies": "ann"}
    ),
    "dead, half undone": Scene([A, call("pay", "fatal refund"), B, DOWN]),
    "unsettled, undo failed": Scene([A, call("pay", "stuck"), DOWN]),
    "unsettled, in doubt": Scene([A, call("pay", "timeout")], has_id=False),
    "inner, dead": Scene([A, HELPER], has_id=False, inner=[B, die]),
    "inner, dead afterwards": Scene([HELPER, A, die], False, [B, "Helped."], "own conversation"),
    "inner, resumable": Scene([A, HELPER, "Done."], inner=[B, die]),
    "inner, failed alone": Scene([HELPER, A, die], True, [B, DOWN], "own conversation"),
    "inner, parked": Scene([HELPER, WIRE, "Done."], True, [B, "Helped."], "own conversation"),
    "inner, committed": Scene([HELPER, "Done."], True, [B, "Helped."], "own conversation"),
    "inner, unsettled": Scene(
        [HELPER, DOWN], True, [call("pay", "stuck"), "Helped."], "own conversation"
    ),
    "inner, replaced": Scene([HELPER, die], False, [B, "Helped."], "compensated"),
    "inner, in a pipeline": Scene([A, "Done."], False, [B, die], run_by="pipeline"),
    "inner, under memory": Scene([A, die], has_id=False, run_by="memory"),
}
if HAS_LEDGER:
    SCENES |= {
        "acting": Scene([[A, call("mail", "m")], "Done."]),
        "rewindable": Scene([call("returnable", "r"), "Done."], has_id=False),
        "inner, waits": Scene([A, HELPER, "Done."], inner=[WIRE, "Helped."]),
    }


def agents(name, scene, store):
    async def park(request):
        return ta.Park(expires_in=scene.expires_in)

    common = {"tools": TOOLS, "store": store, "approver": park}
    inner = Agent(model(*scene.inner), name=f"{name} helper", **common)

    @tool
    async def helper(task: str) -> str:
        with suppress(ta.ModelError):
            id = f"{name} helper"
            return (await inner.run(task, conversation=id, call_id=id)).output
        return "It failed."

    async def call_off(result: str) -> None:
        done.append(f"call off {result}")

    if scene.helper == "compensated":
        helper.compensate(call_off)
    common["tools"] = [*TOOLS, inner.as_tool("helper") if scene.helper == "as_tool" else helper]
    return Agent(model(*scene.rounds), name=name, **common, **scene.agent), inner


def options(name, scene):
    conversation = {} if "history" in scene.call else {"conversation": name}
    return {**conversation, "call_id": name if scene.has_id else None, **scene.call}


async def first_life(name, scene, store):
    (agent, inner), given = agents(name, scene, store), options(name, scene)
    with suppress(ta.TrioAgentsError):
        if scene.run_by in ("stream", "finish"):
            async with agent.stream_text(scene.prompt, **given) as pieces:
                async for _ in pieces:
                    if scene.run_by == "finish":
                        await pieces.finish()
        elif scene.run_by == "pipeline":
            await (step(agent) | inner).invoke("go")
        elif scene.run_by == "memory":
            await Agent(model(HELPER, "Done."), tools=[agent.as_tool("helper")]).run("go")
        else:
            await agent.run(scene.prompt, **given)
    if scene.run_by == "approve":
        await agent.resume(name, ta.Allow())
    if scene.decision is not None:
        await ta.Calls(store).decide(name, scene.decision)
    if scene.is_deleted:
        await store.delete(name)


async def add_conversations(store):
    parts = [ta.Thinking("hm", "signature"), ta.Text("é \0 🙂", (ta.Citation("a", "b", "c"),))]
    await store.add("by hand", [ta.UserMessage("gone")])
    await store.replace("by hand", [ta.SystemMessage("Be brief."), ta.UserMessage([PICTURE])])
    await store.add("by hand", [ta.AssistantMessage(parts, provider="some", interrupted=True)])
    for number in range(250):
        await store.add(
            f"long {number % 2}", [ta.UserMessage(f"{number}"), ta.AssistantMessage("a")]
        )


def open_store(address):
    kind = stores.PostgresStore if address.startswith("postgresql://") else stores.SQLiteStore
    return kind(address, resumable_for=FOREVER, keep_results_for=FOREVER)


def fill(address):
    async def live(work, *arguments):
        async with open_store(address) as store:
            await work(*arguments, store)

    for job in [(add_conversations,), *[(first_life, *it) for it in SCENES.items()]]:
        if not (child := os.fork()):
            trio.run(live, *job)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL), job


# Going on. All that is random is left out of what it reports.


def steady(text):
    return re.sub(r"-[0-9a-f]{12}:", ":", re.sub(r"\b[0-9a-f]{32}(/[0-9a-f]+)?", "ID", text))


def digest(messages):
    return hashlib.sha256(steady(ta.messages_to_json(messages)).encode()).hexdigest()[:12]


def said(messages):
    def line(it):
        marks = [getattr(it, "status", type(it).__name__[0]), "cut" * getattr(it, "interrupted", 0)]
        marks += [getattr(part, "id", None) or type(part).__name__ for part in it.parts[:9]]
        return " ".join(filter(None, [*marks, "|", steady(it.text)[:110]]))

    return [line(message) for message in messages]


def summary(record):
    tools = [f"{it.call.id} {it.state} {steady(it.idempotency_key or '')}" for it in record.tools]
    return [f"{record.state} {steady(record.id)} attempt {record.attempt}", *sorted(tools)]


async def outcome(attempt):
    try:
        result = await attempt
    except ta.TrioAgentsError as error:
        return type(error).__name__
    runs = [f"{it.call.id} {type(it.result).__name__}" for it in result.tool_executions]
    sources = [f"{it.source} {dict(it.metadata)}" for it in result.sources]
    return [f"{result.output!r} {result.finish_reason}", *runs, *sources, *said(result.messages)]


async def go_on(name, store):
    """Lists the scene's records, recovers, approves what waits, and repeats the call."""
    global is_first_life
    is_first_life, done[:] = False, []
    refunded.clear()
    if name not in SCENES:
        return {"history": digest(await store.read(name))}
    scene, calls = SCENES[name], ta.Calls(store)
    (agent, inner), given = agents(name, scene, store), options(name, scene)
    records = [it for it in await calls.list() if it.agent == name]
    seen = {"records": [line for it in records for line in summary(it)]}
    report = await agent.recover(dependencies=scene.call.get("dependencies"))
    seen["recovery"] = [len(report.undone), len(report.unsettled), len(report.waiting), *done]
    done.clear()
    for record in report.waiting:
        if record.state == "parked":
            decision = {it.call.id: True for it in record.tools if it.state == "awaiting_approval"}
            seen["resumed"] = await outcome(agent.resume(record.id, decision or None, **scene.call))
    if scene.run_by == "approve":
        seen["approved again"] = await outcome(agent.resume(name, ta.Allow()))
    if scene.has_id:
        seen["repeated"] = await outcome(agent.run(scene.prompt, **given))
    if name == "rewindable":
        await agent.rewind(name)
    if scene.helper == "own conversation":
        id = f"{name} helper"
        seen["inner repeated"] = await outcome(inner.run("help", conversation=id, call_id=id))
        seen["inner history"] = said(await store.read(id))
    history = await store.read(name)
    files = [part == PICTURE for it in history for part in it.parts if type(part) is ta.Image]
    assert all(files)
    seen["recovery"] = [steady(str(it)) for it in seen["recovery"]]
    left = [it.state for it in await calls.list() if it.agent == name]
    return seen | {"done": [*map(steady, done)], "history": said(history), "left": left}


async def go_on_with_all(store):
    return {name: await go_on(name, store) for name in ["by hand", "long 0", "long 1", *SCENES]}


def main(name, url):
    async def report(address):
        async with open_store(address) as store:
            return await go_on_with_all(store)

    def save(suffix, data):
        Path(__file__).with_name(name + suffix).write_bytes(gzip.compress(data, mtime=0))

    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        fill(file := f"{folder}/store")
        fill(url)
        with closing(sqlite3.connect(file)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        save(".sqlite.gz", Path(file).read_bytes())
        if HAS_LEDGER:  # Or those that were killed would count as live for a while.
            subprocess.run(["psql", url, "-qc", "DELETE FROM trio_agents_owners"], check=True)
        dump = subprocess.check_output(["pg_dump", "--no-owner", "--table=trio_agents_*", url])
        save(".sql.gz", dump)
        found = trio.run(report, file)
        assert found == trio.run(report, url)
    text = json.dumps(found, indent=1, ensure_ascii=False)
    Path(__file__).with_name(f"{name}.json").write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
