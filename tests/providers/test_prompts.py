"""What is no prompt is refused, and never sent as something else."""

import pytest

from trio_agents import Agent
from trio_agents.testing import ScriptedModel


async def test_a_dict_is_not_sent_as_its_keys():
    model = ScriptedModel("ok")
    with pytest.raises(TypeError, match="not dict"):
        await Agent(model).run({"role": "user", "content": "hi"})
    assert not model.requests
