"""The pool of query workers.

Queries run in other processes, so that one that takes too much memory or time cannot harm the
server. A worker is started when it is first needed, and is reused, with its caches, by later
queries. A worker whose query is abandoned midway is killed.
"""

import asyncio
import signal
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection

import msgspec

from headrace_dscl.errors import InvalidError
from headrace_engine.processes import DiedError, WorkerProcess
from headrace_engine.storage.segment_store import SegmentStore
from headrace_services.warehouse.messages import Limits, Needs, Refusal, Request, encode

_QUERIES_AT_ONCE = 4
_decode = msgspec.msgpack.Decoder(Needs | Refusal | bytes | None).decode


class OverdueError(InvalidError):
    """A query has run beyond its timeout."""


class QueryWorker:
    """The server's side of the protocol with one worker."""

    def __init__(self, segment_store: SegmentStore, limits: Limits) -> None:
        self._limits = limits
        settings = msgspec.json.encode((segment_store, limits))
        self.process = WorkerProcess("headrace_services.warehouse.worker", settings)
        self.is_idle = True
        """Whether it is between queries, and can take another."""

    async def exchange(self, message: object = None) -> Needs | bytes | None:
        """Send a message, if one is given, and return the worker's next. A refusal is raised."""
        try:
            data = None if message is None else encode(message)
        except OverflowError:
            raise InvalidError(
                "a variable has an integer of over 64 bits", "give it as text"
            ) from None
        self.is_idle = False
        try:
            reply = await self.process.exchange(partial(_talk, data))
        except DiedError as death:
            raise self._explained(death) from None
        self.is_idle = reply is None or isinstance(reply, Refusal)
        if isinstance(reply, Refusal):
            raise InvalidError(reply.message, reply.hint)
        return reply

    def _explained(self, death: DiedError) -> InvalidError:
        hint = "ask for less, or raise {} in [query] of headrace.toml"
        if death.status == -signal.SIGALRM:
            message = f"the query took over {self._limits.timeout}"
            return OverdueError(message, hint.format("timeout"))
        message = "the query's process died, most likely for want of memory"
        return InvalidError(message, hint.format("memory_mib"))


def _talk(data: bytes | None, pipe: Connection) -> Needs | Refusal | bytes | None:
    if data is not None:
        pipe.send_bytes(data)
    reply: Needs | Refusal | bytes | None = _decode(pipe.recv_bytes())
    return reply


class Pool:
    """Runs each query on an idle or a new worker, a limited number of queries at a time."""

    def __init__(self, segment_store: SegmentStore, limits: Limits) -> None:
        self._segment_store = segment_store
        self._limits = limits
        self._slots = asyncio.Semaphore(_QUERIES_AT_ONCE)
        self._idle: list[QueryWorker] = []

    async def answer(
        self, request: Request, supply: Callable[[Mapping[str, str]], Awaitable[dict[str, object]]]
    ) -> AsyncGenerator[bytes]:
        """Yield the parts of a query's answer.

        `supply` is given the versions that the worker has, and returns the sources that it lacks.
        """
        async with self._slots:
            while self._idle and not self._idle[-1].process.is_alive:
                self._idle.pop().process.kill()
            worker = (
                self._idle.pop() if self._idle else QueryWorker(self._segment_store, self._limits)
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
                    worker.process.kill()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().process.kill()
