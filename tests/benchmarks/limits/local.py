"""`LocalModel`, on its default model's real weights but for the check of memory."""

import os
from pathlib import Path

from pytest import raises

import trio_agents as ta
from trio_agents.providers import LocalModel

from .trials import row

REAL = {"slow": True, "gigabytes": 12, "cpu_seconds": 3600, "wall_seconds": 3600}


@row("`LocalModel` prompt", **REAL)
async def _():
    async with LocalModel(progress=False) as model:
        for words in (8200, 10**6):
            with raises(ta.ContextLengthError):
                await ta.Agent(model).run("word " * words)


@row("`LocalModel` answer", **REAL)
async def _():
    # A grammar with no end, so that the model cannot stop by itself.
    endless = {"grammar": 'start: (" a" | " I") start', "grammar_type": "lark"}
    async with LocalModel(progress=False, settings=ta.ModelSettings(extra_body=endless)) as model:
        with raises(ta.IncompleteAnswerError) as caught:
            await ta.Agent(model).run("Go on.")
    assert len(caught.value.text) in range(2048, 2 * 2048 + 1)


@row("`LocalModel` free memory", slow=True)
async def _():
    import psutil

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        Path(name).write_text("<|im_start|>")  # noqa: ASYNC240
    # A sparse file, which takes no room.
    os.truncate("model.safetensors", int(psutil.virtual_memory().available / 1.6))
    with raises(ta.ModelError, match="memory is short"):
        await ta.Agent(LocalModel(".", progress=False)).run("go")
