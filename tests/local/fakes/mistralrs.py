"""Stands in for the engine in the worker process. The prompt's last user turn says what it does."""

import itertools
import os
import time
from pathlib import Path
from types import SimpleNamespace

ChatCompletionRequest = SimpleNamespace
Which = SimpleNamespace(Plain=SimpleNamespace)

CALL = '<tool_call>[{"name": "book", "arguments": {"city": "Oslo"}}]</tool_call>'


def _chunk(text, finish=None):
    choice = SimpleNamespace(delta=SimpleNamespace(content=text), finish_reason=finish)
    usage = SimpleNamespace(prompt_tokens=7, completion_tokens=3) if finish else None
    return SimpleNamespace(choices=[choice], usage=usage)


class Runner:
    def __init__(self, which, **options):
        folder = Path(which.model_id)
        (folder / "pid").write_text(str(os.getpid()))
        if (folder / "slow").exists():
            (folder / "loading").touch()
            time.sleep(600)
        if (folder / "killed").exists():
            os._exit(137)

    def send_chat_completion_request(self, request):
        said = request.messages.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        if said == "too long":
            raise ValueError("Prompt sequence length is greater than 8192, perhaps consider...")
        if said == "die":
            os._exit(137)
        if said == "for ever":
            for _ in itertools.count():
                time.sleep(0.001)
                yield _chunk("more ")
        text = {"book": f"On it. {CALL}", "temperature": str(request.temperature)}.get(
            said, "Done."
        )
        for at in range(0, len(text), 9):
            yield _chunk(text[at : at + 9])
        yield _chunk("", "length" if said == "cut off" else "stop")
