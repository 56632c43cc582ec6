"""The pool of query workers.

Queries run in other processes, so that one that takes too much memory or time cannot harm the
server. A worker is started when it is first needed, and is reused, with its caches, by later
queries. A worker whose query is abandoned midway is killed.
"""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

import msgspec

from headrace_dscl.errors import InvalidError
from headrace_engine.storage.segment_store import SegmentStore
from headrace_services.warehouse.messages import Limits, Needs, Refusal, Request, encode

_QUERIES_AT_ONCE = 4
_decode = msgspec.msgpack.Decoder(Needs | Refusal | bytes | None).decode

_FRUGAL_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
"""A library's idle threads and an allocator's reserves count toward a worker's limit on memory."""


class OverdueError(InvalidError):
    """A query has run beyond its timeout."""


class WorkerProcess:
    """The server's handle on one worker. A thread of its own does the blocking I/O on the pipe."""

    def __init__(self, segment_store: SegmentStore, limits: Limits) -> None:
        self._limits = limits
        self._thread = ThreadPoolExecutor(1, "query")
        self._pipe, child_end = Pipe()
        self.is_idle = True
        """Whether it is between queries, and can take another."""
        with child_end:
            arguments = str(child_end.fileno()), msgspec.json.encode((segment_store, limits))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headrace_services.warehouse.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | _FRUGAL_ENVIRONMENT,
                pass_fds=[child_end.fileno()],
                start_new_session=True,  # Ctrl-C is for its parent to act on.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def exchange(self, message: object = None) -> Needs | bytes | None:
        """Send a message, if one is given, and return the worker's next. A refusal is raised."""
        try:
            data = None if message is None else encode(message)
        except OverflowError:
            raise InvalidError(
                "a variable has an integer of over 64 bits", "give it as text"
            ) from None
        self.is_idle = False
        reply = await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, data)
        self.is_idle = reply is None or isinstance(reply, Refusal)
        if isinstance(reply, Refusal):
            raise InvalidError(reply.message, reply.hint)
        return reply

    def _exchange(self, data: bytes | None) -> Needs | Refusal | bytes | None:
        try:
            if data is not None:
                self._pipe.send_bytes(data)
            reply: Needs | Refusal | bytes | None = _decode(self._pipe.recv_bytes())
        except EOFError, OSError:
            hint = "ask for less, or raise {} in [query] of headrace.toml"
            if self._process.wait() == -signal.SIGALRM:
                message = f"the query took over {self._limits.timeout}"
                raise OverdueError(message, hint.format("timeout")) from None
            message = "the query's process died, most likely for want of memory"
            raise InvalidError(message, hint.format("memory_mib")) from None
        return reply

    def kill(self) -> None:
        self._process.kill()
        self._thread.submit(self._process.wait)
        self._thread.submit(self._pipe.close)
        self._thread.shutdown(wait=False)


class Pool:
    """Runs each query on an idle or a new worker, a limited number of queries at a time."""

    def __init__(self, segment_store: SegmentStore, limits: Limits) -> None:
        self._segment_store = segment_store
        self._limits = limits
        self._slots = asyncio.Semaphore(_QUERIES_AT_ONCE)
        self._idle: list[WorkerProcess] = []

    async def answer(
        self, request: Request, supply: Callable[[Mapping[str, str]], Awaitable[dict[str, object]]]
    ) -> AsyncGenerator[bytes]:
        """Yield the parts of a query's answer.

        `supply` is given the versions that the worker has, and returns the sources that it lacks.
        """
        async with self._slots:
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().kill()
            worker = (
                self._idle.pop() if self._idle else WorkerProcess(self._segment_store, self._limits)
            )
            try:
                needs = await worker.exchange(request)
                assert isinstance(needs, Needs)
                part = await worker.exchange(await supply(needs.versions))
                while isinstance(part, bytes):
                    yield part
                    part = await worker.exchange()
            finally:
                if worker.is_idle:
                    self._idle.append(worker)
                else:
                    worker.kill()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().kill()
