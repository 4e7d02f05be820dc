"""`trio-agents check`."""

import json

import pytest
import trio

from tests.support.protocols import ANTHROPIC, CHAT
from tests.support.server import STALL, reply, serve
from trio_agents.cli import main


def capable(sent):
    text = sent.body.decode()
    if "Warehouse" in text:
        usage = {"input_tokens": 9, "cache_read_input_tokens": 2000 * ("cache_control" in text)}
        return reply(ANTHROPIC.whole("no", []) | {"usage": usage})
    if "get_weather" in text and "31 degrees" not in text:
        return ANTHROPIC.answer(calls=[("get_weather", {"city": "Paris"})])(sent)
    if "json_schema" in text:
        return ANTHROPIC.answer('{"city": "Paris", "degrees": 31}')(sent)
    if "adaptive" in text:
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
        return reply(
            {"content": [thought, {"type": "text", "text": "Yes."}], "stop_reason": "end_turn"}
        )
    if sent.json.get("stream"):
        first, *rest = ANTHROPIC.events(["1, ", "2"], [])
        return ANTHROPIC.stream(first, *rest)
    return ANTHROPIC.answer("Paris is red, at 31.")(sent)


async def check(server, capsys, spec, *options):
    code = await trio.to_thread.run_sync(main, ["check", spec, "--base-url", server.url, *options])
    return code, capsys.readouterr()


async def test_a_model_that_does_it_all(capsys):
    async with serve(capable) as server:
        code, said = await check(server, capsys, "anthropic:claude-sonnet-5-6")
    head, *rows, total = said.out.splitlines()
    assert (code, head.split()[:2]) == (0, ["check", "result"])
    assert [row[25:27] for row in rows] == ["ok"] * 7
    assert "2000 of 2009 tokens were cached" in rows[-1]
    assert int(total.split()[1]) == sum(int(row[37:46]) for row in rows) > 4000


async def test_each_failure_has_its_cause_and_stops_no_other_check(capsys):
    def weak(sent):
        if b"Count from" in sent.body:
            return [STALL]
        if b"image_url" in sent.body:
            return reply({"error": {"message": "no \x1b[2J\npictures"}}, 400)
        return CHAT.answer("Paris")(sent)

    async with serve(weak) as server:
        code, said = await check(server, capsys, "groq:qwen/qwen3-32b", "--json", "--timeout", "1")
    rows = {row["check"]: (row["result"], row["detail"]) for row in json.loads(said.out)}
    assert code == 1
    assert rows["text"] == ("ok", "")
    assert rows["streaming"] == ("failed", "no answer in 1 s")
    assert rows["tool round"] == ("failed", "it answered without calling the tool")
    assert rows["image"] == ("failed", "ModelError: HTTP 400: no pictures")
    assert (rows["thinking"][0], rows["caching"][0]) == ("unsupported", "not seen")


@pytest.mark.parametrize("status", [401, 404])
async def test_a_wrong_key_or_name_ends_it_at_once(capsys, status):
    async with serve(reply({"error": {"message": "no such thing"}}, status)) as server:
        code, said = await check(server, capsys, "openai:m")
    assert (code, said.out, len(server.requests)) == (3, "", 1)
    assert "no such thing" in said.err
