"""The threads that compute, so that the event loop does not."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

SMALL_BYTES = 2**15
WORKERS = max(2, min(os.cpu_count() or 1, 8))


class WorkerPool:
    """Runs parsing, queries and other computation. Arrow and DuckDB release the GIL meanwhile."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(WORKERS, "worker")
        self._unfinished: set[asyncio.Future[Any]] = set()

    @property
    def is_saturated(self) -> bool:
        """Whether a new job would have to wait behind several others."""
        return len(self._unfinished) > 3 * WORKERS

    def run[T](self, job: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run a job on a worker thread."""
        future = asyncio.get_running_loop().run_in_executor(self._executor, job, *args)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    async def run_sized[T](self, size_bytes: int, job: Callable[..., T], *args: Any) -> T:
        """Run a job whose cost follows its size. A small job runs inline, as a handover costs more."""
        if size_bytes <= SMALL_BYTES:
            return job(*args)
        return await self.run(job, *args)

    async def aclose(self) -> None:
        # A worker may be reading the store through the event loop, so the loop must not block.
        await asyncio.to_thread(self._executor.shutdown, cancel_futures=True)
