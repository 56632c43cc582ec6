"""The worker processes: started when first needed, kept, and killed if a query is given up."""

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
from headrace_services.warehouse.messages import Limits, Needs, Refusal, Request

AT_ONCE = 4
_decode = msgspec.msgpack.Decoder(Needs | Refusal | bytes | None).decode


class OverdueError(InvalidError):
    """A query has outlasted its time."""


class Worker:
    def __init__(self, segment_store: SegmentStore, limits: Limits) -> None:
        self._limits, self._thread = limits, ThreadPoolExecutor(1, "query")
        self._pipe, theirs = Pipe()
        self.is_idle = True
        with theirs:
            arguments = str(theirs.fileno()), msgspec.json.encode((segment_store, limits))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "headrace_services.warehouse.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Each idle thread of a library counts toward the limit on memory.
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for its parent to act on.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def hear(self, after: object = None) -> Needs | bytes | None:
        """Its next message, after sending one if given. A refusal is raised."""
        try:
            data = None if after is None else msgspec.msgpack.encode(after)
        except OverflowError:
            raise InvalidError(
                "a variable has an integer of over 64 bits", "give it as text"
            ) from None
        self.is_idle = False
        reply = await asyncio.get_running_loop().run_in_executor(self._thread, self._hear, data)
        self.is_idle = reply is None or isinstance(reply, Refusal)
        if isinstance(reply, Refusal):
            raise InvalidError(reply.message, reply.hint)
        return reply

    def _hear(self, data: bytes | None) -> Needs | Refusal | bytes | None:
        try:
            if data is not None:
                self._pipe.send_bytes(data)
            reply: Needs | Refusal | bytes | None = _decode(self._pipe.recv_bytes())
        except (EOFError, OSError):
            hint = "ask for less, or raise {} in [query] of headrace.toml"
            if self._process.wait() == -signal.SIGALRM:
                message = f"the query took over {self._limits.timeout}"
                raise OverdueError(message, hint.format("timeout")) from None
            message = "the query's process died, most likely for want of memory"
            raise InvalidError(message, hint.format("memory_mib")) from None
        return reply

    def end(self) -> None:
        self._process.kill()
        self._thread.submit(self._process.wait)
        self._thread.submit(self._pipe.close)
        self._thread.shutdown(wait=False)


class Pool:
    def __init__(self, segment_store: SegmentStore, limits: Limits) -> None:
        self._segment_store, self._limits = segment_store, limits
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._idle: list[Worker] = []

    async def answer(
        self, request: Request, supply: Callable[[Mapping[str, str]], Awaitable[dict[str, object]]]
    ) -> AsyncGenerator[bytes, None]:
        """`supply` gets the versions that the worker has, and gives the sources that it lacks."""
        async with self._turns:
            while self._idle and not self._idle[-1].is_alive:
                self._idle.pop().end()
            worker = self._idle.pop() if self._idle else Worker(self._segment_store, self._limits)
            try:
                needs = await worker.hear(request)
                assert isinstance(needs, Needs)
                part = await worker.hear(await supply(needs.versions))
                while isinstance(part, bytes):
                    yield part
                    part = await worker.hear()
            finally:
                self._idle.append(worker) if worker.is_idle else worker.end()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().end()
