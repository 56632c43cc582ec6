"""Runs queries on worker processes, so that one that takes too much memory or time harms no other.

A query's first try (`process_pool.py`) cannot spill, and nothing of its answer is passed on until
all has come. So if it needs more memory or time, or has a large answer, it can be started again as a
long job. A worker is reused, with its caches, by later queries. One whose query is abandoned is killed.
"""

import asyncio
import signal
import time
from collections.abc import AsyncGenerator, Hashable, Mapping
from contextlib import aclosing, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from typing import Protocol

import msgspec

from headrace_dscl.errors import InvalidError
from headrace_engine.process_pool import ProcessPool, WorkerLease
from headrace_engine.processes import KILLS_FORGIVEN, DiedError, WorkerKind, idle_workers
from headrace_engine.storage.segment_store import SegmentStore
from headrace_engine.storage.spilling import SpillSpace, has_spilled
from headrace_services.warehouse.messages import Allowance, Limits, Needs, Refusal, Request, encode

SHORT_TIME_S = 1.0
FIRST_ANSWER_SHARE = 1 / 32
"""The size limit of a first try's answer, as a share of its allowance."""
_OVERHEAD_BYTES = 768 * 2**20
"""Memory for Python, the streams' tails, the encoded answer, and what DuckDB does not count."""
_CHECK_EVERY_S = 0.1
_decode = msgspec.msgpack.Decoder(Needs | Refusal | bytes | None).decode


class OverdueError(InvalidError):
    """A query has run beyond its timeout."""


class OutgrownError(InvalidError):
    """A query needs more than its try allows. After a first try, that is no failure yet."""


class DiskFullError(OutgrownError):
    """A query has no more room to spill. It may succeed when the disk has more."""

    def __init__(self) -> None:
        super().__init__(
            "the query does not fit in memory, and the disk has too little room for the rest",
            "ask for less, or free some space; a query may use half of what is free beyond the reserve",
        )


class _KilledError(OutgrownError):
    """Something outside has killed a worker, as the kernel does when others have filled the memory."""


class Supplier(Protocol):
    """Provides the streams and tables of one query."""

    def prepare(self, names: list[str]) -> asyncio.Task[None]:
        """Do what may take long before these can be supplied. All tries get the same task."""

    async def compact(self) -> None:
        """Move what has been prepared into files, so that a worker need not hold it in memory."""

    async def sources(self, versions: Mapping[str, str], allowance_bytes: int) -> dict[str, object]:
        """Return a `Source` for each name of which the worker lacks the present version."""


class _NotReadyError(Exception):
    """A query must wait for its sources. It holds no worker meanwhile, as they may need one."""

    def __init__(self, preparing: asyncio.Task[None]) -> None:
        self.preparing = preparing


class QueryRunner:
    """The workers of one warehouse."""

    def __init__(
        self,
        processes: ProcessPool,
        segment_store: SegmentStore,
        limits: Limits,
        space: SpillSpace | None,
    ) -> None:
        self.processes = processes
        self.limits = limits
        self.space = space
        self.bytes_max = limits.memory_mib * 2**21 + _OVERHEAD_BYTES
        settings = msgspec.json.encode((segment_store, limits))
        scratch = space.folder if space else None
        self._kind = WorkerKind("headrace_services.warehouse.worker", (settings,), scratch)

    async def answer(
        self, request: Request, supplier: Supplier, client: Hashable
    ) -> AsyncGenerator[bytes]:
        """Yield the parts of a query's answer."""
        try:
            data = encode(request)
        except OverflowError:
            message = "a variable has an integer of over 64 bits"
            raise InvalidError(message, "give it as text") from None
        short_answer = await self._try_first(data, supplier, client)
        if short_answer is not None:
            while short_answer:
                yield short_answer.pop(0)
            return
        await supplier.compact()
        async with aclosing(self._run(data, supplier, client, is_long=True)) as parts:
            async for part in parts:
                yield part

    async def _try_first(
        self, request: bytes, supplier: Supplier, client: Hashable
    ) -> list[bytes] | None:
        """Return the whole answer, or None if the query is a long job."""
        try:
            async with aclosing(self._run(request, supplier, client, is_long=False)) as parts:
                return [part async for part in parts]
        except OutgrownError:
            return None

    async def _run(
        self, request: bytes, supplier: Supplier, client: Hashable, is_long: bool
    ) -> AsyncGenerator[bytes]:
        kills_left = KILLS_FORGIVEN if is_long else 0
        while True:
            try:
                async with self.processes.lease(
                    self._kind, self.bytes_max, is_long, client
                ) as lease:
                    with self.space.quota() if self.space and is_long else nullcontext(0) as quota:
                        query = _Try(self, lease, is_long)
                        part = await query.begin(request, supplier, quota)
                        kills_left = 0  # What has been yielded cannot be taken back.
                        while part is not None:
                            yield part
                            part = await query.next_part()
                return
            except _NotReadyError as error:
                await error.preparing
            except _KilledError:
                if not kills_left:
                    raise
                kills_left -= 1

    def close(self) -> None:
        idle_workers.discard(self._kind)


class _Try:
    """The server's side of the protocol (`messages.py`), for one try of one query."""

    def __init__(self, pool: QueryRunner, lease: WorkerLease, is_long: bool) -> None:
        self._pool = pool
        self._lease = lease
        self._is_long = is_long
        self._short_until = time.monotonic() + SHORT_TIME_S

    async def begin(self, request: bytes, supplier: Supplier, spill_bytes: int) -> bytes | None:
        """Send the query and its sources, and return the first part of the answer."""
        memory_bytes = self._lease.allowance_bytes
        answer_bytes = None if self._is_long else int(memory_bytes * FIRST_ANSWER_SHARE)
        allowance = Allowance(memory_bytes, spill_bytes, answer_bytes)
        needs = await self._exchange([encode(allowance), request])
        assert isinstance(needs, Needs)
        preparing = supplier.prepare(list(needs.versions))
        try:
            if not preparing.done():
                await asyncio.wait([preparing], timeout=_CHECK_EVERY_S)
            if not preparing.done():
                raise _NotReadyError(preparing)
            preparing.result()
            messages = [encode(await supplier.sources(needs.versions, memory_bytes))]
        except Exception:
            await self._exchange([encode(None)])
            raise
        part = await self._exchange(messages)
        assert not isinstance(part, Needs)
        return part

    async def next_part(self) -> bytes | None:
        part = await self._exchange([])
        assert not isinstance(part, Needs)
        return part

    async def _exchange(self, messages: list[bytes]) -> Needs | bytes | None:
        """Send some messages, and return the worker's next. A refusal is raised."""
        worker = self._lease.worker
        try:
            while not (received := await worker.exchange(partial(_talk, messages))):
                self._check_time()
                self._check_disk()
        except DiedError as death:
            raise self._death(death) from None
        reply: Needs | Refusal | bytes | None = _decode(received)
        if isinstance(reply, Needs | bytes):
            self._check_disk()
            return reply
        # After an allocation has failed, nothing in the worker can be relied on.
        is_sound = reply is None or reply.lacks != "memory"
        self._lease.is_reusable = is_sound and not (self._is_long and has_spilled(worker.folder))
        if reply is None:
            return None
        raise self._shortage(reply) if reply.lacks else InvalidError(reply.message, reply.hint)

    def _check_time(self) -> None:
        is_late = not self._is_long and time.monotonic() > self._short_until
        if is_late and not self._pool.processes.may_overstay(self._lease):
            raise OutgrownError("the query needs more time", "")

    def _check_disk(self) -> None:
        """Give up the spill files if the disk has filled with other data since the query began."""
        space = self._pool.space
        is_full = self._is_long and space and space.free_bytes() < 0
        if is_full and has_spilled(self._lease.worker.folder):
            raise DiskFullError

    def _shortage(self, refusal: Refusal) -> InvalidError:
        if refusal.lacks == "disk" and self._pool.space:
            return DiskFullError()
        return self._outgrown("the query needs more memory than it may have")

    def _death(self, death: DiedError) -> InvalidError:
        if death.status == -signal.SIGALRM:
            message = f"the query took over {self._pool.limits.timeout}"
            return OverdueError(
                message, "ask for less, or raise timeout in [query] of headrace.toml"
            )
        if death.status == -signal.SIGKILL:
            return _KilledError(
                "the query's process was killed",
                "try again, and see that --memory is not more than there is",
            )
        return self._outgrown("the query's process died, most likely for want of memory")

    def _outgrown(self, message: str) -> OutgrownError:
        allowance_bytes = self._lease.allowance_bytes
        settings = "memory_mib in [query] of headrace.toml"
        if allowance_bytes < self._pool.bytes_max:
            settings = f"--memory, of which a query may have {allowance_bytes >> 20:,} MiB"
            if self._pool.limits.memory_mib * 2**20 < allowance_bytes:
                settings += ", and memory_mib in [query] of headrace.toml"
        return OutgrownError(message, f"ask for less, or raise {settings}")


def _talk(messages: list[bytes], pipe: Connection) -> bytes | None:
    """Send the messages, which are then dropped, and return the reply if it comes soon."""
    while messages:
        pipe.send_bytes(messages.pop(0))
    return pipe.recv_bytes() if pipe.poll(_CHECK_EVERY_S) else None
