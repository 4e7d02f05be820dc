import json

import attrs
import httpx
import pytest
import trio
import trio.testing

from tests.support.parking import parking_agent
from tests.support.trips import Ledger, assert_valid, statuses
from tests.web.support import (
    BOOK,
    FOREVER,
    PATHS,
    STREAMS,
    asides,
    body_for,
    events_in,
    outline,
    served,
    text_in,
    until,
)
from trio_agents import (
    Agent,
    Audio,
    Calls,
    Citation,
    Document,
    Image,
    Limits,
    ModelError,
    Video,
    tool,
)
from trio_agents.deltas import TextEnd
from trio_agents.stores import MemoryStore
from trio_agents.testing import Pause, ScriptedModel, cancellation_sweep, tool_call
from trio_agents.web import AgentApp, ask_browser

STORED = "web/owner/c"


async def call_directly(app, path, send, gone):
    """One request with no server. The client leaves when `gone` is set."""
    body = {"conversation": "c", "text": "go"} if path == "/send" else body_for(path)
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]
    path, _, query = path.partition("?")

    async def receive():
        if messages:
            return messages.pop()
        await gone.wait()
        return {"type": "http.disconnect"}

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
    await app(scope | {"client": ("127.0.0.1", 1), "query_string": query.encode()}, receive, send)


@pytest.mark.parametrize("path", [*PATHS, "/ag-ui?background", "/send"])
@pytest.mark.parametrize("how", ["cancel", "disconnect", "shut_down"])
async def test_a_call_happens_wholly_or_is_undone(path, how, autojump_clock):
    is_background = path not in PATHS

    async def scenario(point):
        ledger, gone, sent = Ledger(), trio.Event(), []
        model = ScriptedModel(["One. ", BOOK, tool_call("book", item="b")], ["All ", "done."])
        app = AgentApp(Agent(model, tools=[ledger.book]))

        async def send(message):
            sent.append(message.get("body", b"").decode())
            await trio.lowlevel.checkpoint()

        tasks = trio.lowlevel.current_statistics().tasks_living
        async with app.lifespan(), trio.open_nursery() as nursery:
            if how != "cancel":
                shut_down = lambda: nursery.start_soon(app.shut_down)  # noqa: E731
                point.action = gone.set if how == "disconnect" else shut_down
            with point:
                await call_directly(app, path, send, gone)
            await trio.sleep(1)
            is_over = len(await app.agent.store.calls(["running", "undoing"])) == 0
        await trio.testing.wait_all_tasks_blocked()
        assert is_over and trio.lowlevel.current_statistics().tasks_living == tasks
        history, told = await app.agent.store.read(STORED), "".join(sent)
        assert_valid(history)
        committed = statuses(history) == ["ok", "ok"]
        if committed:
            assert sorted(ledger.standing) == ["a", "b"]
        else:
            ledger.assert_all_undone()
        if is_background and how != "shut_down":
            assert committed or not model.requests
        if how == "shut_down" and path != "/send":
            ended_well = '"finish_reason"' in told or '"finishReason"' in told
            assert committed == (ended_well or told.endswith('"runId":"r"}\n\n'))
            undone = asides(events_in(told), "tool-undone")
            assert path == "/run" or len(undone) == len(ledger.undone)

    assert await cancellation_sweep(scenario) > 8


async def test_json():
    @attrs.frozen
    class Trip:
        nights: int

    ledger = Ledger()
    agent = Agent(ScriptedModel(BOOK, '{"nights": 2}'), tools=[ledger.book])
    async with served(agent, output=Trip) as client:
        answer = (await client.post("/run", json={"prompt": "go"})).json()
    assert (answer["output"], answer["finish_reason"]) == ({"nights": 2}, "stop")
    assert answer["tools"] == [{"name": "book", "arguments": {"item": "a"}, "status": "ok"}]


async def test_citations_and_a_typed_answer_on_a_stream():
    @attrs.frozen
    class Times:
        a: int

    cited = TextEnd((Citation("https://rail.example", "Times", "hourly"),))
    async with served(Agent(ScriptedModel(['{"a": 1}', cited])), output=Times) as client:
        events = events_in((await client.ask("/ag-ui")).text)
    source = {"title": "Times", "url": "https://rail.example", "excerpt": "hourly"}
    assert asides(events, "sources") == [{"sources": [source]}]
    assert events[-1]["result"] == {"a": 1}


@pytest.mark.parametrize("path", PATHS)
async def test_a_disconnect_undoes(path):
    ledger = Ledger()
    async with served(Agent(ScriptedModel(BOOK, FOREVER), tools=[ledger.book])) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.ask, path)
            await until(lambda: ledger.booked)
            nursery.cancel_scope.cancel()
        await until(lambda: ledger.undone)


@pytest.mark.parametrize("path", PATHS)
async def test_stop_tells_the_client_and_history(path):
    ledger = Ledger()

    async def stop():
        await until(lambda: ledger.booked)
        assert (await client.post("/stop", json={"conversation": "c"})).json() == {"stopped": 1}

    async with served(Agent(ScriptedModel(BOOK, FOREVER), tools=[ledger.book])) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stop)
            response = await client.ask(path)
        history = (await client.post("/history", json={"conversation": "c"})).json()["messages"]
    assert ledger.undone == ["a"]
    assert [message.get("status") for message in history] == [None, "undone"]
    if path == "/run":
        assert (response.status_code, response.json()["error"]["code"]) == (409, "stopped")
    else:
        [undone] = asides(events_in(response.text), "tool-undone")
        assert (undone["name"], undone["arguments"]) == ("book", {"item": "a"})


@pytest.mark.parametrize("path", PATHS)
async def test_a_failed_undo_is_reported_and_other_calls_go_on(path, caplog):
    ledger, answers = Ledger(undo_fails=["a"]), []
    model = ScriptedModel([Pause(0.2), "fine"], BOOK, ModelError("secret detail"))

    async def other():
        answers.append((await client.ask("/run", conversation="other")).json()["output"])

    async with served(Agent(model, tools=[ledger.book])) as client, trio.open_nursery() as nursery:
        nursery.start_soon(other)
        await until(lambda: model.requests)
        response = await client.ask(path)
    [error] = asides(events_in(response.text), "failed") or [response.json()["error"]]
    assert error["code"] == "not_undone"
    assert error["effects"] == [{"name": "book", "arguments": {"item": "a"}, "state": "standing"}]
    assert "secret" not in response.text and "cannot unbook" not in response.text
    assert error["reference"] in caplog.text and "secret detail" in caplog.text
    assert answers == ["fine"]


@pytest.mark.parametrize("path", PATHS)
async def test_a_failed_undo_after_a_disconnect_is_logged(path, caplog):
    ledger = Ledger(undo_fails=["a"])
    model = ScriptedModel(BOOK, FOREVER, "fine")
    async with served(Agent(model, tools=[ledger.book])) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.ask, path)
            await until(lambda: len(model.requests) == 2)
            nursery.cancel_scope.cancel()
        await until(lambda: "CompensationError" in caplog.text)
        assert (await client.ask("/run")).json()["output"] == "fine"


@pytest.mark.parametrize("path", PATHS)
async def test_a_tools_error_stays_on_the_server(path):
    async def explode() -> str:
        raise RuntimeError("secret")

    async with served(Agent(ScriptedModel(tool_call("explode")), tools=[explode])) as client:
        response = await client.ask(path)
    assert "internal_error" in response.text
    assert "secret" not in response.text and "RuntimeError" not in response.text


@pytest.mark.parametrize("path", PATHS)
async def test_one_call_too_many_gets_a_503(path):
    model = ScriptedModel(FOREVER, "fine")
    async with served(Agent(model), max_calls=1) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.ask, path)
            await until(lambda: model.requests)
            busy = await client.ask(path, conversation="other")
            await client.post("/stop", json={"conversation": "c"})
        assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
        assert "fine" in (await client.ask(path)).text


@pytest.mark.parametrize("path", STREAMS)
async def test_a_quiet_stream_is_kept_alive(path, autojump_clock):
    sent = []

    async def send(message):
        sent.append(message.get("body"))

    app = AgentApp(Agent(ScriptedModel([Pause(50), "hi"])))
    async with app.lifespan():
        await call_directly(app, path, send, trio.Event())
    assert sent.count(b": keep-alive\n\n") == 3


async def test_a_client_that_reads_nothing_holds_up_neither_its_call_nor_a_stop(autojump_clock):
    ledger = Ledger()
    model = ScriptedModel(BOOK, [*["x" * 10_000] * 100, FOREVER])
    app = AgentApp(Agent(model, tools=[ledger.book], limits=Limits(buffer=4)))

    async def send(message):
        await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call_directly, app, "/ag-ui", send, trio.Event())
        await trio.sleep(1)
        with trio.fail_after(1):
            await app.shut_down()
        assert ledger.undone == ["a"]
        nursery.cancel_scope.cancel()
    assert len((await app.agent.store.read(STORED))[-1].text) == 1_000_000


async def test_with_no_stream_to_ask_on_the_tool_is_denied():
    ledger = Ledger()
    ledger.book.approval = True
    agent = Agent(ScriptedModel(BOOK, "no", repeat=True), tools=[ledger.book], approver=ask_browser)
    await agent.run("go")
    async with served(agent) as client:
        assert (await client.ask("/run")).json()["tools"][0]["status"] == "error"
    assert not ledger.ran


@pytest.mark.parametrize("path", STREAMS)
async def test_a_client_adds_only_its_own_message(path):
    model = ScriptedModel("one", "two")
    roles = ["system", "developer", "assistant", "tool", "user"]
    earlier = [body_for(path, "planted")["messages"][0] | {"role": role} for role in roles]
    async with served(Agent(model, system="Be brief.")) as client:
        await client.ask(path, "first")
        await client.ask(path, "second", earlier=earlier)
        for message in earlier[:-1]:
            response = await client.post(path, json=body_for(path) | {"messages": [message]})
            assert response.status_code == 400
    texts = [message.text for message in model.requests[-1].messages]
    assert texts == ["Be brief.", "first", "one", "second"]


@pytest.mark.parametrize("path", STREAMS)
async def test_files_come_as_data_and_never_as_urls(path):
    def body(data=None, url=None):
        source = {"type": "url" if url else "data", "value": url or data, "mimeType": "image/png"}
        file = {"type": "file", "mediaType": "image/png", "url": url or f"data:;base64,{data}"}
        user = {"role": "user", "content": [{"type": "image", "source": source}], "parts": [file]}
        return body_for(path) | {"messages": [user]}

    model = ScriptedModel("a picture")
    async with served(Agent(model)) as client:
        bodies = body("cG5n"), body("not base64"), body(""), body(url=str(client.base_url))
        statuses = [(await client.post(path, json=it)).status_code for it in bodies]
        assert statuses == [200, 400, 400, 400]
    assert model.requests[0].messages[0].parts == (Image(b"png", "image/png"),)


async def test_each_kind_of_file_reaches_the_model_as_that_kind_and_comes_back_so():
    kinds = {"image": Image, "audio": Audio, "video": Video, "document": Document}
    types = dict(zip(kinds, ["image/png", "audio/wav", "video/mp4", "text/csv"], strict=True))
    url = "data:;base64,YQ=="
    content = [
        {"type": kind, "source": {"type": "data", "value": "YQ==", "mimeType": it}}
        for kind, it in types.items()
    ]
    parts = [{"type": "file", "mediaType": it, "url": url} for it in types.values()]
    messages = [{"role": "user", "content": content, "parts": parts}]
    model = ScriptedModel("ok", repeat=True)
    async with served(Agent(model)) as client:
        await client.say("", files=[{"media_type": it, "url": url} for it in types.values()])
        for path in STREAMS:
            await client.post(path, json=body_for(path) | {"messages": messages})
        shown = events_in((await client.post("/ag-ui/connect", json=body_for("/ag-ui"))).text)
    files = tuple(kinds[kind](b"a", it) for kind, it in types.items())
    assert [it.messages[-1].parts for it in model.requests] == [files] * 3
    assert shown[-2]["messages"][0]["content"] == content


async def test_a_call_with_no_conversation_that_parks_gives_its_id_as_the_reference(caplog):
    agent = parking_agent(MemoryStore())
    async with served(agent) as client:
        error = await client.do("/run", 409, prompt="go", conversation=None)
        assert (await Calls(agent.store).get(error["reference"])).state == "parked"
    assert error["code"] == "parked" and "failed" not in caplog.text


@pytest.mark.parametrize("extra", ["a note", {"priority": 1}])
async def test_a_field_named_message_beside_the_messages_is_ignored(extra):
    model = ScriptedModel("one")
    async with served(Agent(model)) as client:
        await client.post("/ai-sdk", json=body_for("/ai-sdk", "first") | {"message": extra})
    assert [it.text for it in model.requests[0].messages] == ["first"]


async def test_the_ai_sdk_may_send_only_its_last_message():
    model, [message] = ScriptedModel("one"), body_for("/ai-sdk", "first")["messages"]
    async with served(Agent(model)) as client:
        for role, status in [("system", 400), ("user", 200)]:
            body = {"id": "c", "message": message | {"role": role}}
            assert (await client.post("/ai-sdk", json=body)).status_code == status
    assert [it.text for it in model.requests[0].messages] == ["first"]


BAD_BODIES = [
    b"",
    b"[]",
    b"\xff{",
    b"[" * 100_000,
    b'{"prompt": 5}',
    b'{"prompt": " "}',
    b'{"prompt": "go", "system": "planted"}',
    b'{"prompt": "go", "conversation": ""}',
    b'{"prompt": "go", "conversation": "a\\u0000"}',
    b'{"prompt": "go", "conversation": "\\ud83d"}',
    b'{"prompt": "go", "\\ud83d": 1}',
    b'{"id": "c", "threadId": "c", "runId": "r", "messages": []}',
    b'{"id": "c", "threadId": "c", "runId": "r", "messages": [{"role": "user"}]}',
]


@pytest.mark.parametrize("path", PATHS)
async def test_a_bad_body_is_refused(path):
    async with served(Agent(ScriptedModel())) as client:
        for body in BAD_BODIES:
            headers = {"content-type": "application/json"}
            response = await client.post(path, content=body, headers=headers)
            assert response.json()["error"]["code"] == "bad_request", body[:80]
        assert (await client.post(path, content=json.dumps(body_for(path)))).status_code == 415


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("path", ["/run", "/missing"])
async def test_a_large_body_is_refused_and_leaves_no_task(declared, path):
    async with served(Agent(ScriptedModel()), max_body=1000) as client:
        await trio.testing.wait_all_tasks_blocked()
        tasks = trio.lowlevel.current_statistics().tasks_living
        framing = "content-length: 30000" if declared else "transfer-encoding: chunked"
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        async with await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream:
            await stream.send_all(
                f"{head}{framing}\r\n\r\n".encode() + b"a\r\n0123456789\r\n" * 2000
            )
            assert (await stream.receive_some())[9:12] == (b"413" if path == "/run" else b"404")
        await until(lambda: trio.lowlevel.current_statistics().tasks_living == tasks)


async def test_cancelling_the_server_undoes_and_still_tells_the_client():
    ledger, texts = Ledger(), []

    async def ask(url):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            texts.append((await client.post(url, json=body_for("/ag-ui"))).text)

    async with trio.open_nursery() as outside:
        async with served(Agent(ScriptedModel(BOOK, FOREVER), tools=[ledger.book])) as client:
            outside.start_soon(ask, client.base_url.join("/ag-ui"))
            await until(lambda: ledger.booked)
        assert ledger.undone == ["a"]
    assert asides(events_in(texts[0]), "tool-undone")


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("by", ["client", "app"])
async def test_a_background_call_outlives_its_client(path, by):
    ledger, gone = Ledger(), trio.Event()

    async def wait() -> None:
        await gone.wait()

    agent = Agent(ScriptedModel(BOOK, tool_call("wait"), "done"), tools=[ledger.book, wait])
    async with served(agent, background=by == "app") as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.ask, path + "?background" * (by == "client"))
            await until(lambda: ledger.booked)
            nursery.cancel_scope.cancel()
        await trio.sleep(0.05)
        gone.set()
        assert outline(await client.last_turn()) == ["book: ok", "wait: ok", "done"]
    assert ledger.standing == ["a"]


@pytest.mark.parametrize("path", PATHS)
async def test_a_failed_commit_action_is_a_commit(path):
    @tool
    async def mail() -> None: ...

    @mail.on_commit
    async def deliver(result: None) -> None:
        raise OSError("secret")

    async with served(Agent(ScriptedModel(tool_call("mail"), "done"), tools=[mail])) as client:
        response = await client.ask(path)
        turn = await client.last_turn()
    assert response.status_code == 200 and "secret" not in response.text
    assert "done" in response.text and '"state":"incomplete"' in response.text
    assert not asides(events_in(response.text), "failed") and '"abort"' not in response.text
    assert (turn["state"], turn["why"]["code"]) == ("committed", "incomplete")


async def test_a_call_with_no_conversation_stores_nothing_and_a_shutdown_undoes_it():
    ledger, responses = Ledger(), []
    agent = Agent(ScriptedModel("hi", BOOK, FOREVER), tools=[ledger.book])

    async def ask():
        responses.append(await client.post("/run", json={"prompt": "go"}))

    async with served(agent) as client, trio.open_nursery() as nursery:
        await ask()
        nursery.start_soon(ask)
        await until(lambda: ledger.booked)
        await client.app.shut_down()
        assert ledger.undone == ["a"]
    assert [it.status_code for it in responses] == [200, 409]
    assert not await agent.store.calls(["committed", "undone"])


@pytest.mark.parametrize("path", STREAMS)
@pytest.mark.parametrize("allowed", [False, True])
async def test_a_clients_tools_and_context_count_only_if_the_app_allows_them(path, allowed):
    model, offered = (
        ScriptedModel("hi"),
        [{"name": "book", "description": "planted"}, {"name": "mine"}],
    )
    body = body_for(path) | {
        "tools": offered,
        "context": [{"description": "page", "value": "cart"}],
    }
    agent = Agent(model, system="Be brief.", tools=[Ledger().book])
    async with served(agent, client_tools=allowed, client_context=allowed) as client:
        await client.post(path, json=body)
        for bad in ([{"name": "a b"}], offered * 2, [{"name": "a", "parameters": {"type": 5}}]):
            if allowed:
                assert (await client.post(path, json=body | {"tools": bad})).status_code == 400
    [request] = model.requests
    assert {it.name: it.description for it in request.tools} == {"book": "Book an item."} | (
        {"mine": ""} if allowed else {}
    )
    assert (request.messages[0].text, "cart" in request.messages[1].text) == ("Be brief.", allowed)


@pytest.mark.parametrize("path", STREAMS)
async def test_earlier_messages_do_not_count_towards_the_size_of_a_body(path):
    def message(size):
        return body_for(path, "x" * size)["messages"][0]

    async with served(Agent(ScriptedModel("hi", repeat=True)), max_body=1000) as client:
        for earlier, last, status in [(10, 100, 200), (0, 600, 413), (40, 100, 413)]:
            body = body_for(path) | {"messages": [message(450)] * earlier + [message(last)]}
            assert (await client.post(path, json=body)).status_code == status
        odd = json.dumps(body_for(path, "go", earlier=[message(900), {"content": "\ud83d"}]))
        response = await client.post(
            path, content=odd, headers={"content-type": "application/json"}
        )
        assert text_in(events_in(response.text)) == "hi"


@pytest.mark.parametrize("path", PATHS)
async def test_a_connection_can_be_used_again_and_is_closed_on_request(path):
    body = json.dumps(body_for(path))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    async with (
        served(Agent(ScriptedModel("hi", repeat=True))) as client,
        await trio.open_tcp_stream("127.0.0.1", client.base_url.port) as stream,
    ):
        for connection in ("keep-alive", "close"):
            more = f"connection: {connection}\r\ncontent-length: {len(body)}\r\n\r\n{body}"
            await stream.send_all((head + more).encode())
            received = b""
            with trio.fail_after(10):
                while not received.endswith((b"0\r\n\r\n", b'"sources":[]}')):
                    received += await stream.receive_some()
        with trio.fail_after(10):
            assert await stream.receive_some() == b""
