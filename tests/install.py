"""Runs an agent from a wheel and from a git URL, away from the checkout.

With `--extras`, it also installs each extra alone, and imports what that extra is for.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAM = """
from trio_agents import Agent
from trio_agents.providers import OpenAIChat
from trio_agents.testing import ScriptedModel, tool_call

def add(a: int, b: int) -> int:
    return a + b

model = ScriptedModel(tool_call("add", a=1, b=2), lambda request: request.messages[-1].text)
assert Agent(model, tools=[add]).run_sync("1 + 2?").output == "3"
"""
USES = {
    "azure": "from trio_agents.providers import EntraToken; EntraToken(); import azure.identity",
    "bedrock": "from trio_agents.providers import Bedrock; Bedrock('m', region='us-east-1')",
    "local": "from trio_agents.providers import LocalModel; LocalModel(); import mistralrs",
    "mcp": "from trio_agents.mcp import *",
    "ocr": "from trio_agents.rag import ingest; import rapidocr",
    "otel": "from trio_agents.otel import *",
    "postgres": "from trio_agents.stores import PostgresStore; PostgresStore('dbname=unused')",
    "prices": "import genai_prices",
    "rag": "from trio_agents.rag import LocalEmbeddings, LocalReranker, SQLiteIndex, ingest",
    "temporal": "from trio_agents.temporal import *",
    "vertex": "from trio_agents.providers import GoogleToken; GoogleToken()",
    "web": "from trio_agents.web import *",
}


def check(requirement, program):
    with tempfile.TemporaryDirectory() as folder:
        for command in (
            [sys.executable, "-m", "uv", "venv", "-q", "-p", sys.executable, "env"],
            [sys.executable, "-m", "uv", "pip", "install", "-q", "-p", "env", requirement],
            ["env/bin/python", "-W", "error", "-c", program],
            ["env/bin/trio-agents", "demo", "--model", "scripted"],
        ):
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    print(f"works: {requirement}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as built:
        subprocess.run([sys.executable, "-m", "uv", "build", "-q", "-o", built, ROOT], check=True)
        [wheel] = Path(built).glob("*.whl")
        check(str(wheel), PROGRAM)
        check(f"git+{ROOT.as_uri()}", PROGRAM)
        for extra, use in USES.items() if "--extras" in sys.argv else ():
            check(f"{wheel}[{extra}]", PROGRAM + use)
