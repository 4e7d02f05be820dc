"""A coding agent whose edits stand only if the project's tests then pass.

python coding_agent.py FOLDER "Fix the failing test."
python coding_agent.py FOLDER undo

MODEL and BASE_URL choose the model. The tests run code that the model has written, with your
rights, so use a container for a model or a project that you do not trust.
"""

import os
import subprocess
import sys

import trio

from trio_agents import Agent, TrioAgentsError, cancel_on_signals, events
from trio_agents.files import FileTools
from trio_agents.guardrails import Reprompt
from trio_agents.providers import open_model
from trio_agents.stores import SQLiteStore

SYSTEM = "You are a programmer. Read a file before you edit it, and change no more than is needed."


async def main(folder: str, task: str) -> None:
    files = FileTools(folder)
    conversation = str(files.root)

    async def tests_pass(answer, invocation) -> Reprompt | None:
        command = [sys.executable, "-B", "-m", "unittest"]
        tests = await trio.run_process(
            command, cwd=files.root, capture_stdout=True, stderr=subprocess.STDOUT, check=False
        )
        output = tests.stdout.decode(errors="replace")[-4000:]
        return Reprompt(f"The tests fail:\n{output}") if tests.returncode else None

    name, url = os.environ.get("MODEL", "openai:gpt-4o-mini"), os.environ.get("BASE_URL")
    with cancel_on_signals():
        async with open_model(name, base_url=url) as model, SQLiteStore("coding.db") as store:
            agent = Agent(
                model, system=SYSTEM, tools=[files], output_validator=tests_pass, store=store
            )
            await agent.recover()  # A run that was killed is undone first.
            if task == "undo":
                rewound = await agent.rewind(conversation)
                return print(f"Changes taken back: {len(rewound.undone)}")
            async with agent.stream(task, conversation=conversation) as stream:
                async for event in stream:
                    if isinstance(event, events.ToolProgress):
                        print(event.progress)
            print(stream.output)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        trio.run(main, *sys.argv[1:])
    except TrioAgentsError as error:
        sys.exit(str(error))
