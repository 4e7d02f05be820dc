"""Random programs on two workers, with a cancellation, a crash or a lost connection anywhere.

Set SIMULATION_SEEDS, as in `1000-2000`, for a longer run or to repeat a failure.
"""

import os
from random import Random

import pytest

from tests.simulation.programs import Program
from tests.simulation.running import faults_for, simulate
from trio_agents._ledger.ledger import Ledger
from trio_agents._runtime import attempts, ending
from trio_agents._runtime.log import Log

SEEDS = range(*map(int, os.environ.get("SIMULATION_SEEDS", "0-30").split("-")))


def explore(seed):
    moments, random = len(simulate(Program(seed), {})), Random(seed)
    for _ in range(5):
        simulate(Program(seed), faults_for(random, moments))


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bank_agrees_with_every_result_error_record_and_history(seed):
    explore(seed)


@pytest.mark.parametrize("seed", SEEDS[::5])
def test_replay_equals_the_live_ledger_at_every_prefix(seed):
    assert simulate(Program(seed), faults_for(Random(seed), 60), compares=True)


@pytest.mark.parametrize("seed", SEEDS[::10])
def test_on_a_real_database(seed, place, slow):
    kinds = ["cancel", "stop", "crash", "crash", "refused", "landed", "lost"]
    assert simulate(Program(seed), faults_for(Random(seed), 60, kinds), place=place)


def _forget_the_oldest_effect(patch):
    to_undo = Ledger.to_undo
    patch(Ledger, "to_undo", lambda *arguments: (it := to_undo(*arguments))[: max(len(it) - 1, 1)])


def _use_a_key_again(patch):
    patch(attempts, "key_prefix", lambda call_id, attempt, store: call_id)


def _start_tools_before_their_intent_is_stored(patch):
    async def flush(log, force=False):
        if type(log.ledger.facts[-1]).__name__ != "ToolStarted":
            await really(log, force=force)

    really = Log.flush
    patch(Log, "flush", flush)


def _forget_commit_actions_at_the_commit(patch):
    def end_record(log, journal, change, state, *last, **options):
        really(log, journal, change, "committed" if state == "acting" else state, *last, **options)

    really = ending._end_record
    patch(ending, "_end_record", end_record)


@pytest.mark.parametrize(
    "plant",
    [
        _forget_the_oldest_effect,
        _use_a_key_again,
        _start_tools_before_their_intent_is_stored,
        _forget_commit_actions_at_the_commit,
    ],
)
def test_it_catches_a_planted_fault(plant, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.RaisesGroup(AssertionError, flatten_subgroups=True):
        for seed in range(50):
            explore(seed)
