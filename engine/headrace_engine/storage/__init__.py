"""All durable state, behind one narrow interface."""

from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec
from msgspec import Struct, field

from headrace_engine.storage.segment_store import SegmentStore

FORMAT_VERSION = 2
_READ_BYTES = 2**24
_pack = msgspec.msgpack.Encoder().encode


class StoreError(Exception):
    """The store cannot be opened, read or written. What it had committed is intact."""


class SegmentStoreError(StoreError):
    """Some stored events cannot be read just now. The rest of the store may be sound."""


class RunRecord(NamedTuple):
    id: str
    name: str
    document: str
    """The digest of its document."""
    state: str
    started: float
    ended: float | None
    fault: bytes | None
    wake: float | None = None
    """When a parked run is due."""
    parent: str | None = None


class RunFilter(NamedTuple):
    id: str | None = None
    name: str | None = None
    states: tuple[str, ...] = ()
    before: str | None = None
    """An id: only older runs."""
    ended_before: float | None = None
    parent: str | None = None


class AttemptRecord(NamedTuple):
    run: str
    slot: int
    """A record replaces the one in its slot. Those from 0 are a ring, and those below are used once."""
    activity: str
    turn: str
    attempt: int
    endpoint: str | None
    started: float
    duration_s: float | None
    """None if an earlier run's result was reused."""
    fault: bytes | None
    service: str | None
    inputs: bytes | None
    signature: str | None
    """The same for calls that ask the same, if a rerun may reuse its result."""
    result: bytes | None


def packed(attempt: AttemptRecord) -> bytes:
    return _pack(attempt[2:])


def attempts_of(run: str, rows: Iterable[tuple[int, bytes]]) -> list[AttemptRecord]:
    """From slots and packed records, oldest first."""
    found = (AttemptRecord(run, slot, *msgspec.msgpack.decode(data)) for slot, data in rows)
    return sorted(found, key=lambda record: (record.started, abs(record.slot)))


class BatchRecord(NamedTuple):
    stream: str
    partition: int
    start: int
    stop: int
    data: bytes


class Changes(Struct):
    """One transaction. Entries and cells go by (owner, key), and None deletes one."""

    documents: dict[str, bytes] = field(default_factory=dict)
    runs: dict[str, RunRecord] = field(default_factory=dict)
    attempts: list[AttemptRecord] = field(default_factory=list)
    entries: dict[tuple[str, str], bytes | None] = field(default_factory=dict)
    cleared: list[str] = field(default_factory=list)
    """Cells go if their owner begins with one of these, before `cells` is applied."""
    dropped: list[str] = field(default_factory=list)
    """Runs that go, with their entries and attempts."""
    keyed_state: dict[tuple[str, str], bytes | None] = field(default_factory=dict)
    batches: list[BatchRecord] = field(default_factory=list)
    trimmed: dict[str, int] = field(default_factory=dict)
    """By stream: the batches up to this offset go, as segments hold them."""
    format: int | None = None
    """The store's new format, if this is a migration."""


class RunStore(Protocol):
    """Runs. An owner's entries are few, and are loaded together."""

    async def runs(self, wanted: RunFilter, limit: int) -> list[RunRecord]:
        """Newest first. A negative limit is none."""

    async def sleepers(self, limit: int) -> list[tuple[str, float]]:
        """The parked runs that are due first, and when."""

    async def census(self) -> dict[str, int]:
        """How many runs are in each state."""

    async def document(self, digest: str) -> bytes: ...
    async def entries(self, owner: str) -> list[tuple[str, bytes]]: ...
    async def attempts(self, run: str) -> list[AttemptRecord]: ...


class KeyedStateStore(Protocol):
    """The state of stages. An owner's cells may be more than memory holds."""

    async def keyed_state(self, owner: str, keys: list[str]) -> dict[str, bytes]: ...

    async def scan(self, owner: str, start: str, stop: str, limit: int) -> list[tuple[str, bytes]]:
        """The first cells with `start <= key < stop`, in order of code points."""


class LogStore(Protocol):
    segments: SegmentStore
    """For the older part of the log."""
    epoch: int
    """It rises with each owner of the store."""

    async def batches(
        self, stream: str, start: int, stop: int, bytes_max: int
    ) -> list[BatchRecord]:
        """The batches that hold those offsets, in order, ending early once past `bytes_max`."""


class Store(RunStore, KeyedStateStore, LogStore, Protocol):
    async def format(self) -> int:
        """The number of its format, which `migrations` raises."""

    async def commit(self, changes: Changes) -> None:
        """Apply all of it or none, and return once it would survive a power cut."""

    async def copy_to(self, file: Path) -> None:
        """Write a consistent copy, while commits go on."""

    async def aclose(self) -> None: ...


async def batches_between(
    store: LogStore, stream: str, start: int, stop: int
) -> AsyncIterator[list[BatchRecord]]:
    """All the batches that hold those offsets, as many at a time as are easily held."""
    while start < stop and (batches := await store.batches(stream, start, stop, _READ_BYTES)):
        yield batches
        start = batches[-1].stop
