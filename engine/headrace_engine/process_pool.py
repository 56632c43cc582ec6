"""Admits jobs to worker processes, within the workers' share of the memory budget.

A job gets a *first try*, with a small allowance of memory and a short time, which are enough for
nearly all. One that needs more is started again as a *long* job, with the full allowance. Long jobs
leave room for a first try, so those that run away cannot keep the others waiting for long. Only a
share that is less than the two smallest allowances together has no such room.

Both allowances follow from the budget alone. So load decides when a job runs, and never whether it
succeeds. Each of the two lanes is a fair queue among pipelines, runs and clients.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

from headrace_broker.faults import failed
from headrace_broker.memory.reservations import MemoryPool, Reservation
from headrace_broker.queueing import resolve
from headrace_engine.fair_queue import Account, FairQueue, Grant
from headrace_engine.processes import DiedError, WorkerKind, WorkerProcess, idle_workers
from headrace_engine.tasks import Scope
from headrace_engine.workers import ACCOUNT

JOBS_MAX = 4
"""How many jobs run at once in each lane."""
SMALL_BYTES_MIN = 120 * 2**20
"""An allowance includes the 50 MiB that a worker has once it has started."""
FULL_BYTES_MIN = 256 * 2**20
_SMALL_SHARE = 1 / 8
_GROWN_SHARE = 3 / 4
"""A worker that holds more than this share of a small allowance after its job is not kept."""
_ACCOUNTS_KEPT = 1024


class _Job:
    """A job's place in a lane, first in its queue and then among those that run."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        self.admitted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.admitted_at = 0.0


class _Lane:
    """The first tries or the long jobs: those that wait, and those that run."""

    def __init__(self) -> None:
        self.running: set[_Job] = set()
        self.waiting_count = 0
        self._queue: FairQueue[_Job] = FairQueue()
        self._head: Grant[_Job] | None = None
        """The job that runs next. No smaller one overtakes it."""
        self._grants: dict[_Job, Grant[_Job]] = {}
        # An `Account` can be in only one queue, so each owner has another here.
        self._account_of = lru_cache(_ACCOUNTS_KEPT)(lambda owner: Account())

    @property
    def held_bytes(self) -> int:
        return sum(job.size_bytes for job in self.running)

    def add(self, job: _Job, owner: Hashable) -> None:
        self._queue.add(job, self._account_of(owner))

    def admit(self, room_bytes: int) -> None:
        """Start as many jobs as fit. The next is chosen as late as possible."""
        while len(self.running) < JOBS_MAX and room_bytes >= SMALL_BYTES_MIN:
            grant = self._head or self._queue.take_next()
            self._head = None
            if grant is None:
                return
            job = grant.job
            if job.admitted.done():  # It has given up waiting.
                self._queue.settle(grant, 0)
                continue
            if job.size_bytes > room_bytes:
                self._head = grant
                return
            room_bytes -= job.size_bytes
            self.running.add(job)
            self._grants[job] = grant
            job.admitted_at = time.monotonic()
            job.admitted.set_result(None)

    def remove(self, job: _Job) -> None:
        self.running.discard(job)
        if grant := self._grants.pop(job, None):
            self._queue.settle(grant, time.monotonic() - job.admitted_at)


class WorkerLease:
    """One job's use of a worker. The worker must limit itself to `allowance_bytes`."""

    def __init__(self, job: _Job, worker: WorkerProcess) -> None:
        self.job = job
        self.worker = worker
        self.allowance_bytes = job.size_bytes
        self.is_reusable = False
        """Set this once the worker is ready for another job. Otherwise it is killed."""


class ProcessPool:
    """Lends workers to the sandbox and to the warehouse."""

    def __init__(self, memory: MemoryPool) -> None:
        self._memory = memory
        self._small_bytes = max(int(memory.size_bytes * _SMALL_SHARE), SMALL_BYTES_MIN)
        self._full_bytes = max(memory.size_bytes - self._small_bytes, FULL_BYTES_MIN)
        """The most that one long job may have, and that all may have together."""
        self._first = _Lane()
        self._long = _Lane()

    def allowance(self, bytes_max: int, is_long: bool) -> int:
        """Return the memory that a job gets, if its own limit is `bytes_max`."""
        return min(bytes_max, self._full_bytes if is_long else self._small_bytes)

    @asynccontextmanager
    async def lease(
        self,
        kind: WorkerKind,
        bytes_max: int,
        is_long: bool,
        client: Hashable = None,
        scope: Scope | None = None,
    ) -> AsyncIterator[WorkerLease]:
        """Wait for a turn and for memory, and lend a worker that is ready.

        The job is charged to the `client`, or else to the current task's account. It leaves
        the queue as soon as `scope` halts.
        """
        job = _Job(self.allowance(bytes_max, is_long))
        lane = self._long if is_long else self._first
        owner = ACCOUNT.get() if client is None else client
        with self._queued(job, lane, owner), Reservation(self._memory, job.size_bytes) as memory:
            lane.waiting_count += 1
            try:
                await (scope or Scope()).wait(job.admitted)
                await memory.take(job.size_bytes)
            finally:
                lane.waiting_count -= 1
            idle = idle_workers.take(kind)
            self._trim_idle()
            lease = WorkerLease(job, idle or await _start(kind))
            try:
                yield lease
            finally:
                self._put_back(lease)

    def may_overstay(self, lease: WorkerLease) -> bool:
        """Return whether a first try may go on beyond its short time, which saves starting again.

        It becomes a long job if there is room for one. If not, it stays until it is in the way.
        """
        job = lease.job
        if job in self._long.running:
            return True
        has_room = self._long.held_bytes + job.size_bytes <= self._full_bytes
        if has_room and len(self._long.running) < JOBS_MAX and not self._long.waiting_count:
            self._first.remove(job)
            self._long.running.add(job)
            self._admit()
            return True
        return not self._first.waiting_count and self._uncommitted_bytes() >= 0

    @contextmanager
    def _queued(self, job: _Job, lane: _Lane, owner: Hashable) -> Iterator[None]:
        lane.add(job, owner)
        self._admit()
        try:
            yield
        finally:
            self._first.remove(job)
            self._long.remove(job)
            self._admit()

    def _admit(self) -> None:
        """A long job goes first, and then waits for the memory of the first tries that run."""
        self._long.admit(self._full_bytes - self._long.held_bytes)
        self._first.admit(self._uncommitted_bytes())

    def _uncommitted_bytes(self) -> int:
        held_bytes = self._first.held_bytes + self._long.held_bytes
        return self._full_bytes + self._small_bytes - held_bytes

    def _put_back(self, lease: WorkerLease) -> None:
        size_bytes = lease.worker.memory_bytes()
        kept_bytes_max = _GROWN_SHARE * min(lease.allowance_bytes, self._small_bytes)
        if lease.is_reusable and size_bytes <= kept_bytes_max:
            idle_workers.add(lease.worker, size_bytes)
        else:
            lease.worker.kill()

    def _trim_idle(self) -> None:
        """Leave idle workers the memory that no job holds, and enough besides for one of them."""
        free_bytes = self._memory.size_bytes - self._memory.held_bytes
        idle_workers.trim(free_bytes + int(_GROWN_SHARE * self._small_bytes))


async def _start(kind: WorkerKind) -> WorkerProcess:
    """Return a worker that is ready. A failure to start is no fault of a job."""
    worker = WorkerProcess(kind)
    try:
        await worker.exchange(Connection.recv_bytes)
    except BaseException as error:
        worker.kill()
        if not isinstance(error, DiedError):
            raise
        raise failed("error", "a worker process cannot start", "see the log") from None
    return worker


async def unless_halted[T](scope: Scope, work: Coroutine[Any, Any, T]) -> T:
    """Await work that has no effects, and cancel it if the scope halts. That frees its worker."""
    task = asyncio.create_task(work)
    ended = asyncio.get_running_loop().create_future()
    task.add_done_callback(lambda _: resolve(ended))
    try:
        await scope.wait(ended)
        return task.result()
    finally:
        task.cancel()
