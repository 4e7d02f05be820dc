"""SIGTERM and SIGHUP undo what is running, in a program and in the commands."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import trio

from trio_agents import cancel_on_signals

pty = pytest.importorskip("pty")

PROGRAM = """
import pathlib, subprocess, sys, trio
from trio_agents import Agent, cancel_on_signals, tool
from trio_agents.testing import Pause, ScriptedModel, tool_call

@tool
async def book() -> None:
    pathlib.Path("seat").touch()

@book.compensate
async def unbook(result):
    pathlib.Path("undoing").touch()
    while not pathlib.Path("go on").exists():
        await trio.sleep(0.01)
    if "child" in sys.argv:
        await trio.run_process(["echo", "unbooking"])
    print("unbooking", flush=True)
    print("unbooking", file=sys.stderr)
    pathlib.Path("seat").unlink()

async def main():
    with cancel_on_signals() as scope:
        await Agent(ScriptedModel(tool_call("book"), Pause(600)), tools=[book]).run("Book.")
    return 128 + scope.received

sys.exit(trio.run(main))
"""


def wait_for(path):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, path
        time.sleep(0.01)


@contextmanager
def booked(folder, *words, hangup=signal.SIG_DFL, output=subprocess.DEVNULL):
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, *words],
        cwd=folder,
        stdout=output,
        stderr=output,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, hangup),
    ) as process:
        try:
            wait_for(folder / "seat")
            yield process
        finally:
            process.kill()


def exit_code(process, folder):
    (folder / "go on").touch()
    code = process.wait(60)
    assert not (folder / "seat").exists()
    return code


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_undoes_the_call_and_more_of_them_do_not_cut_that_short(tmp_path, number):
    with booked(tmp_path) as process:
        process.send_signal(number)
        wait_for(tmp_path / "undoing")
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGHUP)
        assert exit_code(process, tmp_path) == 128 + number


def test_under_nohup_a_hangup_stays_ignored(tmp_path):
    with booked(tmp_path, hangup=signal.SIG_IGN) as process:
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert exit_code(process, tmp_path) == 143


@pytest.mark.parametrize("connect", [pty.openpty, os.pipe])
@pytest.mark.parametrize("goes_first", [True, False])
def test_output_that_has_gone_does_not_fail_the_undo(tmp_path, connect, goes_first):
    ours, theirs = connect()
    with booked(tmp_path, *["child"] * goes_first, output=theirs) as process:
        os.close(theirs)
        if goes_first:
            os.close(ours)
        process.send_signal(signal.SIGHUP)
        wait_for(tmp_path / "undoing")
        if not goes_first:
            os.close(ours)
        assert exit_code(process, tmp_path) == 129


async def test_a_signal_cancels_every_open_block_and_then_all_is_as_before():
    before = signal.getsignal(signal.SIGTERM), sys.stdout
    received = []

    async def wait(task_status):
        with cancel_on_signals() as scope:
            task_status.started()
            await trio.sleep_forever()
        received.append(scope.received)

    async with trio.open_nursery() as nursery:
        with cancel_on_signals() as first:  # It ends before the blocks that began after it.
            await nursery.start(wait)
            await nursery.start(wait)
        signal.raise_signal(signal.SIGTERM)
    assert (first.received, received) == (None, [signal.SIGTERM] * 2)
    assert (signal.getsignal(signal.SIGTERM), sys.stdout) == before


async def test_an_error_comes_out_as_itself():
    with pytest.raises(KeyError), cancel_on_signals():
        raise KeyError


async def test_in_another_thread_it_does_nothing():
    async def handler():
        with cancel_on_signals():
            return signal.getsignal(signal.SIGTERM)

    assert await trio.to_thread.run_sync(trio.run, handler) == signal.getsignal(signal.SIGTERM)


def test_a_forked_child_still_dies_of_sigterm():
    program = """
import os, signal, trio, trio_agents

def fork():
    if not os.fork():
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))

async def main():
    with trio_agents.cancel_on_signals():
        fork()

trio.run(main)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"-15"
