"""The example in docs/examples, on a scripted server."""

import os
import sys
from pathlib import Path

import trio

from tests.files.support import snapshot
from tests.support.openai_chat import answer
from tests.support.server import serve

PROGRAM = Path(__file__).parents[2] / "docs/examples/coding_agent.py"
TEST = """
import unittest, sums

class Sums(unittest.TestCase):
    def test_add(self):
        self.assertEqual(sums.add(2, 3), 5)
"""


async def test_edits_stand_only_if_the_tests_pass_and_can_be_taken_back(root):
    def respond(request):
        last = request.json["messages"][-1]
        if last["role"] == "tool" or "tests fail" in last["content"]:
            return answer("Fixed.")(request)
        edit = {"path": "sums.py", "old": "a - b", "new": last["content"]}
        return answer(calls=[("edit_file", edit)])(request)

    async def run(task):
        settings = {"MODEL": "openai:m", "BASE_URL": server.url, "OPENAI_API_KEY": "none"}
        done = await trio.run_process(
            [sys.executable, PROGRAM, root, task],
            cwd=root.parent,
            env=os.environ | settings,
            capture_stdout=True,
            check=False,
        )
        return done.returncode, done.stdout.decode()

    (root / "sums.py").write_text("def add(a, b):\n    return a - b\n")
    (root / "test_sums.py").write_text(TEST)
    before = snapshot(root)
    async with serve(respond) as server:
        code, out = await run("a * b")
        assert (code, snapshot(root)) == (1, before) and "+    return a * b" in out
        code, out = await run("a + b")
        assert code == 0 and out.endswith("-    return a - b\n+    return a + b\nFixed.\n")
        assert "a + b" in (root / "sums.py").read_text()
        assert await run("undo") == (0, "Changes taken back: 1\n")
    assert snapshot(root) == before
