"""Two workers on one database, and the faults that befall them."""

import math
from contextvars import ContextVar
from dataclasses import dataclass

import trio

from tests.simulation.bank import Bank
from tests.simulation.links import Link
from tests.simulation.shop import GRACE, Shop
from trio_agents._runtime.threads import running_keys

FAULTS = ["cancel", "stop", "crash", "crash", "refused", "landed", "lost", "blink", "partition"]

here = ContextVar("worker", default=None)


@dataclass
class Ended:
    """How something that a worker did has ended. Of a dead worker nothing is known."""

    value: object = None
    error: BaseException | None = None
    cancelled: bool = False
    died: bool = False


class Worker:
    """`stops` has the Stop buttons of its streams and background calls."""

    is_dead = was_cut_off = False

    def __init__(self, cluster):
        self.cluster, self.scopes, self.stops = cluster, set(), []
        self.link = Link(cluster.connect(), cluster.moment)
        self.shop = Shop(cluster.program, self.link, self._reach)
        self.agent = self.shop.agent

    def _reach(self, request, name, key):
        self.cluster.moment(f"before {request} {name}")
        answer = f"paid:{name}"
        if not self.is_dead:
            answer = getattr(self.cluster.bank, request)(name, key)
        self.cluster.moment(f"after {request} {name} {key}")
        return answer

    async def do(self, act):
        """`act` is given this worker."""
        token = here.set(self)
        with trio.CancelScope() as scope:
            self.scopes.add(scope)
            try:
                return Ended(await act(self), died=self.is_dead)
            except AssertionError:
                raise
            except Exception as error:
                return Ended(error=error, died=self.is_dead)
            finally:
                self.scopes.remove(scope)
                here.reset(token)
        return Ended(cancelled=True, died=self.is_dead)

    def suffer(self, fault):
        if fault in ("refused", "landed", "lost"):
            self.link.next_write = fault
        elif fault in ("blink", "partition"):
            self.was_cut_off = True
            self.link.down_until = trio.current_time() + (
                GRACE / 10 if fault == "blink" else GRACE * 8
            )
            self.cluster.nursery.start_soon(self.link.come_back)
        elif fault == "stop" and self.stops:
            self.stops.pop()()
        else:
            # Nobody could know what a worker did that was cut off and then died.
            if fault == "crash" and not self.was_cut_off:
                self.is_dead, self.link.down_until = True, math.inf
                self.cluster.bury(self)
            for scope in self.scopes:
                scope.cancel()


class Cluster:
    """`faults` maps the numbers of moments to what then befalls the worker that is at work."""

    def __init__(self, program, connect, faults, nursery):
        self.program, self.connect, self._faults, self.nursery = program, connect, faults, nursery
        self.bank, self.moments, self.suffered = Bank(program.flaky), [], set()
        self._others_threads = set(running_keys)
        self.workers = [Worker(self), Worker(self)]
        self.all_workers = list(self.workers)

    def moment(self, what):
        worker = here.get()
        if worker is not None and not worker.is_dead:
            fault = self._faults.get(len(self.moments))
            number = self.all_workers.index(worker)
            self.moments.append(f"{number}: {what}{f' <- {fault}' if fault else ''}")
            if fault:
                self.suffered.add(fault)
                worker.suffer(fault)

    def bury(self, worker):
        self.workers[self.workers.index(worker)] = new = Worker(self)
        self.all_workers.append(new)
        if hasattr(worker.link.store, "aclose"):
            self.nursery.start_soon(worker.link.store.aclose)

    async def heal(self):
        """Wait for every link, and for any thread that has overrun its grace."""
        while running_keys - self._others_threads:  # noqa: ASYNC110
            await trio.sleep(GRACE / 5)
        for worker in self.workers:
            await worker.link.come_back()
