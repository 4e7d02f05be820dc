from tests.support.protocols import CHAT
from tests.support.server import reply
from trio_agents import ChatRequest, UserMessage


async def test_half_a_surrogate_pair_in_a_refusal_is_mended():
    async with CHAT.served(reply({"choices": [{"message": {"refusal": "\ud83d"}}]})) as (_, model):
        assert (await model.chat(ChatRequest([UserMessage("go")]))).refusal == "\ufffd"
