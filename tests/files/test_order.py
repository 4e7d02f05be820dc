"""The tools of one round act in the order in which the model asked for them."""

from tests.files.support import agent_on, writing
from trio_agents.testing import tool_call


async def test_a_file_is_read_and_moved_before_it_is_written_again(root):
    for number in range(12):  # Trio starts tasks in a random order.
        (root / "todo").write_text("old")
        reading = tool_call("read_file", path="todo")
        moving = tool_call("move_file", source="todo", destination=str(number))
        round = [reading, reading, moving, writing("todo", "new"), reading]
        result = await agent_on(root, round, "Done.").run("go")
        told = [it.message.text for it in result.tool_executions]
        assert (told[:2], told[-1]) == (["old", "old"], "new")
        assert ((root / str(number)).read_text(), (root / "todo").read_text()) == ("old", "new")
