"""The threads that compute, so that the event loop does not.

A job is charged to the `ACCOUNT` of the task that submits it, and accounts take fair turns
(`fair_queue.py`). A job cannot be preempted. So while the regular threads are held by long jobs, a
much shorter one runs on a spare thread, and the operating system shares the cores among them.

The executor is never given a particular job, only a call that takes whichever job is next. So a
thread goes from one job to the next without waiting for the event loop.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

from headrace_broker.computing import marked
from headrace_engine.fair_queue import Account, FairQueue, Grant

SMALL_BYTES = 2**15
WORKERS = max(2, min(os.cpu_count() or 1, 8))
SPARE_WORKERS = 4
_LONG_S = 0.01
"""No job takes a spare thread until those that it waits for have run for this long."""
_SHORTER_BY = 4
"""To take a spare thread, a job must be expected to be this many times shorter than those."""

ACCOUNT: ContextVar[Account | None] = ContextVar("account", default=None)
"""Whom the current task works for. The tasks that it starts inherit this."""

type _Job = Callable[[], Any]


class _Turn:
    """One call on a thread. A regular thread chooses its job only when the call begins."""

    grant: Grant[_Job] | None = None


class WorkerPool:
    """Runs parsing, queries and other computation. Arrow and DuckDB release the GIL meanwhile."""

    def __init__(self) -> None:
        self._regular = ThreadPoolExecutor(WORKERS, "worker")
        self._spare = ThreadPoolExecutor(SPARE_WORKERS, "spare-worker")
        self._spares_busy = 0
        self._common_account = Account()
        """For the work of tasks that have no account."""
        self._unfinished: dict[_Job, asyncio.Future[Any]] = {}
        self._timer: asyncio.TimerHandle | None = None

        self._lock = threading.Lock()
        """Guards the two attributes below, which the threads change too."""
        self._queue: FairQueue[_Job] = FairQueue()
        self._running: dict[_Turn, float] = {}
        """When each running job began, oldest first."""

    @property
    def is_saturated(self) -> bool:
        """Whether a new job would have to wait behind several others."""
        return len(self._unfinished) > 3 * WORKERS

    def run[T](self, job: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run a job on a worker thread. If the future is cancelled first, the job never starts."""
        call = partial(marked(job), *args)
        future = self._unfinished[call] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._queue.add(call, ACCOUNT.get() or self._common_account)
        self._submit(self._regular, self._work_on_next, _Turn())
        self._use_spares()
        return future

    async def run_sized[T](self, size_bytes: int, job: Callable[..., T], *args: Any) -> T:
        """Run a job whose cost follows its size. A small job runs inline, as a handover costs more."""
        if size_bytes <= SMALL_BYTES:
            return job(*args)
        return await self.run(job, *args)

    async def aclose(self) -> None:
        with self._lock:
            while grant := self._queue.take_next():
                self._unfinished.pop(grant.job).cancel()
        # A worker may be reading the store through the event loop, so the loop must not block.
        await asyncio.to_thread(self._regular.shutdown, cancel_futures=True)
        await asyncio.to_thread(self._spare.shutdown)

    # On the event loop.

    def _submit(
        self, executor: ThreadPoolExecutor, work: Callable[[_Turn], Any], turn: _Turn
    ) -> None:
        ended = asyncio.get_running_loop().run_in_executor(executor, work, turn)
        ended.add_done_callback(partial(self._pass_on, turn, executor is self._spare))

    def _pass_on(self, turn: _Turn, was_spare: bool, ended: asyncio.Future[Any]) -> None:
        """Give the result of a turn to whoever submitted the job that it ran."""
        if turn.grant is None:
            return  # A spare thread has taken the job that this turn was submitted for.
        future = self._unfinished.pop(turn.grant.job)
        error = ended.exception()
        if not future.cancelled():
            if error is None:
                future.set_result(ended.result())
            else:
                future.set_exception(error)
        if was_spare:
            self._spares_busy -= 1
            self._use_spares()
        if self._timer and not self._unfinished:
            self._timer.cancel()
            self._timer = None

    def _use_spares(self) -> None:
        """Start short jobs that wait behind long ones, and look again soon if any job still waits."""
        if len(self._unfinished) <= WORKERS:
            return
        while self._spares_busy < SPARE_WORKERS and (turn := self._begin_short_job()):
            self._spares_busy += 1
            self._submit(self._spare, self._work, turn)
        if self._queue and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LONG_S, self._look_again)

    def _look_again(self) -> None:
        self._timer = None
        self._use_spares()

    def _begin_short_job(self) -> _Turn | None:
        with self._lock:
            if len(self._running) < WORKERS:
                return None
            # Leaving out this job and all older ones, fewer than `WORKERS` jobs are running.
            age_s = time.monotonic() - list(self._running.values())[-WORKERS]
            if age_s < _LONG_S:
                return None
            turn = _Turn()
            turn.grant = self._queue.take_shortest(age_s / _SHORTER_BY)
            if turn.grant is None:
                return None
            self._running[turn] = time.monotonic()
            return turn

    # On a worker thread.

    def _work_on_next(self, turn: _Turn) -> Any:
        with self._lock:
            turn.grant = self._queue.take_next()
            if turn.grant is None:
                return None
            self._running[turn] = time.monotonic()
        return self._work(turn)

    def _work(self, turn: _Turn) -> Any:
        grant = turn.grant
        assert grant
        try:
            if self._unfinished[grant.job].cancelled():
                return None
            return grant.job()
        finally:
            with self._lock:
                self._queue.settle(grant, time.monotonic() - self._running.pop(turn))
