"""`LocalModel` with its real worker process, around a fake engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from trio_agents import (
    Agent,
    ChatRequest,
    ContextLengthError,
    IncompleteAnswerError,
    ModelConnectionError,
    ModelError,
    ModelSettings,
    Usage,
    UserMessage,
    tool,
)
from trio_agents.cli import main
from trio_agents.providers import LocalModel
from trio_agents.testing import cancellation_sweep

FAKES = str(Path(__file__).with_name("fakes"))


@pytest.fixture(autouse=True)
def fake_engine(monkeypatch):
    monkeypatch.syspath_prepend(FAKES)
    monkeypatch.setenv("PYTHONPATH", FAKES)


@pytest.fixture
def folder(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).write_text("<|im_start|>")
    return tmp_path


def asking(text):
    return ChatRequest([UserMessage(text)])


def assert_gone(folder):
    with pytest.raises(ProcessLookupError):
        os.kill(int((folder / "pid").read_text()), 0)


async def test_answers_and_errors(folder):
    async with LocalModel(folder, settings=ModelSettings(temperature=0.5)) as model:
        response = await model.chat(asking("hi"))
        assert (response.text, response.finish_reason) == ("Done.", "stop")
        assert response.usage == Usage(7, 3)
        assert (await model.chat(asking("temperature"))).text == "0.5"
        with pytest.raises(IncompleteAnswerError):
            await Agent(model).run("cut off")
        with pytest.raises(ContextLengthError, match=r"8192$"):
            async with model.stream(asking("too long")):
                pytest.fail("entry must raise")
    assert_gone(folder)


async def test_leaving_a_stream_frees_the_engine_for_the_next_request(folder):
    async with LocalModel(folder) as model:
        async with model.stream(asking("for ever")) as chunks:
            assert (await anext(chunks)).text.startswith("more")
        with trio.fail_after(20):
            assert (await model.chat(asking("hi"))).text == "Done."


async def test_the_first_requests_share_one_load(folder):
    model, answers = LocalModel(folder), []

    async def ask():
        answers.append((await model.chat(asking("hi"))).text)

    async with trio.open_nursery() as nursery:
        for _ in range(50):
            nursery.start_soon(ask)
    await model.aclose()
    assert answers == ["Done."] * 50
    assert_gone(folder)


async def test_cancelling_the_load_ends_the_process(folder):
    (folder / "slow").touch()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(LocalModel(folder).__aenter__)
        while not (folder / "loading").exists():  # noqa: ASYNC110
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()
    assert_gone(folder)


async def test_a_worker_that_dies_is_an_error(folder):
    async with LocalModel(folder) as model:
        with pytest.raises(ModelConnectionError, match="memory is short"):
            await model.chat(asking("die"))


async def test_the_port_answers_nothing_without_the_token(folder):
    async with LocalModel(folder) as model:
        address = model._engine._address
        async with await trio.open_tcp_stream("127.0.0.1", address["port"]) as stream:
            await stream.send_all(b"0" * len(address["token"]))
            assert await stream.receive_some() == b""


async def test_sweep(folder):
    async def scenario(point):
        booked = []

        @tool
        async def book(city: str) -> str:
            booked.append(city)
            return city

        @book.compensate
        async def unbook(result):
            booked.remove(result)

        result = None
        with point:
            result = await Agent(model, tools=[book]).run("book")
        assert booked == (["Oslo"] if result else [])

    async with LocalModel(folder) as model:
        assert await cancellation_sweep(scenario) > 5


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("killed", "", "memory is short"),
        ("tokenizer.json", "{}", "not a ChatML model"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "model-1.safetensors"}}', "lacks"),
    ],
)
async def test_a_model_that_cannot_load_says_why(folder, file, text, message):
    (folder / file).write_text(text)
    with pytest.raises(ModelError, match=message):
        await LocalModel(folder).__aenter__()


@pytest.mark.parametrize(
    ("free", "message"),
    [("2e9", "needs 6.3 GB, and 2.0 GB is free"), ("9e9", "downloaded: Connection refused.")],
)
def test_the_command_names_other_models(monkeypatch, capsys, free, message):
    monkeypatch.setenv("FAKE_FREE_BYTES", free)
    assert main(["demo"]) == 3
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and "--model openai:NAME" in line and "--model scripted" in line


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    assert main(["demo"]) == 2
    said = capsys.readouterr().err
    assert 'pip install ".[local]"' in said and "--model scripted" in said


async def test_threads_share_one_worker_until_the_last_leaves(folder):
    async def ask():
        async with model:
            return (await model.chat(asking("hi"))).text

    async def in_a_thread():
        answers.append(await trio.to_thread.run_sync(trio.run, ask))

    answers = []
    async with LocalModel(folder) as model:
        worker = (folder / "pid").read_text()
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(in_a_thread)
        assert [*answers, await ask()] == ["Done."] * 4
        assert (folder / "pid").read_text() == worker
    assert_gone(folder)
    assert await ask() == "Done."


def test_a_forked_child_asks_its_parents_worker_and_leaves_it_running(folder):
    program = """
import os, sys, trio, warnings
from trio_agents import Agent
from trio_agents.providers import LocalModel
warnings.simplefilter("ignore")
agent = Agent(model := LocalModel(sys.argv[1], progress=False))
def ask():
    print(agent.run_sync("hi").output, open(sys.argv[1] + "/pid").read(), flush=True)
ask()
if not os.fork():
    ask()
    trio.run(model.aclose)
    os._exit(0)
os.wait()
ask()
trio.run(model.aclose)
"""
    said = subprocess.check_output([sys.executable, "-c", program, folder], text=True, timeout=60)
    first, *others = said.splitlines()
    assert (first[:5], others) == ("Done.", [first] * 2)
