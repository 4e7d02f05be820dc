"""Random programs: what a model asks for, round by round, and how its call is made."""

import itertools
from dataclasses import dataclass, field
from random import Random

CHARGES = ["charge", "charge", "charge", "recharge", "slow", "threaded"]
OTHERS = ["mail", "mail", "note", "look", "decline"]
WAITS = ["wire", "ask"]
NESTS = ["helper", "helper", "by_hand", "from_thread", "piped", "block"]
WAYS_IN = ["run", "run", "events", "text", "background", "transaction", "pipeline"]


@dataclass
class Script:
    """Each round is a list of a tool and a name. The model `fails` so often before it answers."""

    rounds: list
    fails: int = 0


@dataclass
class Job:
    """A call that a user wants made. `before` is charged outside its agent."""

    task: str
    way_in: str
    call_id: str | None
    before: str | None
    steers: bool
    names: set = field(default_factory=set)


class Program:
    def __init__(self, seed):
        self.seed, self.scripts, self._count = seed, {}, itertools.count()
        self.random = random = Random(seed)
        self.has_threads = random.random() < 0.25
        self.when_unknown = random.random() < 0.6
        self.idempotent_undo = random.random() < 0.5
        self.handles_errors = random.random() < 0.5
        self.on_failure = random.choice([None, None, "keep", "park"])
        self.in_order = random.random() < 0.3
        self.inner_store = random.choice(["same", "same", "own"])
        self.jobs = [self._job() for _ in range(random.choice([1, 1, 2]))]
        self.twin = random.random() < 0.2 and self.jobs[0].call_id is not None
        self.janitor = random.random() < 0.5
        self.rewinds = random.random() < 0.4
        names = sorted(name for job in self.jobs for name in job.names)
        self.flaky = {name for name in names if random.random() < 0.07}

    @classmethod
    def of(cls, way_in, rounds, *, inner=(), inner_fails=0, fails=0, steers=False, **traits):
        """One call, with rounds that are given as the names of tools. `inner` is for sub-agents."""
        self, names = cls(0), set()

        def script(rounds, fails=0):
            task = self._name(names)
            steps = [[(it, name_for(it)) for it in round.split()] for round in rounds]
            self.scripts[task] = Script(steps, fails)
            return task

        def name_for(tool):
            return (
                script(inner, inner_fails)
                if tool in NESTS
                else None
                if "transfer" in tool
                else self._name(names)
            )

        self.scripts, is_inside = {}, way_in in ("transaction", "pipeline")
        before, call_id = (self._name(names), None) if is_inside else (None, "id")
        self.jobs = [Job(script(rounds, fails), way_in, call_id, before, steers, names)]
        plain = dict.fromkeys(["has_threads", "twin", "janitor", "rewinds"], False)
        vars(self).update(
            plain | {"flaky": set(), "inner_store": "same", "on_failure": None} | traits
        )
        return self

    def __repr__(self):
        shown = {key: it for key, it in vars(self).items() if key not in ("random", "_count")}
        return "\n".join(f"{key} = {it}" for key, it in shown.items())

    def _name(self, names):
        names.add(name := f"n{next(self._count)}")
        return name

    def _job(self):
        random, names = self.random, set()
        way_in = random.choice(WAYS_IN)
        is_inside = way_in in ("transaction", "pipeline")
        task = self._script(names, 0, can_park=not is_inside)
        has_id = way_in == "background" or (not is_inside and random.random() < 0.6)
        before = self._name(names) if is_inside else None
        return Job(
            task, way_in, f"id-{task}" if has_id else None, before, random.random() < 0.3, names
        )

    def _script(self, names, depth, *, can_park):
        random, task = self.random, self._name(names)
        rounds = [
            [self._step(names, depth, can_park) for _ in range(random.choice([1, 1, 2, 3]))]
            for _ in range(random.choice([1, 2] if depth else [1, 2, 3]))
        ]
        if not depth and random.random() < 0.2:
            rounds.insert(random.randrange(len(rounds)), [("transfer_to_second", None)])
        self.scripts[task] = Script(rounds, fails=random.choice([0] * (8 if depth else 4) + [1, 9]))
        return task

    def _step(self, names, depth, can_park):
        tools = CHARGES * 2 + OTHERS + WAITS * 2 * can_park + NESTS * (depth < 2) + ["timeout"]
        if not self.has_threads:
            tools = [it for it in tools if it not in ("threaded", "from_thread")]
        tool = self.random.choice(tools)
        if tool in NESTS:
            return tool, self._script(names, depth + 1, can_park=can_park and tool == "helper")
        return tool, self._name(names)
